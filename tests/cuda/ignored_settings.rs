//! Each setting must have its effect, and a wrong one must not pass for a missing GPU.

use hotbay::Code;
use hotbay_plugin_api::MemoryKind;
use serde_json::{Value, json};

use crate::rig::Rig;

fn four_devices() -> Value {
    json!({"devices": [
        {"major": 7, "minor": 5},
        {"major": 9},
        {"major": 8, "memory": 2_u64 << 30},
        {"major": 6, "clock_khz": 2_500_000},
    ]})
}

#[test]
fn devices_are_chosen_and_ordered() {
    let rig = Rig::simulated(four_devices());
    let third = "MIG-A2010203-0405-0607-0809-0a0b0c0d0e0f";
    for (config, order) in [
        (json!({}), &[0, 1, 2, 3][..]),
        (json!({"prefer": "highest-compute-capability"}), &[1, 2, 0, 3]),
        (json!({"prefer": "most-memory"}), &[2, 0, 1, 3]),
        (json!({"prefer": "fastest-clock"}), &[3, 0, 1, 2]),
        (json!({"devices": [3, third, 2]}), &[3, 2]),
        (json!({"min_compute_capability": "8.0"}), &[1, 2]),
    ] {
        let hosted = rig.start(config.clone());
        let gpus = hosted.gpus().into_iter();
        assert_eq!(gpus.map(|gpu| gpu.facts().ordinal).collect::<Vec<_>>(), order, "{config}");
        assert_eq!(hosted.host.accelerators().best().unwrap().facts().ordinal, order[0]);
    }
}

#[test]
fn a_wrong_setting_is_an_error_and_no_fallback() {
    let rig = Rig::simulated(json!({"devices": [{"concurrent_managed": false}]}));
    for (config, named) in [
        (json!({"devices": [1]}), "`devices` names 1"),
        (json!({"devices": ["H100"]}), "/devices/0"),
        (json!({"unified_memory": "always"}), "`unified_memory`"),
        (json!({"use_nvrtc": true, "nvrtc_library": "absent.so"}), "`nvrtc_library`"),
        (json!({"python_environment": "absent"}), "`python_environment`"),
        (json!({"use_cublas": true, "cublas_library": "absent.so"}), "`cublas_library`"),
    ] {
        rig.configure(config);
        let output = rig.command("run --once").output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(2), "{said}");
        assert!(said.contains(named) && !said.contains("fallback"), "{said}");
    }
}

#[test]
fn unified_memory_is_withdrawn_or_used_for_everything() {
    let refuses = |rig: &Rig, config| {
        let hosted = rig.start(config);
        let refused = hosted.stream().context().alloc_in::<u8>(MemoryKind::Unified, 8);
        assert_eq!(*refused.unwrap_err().code(), Code::UNSUPPORTED);
    };
    refuses(&Rig::simulated(json!({"devices": [{"concurrent_managed": false}]})), json!({}));
    let rig = Rig::simulated(json!({"devices": [{"memory": 1 << 20}]}));
    refuses(&rig, json!({"unified_memory": "never"}));

    let hosted = rig.start(json!({"unified_memory": "always"}));
    let _larger_than_the_device = hosted.stream().alloc::<u8>(2 << 20).unwrap();
    assert_eq!(rig.report()["managed"], 1);
}

#[test]
fn a_new_stream_priority_reaches_live_streams() {
    let rig = Rig::simulated(json!({}));
    let mut hosted = rig.start(json!({}));
    let _stream = hosted.stream();
    let raised = || rig.report()["priorities"].as_array().unwrap().contains(&json!(-2));
    assert!(!raised());
    rig.configure(json!({"stream_priority": 2}));
    hosted.wait_for(json!({"event": "swapped"}));
    assert!(raised());
}

#[test]
fn launches_are_logged_on_request() {
    let rig = Rig::simulated(json!({}));
    for wanted in [false, true] {
        rig.configure(json!({"log_launches": wanted}));
        let output = rig.command("run --once").env("RUST_LOG", "info").output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{log}");
        assert_eq!(log.contains("kernel add<f32> on grid [1, 1, 1]"), wanted, "{log}");
    }
}

#[test]
fn metrics_follow_the_work() {
    let rig = Rig::simulated(json!({}));
    let hosted = rig.start(json!({}));
    let stream = hosted.stream();
    let (x, mut y) = (stream.upload(&[1_u32; 100]).unwrap(), stream.alloc(100).unwrap());
    stream.copy(x.slice(..50).unwrap(), y.slice_mut(..50).unwrap()).unwrap();
    stream.add(&x, &x, &mut y).unwrap();
    stream.download(y.slice(..10).unwrap()).unwrap();
    let metrics = hosted.metrics();
    for (name, value) in [
        ("uploaded_bytes", 400),
        ("copied_bytes", 200),
        ("downloaded_bytes", 40),
        ("launches", 1),
        ("memory_used_bytes", 800),
        ("memory_free_bytes", (1 << 30) - 800),
    ] {
        assert_eq!(metrics[name], f64::from(value), "{name}");
    }
}
