//! The libraries that a plugin needs: absent, of another version, or beside it.

use std::fs;

use hotbay_test_support::{CPlugin, Site, answer_of, stay_in_process, stream_on};

use crate::{assert_mentions, code, list, listed};

/// Puts `libacme.so.<major>` in `dir`, and returns a plugin whose answer comes from it.
fn linked_to(site: &Site, dir: &str, major: u32, runpath: &str) -> CPlugin {
    let name = format!("libacme.so.{major}");
    fs::create_dir_all(site.path(dir)).unwrap();
    let path = site.path(dir).join(&name);
    fs::write(&path, acme(&name, 41)).unwrap();
    CPlugin::new(1)
        .define("ANSWER", "sibling_answer()")
        .flags(&[path.to_str().unwrap(), &format!("-Wl,-rpath,{runpath}")])
}

fn acme(name: &str, answer: u32) -> Vec<u8> {
    CPlugin::library(
        &format!("int sibling_answer(void) {{ return {answer}; }}"),
        &[&format!("-Wl,-soname,{name}")],
    )
}

#[test]
fn one_that_is_absent_or_of_another_version_is_named() {
    let site = Site::new();
    site.install("libx.so", &linked_to(&site, "build", 3, "$ORIGIN").bytes());
    let refusal = |words| {
        let list = list(&site);
        assert_eq!(code(listed(&list, "libx.so")), "missing-dependency");
        assert_mentions(listed(&list, "libx.so"), words);
    };
    refusal("needs libacme.so.3, which was not found");
    site.install("libacme.so.2", &acme("libacme.so.2", 1));
    refusal("libacme.so.3");
    site.install("libacme.so.3", &acme("libacme.so.3", 1)[..9000]);
    refusal("libacme.so.3");
    site.install("libacme.so.3", &CPlugin::library("int other;", &["-Wl,-soname,libacme.so.3"]));
    refusal("sibling_answer");
}

#[test]
fn one_beside_the_plugin_is_found_by_origin() {
    // Each has another soname, since this process keeps every one that it has loaded.
    for (major, dir, runpath) in [
        (4, "plugins", "$ORIGIN"),
        (5, "plugins/lib", "${ORIGIN}/lib"),
        (6, "lib", "$ORIGIN/../lib"),
    ] {
        let site = Site::new();
        site.install("libx.so", &linked_to(&site, dir, major, runpath).bytes());
        let (host, _) = site.host();
        assert_eq!(answer_of(&stream_on(&host, "plain:0")).unwrap(), 41, "{runpath}");
    }
}

#[test]
fn one_that_arrives_late_is_picked_up() {
    let site = Site::new();
    site.install("libx.so", &linked_to(&site, "build", 7, "$ORIGIN").bytes());
    let (_host, mut events) = site.host();
    site.install("libacme.so.7", &acme("libacme.so.7", 1));
    events.expect_state("running");
}

#[test]
fn one_upgraded_under_its_soname_needs_a_restart() {
    stay_in_process("each worker loads the libraries anew");
    let site = Site::new();
    site.install("libx.so", &linked_to(&site, "plugins", 8, "$ORIGIN").bytes());
    let (host, mut events) = site.host();
    site.install("libacme.so.8", &acme("libacme.so.8", 42));
    let warning = events.expect("warning");
    assert_eq!(code(&warning), "restart-required");
    assert_mentions(&warning, "libacme.so.8");
    host.reload("plain").unwrap();
    assert_eq!(answer_of(&stream_on(&host, "plain:0")).unwrap(), 41);
}

#[test]
fn isolated_it_needs_only_a_reload() {
    let site = Site::isolated();
    site.install("libx.so", &linked_to(&site, "plugins", 8, "$ORIGIN").bytes());
    let (host, _) = site.host();
    let stream = stream_on(&host, "plain:0");
    assert_eq!(answer_of(&stream), Ok(41));
    site.install("libacme.so.8", &acme("libacme.so.8", 42));
    host.reload("plain").unwrap();
    assert_eq!(answer_of(&stream), Ok(42));
}
