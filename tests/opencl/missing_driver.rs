//! Without a usable OpenCL, the plugin says why and the CPU serves.

use std::fs;
use std::process::Command;

use hotbay_test_support::{Ran, Site};
use serde_json::{Value, json};

use crate::site_with;

fn once(site: &Site) -> Command {
    let mut command = site.command(&["run", "--once", "--json"]);
    command.env_remove("OPENCL_DYLIB_PATH");
    command
}

/// Runs to a good end on the CPU alone, and returns the events.
fn on_the_cpu(command: &mut Command) -> Vec<Value> {
    let events = Ran::of(command).exits(0).events();
    let checked = events.iter().filter(|event| event["event"] == "checked");
    assert_eq!(checked.map(|event| &event["device"]).collect::<Vec<_>>(), ["cpu:0"]);
    events
}

#[track_caller]
fn assert_refusal(events: &[Value], code: &str, cause: &str, fix: &str) {
    let is_it = |event: &&Value| event["event"] == "error" && event["plugin"] == "opencl";
    let error = &events.iter().find(is_it).unwrap_or_else(|| panic!("{events:?}"))["error"];
    let says = |key: &str, words| error[key].as_str().unwrap().contains(words);
    assert!(error["code"] == code && says("message", cause) && says("help", fix), "{error}");
}

#[test]
fn a_loader_that_does_not_open_is_no_driver() {
    let site = site_with(json!({}));
    // The search ends at this file, so it hides any loader that is installed.
    fs::write(site.path("libOpenCL.so.1"), "not a library").unwrap();
    let events = on_the_cpu(once(&site).env("LD_LIBRARY_PATH", site.path("")));
    assert_refusal(&events, "no-driver", "libOpenCL.so.1", "install");
}

#[test]
fn a_named_loader_that_is_none_is_not_passed_over() {
    let site = site_with(json!({}));
    for (named, cause) in [("absent.so;missing.so", "missing.so"), ("libm.so.6", "other library")] {
        let events = on_the_cpu(once(&site).env("OPENCL_DYLIB_PATH", named));
        assert_refusal(&events, "no-driver", cause, "OPENCL_DYLIB_PATH");
    }
}

#[test]
fn the_policy_cpu_only_never_loads_it() {
    let site = site_with(json!({}));
    let events = on_the_cpu(once(&site).args(["--policy", "cpu-only"]));
    assert!(events.iter().all(|event| event["plugin"] != "opencl"), "{events:?}");
}

#[test]
#[ignore = "needs an ICD loader"]
fn a_loader_with_no_platform_is_no_driver() {
    let site = site_with(json!({}));
    fs::create_dir(site.path("vendors")).unwrap();
    let events = on_the_cpu(once(&site).env("OCL_ICD_VENDORS", site.path("vendors")));
    assert_refusal(&events, "no-driver", "no platform", "install");
}

#[test]
#[ignore = "needs PoCL"]
fn a_platform_with_nothing_to_offer_is_no_device() {
    let site = site_with(json!({}));
    let events = on_the_cpu(once(&site).env("POCL_DEVICES", "none"));
    assert_refusal(&events, "no-device", "Portable Computing Language", "install");

    let site = site_with(json!({ "use_cpus": false }));
    assert_refusal(&on_the_cpu(&mut once(&site)), "no-device", "`use_cpus`", "set it");
}

#[test]
#[ignore = "needs PoCL"]
fn naming_an_absent_device_is_no_reason_to_fall_back() {
    let site = site_with(json!({ "devices": [0, 7] }));
    let events = Ran::of(&mut once(&site)).exits(2).events();
    assert_refusal(&events, "bad-config", "`devices` names 7", "below 1");
}
