//! OpenCL C runs as written, and a caller's mistake never reaches the driver as a fault.

use hotbay::{Code, Error, Grid, Health, KernelSource, Language, args};
use hotbay_test_support::stream_on;
use serde_json::json;

use crate::{compile, host, site_with};

const CODE: &str = "
    __kernel void reverse(__global float *x, float scale, __global uint *count,
                          __local float *row) {
        const size_t own = get_local_id(0), len = get_local_size(0);
        row[own] = x[get_global_id(0)];
        barrier(CLK_LOCAL_MEM_FENCE);
        x[get_global_id(0)] = scale * row[len - 1 - own];
        atomic_inc(count);
    }
    __kernel __attribute__((reqd_work_group_size(2, 1, 1))) void place(__global uint *out) {
        const size_t x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
        out[(z * 3 + y) * 4 + x] = BASE + 100 * z + 10 * y + x;
    }";

fn named(entry: &str) -> KernelSource {
    KernelSource::native(Language::OPENCL_C, entry, CODE)
}

fn reverse() -> KernelSource {
    named("reverse").in_out::<f32>("x").scalar::<f32>("scale").in_out::<u32>("count")
}

#[track_caller]
fn assert_refused(error: Error, code: Code, words: &str) {
    assert!(*error.code() == code && error.message().contains(words), "{error:?}");
    assert!(!error.help().is_empty());
}

#[test]
#[ignore = "needs PoCL"]
fn kernels_get_their_grid_their_ranges_and_their_local_memory_or_a_reason() {
    let site = site_with(json!({ "build_options": "-DBASE=7000" }));
    let (host, _) = host(&site);
    let stream = stream_on(&host, "opencl:0");
    let kernel = compile(&stream, &reverse()).unwrap();
    let mut expected: Vec<_> = (0..1040).map(|value| value as f32).collect();
    let mut x = stream.upload(&expected).unwrap();
    let mut count = stream.alloc_zeroed::<u32>(1).unwrap();
    let grid = Grid::new([2, 1, 1], [4, 1, 1]).shared_bytes(16);
    let mut launch = |grid, start| {
        let range = x.slice_mut(start..start + 8).unwrap();
        stream.launch(&kernel, grid, args![range, -1.0_f32, &mut count])
    };
    for start in [0, 1024] {
        launch(grid, start).unwrap();
        expected[start..start + 8].chunks_mut(4).for_each(<[_]>::reverse);
        expected[start..start + 8].iter_mut().for_each(|value| *value = -*value);
    }
    for (grid, start, words) in [
        (grid, 1, "starts 4 bytes into its buffer"),
        (grid.shared_bytes(1 << 30), 0, "dynamic shared memory"),
        (Grid::new([1; 3], [1 << 20, 1, 1]), 0, "this device allows"),
        (Grid::new([1; 3], [1024, 1024, 1]), 0, "this kernel allows"),
    ] {
        assert_refused(launch(grid, start).unwrap_err(), Code::INVALID_ARGUMENT, words);
    }
    assert_eq!(stream.download(&x).unwrap(), expected);
    assert_eq!(stream.download(&count).unwrap(), [16]);

    let place = compile(&stream, &named("place").output::<u32>("out")).unwrap();
    let mut out = stream.alloc::<u32>(24).unwrap();
    let grid = Grid::new([2, 3, 2], [2, 1, 1]);
    stream.launch(&place, grid, args![&mut out]).unwrap();
    let places = (0..24).map(|index| 7000 + index / 12 * 100 + index / 4 % 3 * 10 + index % 4);
    assert_eq!(stream.download(&out).unwrap(), places.collect::<Vec<_>>());
    for (grid, words) in
        [(Grid::new([1; 3], [1; 3]), "requires"), (grid.shared_bytes(4), "allows 0")]
    {
        let error = stream.launch(&place, grid, args![&mut out]).unwrap_err();
        assert_refused(error, Code::INVALID_ARGUMENT, words);
    }
    let wide = named("reverse").in_out::<f32>("x").scalar::<f64>("scale").in_out::<u32>("count");
    let wide = compile(&stream, &wide).unwrap();
    let error = stream.launch(&wide, Grid::new([1; 3], [1; 3]), args![&mut x, 1.0_f64, &mut count]);
    assert_refused(error.unwrap_err(), Code::INVALID_ARGUMENT, "does not have 8 bytes");

    let text = |code: &[u8]| KernelSource::native(Language::OPENCL_C, "k", code);
    for (source, words) in [
        (named("absent"), "no kernel called `absent`"),
        (named("place"), "the code has 1 parameters, and the signature 0"),
        (named("place").scalar::<u64>("out"), "takes a buffer for the parameter `out`"),
        (reverse().output::<f32>("row"), "takes local memory"),
        (text(b"__kernel void k() { nonsense; }"), "nonsense"),
        (text(b"\xff"), "not UTF-8"),
        (text(b"a\0b"), "NUL"),
    ] {
        assert_refused(compile(&stream, &source).unwrap_err(), Code::COMPILE_ERROR, words);
    }
    assert_eq!(stream.context().accelerator().health().status, Health::Healthy);
}

#[test]
#[ignore = "needs PoCL"]
fn the_manuals_kernel_reverses_each_block() {
    let code = hotbay_test_support::snippets("docs/opencl.md", "c").remove(0);
    let site = site_with(json!({}));
    let (host, _events) = host(&site);
    let stream = stream_on(&host, "opencl:0");
    let source = KernelSource::native(Language::OPENCL_C, "reverse", code).in_out::<f32>("x");
    let mut x = stream.upload(&(0..128).map(|n| n as f32).collect::<Vec<_>>()).unwrap();
    let grid = Grid::new([2, 1, 1], [64, 1, 1]).shared_bytes(64 * 4);
    stream.launch(&compile(&stream, &source).unwrap(), grid, args![&mut x]).unwrap();
    let expected: Vec<_> = (0..128).map(|n| (n ^ 63) as f32).collect();
    assert_eq!(stream.download(&x).unwrap(), expected);
}
