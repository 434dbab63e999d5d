//! `run --exercise` proves little unless its swaps meet queued work.

use hotbay_test_support::{CPlugin, Fixture, Site, Switch, stay_in_process, wait_until};
use serde_json::json;

#[test]
fn the_exercise_has_swaps_drain_queues_beside_shared_buffers_and_health_checks() {
    let site = Site::new();
    site.configure(json!({ "health_seconds": 0.02 }));
    let [checks, held_back] =
        ["checks", "held-back"].map(|name| Switch::new(&site, name).left_on());
    let build =
        |answer| Fixture::new(answer).count(&checks, "health").count(&held_back, "held-back");
    site.install("libfix.so", &build(1).bytes());
    let mut running = site.serve(&["--no-builtin", "--exercise", "--resident", "1MiB"]);
    running.events.expect("exercising");
    wait_until("streams wait for each other", || held_back.arrivals() >= 10);
    wait_until("health is checked", || checks.arrivals() >= 2);

    // A swap may come between two rounds, but not every one of many.
    let mut busy_streams = (2..200).map(|answer| {
        site.install("libfix.so", &build(answer).bytes());
        running.events.expect("swapped")["busy_streams"].as_u64().expect("a count")
    });
    assert!(busy_streams.any(|count| count > 0), "no swap met queued work");

    let (status, events) = running.stop(libc::SIGINT);
    let summary = events.last().unwrap();
    assert_eq!((status, &summary["failed"], &summary["wrong"]), (Some(0), &json!(0), &json!(0)));
    for key in ["queued", "deferred_frees"] {
        assert!(summary[key].as_u64() > Some(0), "{summary}");
    }
}

#[test]
fn on_a_device_that_has_no_ops_and_queues_nothing_the_summary_says_so() {
    stay_in_process("a worker queues everything");
    let site = Site::new();
    site.install("libplain.so", &CPlugin::new(1).bytes());
    let events =
        site.run(&["run", "--once", "--exercise", "--json", "--no-builtin"]).exits(0).events();
    let summary = events.last().unwrap();
    let counts = ["failed", "wrong", "queued", "deferred_frees"].map(|key| summary[key].as_u64());
    assert_eq!(counts, [Some(0); 4], "{summary}");
    let exercising = events.iter().find(|event| event["event"] == "exercising").unwrap();
    assert_eq!(exercising["exercised"], json!(["memory"]));
    assert!(summary["calls"].as_u64() > Some(20), "the copies were made: {summary}");
}

#[test]
fn each_op_that_a_device_has_is_exercised_and_named() {
    for op in ["add", "mul", "axpy", "sum", "max", "matmul"] {
        // The second device has the op only for another type than f32.
        for (data_type, f32_support) in [("f32", "count"), ("i16", "unsupported")] {
            let site = Site::new();
            site.configure(json!({ "health_seconds": 1e6 }));
            let [switch, mistakes] = ["wrong", "mistakes"].map(|name| Switch::new(&site, name));
            let can = json!({ "ops": [op], "data_types": [data_type], "languages": [] });
            let build = (Fixture::new(1).script("devices", json!([{ "capabilities": can }])))
                .fault(&format!("supports-{op}-f32"), f32_support)
                .count(&mistakes, "mistake")
                .defect_while(&switch, json!({ "op": op, "when": [], "error": { "short": "k" } }));
            site.install("libfix.so", &build.bytes());
            let mut running = site.serve(&["--no-builtin", "--exercise", "--resident", "1MiB"]);
            assert_eq!(running.events.expect("exercising")["exercised"], json!(["memory", op]));
            let _on = (switch.on(), mistakes.on());
            wait_until("the op goes wrong", || mistakes.arrivals() > 4);
            let (status, events) = running.stop(libc::SIGINT);
            let is_noticed = events.last().unwrap()["wrong"].as_u64() > Some(0);
            assert!(status == Some(1) && is_noticed, "{op} of {data_type}: {status:?}, {events:?}");
        }
    }
}
