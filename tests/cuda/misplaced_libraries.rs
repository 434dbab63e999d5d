//! NVRTC and cuBLAS must be found where people install them, and each GPU must get one that works.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use hotbay_test_support::Ran;
use serde_json::{Value, json};

use crate::rig::Rig;

/// Makes the `nvidia` folder of a virtual environment in the rig's `venv`, and returns it.
fn wheels(rig: &Rig) -> PathBuf {
    let folder = rig.path("venv/lib/python3.12/site-packages/nvidia");
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

#[test]
fn cublas_is_found_in_a_wheel_and_in_a_release_that_knows_the_gpu() {
    for (major, file, is_used) in [
        (9, "cu13/lib/libcublas.so.13", true),
        (9, "cublas/lib/libcublas.so.12", true),
        (6, "cu13/lib/libcublas.so.13", false),
    ] {
        let rig = Rig::simulated(json!({"devices": [{"major": major}]}));
        let file = wheels(&rig).join(file);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        symlink(rig.driver_path(), file).unwrap();
        let config = json!({
            "use_cublas": true, "cublas_library": null, "python_environment": "venv"
        });
        let hosted = rig.start(config);
        hosted.gpu().check_known_answers().unwrap();
        assert_eq!(rig.calls("cublasGemmStridedBatchedEx") > 0, is_used);
    }
}

mod needs_nvidia {
    use super::*;
    use crate::rig::installed;

    /// The folder of the wheel that holds NVRTC of this major release.
    fn wheel(major: u32) -> PathBuf {
        installed(&format!("HOTBAY_TEST_NVRTC_{major}")).ancestors().nth(2).unwrap().to_owned()
    }

    /// Runs the known answers by the command, since a process keeps every library that it has opened.
    /// Returns each GPU's NVRTC, and the warning that one has none.
    fn found(rig: &Rig, mut config: Value, variable: (&str, &Path)) -> (Vec<Value>, Option<Value>) {
        config["use_nvrtc"] = json!(true);
        config.as_object_mut().unwrap().entry("nvrtc_library").or_insert(Value::Null);
        rig.configure(config);
        let mut run = rig.command("run --once --policy require-gpu");
        run.env(variable.0, variable.1);
        let (passed, events) = rig.events(run);
        assert!(passed, "{events:#?}");
        let warning = events.into_iter().find(|event| event["error"]["code"] == "no-compiler");
        let listed = Ran::of(rig.command("devices").env(variable.0, variable.1)).exits(0).json();
        let gpus = listed.as_array().unwrap().iter().filter(|device| device["plugin"] == "cuda");
        let versions = gpus.map(|gpu| gpu["details"]["nvrtc_version"].clone());
        (versions.collect(), warning.map(|event| event["error"].clone()))
    }

    #[test]
    #[ignore = "needs NVRTC 12 and 13, on a machine with no CUDA toolkit; .ci/cuda installs them"]
    fn each_gpu_gets_the_newest_nvrtc_that_serves_it() {
        let gpus = json!([{"major": 9}, {"major": 6, "minor": 1}]);
        for (driver, wanted) in [(13000, ["13.0", "12.1"]), (12040, ["12.1", "12.1"])] {
            let rig = Rig::simulated(json!({"driver_version": driver, "devices": gpus}));
            symlink(wheel(12), wheels(&rig).join("cuda_nvrtc")).unwrap();
            symlink(wheel(13), wheels(&rig).join("cu13")).unwrap();
            let wanted = (wanted.map(Value::from).to_vec(), None);
            assert_eq!(found(&rig, json!({}), ("VIRTUAL_ENV", &rig.path("venv"))), wanted);
            let named = json!({"python_environment": "venv"});
            assert_eq!(found(&rig, named, ("CUDA_HOME", &rig.path("nowhere"))), wanted);
        }
    }

    #[test]
    #[ignore = "needs NVRTC 12 and 13, on a machine with no CUDA toolkit; .ci/cuda installs them"]
    fn a_toolkit_is_searched_and_an_absence_is_explained() {
        let rig = Rig::simulated(json!({"devices": [{"major": 6, "minor": 1}]}));
        assert_eq!(found(&rig, json!({}), ("CUDA_HOME", &wheel(12))), (vec![json!("12.1")], None));
        for (home, cause) in [(rig.path("nowhere"), "not found"), (wheel(13), "capability 6.1")] {
            let (versions, warning) = found(&rig, json!({}), ("CUDA_HOME", &home));
            let has =
                |key: &str, words| warning.as_ref().unwrap()[key].as_str().unwrap().contains(words);
            assert_eq!(versions, [Value::Null]);
            assert!(has("message", cause) && has("help", "nvidia-cuda-nvrtc-cu12"), "{warning:?}");
        }
    }

    #[test]
    #[ignore = "needs NVRTC 12 and 13, on a machine with no CUDA toolkit; .ci/cuda installs them"]
    fn an_nvrtc_that_cannot_compile_costs_only_the_kernels() {
        let rig = Rig::simulated(json!({}));
        let (whole, nowhere) = (installed("HOTBAY_TEST_NVRTC_13"), rig.path("nowhere"));
        let named =
            |file: &Path| found(&rig, json!({"nvrtc_library": file}), ("CUDA_HOME", &nowhere));
        assert_eq!(named(&whole), (vec![json!("13.0")], None));

        // This copy has no libnvrtc-builtins beside it.
        let alone = wheels(&rig).join("cu13/lib/libnvrtc.so.13");
        std::fs::create_dir_all(alone.parent().unwrap()).unwrap();
        std::fs::copy(whole, &alone).unwrap();
        let (versions, warning) = named(&alone);
        assert_eq!(versions, [Value::Null]);
        assert!(warning.unwrap()["message"].as_str().unwrap().contains("libnvrtc-builtins"));

        let searched =
            found(&rig, json!({"python_environment": "venv"}), ("CUDA_HOME", &wheel(12)));
        assert_eq!(searched, (vec![json!("12.1")], None));
    }
}
