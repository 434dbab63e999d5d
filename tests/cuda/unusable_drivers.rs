//! Each way in which CUDA can be absent has its own code and fix, and the policy decides the rest.

use std::process::Command;

use hotbay::Code;
use hotbay_plugin_api::MemoryKind;
use serde_json::{Value, json};

use crate::rig::Rig;

/// Runs the command under both policies, and returns the error that kept CUDA out.
fn refusal(rig: &Rig, config: Value, prepare: impl Fn(&mut Command)) -> Value {
    rig.configure(config);
    let [lenient, strict] = ["prefer-gpu", "require-gpu"].map(|policy| {
        let mut command = rig.command(&format!("run --once --policy {policy}"));
        prepare(&mut command);
        let (passed, events) = rig.events(command);
        let fell_back = events.iter().any(|event| event["event"] == "fallback");
        assert_eq!([passed, fell_back], [policy == "prefer-gpu"; 2], "{events:#?}");
        let is_it = |event: &&Value| event["event"] == "error" && event["plugin"] == "cuda";
        events.iter().find(is_it).unwrap_or_else(|| panic!("{events:#?}"))["error"].clone()
    });
    assert_eq!(lenient, strict);
    lenient
}

#[track_caller]
fn assert_says(error: &Value, code: &str, cause: &str, fix: &str) {
    let has = |key: &str, words| error[key].as_str().unwrap().contains(words);
    assert!(error["code"] == code && has("message", cause) && has("help", fix), "{error:#}");
}

#[test]
fn no_driver() {
    let error = refusal(&Rig::simulated(json!({})), json!({"driver_library": "absent.so"}), |_| ());
    assert_says(&error, "no-driver", "absent.so", "`driver_library`");
}

#[test]
fn a_driver_that_does_not_start() {
    for (number, code, fix) in [
        (34, "stub-driver", "stubs"),
        (35, "driver-too-old", "update"),
        (222, "driver-too-old", "update"),
        (803, "driver-too-old", "reboot"),
        (100, "no-device", "nvidia-smi"),
    ] {
        let rig = Rig::simulated(json!({"fail": [{"function": "cuInit", "code": number}]}));
        assert_says(&refusal(&rig, json!({}), |_| ()), code, &format!("error {number}"), fix);
    }
}

#[test]
fn a_driver_that_the_program_links_does_not_displace_the_forwarders() {
    let rig = Rig::simulated(json!({"fail": [{"function": "cuInit", "code": 803}]}));
    let error = refusal(&rig, json!({}), |command| {
        command.env("LD_PRELOAD", rig.driver_path());
    });
    assert_says(&error, "driver-too-old", "error 803", "reboot");
}

#[test]
fn a_driver_or_a_device_that_is_too_old() {
    let rig = Rig::simulated(json!({"driver_version": 11080}));
    assert_says(&refusal(&rig, json!({}), |_| ()), "driver-too-old", "CUDA 11.8", "update");
    let rig = Rig::simulated(json!({"devices": [{"major": 3, "minor": 7}]}));
    assert_says(&refusal(&rig, json!({}), |_| ()), "missing-capability", "3.7", "newer GPU");
}

fn names(command: &mut Command) -> Vec<String> {
    let listed: Vec<Value> = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    let gpus = listed.iter().filter(|device| device["plugin"] == "cuda");
    gpus.map(|device| device["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn cuda_visible_devices_is_left_to_the_driver_and_named() {
    let rig = Rig::simulated(json!({"devices": [{}, {}]}));
    for hidden in ["", "-1"] {
        let error = refusal(&rig, json!({}), |command| {
            command.env("CUDA_VISIBLE_DEVICES", hidden);
        });
        assert_says(&error, "no-device", &format!("CUDA_VISIBLE_DEVICES is {hidden:?}"), "unset");
    }
    for (shown, wanted) in [
        ("1,0", &["Simulated GPU 1", "Simulated GPU 0"][..]),
        ("GPU-a1010203", &["Simulated GPU 1"]),
        ("MIG-a0010203-0405-0607-0809-0a0b0c0d0e0f", &["Simulated GPU 0"]),
    ] {
        assert_eq!(names(rig.command("devices").env("CUDA_VISIBLE_DEVICES", shown)), wanted);
    }
}

#[test]
fn only_libcuda_so_1_is_needed() {
    let rig = Rig::simulated(json!({}));
    rig.configure(json!({"driver_library": null}));
    let folder = rig.path("system");
    std::fs::create_dir(&folder).unwrap();
    std::fs::copy(rig.driver_path(), folder.join("libcuda.so.1")).unwrap();
    assert_eq!(names(rig.command("devices").env("LD_LIBRARY_PATH", folder)), ["Simulated GPU 0"]);
}

#[test]
fn a_missing_function_fails_only_the_call_that_needs_it() {
    let rig = Rig::simulated_without("cuMemAllocManaged");
    let hosted = rig.start(json!({}));
    hosted.gpu().check_known_answers().unwrap();
    let error = hosted.stream().context().alloc_in::<u8>(MemoryKind::Unified, 8).unwrap_err();
    assert_eq!(*error.code(), Code::DRIVER_TOO_OLD);
    assert!(error.message().contains("cuMemAllocManaged"), "{error}");
}

#[test]
fn a_gpu_that_appears_later_is_found() {
    let rig = Rig::simulated(json!({"devices": []}));
    let mut hosted = rig.start(json!({}));
    hosted.wait_for(json!({"event": "fallback", "device": "cpu:0"}));
    rig.script(json!({}));
    hosted.wait_for(json!({"event": "state", "plugin": "cuda", "to": "running"}));
    hosted.wait_for(json!({"event": "health", "device": "cuda:0", "to": "healthy"}));
    assert_eq!(hosted.host.accelerators().best().unwrap().id(), "cuda:0");
}

#[test]
fn the_cpu_serves_while_the_driver_hangs() {
    let rig = Rig::simulated(json!({"hang": ["cuInit"]}));
    let rig = rig.with_host_settings(json!({"timeout_seconds": 3}));
    let mut hosted = rig.start(json!({}));
    let failed = hosted.wait_for(json!({"event": "error", "plugin": "cuda"}));
    assert_eq!(failed["error"]["code"], "timeout");
    assert_eq!(hosted.host.accelerators().best().unwrap().id(), "cpu:0");
    rig.script(json!({}));
    hosted.wait_for(json!({"event": "state", "plugin": "cuda", "to": "running"}));
}

mod needs_nvidia {
    use super::*;
    use crate::rig::installed;

    #[test]
    #[ignore = "needs NVIDIA's stub; .ci/cuda installs it"]
    fn nvidias_stub() {
        let config = json!({"driver_library": installed("HOTBAY_TEST_STUB")});
        let error = refusal(&Rig::simulated(json!({})), config, |_| ());
        assert_says(&error, "stub-driver", "error 34", "stubs");
    }

    #[test]
    #[ignore = "needs NVIDIA's driver and a machine with no GPU; .ci/cuda installs the driver"]
    fn nvidias_driver_with_no_device() {
        let config = json!({"driver_library": installed("HOTBAY_TEST_DRIVER")});
        let error = refusal(&Rig::simulated(json!({})), config, |_| ());
        assert_says(&error, "no-device", "no CUDA-capable device is detected", "nvidia-smi");
    }

    #[test]
    #[ignore = "needs a machine with no NVIDIA driver, as CI's is"]
    fn a_machine_with_no_driver() {
        let error = refusal(&Rig::simulated(json!({})), json!({"driver_library": null}), |_| ());
        assert_says(&error, "no-driver", "libcuda.so.1", "install NVIDIA's driver");
    }
}
