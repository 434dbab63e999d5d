//! The conformance suite, on the simulated driver.

use hotbay_test_support::Ran;
use serde_json::json;

use crate::rig::Rig;

#[test]
fn the_plugin_does_all_that_it_claims() {
    let rig = Rig::simulated(json!({}));
    rig.configure(json!({}));
    let mut check = rig.command("check --small --timeout 600");
    let report = Ran::of(check.arg(rig.path("plugins/libhotbay_cuda.so"))).exits(0).json();
    assert!(report["failed"] == 0 && report["passed"].as_u64() > Some(100), "{report:#}");
    let native =
        report["checks"].as_array().unwrap().iter().find(|it| it["name"] == "kernels/native");
    assert_eq!(native.unwrap()["result"], "passed");
}

mod needs_nvidia {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn its_compiled_kernels_pass_too() {
        let rig = Rig::simulated(json!({}));
        rig.configure(json!({"use_nvrtc": true}));
        let mut check = rig.command("check --small --timeout 600 --only kernels");
        let report = Ran::of(check.arg(rig.path("plugins/libhotbay_cuda.so"))).exits(0).json();
        let checks = report["checks"].as_array().unwrap();
        assert!(checks.len() > 3 && checks.iter().all(|it| it["result"] == "passed"), "{report:#}");
    }
}
