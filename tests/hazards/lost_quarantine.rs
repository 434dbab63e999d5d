//! The quarantine is the operator's to read and change, and no trouble with it stops a host.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use hotbay::{Code, Health};
use hotbay_test_support::{CPlugin, Fixture, Ran, Site, stay_in_process, wait_until};
use serde_json::{Value, json};

use crate::{Rig, assert_mentions, code, list, listed, quiet};

fn site_with_two_builds(config: Value) -> Site {
    let site = Site::new();
    site.configure(quiet(config));
    site.install("libold.so", &CPlugin::new(1).bytes());
    site.install("libnew.so", &CPlugin::new(2).bytes());
    site
}

fn quarantine(site: &Site, args: &[&str]) -> Ran {
    site.run(&[&["quarantine", "--json"], args].concat())
}

/// Quarantines the newer build, and returns the file that says so.
fn record_of_the_newer(site: &Site) -> PathBuf {
    let added = quarantine(site, &["add", "plugins/libnew.so", "--reason", "café"]).exits(0).json();
    site.path(format!("state/quarantine/{}.json", added[0]["sha256"].as_str().unwrap()))
}

#[test]
fn a_running_host_follows_the_command() {
    // No rescan comes by itself, so it is the change that the host notices.
    let mut rig = Rig::start(site_with_two_builds(json!({ "rescan_seconds": 1e6 })), "plain:0");
    let hash = rig.status().serving.unwrap().sha256.unwrap();
    for (added, removed) in
        [("plugins/libnew.so", &hash[..12]), (&hash.to_uppercase(), "plugins/libnew.so")]
    {
        quarantine(&rig.site, &["add", added]).exits(0);
        assert_eq!(code(&rig.events.expect("rolled-back")), "quarantined");
        assert_eq!(rig.answer(), 1);
        assert_eq!(quarantine(&rig.site, &["list"]).exits(0).json()[0]["sha256"], hash);
        assert!(rig.site.run(&["quarantine", "list"]).stdout.contains("an operator added it"));
        assert_eq!(
            code(&rig.site.run(&["install", "--json", "plugins/libnew.so"]).exits(1).json()),
            "quarantined"
        );

        quarantine(&rig.site, &["remove", removed]).exits(0);
        rig.events.expect("swapped");
        assert_eq!(rig.answer(), 2);
    }
    assert_mentions(
        &quarantine(&rig.site, &["remove", &hash]).exits(1).json(),
        "not in the quarantine",
    );
    assert_mentions(
        &quarantine(&rig.site, &["add", &hash[..20]]).exits(1).json(),
        "nor a whole hash",
    );
}

#[test]
fn a_host_comes_to_rest_when_a_build_that_it_was_retrying_is_quarantined() {
    let site = Site::new();
    site.configure(quiet(json!({ "retry_seconds": 0.001 })));
    site.install("libold.so", &Fixture::new(1).bytes());
    site.install("libnew.so", &Fixture::new(2).fault("start", "no-driver").bytes());
    let mut running = site.serve(&["--no-builtin"]);
    running.events.expect("swap-failed");
    quarantine(&site, &["add", "plugins/libnew.so"]).exits(0);
    running.events.expect("rejected");
    // Fields 14 and 15 are the processor time, in ticks of 10 ms.
    let ticks = || {
        let stat = fs::read_to_string(format!("/proc/{}/stat", running.id())).unwrap();
        stat.split(' ').skip(13).take(2).collect::<String>()
    };
    // A whole second of rest outlasts the wait for the retry, which is 128 ms at most.
    let (mut last, mut since) = (ticks(), Instant::now());
    wait_until("the host rests", || {
        if std::mem::replace(&mut last, ticks()) != last {
            since = Instant::now();
        }
        since.elapsed() > Duration::from_secs(1)
    });
}

#[test]
fn an_id_is_never_left_with_nothing_to_run() {
    stay_in_process("isolated, this plugin has a warning of its own");
    let site = site_with_two_builds(json!({}));
    for file in ["plugins/libold.so", "plugins/libnew.so"] {
        quarantine(&site, &["add", file]).exits(0);
    }
    let mut rig = Rig::start(site, "plain:0");
    assert_eq!((rig.answer(), rig.status().health), (2, Health::Degraded));
    assert_eq!(code(&rig.events.all("warning")[0]), "quarantined");
    quarantine(&rig.site, &["remove", "plugins/libnew.so"]).exits(0);
    rig.events.expect_where("health", |event| event["to"] == "healthy");
    assert_eq!((rig.status().warnings, rig.status().swaps), (Vec::new(), 0));
}

#[test]
fn a_rollback_quarantines_a_build_for_one_config_only() {
    let mut rig = Rig::plain();
    rig.site.install("libnew.so", &Fixture::new(2).bytes());
    rig.events.expect("swapped");
    rig.host.roll_back("fix").unwrap();
    rig.site.configure(quiet(json!({ "plugins": { "fix": { "config": { "dial": 3 } } } })));
    rig.events.expect_where("swapped", |event| event["version"] == "1.2.0");
}

#[test]
fn a_damaged_record_warns_and_still_keeps_its_build_out() {
    let site = site_with_two_builds(json!({}));
    let record = record_of_the_newer(&site);
    let whole = fs::read(&record).unwrap();
    let damages: [(&[u8], &str); 5] = [
        (b"", "EOF"),
        (&whole[..whole.len() / 2], "EOF"),
        (b"\xff\x00\xfe", "UTF-8"),
        (br#"{"format": 2, "reason": {}}"#, "format 2"),
        (&[b' '; 100_000], "over 64 KiB"),
    ];
    for (bytes, words) in damages {
        fs::write(&record, bytes).unwrap();
        let events = site.run(&["run", "--once", "--json", "--no-builtin"]).exits(0).events();
        let named = |name| events.iter().find(|event| event["event"] == name).unwrap();
        assert_mentions(named("warning"), words);
        assert_eq!(
            (code(named("rejected")), &named("health")["version"]),
            ("quarantined", &json!("1.1.0"))
        );
        assert_eq!(fs::read(&record).unwrap(), bytes, "nothing is deleted");
    }
    quarantine(&site, &["remove", "plugins/libnew.so"]).exits(0);
    fs::write(record.with_file_name("notes.json"), "{}").unwrap();
    assert!(quarantine(&site, &["list"]).exits(0).stderr.contains("quarantines nothing"));
}

#[test]
fn a_record_as_an_editor_saves_it_reads_the_same() {
    let site = site_with_two_builds(json!({}));
    let record = record_of_the_newer(&site);
    let clean = quarantine(&site, &["list"]).json();
    let text = format!("\u{feff}{}", fs::read_to_string(&record).unwrap().replace('\n', "\r\n"));
    for bytes in
        [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()]
    {
        fs::write(&record, bytes).unwrap();
        assert_eq!(quarantine(&site, &["list"]).json(), clean);
    }
}

#[test]
fn a_quarantine_that_cannot_be_written_lasts_for_the_process_with_a_warning() {
    // Nothing can be made below a file, even by root.
    let site = site_with_two_builds(json!({ "state_dir": "config.json/state" }));
    let mut rig = Rig::start(site, "plain:0");
    rig.host.roll_back("plain").unwrap();
    assert_mentions(rig.events.all("warning").last().unwrap(), "lasts only for this process");
    assert_eq!(*rig.host.reload("plain").unwrap_err().code(), Code::QUARANTINED);
    assert_eq!(rig.answer(), 1);
    assert_eq!(listed(&list(&rig.site), "libnew.so")["state"], "running");
    assert_mentions(
        &quarantine(&rig.site, &["add", "plugins/libnew.so"]).exits(1).json(),
        "state_dir",
    );
}

#[test]
fn the_state_directory_is_the_configs_or_else_the_environments_or_else_the_users() {
    let site = site_with_two_builds(json!({}));
    let add = |variable: &str| {
        let mut command = site.command(&["quarantine", "add", "plugins/libnew.so"]);
        Ran::of(command.env("HOTBAY_STATE_DIR", variable)).exits(0);
    };
    add("named");
    assert!(site.path("state/quarantine").exists() && !site.path("named").exists());
    site.configure(json!({ "state_dir": null }));
    add("named");
    add("");
    assert!(
        site.path("named/quarantine").exists()
            && site.path("home/.local/state/hotbay/quarantine").exists()
    );
}
