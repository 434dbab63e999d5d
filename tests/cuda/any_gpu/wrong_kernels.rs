//! Kernels that the program supplies must compute rightly, or be refused with a reason.

use hotbay::{Code, Grid, args};
use hotbay_plugin_api::{KernelSource, Language};
use serde_json::json;

use crate::rig::{REVERSE, Rig, compile, reverse};

#[test]
fn ptx_needs_only_the_driver_and_gets_all_the_shared_memory() {
    let rig = Rig::any();
    let hosted = rig.start(json!({}));
    let stream = hosted.stream();
    assert!(!hosted.gpu().capabilities().jit);
    let kernel = compile(&stream, &reverse(Language::PTX, REVERSE)).unwrap();
    let most = hosted.gpu().facts().details["max_shared_memory_per_block"].as_u64().unwrap() as u32;
    let mut data = stream.upload(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]).unwrap();
    let mut launch = |blocks, threads, shared: u32| {
        let grid = Grid::new(blocks, threads).shared_bytes(shared as usize);
        stream.launch(&kernel, grid, args![data.slice_mut(1..).unwrap(), 10.0_f32, most - 12])
    };
    for (refused, why) in [
        (launch([2, 1, 1], [3, 1, 1], most + 1), "shared memory"),
        (launch([1, 70_000, 1], [3, 1, 1], most), "the grid"),
        (launch([1, 1, 1], [1, 1, 65], most), "the block"),
        (launch([1, 1, 1], [64, 64, 1], most), "4096 threads"),
    ] {
        let error = refused.unwrap_err();
        assert!(
            *error.code() == Code::INVALID_ARGUMENT && error.message().contains(why),
            "{error}"
        );
    }
    launch([2, 1, 1], [3, 1, 1], most).unwrap();
    assert_eq!(stream.download(&data).unwrap(), [1.0, 40.0, 30.0, 20.0, 70.0, 60.0, 50.0]);
}

#[test]
fn code_that_does_not_load_is_the_callers_mistake() {
    let rig = Rig::any();
    let hosted = rig.start(json!({}));
    let stream = hosted.stream();
    let absent = KernelSource::native(Language::PTX, "forward", REVERSE);
    for (source, code, words) in [
        (reverse(Language::PTX, REVERSE.replace("not.b32", "knot.b32")), "compile-error", "knot"),
        (absent, "compile-error", "`forward`"),
        (reverse(Language::PTX, [0xff, 0xfe]), "compile-error", "UTF-8"),
        (reverse(Language::CUBIN, REVERSE), "compile-error", "not a whole cubin"),
        (reverse(Language::OPENCL_C, "kernel void reverse() {}"), "unsupported", "opencl-c"),
    ] {
        let error = compile(&stream, &source).unwrap_err();
        assert!(error.code().as_str() == code && error.message().contains(words), "{error:?}");
    }
    hosted.gpu().check_known_answers().unwrap();
}

mod needs_nvidia {
    use hotbay::Stream;
    use hotbay_plugin_api::{Reduction, bf16, f16};

    use super::*;
    use crate::rig::assemble;

    fn wave(len: usize) -> Vec<f32> {
        (0..len).map(|index| (index as f32 * 0.37).sin() * 3.0).collect()
    }

    fn assert_close(got: &[f32], wanted: &[f32], what: &str) {
        assert_eq!(got.len(), wanted.len());
        for (index, (got, wanted)) in got.iter().zip(wanted).enumerate() {
            let near = got == wanted || (got - wanted).abs() <= 1e-5 * wanted.abs().max(1e-2);
            assert!(near, "{what} gave {got} at {index}, not {wanted}");
        }
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn the_language_is_the_manuals_and_cudas_own_words_still_compile() {
        let rig = Rig::any();
        let hosted = rig.start(json!({"use_nvrtc": true}));
        hotbay_test_support::assert_portable_language(&hosted.stream());
        let body =
            "const bool is = true and x > 0; const float2 both = make_float2(x, threadIdx.x);
                    out = is ? static_cast<int>(max(both.x, 1.0f)) : [](f32 y) { return -y; }(x)";
        let source = KernelSource::map(body).input::<f32>("x").output::<f32>("out");
        compile(&hosted.stream(), &source).unwrap();
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn portable_maps_agree_with_the_cpu() {
        let rig = Rig::any();
        let hosted = rig.start(json!({"use_nvrtc": true}));
        let (rows, cols) = (9, 61);
        for body in [
            "out = a * x + tanh(x) + 9",
            "out = at(half, (i * 7) % half_len) + whole[col % whole_len] + 1000 * row",
            // C++ would find these calls ambiguous.
            "out = fmax(x, 0) + sqrt(i) + pow(fabs(x), 2) + fma(x, 2, 7) + isnan(x)",
            "out = exp(x) + erf(x) + log1p(x * x) + sin(x) + cos(x) + floor(x) + 9",
            "for (int n = 0; n <= row; n++) out += x * x",
        ] {
            let source = (KernelSource::map(body).scalar::<f16>("a").input::<f32>("x"))
                .table::<bf16>("half")
                .table::<i8>("whole")
                .in_out::<u16>("count")
                .output::<f32>("out");
            let run = |stream: Stream| {
                let x = stream.upload(&wave(rows * cols)).unwrap();
                let half = stream.upload(&[1.5, 20.0, 300.0].map(bf16::from_f32)).unwrap();
                let whole = stream.upload(&[-1_i8, 9]).unwrap();
                let mut count = stream.upload(&vec![7_u16; rows * cols]).unwrap();
                let mut out = stream.alloc::<f32>(rows * cols).unwrap();
                let args = args![f16::from_f32(0.5), &x, &half, &whole, &mut count, &mut out];
                stream.run(&compile(&stream, &source).unwrap(), (rows, cols), args).unwrap();
                assert_eq!(stream.download(&count).unwrap(), vec![7; rows * cols]);
                stream.download(&out).unwrap()
            };
            assert_close(&run(hosted.stream()), &run(hosted.stream_on("cpu:0")), body);
        }
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn portable_reductions_agree_with_the_cpu() {
        let rig = Rig::any();
        let hosted = rig.start(json!({"use_nvrtc": true}));
        for (reduction, body) in [
            (Reduction::Sum, "out = x * x + row"),
            (Reduction::Product, "out = col % 1000 == 2 ? x : 1"),
            (Reduction::Min, "out = x + 5 + (i % 3)"),
            (Reduction::Max, "out = x - 5"),
        ] {
            let source =
                KernelSource::reduce(reduction, body).input::<f32>("x").output::<f32>("out");
            let run = |stream: Stream| {
                let kernel = compile(&stream, &source).unwrap();
                [(3, 0), (70, 5), (2, 9001)].map(|(rows, cols)| {
                    let x = stream.upload(&wave(rows * cols)).unwrap();
                    let mut out = stream.alloc::<f32>(rows).unwrap();
                    stream.run(&kernel, (rows, cols), args![&x, &mut out]).unwrap();
                    stream.download(&out).unwrap()
                })
            };
            let (got, wanted) = (run(hosted.stream()), run(hosted.stream_on("cpu:0")));
            assert_close(&got.concat(), &wanted.concat(), body);
        }
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn cuda_c_has_templates_shuffles_and_atomics() {
        let code = "
            namespace nn { template <class T>
            __global__ void softmax(const T *x, T *out, int *rows) {
                const int i = blockIdx.y * 32 + threadIdx.x;
                T top = x[i];
                for (int by = 16; by; by /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, by));
                T own = expf(x[i] - top), total = own;
                for (int by = 16; by; by /= 2) total += __shfl_down_sync(~0u, total, by);
                out[i] = own / __shfl_sync(~0u, total, 0);
                if (threadIdx.x == 0) atomicAdd(rows, 1);
            } }";
        let source = KernelSource::native(Language::CUDA_C, "nn::softmax<float>", code);
        let source = source.table::<f32>("x").output::<f32>("out").in_out::<i32>("rows");
        let rig = Rig::any();
        let hosted = rig.start(json!({"use_nvrtc": true}));
        let (stream, values) = (hosted.stream(), wave(5 * 32));
        let (x, mut out) = (stream.upload(&values).unwrap(), stream.alloc::<f32>(160).unwrap());
        let mut rows = stream.alloc_zeroed::<i32>(1).unwrap();
        let (kernel, grid) = (compile(&stream, &source).unwrap(), Grid::new([1, 5, 1], [32, 1, 1]));
        stream.launch(&kernel, grid, args![&x, &mut out, &mut rows]).unwrap();
        let softmax = |row: &[f32]| {
            let total: f32 = row.iter().map(|x| x.exp()).sum();
            row.iter().map(|x| x.exp() / total).collect::<Vec<_>>()
        };
        let wanted: Vec<_> = values.chunks(32).flat_map(softmax).collect();
        assert_close(&stream.download(&out).unwrap(), &wanted, "softmax");
        assert_eq!(stream.download(&rows).unwrap(), [5]);
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn a_compile_error_carries_the_log_with_the_bodys_own_line() {
        let rig = Rig::any();
        let hosted = rig.start(json!({"use_nvrtc": true}));
        let source = KernelSource::map("out = 1;\nout += missing").output::<f32>("out");
        let error = compile(&hosted.stream(), &source).unwrap_err();
        assert_eq!(*error.code(), Code::COMPILE_ERROR);
        assert!(error.message().contains("kernel(2): error: identifier \"missing\""), "{error}");
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn a_swap_rebuilds_kernels_from_the_cache() {
        let rig = Rig::any();
        let mut hosted = rig.start(json!({"use_nvrtc": true, "cache_dir": "kernels"}));
        let stream = hosted.stream();
        let kernel =
            compile(&stream, &KernelSource::map("out = 3 * i").output::<i64>("out")).unwrap();
        assert_eq!(hosted.metrics()["kernels_compiled"], 1.0);
        hosted.swap();
        let mut out = stream.alloc::<i64>(3).unwrap();
        stream.run(&kernel, 3, args![&mut out]).unwrap();
        assert_eq!(stream.download(&out).unwrap(), [0, 3, 6]);
        let metrics = hosted.metrics();
        assert!(
            metrics["kernels_compiled"] == 0.0 && metrics["kernels_from_cache"] >= 1.0,
            "{metrics:?}"
        );
        assert!(rig.path("kernels/cuda").read_dir().unwrap().count() >= 1);
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn a_recent_portable_kernel_is_not_loaded_again() {
        let rig = Rig::any();
        let hosted = rig.start(json!({"use_nvrtc": true}));
        let stream = hosted.stream();
        let mut out = stream.alloc::<i32>(1).unwrap();
        for value in [5, 6, 5, 6] {
            let source = KernelSource::map(format!("out = {value}")).output::<i32>("out");
            stream.run(&compile(&stream, &source).unwrap(), 1, args![&mut out]).unwrap();
            assert_eq!(stream.download(&out).unwrap(), [value]);
        }
        let metrics = hosted.metrics();
        assert_eq!([metrics["kernels_compiled"], metrics["kernels_from_cache"]], [2.0, 0.0]);
    }

    #[test]
    #[ignore = "needs ptxas; .ci/cuda installs it"]
    fn a_cubin_loads_only_whole_and_for_its_own_hardware() {
        let rig = Rig::any();
        let hosted = rig.start(json!({}));
        let (stream, own) = (hosted.stream(), hosted.gpu().facts().compute_capability.unwrap());
        let cubin = assemble(REVERSE, 10 * own.major + own.minor);
        let foreign = assemble(REVERSE, if own.major == 7 { 80 } else { 75 });
        let cuts = [0, 4, 63, cubin.len() / 2, cubin.len() - 1].map(|len| &cubin[..len]);
        for bad in cuts.into_iter().chain([&foreign[..]]) {
            let error = compile(&stream, &reverse(Language::CUBIN, bad)).unwrap_err();
            assert_eq!(*error.code(), Code::COMPILE_ERROR, "{error}");
        }
        let kernel = compile(&stream, &reverse(Language::CUBIN, cubin)).unwrap();
        let mut data = stream.upload(&[1.0_f32, 2.0]).unwrap();
        let grid = Grid::new([1, 1, 1], [2, 1, 1]).shared_bytes(8);
        let launched = stream.launch(&kernel, grid, args![&mut data, 3.0_f32, 0_u32]);
        if rig.is_real() {
            launched.unwrap();
            assert_eq!(stream.download(&data).unwrap(), [6.0, 3.0]);
        } else {
            // The simulated driver runs no machine code, and says so.
            assert!(launched.unwrap_err().message().contains("cuLaunchKernel gave CUDA error 801"));
        }
    }
}
