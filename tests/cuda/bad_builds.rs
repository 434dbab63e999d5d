//! Builds with a spoilt kernel, and drivers in trouble, on the simulated driver.

use hotbay::{Code, Health, Matmul, Stream};
use serde_json::{Value, json};

use crate::rig::{Hosted, Rig};

/// Has `matmul` scale the old `c` by `alpha`, in every type. The known answers never read it.
const WRONG_BETA: (&str, &str) = ("[hb_matmul_param_17]", "[hb_matmul_param_16]");

fn product(stream: &Stream) -> hotbay::Result<Vec<f32>> {
    let (x, mut out) = (stream.upload(&[3.0_f32])?, stream.upload(&[1.0_f32])?);
    stream.matmul(Matmul::new(1, 1, 1).beta(2.0), &x, &x, &mut out)?;
    stream.download(&out)
}

fn quarantined(rig: &Rig) -> Value {
    hotbay_test_support::Ran::of(&mut rig.command("quarantine list")).exits(0).json()
}

fn assert_nothing_changed(rig: &Rig, hosted: &Hosted, swaps: u64) {
    assert_eq!((hosted.plugin().swaps, hosted.plugin().rollbacks), (swaps, 0));
    assert_eq!(quarantined(rig), json!([]));
}

#[test]
fn a_build_with_a_wrong_beta_is_refused() {
    let rig = Rig::simulated(json!({}));
    let mut hosted = rig.start(json!({}));
    let stream = hosted.stream();
    assert_eq!(product(&stream).unwrap(), [11.0]);
    // From here on the trial has time for its cases, and stops at the first that is wrong.
    rig.configure_host(json!({"trial_seconds": 600}));
    hosted.host.accelerators().refresh().unwrap();
    rig.deploy_with(WRONG_BETA);
    let refusal = hosted.wait_for(json!({"event": "swap-failed"}));
    assert_eq!(refusal["error"]["code"], "wrong-answer", "{refusal}");
    assert_eq!(product(&stream).unwrap(), [11.0]);
}

#[test]
fn a_wrong_build_that_got_in_is_rolled_back_with_no_byte_copied() {
    let rig = Rig::simulated(json!({}));
    let mut hosted = rig.start(json!({}));
    let stream = hosted.stream();
    let weights = stream.upload(&[5_u8; 4096]).unwrap();
    rig.deploy_with(WRONG_BETA);
    hosted.wait_for(json!({"event": "swapped"}));
    assert_eq!(product(&stream).unwrap(), [10.0]);

    rig.configure_host(json!({"trial_seconds": 600}));
    hosted.host.accelerators().refresh().unwrap();
    assert_eq!(hosted.wait_for(json!({"event": "swapped"}))["bytes_copied"], 0);
    assert_eq!(hosted.wait_for(json!({"event": "rolled-back"}))["error"]["code"], "wrong-answer");
    assert_eq!(
        (product(&stream).unwrap(), stream.download(&weights).unwrap()),
        (vec![11.0], vec![5; 4096])
    );
    assert_eq!(quarantined(&rig)[0]["id"], "cuda");
}

#[test]
fn on_an_exclusive_or_full_gpu_the_build_is_untried_for_a_swap_and_for_install() {
    for (function, code) in [("cuDevicePrimaryCtxRetain", 46), ("cuMemAlloc_v2", 2)] {
        let rig = Rig::simulated(json!({}));
        let mut hosted = rig.start(json!({}));
        let stream = hosted.stream();
        rig.script_other_processes(json!({"fail": [{"function": function, "code": code}]}));
        let mut install = rig.command("install");
        install
            .arg(hotbay_test_support::built_library("hotbay_cuda"))
            .arg("--plugins")
            .arg(rig.path("elsewhere"));
        std::fs::remove_dir_all(rig.path("cache/probes")).unwrap();
        let installed = hotbay_test_support::Ran::of(&mut install).exits(0).json();
        assert_eq!(installed["warnings"][0]["code"], "untried", "{installed}");
        hosted.swap();
        assert_eq!(*hosted.plugin().warnings[0].code(), Code::UNTRIED);

        rig.configure_host(json!({"require_trial": true}));
        hosted.host.accelerators().refresh().unwrap();
        assert_eq!(hosted.try_swap()["error"]["code"], "untried");
        assert_eq!(
            hotbay_test_support::Ran::of(&mut install).exits(1).json()["error"]["code"],
            "untried"
        );
        assert_eq!(product(&stream).unwrap(), [11.0]);
    }
}

#[test]
fn a_failing_driver_or_a_full_gpu_causes_no_rollback() {
    for (function, code) in [("cuLaunchKernel", 999), ("cuLaunchKernel", 46), ("cuMemAlloc_v2", 2)]
    {
        let rig = Rig::simulated(json!({})).with_host_settings(json!({"retry_seconds": 1000}));
        let mut hosted = rig.start(json!({"pool_bytes": 0}));
        let stream = hosted.stream();
        hosted.swap();
        rig.script(json!({"fail": [{"function": function, "code": code}]}));
        for _ in 0..3 {
            assert!((0..4).all(|_| product(&stream).is_err()));
            hosted.host.accelerators().refresh().unwrap();
        }
        rig.script(json!({}));
        (0..2).for_each(|_| hosted.host.accelerators().refresh().unwrap());
        assert_nothing_changed(&rig, &hosted, 1);
        assert_eq!(
            (product(&stream).unwrap(), hosted.gpu().health().status),
            (vec![11.0], Health::Healthy)
        );
    }
}

#[test]
fn a_stuck_gpu_causes_no_rollback() {
    let rig = Rig::simulated(json!({}));
    let mut hosted = rig.start(json!({}));
    let _stream = hosted.stream();
    hosted.swap();
    rig.configure_host(json!({"timeout_seconds": 0.5}));
    rig.script(json!({"hold": true}));
    (0..3).for_each(|_| hosted.host.accelerators().refresh().unwrap());
    assert!(hosted.gpu().health().status > Health::Healthy);
    rig.script(json!({}));
    rig.configure_host(json!({"timeout_seconds": 120}));
    hosted.wait_for(json!({"event": "health", "device": "cuda:0", "to": "healthy"}));
    assert_nothing_changed(&rig, &hosted, 1);
}
