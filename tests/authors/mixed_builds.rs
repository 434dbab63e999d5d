//! Builds of one backend from different languages and compilers, replacing each other live.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hotbay_test_support::{Fixture, Ran, Site, signal};
use serde_json::{Value, json};

use crate::builds::{Findings, c_backend, cargo_build, scaffold};
use crate::first_backend::OFFERED;

/// Installs each build over the last, under a program that keeps its buffers. If they are
/// isolated, it then kills the worker. Returns the swaps.
pub fn swap_through(site: &Site, builds: &[&Path]) -> Vec<Value> {
    let install =
        |build: &Path| site.run(&["install", "--json", build.to_str().unwrap()]).exits(0).json();
    install(builds[0]);
    let (host, mut events) = site.host();
    let device = host.accelerators().by_id("acme:0").unwrap();
    let stream = device.create_context().unwrap().create_stream().unwrap();
    let values: Vec<_> = (0..1000).map(|value| value as f32).collect();
    let (step, mut total) = (stream.upload(&values).unwrap(), stream.upload(&values).unwrap());
    let swap = |(build, times): (&&Path, u8)| {
        let hash = install(build)["sha256"].clone();
        let swapped = events.expect_where("swapped", |event| event["sha256"] == hash);
        let mut next = stream.alloc::<f32>(values.len()).unwrap();
        stream.add(&total, &step, &mut next).unwrap();
        total = next;
        let expected: Vec<_> = values.iter().map(|value| value * f32::from(times)).collect();
        assert_eq!(stream.download(&total).unwrap(), expected);
        swapped
    };
    let swaps = builds[1..].iter().zip(2..).map(swap).collect();
    assert_eq!(events.all("retained"), Vec::<Value>::new());
    if let Some(worker) = host.status().plugins[0].worker_pid {
        let before = stream.download(&total).unwrap();
        assert!(signal(worker, libc::SIGKILL));
        assert_eq!(events.expect("recovered")["buffers_kept"], 2);
        assert_eq!(stream.download(&total).unwrap(), before);
    }
    swaps
}

pub fn assert_handed_over(swaps: &[Value]) {
    assert_eq!(swaps.len(), 2);
    for swap in swaps {
        assert_eq!((&swap["buffers"], &swap["bytes_copied"]), (&json!(2), &json!(0)));
    }
}

#[test]
fn a_c_build_and_a_rust_build_take_turns() {
    let site = Site::new();
    let fixture = (Fixture::new(0).manifest("id", json!("acme")))
        .script("devices", json!([{ "stable_id": "acme-0" }]));
    let (c, rust) = (c_backend(&site, &[]), site.path("libacme.so"));
    fs::write(&rust, fixture.bytes()).unwrap();
    assert_handed_over(&swap_through(&site, &[&c, &rust, &c]));
}

#[test]
#[ignore = "builds the SDK's dependencies again, from the registry"]
fn the_two_scaffolds_take_turns() {
    let site = Site::new();
    let rust = cargo_build(&scaffold(&site, "acme", "rust"), None);
    let builds: [&Path; 3] = [&rust, &c_backend(&site, &[]), &rust];
    for site in [&site, &Site::isolated()] {
        assert_handed_over(&swap_through(site, &builds));
    }
}

#[test]
#[ignore = "needs rustc and cargo 1.85 in the folder HOTBAY_TEST_OLD_RUST"]
fn a_plugin_from_rustc_1_85_conforms_and_swaps() {
    let bin =
        PathBuf::from(std::env::var_os("HOTBAY_TEST_OLD_RUST").expect("HOTBAY_TEST_OLD_RUST"));
    let site = Site::new();
    let old = cargo_build(&scaffold(&site, "acme", "rust"), Some(&bin));
    // The compiler signs what it builds, and this host's is another.
    let signature = b"rustc version 1.85.";
    assert!(fs::read(&old).unwrap().windows(signature.len()).any(|text| text == signature));
    assert!(!Ran::of(Command::new(env!("CARGO")).arg("-V")).exits(0).stdout.contains(" 1.85."));
    Findings::of(&site, &old, &[]).pass(&OFFERED);
    let new = cargo_build(&scaffold(&site, "acme", "rust"), None);
    assert_handed_over(&swap_through(&site, &[&old, &new, &old]));
}
