//! Backends with one small fault each. A host would take every one of them, and `hotbay check`
//! must catch each in the check that is meant for it.

mod arithmetic;
mod plumbing;

use std::fs;

use hotbay_test_support::{Fixture, Site};

use crate::builds::{Findings, Patch, c_backend};

/// Runs the group of the check `name` on a plugin that loads.
#[track_caller]
fn assert_caught(site: &Site, plugin: &std::path::Path, name: &str, words: &str) {
    let findings = Findings::of(site, plugin, &["--only", name.split('/').next().unwrap()]);
    findings.fail(name, words);
    assert!(findings.named("passed").contains(&"load/host"));
}

#[track_caller]
fn caught(name: &str, words: &str, patches: &[Patch]) {
    let site = Site::new();
    assert_caught(&site, &c_backend(&site, patches), name, words);
}

const FILL: &str = "    uint8_t *bytes = at(to);";

#[test]
fn an_import_that_wipes_the_hosts_memory_is_caught() {
    let site = Site::new();
    let plugin = site.path("libfix.so");
    fs::write(&plugin, Fixture::new(1).bytes()).unwrap();
    Findings::of(&site, &plugin, &["--only", "memory"]).pass(&["memory/import"]);
    fs::write(&plugin, Fixture::new(1).fault("wipe-import", "fault").bytes()).unwrap();
    assert_caught(&site, &plugin, "memory/import", "imported as device memory");
}

#[test]
fn a_crash_is_a_finding_and_later_groups_still_run() {
    let site = Site::new();
    let crash =
        r#"if (count == 257) { fputs("last words", stderr); abort(); } uint8_t *bytes = at(to);"#;
    let findings = Findings::of(&site, &c_backend(&site, &[(FILL, crash)]), &[]);
    findings.fail("memory/fill", "SIGABRT");
    findings.fail("memory/fill", "last words");
    assert_eq!(findings.named("failed"), ["memory/fill"]);
    assert!(findings.named("passed").contains(&"unload/unmapped"));
}

#[test]
fn a_plugin_that_exits_quietly_does_not_pass() {
    caught(
        "memory/fill",
        "ended the process",
        &[(FILL, "if (count == 257) exit(0); uint8_t *bytes = at(to);")],
    );
}

#[test]
fn a_hang_is_a_finding() {
    let site = Site::new();
    let hang = "extern int pause(void); while (count == 257) pause(); uint8_t *bytes = at(to);";
    let plugin = c_backend(&site, &[(FILL, hang)]);
    Findings::of(&site, &plugin, &["--only", "memory", "--timeout", "5"])
        .fail("memory/fill", "did not finish");
}

#[test]
fn what_a_plugin_prints_stays_out_of_the_json() {
    let site = Site::new();
    let plugin = c_backend(&site, &[(FILL, r#"puts("{"); uint8_t *bytes = at(to);"#)]);
    Findings::of(&site, &plugin, &["--only", "memory"]).pass(&["memory/fill"]);
}

#[test]
fn a_file_that_does_not_load_fails_and_the_rest_is_skipped() {
    let site = Site::new();
    fs::write(site.path("text.so"), "not a library").unwrap();
    let bad_default = c_backend(&site, &[(r#""default": 4294967296"#, r#""default": 0"#)]);
    let null_entry = c_backend(&site, &[(".fill = fill, ", "")]);
    let wrong_sum = c_backend(&site, &[("a[i] + b[i]", "a[i] - b[i]")]);
    for (plugin, name, words) in [
        (site.path("text.so"), "manifest/valid", "not-a-plugin"),
        (site.path("absent.so"), "manifest/valid", "unreadable"),
        (bad_default, "manifest/config", "max_buffer_bytes"),
        (null_entry, "load/host", "null in entry 8"),
        (wrong_sum, "load/host", "wrong-answer"),
    ] {
        let findings = Findings::of(&site, &plugin, &[]);
        findings.fail(name, words);
        assert_eq!(findings.named("failed"), [name]);
        assert!(findings.named("skipped").contains(&"memory"));
    }
}

#[test]
fn a_rust_thread_that_is_never_joined() {
    let site = Site::new();
    let plugin =
        site.install("libfix.so", &Fixture::new(0).script("leaks_thread", true.into()).bytes());
    assert_caught(&site, &plugin, "unload/unmapped", "thread");
    assert_caught(&site, &plugin, "leaks/instances", " behind");
}

#[test]
fn a_rust_panic_in_a_destructor() {
    let site = Site::new();
    let plugin = site.install("libfix.so", &Fixture::new(0).fault("drop", "panic").bytes());
    assert_caught(&site, &plugin, "lifecycle/initialized", "scripted at drop");
}
