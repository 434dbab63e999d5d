//! From `hotbay new` to `hotbay check`.

use std::fs;
use std::process::Command;

use hotbay_test_support::{Ran, Site};
use serde_json::Value;

use crate::wine::{MINGW, hotbay};

/// Writes the C scaffold, edits it, builds it with its own Makefile, and returns the plugin's path.
fn scaffold(site: &Site, edit: impl Fn(String) -> String) -> String {
    let made = hotbay(site, &["new", "acme", "--id", "acme", "--lang", "c", "--json"]).exits(0);
    let source = site.path("acme/backend.c");
    fs::write(&source, edit(fs::read_to_string(&source).unwrap())).unwrap();
    let mut make = Command::new("make");
    make.current_dir(site.path("acme")).arg(format!("CC={MINGW}")).arg("CPPFLAGS=-Werror");
    Ran::of(&mut make).exits(0);
    format!("acme\\{}", made.json()["plugin"].as_str().unwrap())
}

#[track_caller]
fn finding<'a>(report: &'a Value, name: &str) -> &'a Value {
    let mut checks = report["checks"].as_array().unwrap().iter();
    checks.find(|check| check["name"] == name).unwrap_or_else(|| panic!("no {name}: {report:#}"))
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn the_c_scaffold_conforms() {
    let site = Site::new();
    let plugin = scaffold(&site, |source| source);
    let report = hotbay(&site, &["check", &plugin, "--json"]).exits(0).json();
    for name in ["ops/add/f32", "handover/commit", "leaks/handover", "swap/under-traffic"] {
        assert_eq!(finding(&report, name)["result"], "passed", "{report:#}");
    }
    assert_eq!(finding(&report, "unload/unmapped")["result"], "skipped");
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn a_leak_is_found() {
    let site = Site::new();
    let plugin = scaffold(&site, |source| source.replace("    free(buffer);", ""));
    let report = hotbay(&site, &["check", &plugin, "--only", "leaks", "--json"]).exits(1).json();
    assert!(finding(&report, "leaks/buffers").to_string().contains("bytes of heap"), "{report:#}");
}
