//! The ways in which operators change files while a program computes.

use std::fs::{self, File, FileTimes, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};

use hotbay::Code;
use hotbay_test_support::{
    Events, Fixture, Running, Site, Traffic, answer_of, stay_in_process, stream_on, wait_until,
};
use serde_json::json;

use crate::{Rig, assert_mentions, code};

impl Rig {
    /// Waits for the swap to this build, and sees its code answer.
    #[track_caller]
    pub(crate) fn swaps_to(&mut self, answer: u64) -> serde_json::Value {
        let swapped = self.events.expect("swapped");
        assert_eq!(self.answer(), answer, "{swapped}");
        swapped
    }
}

#[test]
fn every_way_of_replacing_the_file_fails_no_call() {
    let mut rig = Rig::plain();
    let (traffic, path) = (Traffic::on(&rig.host, "fix:0"), rig.site.plugin("libfix.so"));

    fs::write(&path, Fixture::new(2).bytes()).unwrap();
    rig.swaps_to(2);

    File::create(&path).unwrap();
    rig.events.expect_where("rejected", |event| code(event) == "not-a-plugin");
    traffic.goes_on();
    fs::write(&path, Fixture::new(3).bytes()).unwrap();
    rig.swaps_to(3);

    fs::remove_file(&path).unwrap();
    wait_until("it has left selection", || rig.host.accelerators().count() == 0);
    traffic.goes_on();
    fs::write(&path, Fixture::new(4).bytes()).unwrap();
    rig.swaps_to(4);

    // A lower version in the same place is a rollback.
    rig.deploy(&Fixture::new(1));
    assert_eq!(rig.swaps_to(1)["bytes_copied"], 0);
    traffic.finish();
}

#[test]
fn a_stalled_copy_leaves_the_old_one_serving_and_not_a_lesser_one() {
    let mut rig = Rig::plain();
    rig.site.install("older.so", &Fixture::new(0).bytes());
    let traffic = Traffic::on(&rig.host, "fix:0");
    let (bytes, mut file) =
        (Fixture::new(2).bytes(), File::create(rig.site.plugin("libfix.so")).unwrap());
    let (first, second) = bytes.split_at(bytes.len() / 2);
    file.write_all(first).unwrap();
    rig.events.expect_where("rejected", |event| code(event) == "truncated");
    assert_eq!(*rig.host.reload("fix").unwrap_err().code(), Code::TRUNCATED);
    assert_eq!((rig.answer(), rig.host.is_ready()), (1, true));
    file.write_all(second).unwrap();
    rig.swaps_to(2);
    traffic.finish();
}

#[test]
fn new_bytes_with_the_same_name_version_size_and_mtime_are_swapped() {
    let mut rig = Rig::plain();
    let path = rig.site.plugin("libfix.so");
    let before = fs::metadata(&path).unwrap();
    let mut file = File::options().write(true).open(&path).unwrap();
    file.write_all(&Fixture::new(1).script("answer", json!(9)).bytes()).unwrap();
    file.set_times(FileTimes::new().set_modified(before.modified().unwrap())).unwrap();
    assert_eq!(file.metadata().unwrap().len(), before.len());
    assert_eq!(rig.swaps_to(9)["version"], "1.1.0");
}

#[test]
fn reading_touching_and_idling_swap_nothing_and_hash_little() {
    let site = Site::new();
    site.configure(json!({ "rescan_seconds": 0.002, "metrics_seconds": 0.02 }));
    let path = site.install("libfix.so", &Fixture::new(1).bytes());
    let mut command = site.command(&["run", "--json", "--no-builtin"]);
    command
        .env("RUST_LOG", "hotbay::catalog=debug")
        .stderr(File::create(site.path("log")).unwrap());
    let mut running = Running::start(&mut command);
    let mut reads_after_idling = || {
        let reads = || {
            fs::read_to_string(site.path("log")).unwrap().matches("reading a plugin file").count()
        };
        running.events.all("metrics");
        (0..25).for_each(|_| drop(running.events.expect("metrics")));
        reads()
    };
    let settled = reads_after_idling();
    fs::read(&path).unwrap();
    assert_eq!(reads_after_idling(), settled);
    File::open(&path).unwrap().set_modified(std::time::SystemTime::now()).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o750)).unwrap();
    wait_until("the touch is noticed", || reads_after_idling() > settled);
    assert_eq!(reads_after_idling(), reads_after_idling());
    let (_, events) = running.stop(libc::SIGTERM);
    assert!(events.iter().all(|event| event["generation"].as_u64().unwrap_or(1) == 1));
}

#[test]
fn a_kubernetes_volume_and_a_replaced_directory_swap_once_for_each_change() {
    let site = Site::new();
    site.configure(json!({ "rescan_seconds": 1e6 }));
    let publish = |site: &Site, answer: u64| {
        fs::create_dir(site.plugin(format!("..{answer}"))).unwrap();
        fs::write(site.plugin(format!("..{answer}/libfix.so")), Fixture::new(answer).bytes())
            .unwrap();
        symlink(format!("..{answer}"), site.plugin("..data_tmp")).unwrap();
        fs::rename(site.plugin("..data_tmp"), site.plugin("..data")).unwrap();
        let _ = fs::remove_dir_all(site.plugin(format!("..{}", answer - 1)));
    };
    publish(&site, 1);
    symlink("..data/libfix.so", site.plugin("libfix.so")).unwrap();
    let mut rig = Rig::start(site, "fix:0");
    let traffic = Traffic::on(&rig.host, "fix:0");
    for answer in [2, 3] {
        publish(&rig.site, answer);
        rig.swaps_to(answer);
    }
    for answer in [4, 5] {
        fs::create_dir(rig.site.path("next")).unwrap();
        fs::write(rig.site.path("next/libfix.so"), Fixture::new(answer).bytes()).unwrap();
        fs::rename(rig.site.path("plugins"), rig.site.path(format!("old-{answer}"))).unwrap();
        fs::rename(rig.site.path("next"), rig.site.path("plugins")).unwrap();
        rig.swaps_to(answer);
    }
    // The new directory is the one being watched.
    rig.deploy(&Fixture::new(6));
    rig.swaps_to(6);
    traffic.finish();
    rig.host.accelerators().refresh().unwrap();
    assert_eq!(rig.events.all("swapped").len(), 5);
}

#[test]
fn each_broken_build_is_reported_and_the_next_good_one_loads() {
    let mut rig = Rig::plain();
    let traffic = Traffic::on(&rig.host, "fix:0");
    for (build, expected) in [
        (Fixture::new(2).fault("start", "abort"), "probe-crashed"),
        (Fixture::new(3).fault("arithmetic", "wrong"), "wrong-answer"),
    ] {
        rig.deploy(&build);
        let failed = rig.events.expect("swap-failed");
        assert_eq!(
            (code(&failed), &failed["path"]),
            (expected, &json!(rig.site.plugin("libfix.so")))
        );
        assert_eq!((rig.answer(), rig.host.is_ready()), (1, true));
    }
    for junk in ["junk", "more junk"] {
        rig.site.install("libfix.so", junk.as_bytes());
        rig.events.expect("rejected");
    }
    rig.deploy(&Fixture::new(4));
    rig.swaps_to(4);
    traffic.finish();
}

#[test]
fn removing_the_newest_file_or_pinning_rolls_back_live() {
    let mut rig = Rig::plain();
    let traffic = Traffic::on(&rig.host, "fix:0");
    for answer in [2, 3] {
        rig.site.install(&format!("libfix-{answer}.so"), &Fixture::new(answer).bytes());
        rig.swaps_to(answer);
    }
    fs::remove_file(rig.site.plugin("libfix-3.so")).unwrap();
    rig.swaps_to(2);
    rig.site.configure(json!({ "plugins": { "fix": { "version": "=1.1.0" } } }));
    rig.swaps_to(1);

    rig.site.configure(json!({ "plugins": { "fix": { "version": "=7.0.0" } } }));
    assert_eq!(code(&rig.events.expect("error")), "version-not-allowed");
    assert_eq!((rig.answer(), rig.host.is_ready()), (1, true));
    rig.site.configure(json!({}));
    rig.swaps_to(2);
    traffic.finish();
}

#[test]
fn a_cold_start_passes_over_a_broken_newest_version() {
    let site = Site::new();
    site.install("1.so", &Fixture::new(1).bytes());
    site.install("2.so", &Fixture::new(2).fault("initialize", "fault").bytes());
    site.install("3.so", &Fixture::new(3).fault("arithmetic", "wrong").bytes());
    let rig = Rig::start(site, "fix:0");
    assert_eq!(rig.answer(), 1);
    let status = rig.host.status().plugins.remove(0);
    assert_eq!([status.wanted, status.serving].map(|build| build.unwrap().version.minor), [3, 1]);
    assert_eq!(*status.error.unwrap().code(), Code::WRONG_ANSWER);
}

#[test]
fn a_backend_that_cannot_overlap_asks_for_a_restart() {
    stay_in_process("an isolated backend needs no restart");
    for (old, new) in [("restart", "overlap"), ("overlap", "restart")] {
        let mut rig = Rig::fixture(json!({}), |_| Fixture::new(1).manifest("swap", json!(old)));
        rig.deploy(&Fixture::new(2).manifest("swap", json!(new)));
        let failed = rig.events.expect("swap-failed");
        assert_eq!((code(&failed), rig.answer()), ("restart-required", 1));
        assert_mentions(&failed, "restart the program");
    }
}

#[test]
fn the_periodic_rescan_finds_what_has_no_event() {
    // No watch covers the place that the link points to.
    let site = Site::new();
    site.configure(json!({ "rescan_seconds": 0.05 }));
    fs::create_dir(site.path("share")).unwrap();
    fs::write(site.path("share/libfix.so"), Fixture::new(1).bytes()).unwrap();
    symlink("../share/libfix.so", site.plugin("libfix.so")).unwrap();
    let mut rig = Rig::start(site, "fix:0");
    for answer in [2, 3] {
        fs::write(rig.site.path("share/libfix.so"), Fixture::new(answer).bytes()).unwrap();
        rig.swaps_to(answer);
    }
}

#[test]
fn a_file_outranks_the_built_in_backend_until_it_goes() {
    let site = Site::new();
    fs::remove_dir(site.path("plugins")).unwrap();
    site.configure(json!({ "rescan_seconds": 1e6 }));
    let (host, mut events) = Events::start(site.builder().builtin(true).watch(true));
    assert_eq!(code(&events.all("warning")[0]), "unreadable");
    let (traffic, stream) = (Traffic::on(&host, "cpu:0"), stream_on(&host, "cpu:0"));
    let older = Fixture::new(5).manifest("id", json!("cpu")).manifest("version", json!("0.1.0"));
    fs::create_dir(site.path("plugins")).unwrap();
    let path =
        site.install("libx.so", &older.script("devices", json!([{ "stable_id": "host" }])).bytes());
    assert!(events.expect("swapped")["sha256"].is_string());
    assert_eq!(answer_of(&stream).unwrap(), 5);
    fs::remove_file(path).unwrap();
    assert!(events.expect("swapped")["sha256"].is_null());
    assert_eq!(answer_of(&stream).unwrap(), 0);
    traffic.finish();
}

#[test]
fn when_the_last_file_goes_it_serves_until_its_handles_drop() {
    let Rig { stream, host, mut events, site } = Rig::plain();
    fs::remove_file(site.plugin("libfix.so")).unwrap();
    host.accelerators().refresh().unwrap();
    assert_eq!(*host.accelerators().best().unwrap_err().code(), Code::NO_DEVICE);
    assert_eq!(answer_of(&stream).unwrap(), 1);
    drop(stream);
    events.expect_state("unloaded");
    site.install("libfix.so", &Fixture::new(2).bytes());
    events.expect_state("running");
    assert_eq!(answer_of(&stream_on(&host, "fix:0")).unwrap(), 2);
}

#[test]
fn a_config_edit_is_applied_live_or_by_a_swap() {
    let mut rig = Rig::fixture(json!({}), |site| {
        Fixture::new(1).fault_while(&site.path("rigid"), "reconfigure", "unsupported")
    });
    let traffic = Traffic::on(&rig.host, "fix:0");
    let set = |rig: &Rig, dial: u64| {
        rig.site.configure(json!({ "plugins": { "fix": { "config": { "dial": dial } } } }))
    };
    let dial_and_generation = |rig: &Rig| {
        rig.host.accelerators().refresh().unwrap();
        let status = rig.host.status().plugins.remove(0);
        (status.metrics.backend["dial"], status.generation)
    };
    assert_eq!(dial_and_generation(&rig), (7.0, 1), "the schema's default");
    set(&rig, 8);
    rig.events.expect("reconfigured");
    assert_eq!(dial_and_generation(&rig), (8.0, 1));

    File::create(rig.site.path("rigid")).unwrap();
    set(&rig, 9);
    rig.swaps_to(1);
    assert_eq!(dial_and_generation(&rig), (9.0, 2));

    // The schema allows it, and the plugin's own check does not.
    set(&rig, 101);
    assert_eq!(code(&rig.events.expect("swap-failed")), "bad-config");
    assert_eq!(dial_and_generation(&rig), (9.0, 2));
    traffic.finish();
}

#[test]
fn the_exercise_checks_its_answers_across_swaps() {
    let site = Site::new();
    site.install("libfix.so", &Fixture::new(1).bytes());
    let mut running = site.serve(&["--no-builtin", "--exercise", "--resident", "40MiB"]);
    assert_eq!(running.events.expect("exercising")["resident_bytes"], 40 << 20);
    for answer in [2, 3] {
        site.install("libfix.so", &Fixture::new(answer).bytes());
        assert_eq!(running.events.expect("swapped")["bytes_copied"], 0);
    }
    let (status, events) = running.stop(libc::SIGINT);
    let summary = events.last().unwrap();
    assert_eq!((status, &summary["event"]), (Some(0), &json!("summary")));
    assert_eq!(["failed", "wrong", "swaps"].map(|key| summary[key].as_u64().unwrap()), [0, 0, 2]);
    assert!(
        summary["calls"].as_u64() > Some(10)
            && summary["longest_call_seconds"].as_f64() > Some(0.0)
    );
}

#[test]
fn the_exercise_notices_wrong_answers_and_failed_calls() {
    for (place, counted) in [("silent-launch", "wrong"), ("launch", "failed")] {
        let site = Site::new();
        // The known answers make two launches, in the probe and again for `--once`.
        site.install("libfix.so", &Fixture::new(1).fault_after(2, place, "fault").bytes());
        let events =
            site.run(&["run", "--once", "--exercise", "--json", "--no-builtin"]).exits(1).events();
        assert!(events.last().unwrap()[counted].as_u64() > Some(0), "{events:?}");
    }
}

#[test]
#[ignore = "needs valgrind"]
fn swapping_is_clean_under_valgrind() {
    let site = Site::new();
    site.configure(json!({ "timeout_seconds": 120, "drain_seconds": 120 }));
    site.install("libfix.so", &Fixture::new(1).bytes());
    let valgrind = ["valgrind", "--quiet", "--error-exitcode=9", "--fair-sched=yes"];
    let args = ["run", "--json", "--no-builtin", "--exercise", "--resident", "1MiB"];
    let mut running = Running::start(&mut site.wrapped(&valgrind, &args));
    running.events.expect("exercising");
    let builds = [
        Fixture::new(2),
        Fixture::new(3).fault_after(1, "adopt", "fault"),
        Fixture::new(4).fault("adopt", "unsupported"),
    ];
    for (build, outcome) in builds.iter().zip(["swapped", "swap-failed", "swapped"]) {
        site.install("libfix.so", &build.bytes());
        running.events.expect(outcome);
    }
    assert_eq!(running.stop(libc::SIGTERM).0, Some(0));
}
