//! `CL_OUT_OF_RESOURCES` means a lost device only when nothing at all runs. The GPU here is a mock.

use std::fs;

use hotbay_test_support::{Ran, Running};
use serde_json::{Value, json};

use crate::{FILE, on_a_small_gpu, site_with};

#[test]
#[ignore = "needs PoCL"]
fn a_lost_device_is_critical_and_a_crowded_one_recovers() {
    let site = site_with(json!({}));
    site.configure(json!({ "timeout_seconds": 110, "health_seconds": 0.05 }));
    let mut running = Running::start(&mut on_a_small_gpu(&site, &["run", "--exercise", "--json"]));
    running.events.expect("ready");
    let mut becomes = |health: &str| {
        let is_it = |event: &Value| event["to"] == health || event["to"] == "critical";
        let event =
            running.events.expect_where("health", |it| it["device"] == "opencl:0" && is_it(it));
        assert_eq!(event["to"], health, "{event}");
        event
    };
    fs::write(site.path("crowded"), "").unwrap();
    becomes("unhealthy");
    fs::remove_file(site.path("crowded")).unwrap();
    becomes("healthy");

    fs::write(site.path("lost"), "").unwrap();
    let event = becomes("critical");
    let reason = event["reason"].as_str().unwrap();
    assert!(reason.contains("CL_OUT_OF_RESOURCES") && reason.contains("restart"), "{event}");
}

#[test]
#[ignore = "needs PoCL"]
fn events_are_timed_though_markers_are_not() {
    let site = site_with(json!({}));
    let mut check = on_a_small_gpu(&site, &["check", "--json", "--only", "streams"]);
    let report = Ran::of(check.arg(site.plugin(FILE))).exits(0).json();
    let mut checks = report["checks"].as_array().unwrap().iter();
    assert_eq!(checks.find(|it| it["name"] == "streams/elapsed").unwrap()["result"], "passed");
}
