//! CUDA C must find NVIDIA's headers and the usual standard ones, and take the operator's options.

mod needs_nvidia {
    use hotbay::{Grid, KernelSource, Language, Stream, args};
    use hotbay_plugin_api::f16;
    use serde_json::json;

    use crate::rig::{Rig, compile};

    /// Runs one thread of a kernel that has this preamble and stores `value`.
    fn evaluate(stream: &Stream, preamble: &str, value: &str) -> hotbay::Result<i32> {
        let code = format!("{preamble}\n__global__ void one(int *out) {{ *out = {value}; }}");
        let source = KernelSource::native(Language::CUDA_C, "one", code).output::<i32>("out");
        let (kernel, mut out) = (compile(stream, &source)?, stream.alloc::<i32>(1)?);
        stream.launch(&kernel, Grid::new([1; 3], [1; 3]), args![&mut out])?;
        Ok(stream.download(&out)?[0])
    }

    #[test]
    #[ignore = "needs NVRTC and its headers; .ci/cuda installs them"]
    fn half_types_and_sized_integers_are_included() {
        let code = "
            #include <cstddef>
            #include <cstdint>
            #include <stdint.h>
            #include <cuda_bf16.h>
            #include <cuda_fp16.h>
            __global__ void widen(const __half *x, std::uint32_t *out) {
                const std::size_t i = threadIdx.x;
                out[i] = UINT32_MAX - (uint8_t)__half2float(x[i]);
            }";
        let source = KernelSource::native(Language::CUDA_C, "widen", code);
        let rig = Rig::any();
        let hosted = rig.start(json!({"use_nvrtc": true}));
        let stream = hosted.stream();
        let kernel = compile(&stream, &source.table::<f16>("x").output::<u32>("out")).unwrap();
        let x = stream.upload(&[2.0, 7.5].map(f16::from_f32)).unwrap();
        let mut out = stream.alloc::<u32>(2).unwrap();
        stream.launch(&kernel, Grid::new([1; 3], [2, 1, 1]), args![&x, &mut out]).unwrap();
        assert_eq!(stream.download(&out).unwrap(), [u32::MAX - 2, u32::MAX - 7]);
    }

    /// The simulated driver has no tensor cores, so there the kernel is only compiled and loaded.
    #[test]
    #[ignore = "needs NVRTC and its headers; .ci/cuda installs them"]
    fn tensor_cores_are_reached_through_mma_h() {
        let code = "
            #include <mma.h>
            using namespace nvcuda::wmma;
            __global__ void square(const half *x, float *out) {
                fragment<matrix_a, 16, 16, 16, half, row_major> a;
                fragment<matrix_b, 16, 16, 16, half, row_major> b;
                fragment<accumulator, 16, 16, 16, float> c;
                load_matrix_sync(a, x, 16);
                load_matrix_sync(b, x, 16);
                fill_fragment(c, 0);
                mma_sync(c, a, b, c);
                store_matrix_sync(out, c, 16, mem_row_major);
            }";
        let source = KernelSource::native(Language::CUDA_C, "square", code);
        let rig = Rig::any();
        let hosted = rig.start(json!({"use_nvrtc": true}));
        let stream = hosted.stream();
        let kernel = compile(&stream, &source.table::<f16>("x").output::<f32>("out")).unwrap();
        if rig.is_real() {
            let x = stream.upload(&[f16::from_f32(3.0); 256]).unwrap();
            let mut out = stream.alloc::<f32>(256).unwrap();
            stream.launch(&kernel, Grid::new([1; 3], [32, 1, 1]), args![&x, &mut out]).unwrap();
            assert_eq!(stream.download(&out).unwrap(), [144.0; 256]);
        }
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn options_reach_cuda_c_and_a_changed_header_is_not_served_from_the_cache() {
        let rig = Rig::any();
        let options =
            [format!("-I{}", rig.path("").display()), "-DTENS=40".into(), "-std=c++14".into()];
        let hosted = rig.start(json!({"use_nvrtc": true, "nvrtc_options": options}));
        let stream = hosted.stream();
        for units in [1, 2] {
            std::fs::write(rig.path("units.h"), format!("#define UNITS {units}\n")).unwrap();
            assert_eq!(evaluate(&stream, "#include <units.h>", "TENS + UNITS"), Ok(40 + units));
        }
        assert_eq!(evaluate(&stream, "", "__cplusplus"), Ok(201_402));
        let portable = KernelSource::map("out = TENS").output::<i32>("out");
        assert!(compile(&stream, &portable).unwrap_err().message().contains("TENS"));
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn an_option_opens_the_instructions_of_one_architecture() {
        let rig = Rig::simulated(json!({}));
        let needs_90a = "#ifndef __CUDA_ARCH_FEAT_SM90_ALL\n#error not sm_90a\n#endif";
        for (options, works) in [(&[][..], false), (&["-arch=sm_90a"], true)] {
            let hosted = rig.start(json!({"use_nvrtc": true, "nvrtc_options": options}));
            assert_eq!(evaluate(&hosted.stream(), needs_90a, "5").is_ok(), works);
        }
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn an_option_that_nvrtc_refuses_is_a_bad_config() {
        let rig = Rig::any();
        rig.configure(json!({"use_nvrtc": true, "nvrtc_options": ["--faster"]}));
        let output = rig.command("run --once").output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(2), "{said}");
        assert!(said.contains("`nvrtc_options`") && said.contains("--faster"), "{said}");
    }
}
