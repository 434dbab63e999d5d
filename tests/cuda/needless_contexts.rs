//! A context costs hundreds of megabytes, so only using a device may make one.

use hotbay_cuda_backend::discovery;
use hotbay_plugin_api::{ComputeCapability, Language};
use serde_json::json;

use crate::rig::Rig;

#[test]
fn listing_health_and_metrics_make_no_context() {
    let rig =
        Rig::simulated(json!({"devices": [{}, {"major": 8, "minor": 6}], "driver_version": 12040}));
    let hosted = rig.start(json!({}));
    let facts = hosted.device("cuda:1").facts();
    assert_eq!(facts.name, "Simulated GPU 1");
    assert_eq!(facts.stable_id, "GPU-a1010203-0405-0607-0809-0a0b0c0d0e0f");
    assert_eq!(facts.pci_address.as_deref(), Some("0000:3c:00.0"));
    assert_eq!(facts.compute_capability, Some(ComputeCapability::new(8, 6)));
    assert_eq!(facts.total_memory, 1 << 30);
    let details = json!({
        "uuid": facts.stable_id, "integrated": false, "prohibited": false, "multiprocessors": 4,
        "warp_size": 32, "max_threads_per_block": 1024, "max_block": [1024, 1024, 64],
        "max_grid": [i32::MAX, 65535, 65535], "max_shared_memory_per_block": 227 << 10,
        "shared_memory_per_multiprocessor": 228 << 10, "clock_khz": 1_500_000,
        "memory_clock_khz": 2_000_000, "l2_cache": 4 << 20, "unified_memory": true,
        "concurrent_kernels": true, "driver_version": "12.4", "nvrtc_version": null,
    });
    assert_eq!(json!(facts.details), details);
    assert_eq!([hosted.metrics()["devices"], hosted.metrics()["driver_version"]], [2.0, 12040.0]);
    assert_eq!(rig.calls("cuDevicePrimaryCtxRetain"), 0);

    assert_eq!(hosted.device("cuda:1").free_memory().unwrap(), 1 << 30);
    assert_eq!(hosted.metrics()["devices_in_use"], 1.0);
    assert_eq!(rig.calls("cuDevicePrimaryCtxRetain"), 1);
}

#[test]
fn the_process_takes_one_reference_and_never_lets_go() {
    let rig = Rig::simulated(json!({}));
    for _ in 0..2 {
        let mut hosted = rig.start(json!({}));
        hosted.gpu().check_known_answers().unwrap();
        hosted.swap();
        hosted.gpu().check_known_answers().unwrap();
    }
    assert_eq!(rig.calls("cuDevicePrimaryCtxRetain"), 1);
    assert_eq!(rig.calls("cuDevicePrimaryCtxRelease_v2"), 0);
}

#[test]
fn cpu_only_makes_no_driver_call() {
    let rig = Rig::simulated(json!({})).with_host_settings(json!({"policy": "cpu-only"}));
    let hosted = rig.start(json!({}));
    assert_eq!(hosted.host.accelerators().best().unwrap().id(), "cpu:0");
    assert_eq!(rig.report()["calls"], json!({}));
}

#[test]
fn the_crates_own_discovery_needs_no_host() {
    // A process keeps its first driver.
    let Some(rig) = Rig::inherited() else {
        let output =
            Rig::simulated(json!({"devices": []})).this_test_in_a_child().output().unwrap();
        return assert_eq!(output.status.code(), Some(42), "{output:?}");
    };
    assert_eq!(discovery::use_driver(&rig.driver_path()).unwrap_err().code(), "no-device");
    assert_eq!((discovery::is_available(), discovery::device_count()), (false, 0));
    assert_eq!(discovery::detect_all().unwrap_err().code(), "no-device");

    let devices =
        json!([{"major": 3, "minor": 7}, {"major": 6, "memory": 5000}, {"compute_mode": 2}]);
    rig.script(json!({"devices": devices}));
    assert_eq!((discovery::is_available(), discovery::device_count()), (true, 3));
    assert_eq!([0, 1, 2, 3].map(discovery::is_device_available), [false, true, false, false]);
    assert_eq!(discovery::detect_all().unwrap()[1], discovery::detect(1).unwrap());
    assert_eq!(discovery::detect(3).unwrap_err().code(), "no-device");
    let can = discovery::capabilities(1).unwrap();
    assert!(can.languages.contains(&Language::PTX) && !can.tensor_ops && can.max_memory == 5000);
    assert_eq!(rig.calls("cuDevicePrimaryCtxRetain"), 0);

    assert_eq!(discovery::free_memory(1).unwrap(), 5000);
    assert_eq!((rig.report()["references"].clone(), rig.current_context()), (json!([0, 0, 0]), 0));
    let other = Rig::simulated(json!({}));
    assert_eq!(discovery::use_driver(&other.driver_path()).unwrap_err().code(), "restart-required");
    drop(other);
    std::process::exit(42);
}
