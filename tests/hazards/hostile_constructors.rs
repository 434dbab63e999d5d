//! Code that runs as soon as a file is mapped meets only a child process.

use std::fs;

use hotbay_test_support::{CPlugin, Events, Fixture, Site, wait_until};
use serde_json::json;

use crate::{assert_mentions, code, list, listed};

#[test]
fn one_that_ends_the_process_harms_nothing_else() {
    let site = Site::with_cpu();
    let cases = [
        ("crash", "*(volatile int *)8 = 1", "SIGSEGV"),
        ("abort", "abort()", "SIGABRT"),
        ("exit", "puts(\"bye\"); exit(0)", "bye"),
    ];
    for (id, constructor, _) in cases {
        site.install(
            &format!("{id}.so"),
            &CPlugin::new(1).manifest("id", json!(id)).define("CONSTRUCTOR", constructor).bytes(),
        );
    }
    site.install("late.so", &Fixture::new(1).fault("drop", "abort").bytes());
    let list = list(&site);
    for (id, _, words) in cases.into_iter().chain([("late", "", "while unloading")]) {
        let file = listed(&list, &format!("{id}.so"));
        assert_eq!((&file["state"], code(file)), (&json!("failed"), "probe-crashed"));
        assert_mentions(file, words);
    }
    assert_eq!(listed(&list, "libhotbay_cpu.so")["state"], "running");
}

#[test]
fn one_that_prints_harms_no_json() {
    let site = Site::new();
    let constructor =
        "puts(\"hello\"); fflush(stdout); printf(\"unflushed\"); fputs(\"psst\", stderr)";
    site.install("libx.so", &CPlugin::new(1).define("CONSTRUCTOR", constructor).bytes());
    assert_eq!(list(&site)[0]["state"], "running");
    let events = site.run(&["run", "--once", "--json", "--no-builtin"]).exits(0).events();
    assert_eq!(events.last().unwrap()["to"], "unloaded");
}

fn counts_its_runs(site: &Site, then: &str) -> CPlugin {
    let log = site.path("runs");
    let constructor = format!(
        "FILE *f = fopen(\"{}\", \"a\"); fprintf(f, \"%d\\n\", getpid()); fclose(f); {then}",
        log.display()
    );
    CPlugin::new(1).define("CONSTRUCTOR", &constructor)
}

fn runs(site: &Site) -> Vec<String> {
    fs::read_to_string(site.path("runs")).unwrap_or_default().lines().map(str::to_owned).collect()
}

fn has_ended(process: &str) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

#[test]
fn a_bad_one_is_not_tried_again_until_something_changes() {
    for (then, expected) in [("abort()", "probe-crashed"), ("for (;;) pause()", "timeout")] {
        let site = Site::new();
        site.configure(
            json!({ "timeout_seconds": 3, "retry_seconds": 0.001, "rescan_seconds": 0.005 }),
        );
        site.install("libx.so", &counts_its_runs(&site, then).bytes());
        let (host, mut events) = site.host();
        assert_eq!(code(&events.all("error")[0]), expected);
        wait_until("the child has ended", || has_ended(&runs(&site)[0]));
        (0..20).for_each(|_| host.accelerators().refresh().unwrap());
        assert_eq!(runs(&site).len(), 1);
        site.install("libx.so", &counts_its_runs(&site, "").bytes());
        events.expect_state("running");
    }
}

#[test]
fn a_pass_is_remembered_and_a_corrupt_memory_is_ignored() {
    let site = Site::new();
    site.install("libx.so", &counts_its_runs(&site, "").bytes());
    let runs_after_a_start = || {
        assert_eq!(list(&site)[0]["state"], "running");
        runs(&site).len()
    };
    assert_eq!([runs_after_a_start(), runs_after_a_start()], [2, 3]);
    fs::read_dir(site.path("cache/probes"))
        .unwrap()
        .for_each(|entry| fs::write(entry.unwrap().path(), [7; 32]).unwrap());
    assert_eq!([runs_after_a_start(), runs_after_a_start()], [5, 6]);
}

#[test]
fn a_hung_probe_ends_with_its_host() {
    let site = Site::new();
    site.install("libx.so", &counts_its_runs(&site, "for (;;) pause()").bytes());
    for (index, signal) in [libc::SIGTERM, libc::SIGKILL].into_iter().enumerate() {
        let running = site.serve(&[]);
        wait_until("the probe hangs", || runs(&site).len() > index);
        running.stop(signal);
        wait_until("the child has ended", || has_ended(&runs(&site)[index]));
    }
    let mut check =
        site.command(&["check", "plugins/libx.so", "--only", "lifecycle"]).spawn().unwrap();
    wait_until("the check hangs", || runs(&site).len() > 2);
    check.kill().and_then(|()| check.wait()).unwrap();
    wait_until("its child has ended", || has_ended(&runs(&site)[2]));
}

#[test]
fn without_a_probe_the_host_warns_and_still_checks_answers() {
    let site = Site::new();
    site.install("libfix.so", &Fixture::new(1).fault("arithmetic", "wrong").bytes());
    let builder = hotbay::Host::builder().config(json!({})).plugin_dir(site.path("plugins"));
    let (_host, mut events) = Events::start(builder.builtin(false));
    assert_mentions(&events.all("warning")[0], "probe_hook");
    assert_eq!(code(&events.all("error")[0]), "wrong-answer");
}
