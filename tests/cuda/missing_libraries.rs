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
    use crate::rig::{assemble, installed, shipped_ptx};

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
        for data_type in DataType::ALL {
            let ptx = shipped_ptx(data_type.name());
            for arch in [75, 90] {
                assert!(assemble(&ptx, arch).starts_with(b"\x7fELF"));
            }
        }
    }

    /// The simulated driver runs no PTX that calls a function, as some of these do.
    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn every_math_function_compiles_to_machine_code_for_every_type() {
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
        // The trial has cached kernels of its own.
        std::fs::remove_dir_all(rig.path("kernels/cuda")).unwrap();
        for data_type in [DataType::F16, DataType::F64, DataType::U8] {
            let source =
                KernelSource::map(&body).param("x", data_type, hotbay_plugin_api::Role::Input);
            compile(&hosted.stream(), &source.output::<f64>("out")).unwrap();
        }
        let kernels = rig.cached_kernels("kernels");
        assert!(kernels.len() == 3 && kernels.iter().all(|code| code.starts_with(b"\x7fELF")));
    }
}
