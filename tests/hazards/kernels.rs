//! Portable kernels on the CPU plugin, and its compiler, cache and settings.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hotbay::{Code, Element, KernelSource, Language, Reduction, Stream, args, bf16, f16};
use hotbay_test_support::{Ran, Site, block_on, is_isolated_run};
use serde_json::{Value, json};

use crate::bad_arrays::{npy, read_npy};
use crate::{Rig, compile};

fn map<T: Element, O: Element>(stream: &Stream, body: &str, values: &[T]) -> Vec<O> {
    let kernel = compile(stream, &KernelSource::map(body).input::<T>("x").output::<O>("out"));
    let mut out = stream.alloc::<O>(values.len()).unwrap();
    stream.run(&kernel, values.len(), args![&stream.upload(values).unwrap(), &mut out]).unwrap();
    stream.download(&out).unwrap()
}

fn reduce<T: Element>(stream: &Stream, how: Reduction, rows: usize, values: &[T]) -> Vec<T> {
    let kernel =
        compile(stream, &KernelSource::reduce(how, "out = x").input::<T>("x").output::<T>("out"));
    let mut out = stream.alloc::<T>(rows).unwrap();
    stream
        .run(&kernel, (rows, values.len() / rows), args![&stream.upload(values).unwrap(), &mut out])
        .unwrap();
    stream.download(&out).unwrap()
}

#[test]
fn math_is_accurate_and_keeps_nan() {
    let rig = Rig::cpu();
    let mut values: Vec<f32> = (0..50_001).map(|n| n as f32 / 2500.0 - 10.0).collect();
    values[777] = f32::NAN;
    let got: Vec<f32> = map(&rig.stream, "out = 2 * x + tanh(x) + sqrt(exp(x)) // done", &values);
    for (&x, got) in values.iter().zip(got) {
        let (x, got) = (f64::from(x), f64::from(got));
        let exact = 2.0 * x + x.tanh() + x.exp().sqrt();
        assert!(
            (got - exact).abs() <= 1e-6 * (1.0 + exact.abs()) || (got.is_nan() && x.is_nan()),
            "{x}: {got}"
        );
    }
}

#[test]
fn half_types_convert_exactly_as_the_half_crate_does() {
    let rig = Rig::cpu();
    macro_rules! check {
        ($half:ty) => {
            let every: Vec<_> = (0..=u16::MAX).map(<$half>::from_bits).collect();
            let widened: Vec<f32> = map(&rig.stream, "out = x", &every);
            assert!(
                every
                    .iter()
                    .zip(&widened)
                    .all(|(half, got)| half.to_f32().to_bits() == got.to_bits()
                        || half.is_nan() && got.is_nan())
            );
            // Each midpoint between neighbours, and the floats on either side of it.
            let middles = widened.windows(2).map(|pair| (pair[0] / 2.0 + pair[1] / 2.0).to_bits());
            let floats: Vec<_> = middles
                .flat_map(|bits| [bits.wrapping_sub(1), bits, bits.wrapping_add(1)])
                .map(f32::from_bits)
                .chain([65519.9, 65520.0, f32::MAX])
                .collect();
            for (&float, got) in
                floats.iter().zip(map::<f32, $half>(&rig.stream, "out = x", &floats))
            {
                assert!(
                    <$half>::from_f32(float).to_bits() == got.to_bits()
                        || float.is_nan() && got.is_nan(),
                    "{float:e}"
                );
            }
        };
    }
    check!(f16);
    check!(bf16);
}

#[test]
fn a_map_sees_its_place_and_gathers_from_tables() {
    let rig = Rig::cpu();
    let source = KernelSource::map("out = at(rows, ids[row] * (rows_len / 4) + col); place = i")
        .table::<u8>("ids")
        .table::<f16>("rows")
        .output::<f32>("out")
        .output::<i64>("place");
    // SAFETY: every id is below 4, and the extent has a quarter of `rows` as its columns.
    let kernel = block_on(unsafe { rig.stream.context().compile_async(&source) }).unwrap();
    let (ids, cols) = ((0..3001).map(|n| (n * n % 4) as u8).collect::<Vec<_>>(), 13);
    let table: Vec<_> = (0..4 * cols).map(|n| f16::from(n as u8)).collect();
    let (mut out, mut place) = (
        rig.stream.alloc::<f32>(3001 * cols).unwrap(),
        rig.stream.alloc::<i64>(3001 * cols).unwrap(),
    );
    let (on_device, table) = (rig.stream.upload(&ids).unwrap(), rig.stream.upload(&table).unwrap());
    rig.stream.run(&kernel, (3001, cols), args![&on_device, &table, &mut out, &mut place]).unwrap();
    let expected =
        ids.iter().flat_map(|&id| (0..cols).map(move |col| (id as usize * cols + col) as f32));
    assert!(rig.stream.download(&out).unwrap().into_iter().eq(expected));
    assert!(rig.stream.download(&place).unwrap().into_iter().eq(0..3001 * cols as i64));
}

#[test]
fn reductions_cover_rows_of_any_length() {
    let rig = Rig::cpu();
    let stream = &rig.stream;
    for (rows, cols) in [(1, 1), (7, 31), (3, 1025), (2, 140_001)] {
        let values: Vec<i64> = (0..rows * cols).map(|n| (n as i64 * 7919) % 1001 - 700).collect();
        let expected = |fold: fn(&[i64]) -> i64| values.chunks(cols).map(fold).collect::<Vec<_>>();
        assert_eq!(reduce(stream, Reduction::Sum, rows, &values), expected(|row| row.iter().sum()));
        assert_eq!(
            reduce(stream, Reduction::Min, rows, &values),
            expected(|row| *row.iter().min().unwrap())
        );
        assert_eq!(
            reduce(stream, Reduction::Max, rows, &values),
            expected(|row| *row.iter().max().unwrap())
        );
    }
    assert_eq!(reduce(stream, Reduction::Product, 2, &[2.0, 3.0, -4.0, 0.5]), [6.0, -2.0]);
    assert_eq!(
        (
            reduce::<i8>(stream, Reduction::Max, 2, &[]),
            reduce::<u16>(stream, Reduction::Min, 1, &[])
        ),
        (vec![-128; 2], vec![u16::MAX])
    );
    assert!(reduce(stream, Reduction::Max, 1, &[1.0, f32::NAN, 2.0])[0].is_nan());
    let long = reduce(stream, Reduction::Sum, 1, &vec![0.1_f32; 1 << 23])[0];
    assert!((f64::from(long) / (f64::from(0.1_f32) * f64::from(1 << 23)) - 1.0).abs() < 1e-6);
}

#[test]
fn the_language_is_the_manuals() {
    hotbay_test_support::assert_portable_language(&Rig::cpu().stream);
}

#[test]
fn a_body_may_bring_its_own_functions_and_macros_even_of_the_listed_names() {
    let rig = Rig::cpu();
    for body in [
        "#define max(a, b) (a + b)\nout = max(x, 3)",
        "extern f64 remainder(f64, f64); out = remainder(x, 9) + _Generic(x, f32: 3, f64: 0)",
        "typeof(x) __attribute__((noinline)) sum(typeof(x) a) { return a + 3; } out = sum(x)",
        "#define MAKE(name) f32 name(f32 a) { return a + 3; }\nMAKE(more) out = more(x)",
        "#define TWICE(n) for (int n = 0; n < 2; n++)\nTWICE(n) { out = 5; return; } out = 0",
        "extern int abs(int); extern float fabsf(float); out = abs(-3) + fabsf(x)",
        "float min(float a, float b) { if (a > 0) return a + b; return 0; } out = min(x, 3)",
    ] {
        assert_eq!(map::<f32, f32>(&rig.stream, body, &[2.0]), [5.0], "{body}");
    }
}

#[test]
fn an_error_quotes_the_compiler_and_the_body() {
    let rig = Rig::cpu();
    let source = KernelSource::map("out = 1;\nout = tnah(out)").output::<f32>("out");
    // SAFETY: it does not compile.
    let error = unsafe { rig.stream.context().compile(&source) }.unwrap_err();
    assert_eq!(*error.code(), Code::COMPILE_ERROR);
    assert!(error.message().contains("kernel:2:") && error.message().contains("tnah"), "{error}");
    // SAFETY: the device has no such language.
    let error =
        unsafe { rig.stream.context().compile(&KernelSource::native(Language::PTX, "k", "")) }
            .unwrap_err();
    assert_eq!(*error.code(), Code::UNSUPPORTED);
}

fn with_settings(config: Value) -> Site {
    let site = Site::with_cpu();
    site.configure(json!({ "plugins": { "cpu": { "config": config } } }));
    fs::write(site.path("x.npy"), npy("<f4", &[2], &[1.0_f32, 2.0])).unwrap();
    site
}

const DOUBLE: [&str; 7] =
    ["compute", "map", "out = 2 * x", "x=x.npy", "-o", "out.npy", "--no-builtin"];

#[test]
fn with_no_working_compiler_ops_work_and_jit_is_not_claimed() {
    for compiler in [json!("no-such-cc"), json!("false"), Value::Null] {
        let site = with_settings(json!({ "compiler": compiler }));
        let can = site.run(&["devices", "--json"]).exits(0).json()[0]["capabilities"].clone();
        assert_eq!((&can["jit"], &can["languages"]), (&json!(false), &json!([])));
        site.run(&["compute", "sum", "x.npy", "-o", "out.npy"]).exits(0);
        assert_eq!(read_npy::<f32>(&site.path("out.npy")).1, [3.0]);
        assert!(site.run(&DOUBLE).exits(1).stderr.contains("install gcc"));
    }
}

#[test]
fn the_cache_is_private_used_and_not_believed_when_damaged() {
    let site = with_settings(json!({ "cache_dir": "mine" }));
    let compiled = || {
        let events = site.run(&["run", "--once", "--json"]).exits(0).events();
        events
            .iter()
            .find_map(|event| event["metrics"]["backend"]["kernels_compiled"].as_f64())
            .unwrap()
    };
    compiled();
    assert_eq!(compiled(), 0.0);
    let cache = site.path("mine/cpu-kernels");
    assert_eq!(fs::metadata(&cache).unwrap().permissions().mode() & 0o777, 0o700);
    for entry in fs::read_dir(&cache).unwrap() {
        fs::File::options().write(true).open(entry.unwrap().path()).unwrap().set_len(5000).unwrap();
    }
    assert_eq!(compiled(), 3.0);
    fs::remove_dir_all(&cache).unwrap();
    Ran::of(site.command(&DOUBLE).env("TMPDIR", "/proc/nothing")).exits(0);
    // Nor does a cache that cannot be had stand in the way.
    with_settings(json!({ "cache_dir": "x.npy/below-a-file" })).run(&DOUBLE).exits(0);
}

#[test]
fn the_memory_settings_take_effect_live() {
    let site =
        with_settings(json!({ "threads": 1, "memory_limit_bytes": 3 << 20, "compiler": null }));
    let mut rig = Rig::start(site, "cpu:0");
    let figure = |rig: &Rig, name: &str| {
        rig.host.accelerators().refresh().unwrap();
        let figure = rig.host.status().plugins[0].metrics.backend[name];
        // The host keeps even the health check's small buffers for a worker.
        let has_small_ones = is_isolated_run() && name == "memory_pooled_bytes";
        if has_small_ones { figure - figure % f64::from(1 << 20) } else { figure }
    };
    let mut first = rig.stream.alloc::<u8>(2 << 20).unwrap();
    assert_eq!(*rig.stream.alloc::<u8>(2 << 20).unwrap_err().code(), Code::OUT_OF_MEMORY);
    rig.stream.fill(&mut first, 9).unwrap();
    // It is dropped with work queued, and the next allocation waits for it.
    drop(first);
    let second = rig.stream.alloc_zeroed::<u8>(2 << 20).unwrap();
    assert!(rig.stream.download(&second).unwrap().iter().all(|&byte| byte == 0));
    drop(second);
    assert_eq!(
        (figure(&rig, "threads"), figure(&rig, "memory_pooled_bytes")),
        (1.0, f64::from(2 << 20))
    );

    let config =
        json!({ "threads": 1, "memory_limit_bytes": 9 << 20, "pool_bytes": 0, "compiler": null });
    rig.site.configure(json!({ "plugins": { "cpu": { "config": config } } }));
    rig.events.expect("reconfigured");
    assert_eq!(rig.stream.context().accelerator().facts().total_memory, 9 << 20);
    rig.stream.alloc::<u8>(8 << 20).unwrap();
    assert_eq!(figure(&rig, "memory_pooled_bytes"), 0.0);
}

#[test]
#[ignore = "needs gdb"]
fn gdb_steps_through_a_kernel_built_for_debugging() {
    let site = with_settings(json!({ "debug_kernels": true, "cache_dir": "mine" }));
    assert_eq!(
        site.run(&["devices", "--json"]).exits(0).json()[0]["capabilities"]["cpu_debugging"],
        true
    );
    let steps = [
        "set breakpoint pending on",
        "break hb_element if i == 1",
        "run",
        "next",
        "next",
        "next",
        "print out",
        "kill",
    ];
    let commands = steps.into_iter().flat_map(|step| ["-ex", step]);
    let gdb: Vec<_> =
        ["gdb", "-batch", "-nx"].into_iter().chain(commands).chain(["--args"]).collect();
    let ran = Ran::of(&mut site.wrapped(&gdb, &DOUBLE));
    assert!(
        ran.stdout.contains("out = 2 * x") && ran.stdout.contains("$1 = 4"),
        "{}\n{}",
        ran.stdout,
        ran.stderr
    );
}
