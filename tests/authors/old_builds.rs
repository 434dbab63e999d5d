//! What was built on or stored with a release goes on working. `tests/frozen` holds it.

use std::fs;
use std::path::PathBuf;

use hotbay::{Code, Host, State};
use hotbay_test_support::{Fixture, Site, built_library};
use serde_json::json;

use crate::builds::{Findings, compile, repository};
use crate::first_backend::OFFERED;
use crate::mixed_builds::{assert_handed_over, swap_through};

fn frozen(path: &str) -> PathBuf {
    repository("tests/frozen/1.0").join(path)
}

pub fn old_c_plugin(site: &Site) -> PathBuf {
    for name in ["backend.c", "hotbay.h"] {
        fs::copy(frozen("c").join(name), site.path(name)).unwrap();
    }
    compile(&site.path(""), &[])
}

#[test]
fn the_1_0_plugins_hand_buffers_to_todays_sdk_and_take_them_back() {
    let old_builds: [fn(&Site) -> PathBuf; 2] = [old_c_plugin, |site| {
        fs::copy(built_library("hotbay_frozen_1_0"), site.path("libacme.so")).unwrap();
        site.path("libacme.so")
    }];
    for (old, site) in
        old_builds.into_iter().flat_map(|old| [(old, Site::new()), (old, Site::isolated())])
    {
        let new = (Fixture::new(0).manifest("id", json!("acme")))
            .script("devices", json!([{ "stable_id": "acme-0" }]));
        fs::create_dir(site.path("new")).unwrap();
        fs::write(site.path("new/libacme.so"), new.bytes()).unwrap();
        let old = old(&site);
        assert_handed_over(&swap_through(&site, &[&old, &site.path("new/libacme.so"), &old]));
    }
}

#[test]
fn the_1_0_scaffold_conforms() {
    let site = Site::new();
    Findings::of(&site, &old_c_plugin(&site), &[]).pass(&OFFERED);
}

/// So the test above would notice a changed table, even one of the same size.
#[test]
fn a_1_0_plugin_whose_types_differ_by_one_name_is_refused() {
    let site = Site::new();
    let mut bytes = fs::read(built_library("hotbay_frozen_1_0")).unwrap();
    let name = b"stream_wait_event";
    let places: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(name)).collect();
    places.into_iter().for_each(|at| bytes[at] = b'x');
    site.install("libacme.so", &bytes);
    let files = site.run(&["list", "--json", "--no-builtin"]).exits(0).json();
    assert_eq!(files[0]["error"]["code"], "abi-mismatch", "{files}");
}

/// A header's macros and top-level declarations, with no comments and with single spaces.
fn declarations(header: &str) -> Vec<String> {
    let (mut all, mut pending, mut depth) = (Vec::new(), String::new(), 0);
    for line in header.lines().map(|line| line.split("//").next().unwrap().trim()) {
        if line.starts_with("#define") {
            all.push(line.to_owned());
        } else if line.starts_with("typedef") || !pending.is_empty() {
            pending = format!("{pending} {line}");
            depth += line.matches('{').count() as i32 - line.matches('}').count() as i32;
            if depth == 0 && line.ends_with(';') {
                let words = std::mem::take(&mut pending);
                all.push(words.split_whitespace().collect::<Vec<_>>().join(" "));
            }
        }
    }
    all
}

/// It covers what no layout does: constants, descriptors and services.
#[test]
fn every_declaration_of_a_released_header_stands_unchanged() {
    for (release, header, sample) in [
        ("1.0", "hotbay.h", "stream_wait_event"),
        ("1.1", "hotbay.h", "HotbayCallTable"),
        ("1.1", "hotbay_op.h", "HOTBAY_OP_PLUGIN"),
    ] {
        let [old, new] = [format!("tests/frozen/{release}/c"), "plugin-api/include".to_owned()]
            .map(|folder| {
                declarations(&fs::read_to_string(repository(&folder).join(header)).unwrap())
            });
        assert!(old.iter().any(|old| old.contains(sample)));
        let is_draft =
            |old: &str| old.contains("HotbaySharedTable") || old.contains("hotbay.shared/0");
        let changed: Vec<_> =
            old.iter().filter(|old| !new.contains(old) && !is_draft(old)).collect();
        assert!(changed.is_empty(), "the ABI grows only by new names: {changed:#?}");
    }
}

#[test]
fn the_1_0_config_is_taken_whole() {
    let site = Site::with_cpu();
    for name in ["hotbay_cuda", "hotbay_opencl"] {
        site.install(&format!("lib{name}.so"), &fs::read(built_library(name)).unwrap());
    }
    site.install("libacme.so", &fs::read(built_library("hotbay_frozen_1_0")).unwrap());
    fs::copy(frozen("config.json"), site.path("old.json")).unwrap();
    // Starting checks each section against its plugin's schema. No driver is opened.
    let builder = Host::builder().config_file(site.path("old.json")).builtin(false);
    let host = builder.auto_start(false).start().unwrap();
    host.reload("cpu").unwrap();
    let facts = host.accelerators().by_id("cpu:0").unwrap().facts();
    assert_eq!((facts.total_memory, &facts.details["threads"]), (123_456_789, &json!(3)));
    assert!(facts.capabilities.cpu_debugging && site.path("kernels").is_dir());

    let files = host.status().files;
    let file = |id: &str| files.iter().find(|file| file.id.as_deref() == Some(id)).unwrap();
    assert_eq!([file("cuda").state, file("opencl").state], [State::Discovered; 2]);
    assert_eq!(*file("acme").error.as_ref().unwrap().code(), Code::HASH_NOT_ALLOWED);
}
