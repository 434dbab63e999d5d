//! Plugins and devices that go leave nothing behind, and are not mistaken for others.

use std::collections::BTreeSet;
use std::fs;

use hotbay_test_support::{
    Events, Fixture, Site, answer_of, in_own_process, stream_on, thread_count, wait_until,
};
use serde_json::{Value, json};

use crate::{Rig, quiet};

#[test]
fn an_id_whose_files_are_gone_loses_its_thread_its_status_and_its_metrics() {
    in_own_process(|| {
        let rig = Rig::manual_plain();
        let threads = thread_count();
        let ids = || rig.host.status().plugins.into_iter().map(|one| one.id).collect::<Vec<_>>();
        let install = |id: &str, answer| {
            let build = Fixture::new(answer).manifest("id", json!(id));
            rig.site.install(&format!("lib{id}.so"), &build.bytes())
        };
        let files: Vec<_> = (0..6).map(|number| install(&format!("guest{number}"), 1)).collect();
        rig.host.accelerators().refresh().unwrap();
        assert!(rig.host.status().to_prometheus().contains("guest5"));
        let kept = stream_on(&rig.host, "guest0:0");

        files.iter().for_each(|file| fs::remove_file(file).unwrap());
        rig.host.accelerators().refresh().unwrap();
        wait_until("only the ids in use are left", || ids() == ["fix", "guest0"]);
        assert_eq!(answer_of(&kept), Ok(1));
        drop(kept);
        wait_until("the last guest has gone", || ids() == ["fix"]);
        assert!(!rig.host.status().to_prometheus().contains("guest"));
        // Pools and pollers may have started meanwhile, but not one thread for each id.
        wait_until("their threads have ended", || thread_count() < threads + files.len() / 2);

        install("guest3", 2);
        rig.host.accelerators().refresh().unwrap();
        assert_eq!(answer_of(&stream_on(&rig.host, "guest3:0")), Ok(2));
    });
}

fn with_devices(answer: u64, names: &[&str]) -> Fixture {
    let facts = |name| json!({ "stable_id": name, "name": name });
    Fixture::new(answer).script("devices", names.iter().map(facts).collect::<Value>())
}

/// A host on which no device is in use, so that a swap may take any away.
fn host_with(site: &Site, names: &[&str]) -> hotbay::Host {
    site.configure(quiet(json!({})));
    site.install("libfix.so", &with_devices(1, names).bytes());
    Events::start(site.builder_without_trial()).0
}

#[test]
fn the_default_stays_the_same_device_when_a_swap_renumbers_it() {
    let site = Site::new();
    let host = host_with(&site, &["a", "b"]);
    let default = host.accelerators().default().unwrap();
    site.install("libfix.so", &with_devices(2, &["b", "a"]).bytes());
    host.reload("fix").unwrap();
    assert_eq!(host.accelerators().best().unwrap().name(), "b");
    let now = host.accelerators().default().unwrap();
    assert_eq!((&*now.name(), &*now.id()), ("a", "fix:1"));
    assert_eq!(now, default);
}

#[test]
fn a_device_that_has_vanished_shares_no_id_and_no_series_with_a_live_one() {
    let site = Site::new();
    let host = host_with(&site, &["a"]);
    let mut vanished = Vec::new();
    for (answer, name) in [(2, "b"), (3, "c")] {
        vanished.push(host.accelerators().by_id("fix:0").unwrap());
        site.install("libfix.so", &with_devices(answer, &[name]).bytes());
        host.reload("fix").unwrap();
        assert_eq!(host.accelerators().by_id("fix:0").unwrap().name(), name);

        let status = host.status();
        assert_distinct(status.plugins[0].devices.iter().map(|device| device.id.clone()));
        assert_distinct(vanished.iter().map(|device| device.id()).chain(["fix:0".to_owned()]));
        let text = status.to_prometheus();
        let samples = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        assert_distinct(samples.map(|line| line.rsplit_once(' ').unwrap().0.to_owned()));
    }
}

#[track_caller]
fn assert_distinct(names: impl Iterator<Item = String>) {
    let mut seen = BTreeSet::new();
    for name in names {
        assert!(seen.insert(name.clone()), "{name} comes twice");
    }
}
