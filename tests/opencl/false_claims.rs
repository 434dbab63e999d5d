//! The conformance suite.

use hotbay_test_support::Site;
use serde_json::{Value, json};

use crate::{FILE, site_with};

/// The names of the checks that passed, when none failed.
fn passes(site: &Site, more: &[&str]) -> Vec<Value> {
    let file = site.plugin(FILE);
    let report = site.run(&[&["check", "--json", file.to_str().unwrap()], more].concat()).json();
    let with = |result: &str| {
        let checks = report["checks"].as_array().unwrap().iter();
        checks.filter(|check| check["result"] == result).cloned().collect::<Vec<_>>()
    };
    assert_eq!(with("failed"), [] as [Value; 0]);
    with("passed").iter().map(|check| check["name"].clone()).collect()
}

#[test]
#[ignore = "needs PoCL"]
fn it_passes_hotbay_check_with_nothing_important_skipped() {
    let passed = passes(&site_with(json!({})), &[]);
    let ops = passed.iter().filter(|name| name.as_str().unwrap().starts_with("ops/"));
    assert_eq!(ops.count(), 6 * 12);
    for name in [
        "streams/elapsed",
        "kernels/types",
        "handover/commit",
        "leaks/handover",
        "swap/under-traffic",
        "unload/unmapped",
    ] {
        assert!(passed.contains(&json!(name)), "{name} is not among {passed:?}");
    }
}

#[test]
#[ignore = "needs PoCL"]
fn the_work_groups_that_a_gpu_gets_compute_the_same() {
    let passed = passes(&site_with(json!({ "work_group_size": 256 })), &["--only", "ops"]);
    assert!(passed.len() > 6 * 12, "{passed:?}");
}
