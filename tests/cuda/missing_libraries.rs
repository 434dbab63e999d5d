//! What the driver alone cannot do must not be claimed, and what we ship must suit NVIDIA's tools.

use hotbay_plugin_api::{KernelSource, Language};
use serde_json::json;

use crate::rig::{Rig, compile};

fn twice() -> KernelSource {
    KernelSource::map("out = 2 * i").output::<f32>("out")
}

#[test]
fn without_nvrtc_jit_is_not_claimed() {
    let rig = Rig::simulated(json!({}));
    let hosted = rig.start(json!({"use_nvrtc": false}));
    let can = hosted.gpu().capabilities();
    assert!(!can.jit && can.aot);
    assert_eq!(can.languages, [Language::PTX, Language::CUBIN].into());
    let error = compile(&hosted.stream(), &twice()).unwrap_err();
    assert!(error.code().as_str() == "no-compiler" && error.message().contains("`use_nvrtc`"));
}

mod needs_nvidia {
    use hotbay_plugin_api::DataType;

    use super::*;
    use crate::rig::{assemble, installed};

    #[test]
    #[ignore = "needs NVRTC, on a machine with no CUDA toolkit; .ci/cuda installs it"]
    fn nvrtc_is_sought_and_its_absence_explained() {
        let rig = Rig::simulated(json!({}));
        rig.configure(json!({"use_nvrtc": true, "nvrtc_library": null}));
        let warning = |home: &std::path::Path| {
            let mut command = rig.command("run --once");
            command.env("CUDA_HOME", home);
            let (passed, events) = rig.events(command);
            assert!(passed, "{events:#?}");
            events.into_iter().find(|event| event["error"]["code"] == "no-compiler")
        };
        let absent = warning(&rig.path("nowhere")).unwrap();
        assert!(absent["error"]["help"].as_str().unwrap().contains("nvidia-cuda-nvrtc-cu12"));
        assert_eq!(warning(installed("HOTBAY_TEST_NVRTC").ancestors().nth(2).unwrap()), None);
    }

    #[test]
    #[ignore = "needs cuBLAS's stub; .ci/cuda installs it"]
    fn nvidias_cublas_has_the_functions_that_we_call() {
        let rig = Rig::simulated(json!({}));
        let library = installed("HOTBAY_TEST_CUBLAS_STUB");
        let hosted = rig.start(json!({"use_cublas": true, "cublas_library": library}));
        // The stub does not start, so the built-in kernel answers.
        hosted.gpu().check_known_answers().unwrap();
        assert_eq!(hosted.metrics()["cublas_calls"], 0.0);
    }

    #[test]
    #[ignore = "needs ptxas; .ci/cuda installs it"]
    fn the_shipped_ptx_assembles() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../plugins/cuda-backend/src/ops/ptx");
        for data_type in DataType::ALL {
            let ptx = std::fs::read_to_string(format!("{folder}/{data_type}.ptx")).unwrap();
            for arch in [75, 90] {
                assert!(assemble(&ptx, arch).starts_with(b"\x7fELF"));
            }
        }
    }

    /// The simulated driver runs no PTX that calls a function, as some of these do.
    #[test]
    #[ignore = "needs NVRTC and ptxas; .ci/cuda installs them"]
    fn every_math_function_compiles_and_assembles_for_every_type() {
        let one = "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 \
                   fabs floor log log10 log1p log2 rint round sin sinh sqrt tan tanh trunc";
        let calls = (one.split(' ').map(|name| format!("{name}(x) + {name}f(x)")))
            .chain(
                "atan2 copysign fmax fmin fmod hypot pow".split(' ').map(|f| format!("{f}(x, 3)")),
            )
            .chain(["fma(x, x, 1) + isnan(x) + isinf(x) + isfinite(x)".to_owned()]);
        let body = format!("out = {}", calls.collect::<Vec<_>>().join(" + "));
        let rig = Rig::simulated(json!({}));
        let hosted = rig.start(json!({"use_nvrtc": true, "cache_dir": "kernels"}));
        let cache = rig.path("kernels/cuda");
        rig.script(json!({"fail": [{"function": "cuModuleLoadDataEx", "code": 801}]}));
        for data_type in [DataType::F16, DataType::F64, DataType::U8] {
            std::fs::remove_dir_all(&cache).unwrap();
            let source =
                KernelSource::map(&body).param("x", data_type, hotbay_plugin_api::Role::Input);
            let error = compile(&hosted.stream(), &source.output::<f64>("out")).unwrap_err();
            assert!(error.message().contains("error 801"), "{error}");
            // An entry is the kernel's name, a NUL, the PTX and 32 bytes of checksum.
            let entry =
                std::fs::read(cache.read_dir().unwrap().next().unwrap().unwrap().path()).unwrap();
            let (_, ptx) =
                std::str::from_utf8(&entry[..entry.len() - 32]).unwrap().split_once('\0').unwrap();
            assert!(assemble(ptx, 90).starts_with(b"\x7fELF"));
        }
    }
}
