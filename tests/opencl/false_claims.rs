//! The conformance suite.

use std::process::Command;

use hotbay_test_support::Ran;
use serde_json::{Value, json};

use crate::{FILE, on_a_small_gpu, site_with};

/// The names of the checks that passed, when none failed.
fn passes(mut command: Command) -> Vec<Value> {
    let report = Ran::of(command.args(["--json", &format!("plugins/{FILE}")])).json();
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
    let site = site_with(json!({}));
    let passed = passes(site.command(&["check"]));
    let ops = passed.iter().filter(|name| name.as_str().unwrap().starts_with("ops/"));
    assert_eq!(ops.count(), 6 * 12);
    for name in [
        "streams/elapsed",
        "kernels/types",
        "kernels/native",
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
    let site = site_with(json!({ "work_group_size": 256 }));
    let passed = passes(site.command(&["check", "--only", "ops"]));
    assert!(passed.len() > 6 * 12, "{passed:?}");
}

#[test]
#[ignore = "needs PoCL"]
fn a_small_gpu_claims_no_f64_and_does_all_the_rest() {
    let site = site_with(json!({}));
    let passed = passes(on_a_small_gpu(&site, &["check", "--only", "ops,kernels"]));
    let ops = passed.iter().filter_map(|name| name.as_str()?.strip_prefix("ops/"));
    assert_eq!(ops.inspect(|op| assert!(!op.ends_with("f64"), "{op}")).count(), 6 * 11);
    assert!(passed.contains(&json!("kernels/types")), "{passed:?}");

    let site = site_with(json!({ "work_group_size": 256 }));
    let refused = Ran::of(&mut on_a_small_gpu(&site, &["run", "--once"])).exits(2);
    assert!(refused.stderr.contains("opencl:0 allows 64"), "{refused:?}");
}
