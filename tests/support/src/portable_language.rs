//! What a portable body may say, which must mean the same on every backend.

use hotbay::{Code, Element, Kernel, KernelSource, Reduction, Result, Stream, args, f16};

fn compile(stream: &Stream, source: &KernelSource) -> Result<Kernel> {
    // SAFETY: each body here stays inside its arguments, or does not compile.
    unsafe { stream.context().compile(source) }
}

/// Runs `body` over `values`, which it knows as `name`. Each output starts as 77.
fn map<T: Element, O: Element + From<u8>>(
    stream: &Stream,
    body: &str,
    (name, values): (&str, &[T]),
) -> Vec<O> {
    let source = KernelSource::map(body).input::<T>(name).output::<O>("out");
    let kernel = compile(stream, &source).unwrap_or_else(|error| panic!("{body}: {error}"));
    let mut out = stream.upload(&vec![O::from(77); values.len()]).unwrap();
    stream.run(&kernel, values.len(), args![&stream.upload(values).unwrap(), &mut out]).unwrap();
    stream.download(&out).unwrap()
}

/// Asserts all that the manual says of bodies, on the stream's device.
pub fn assert_portable_language(stream: &Stream) {
    every_listed_function(stream);
    extremes(stream);
    early_returns(stream);
    any_identifier(stream);
    errors(stream);
}

/// Each function is called in both spellings, at 0.625, 1.5 and 0.25 as far as it has arguments.
fn every_listed_function(stream: &Stream) {
    let (x, y, z) = (0.625_f64, 1.5, 0.25);
    #[rustfmt::skip]
    let expected = [
        ("acos(x)", x.acos()), ("acosh(y)", f64::acosh(y)), ("asin(x)", x.asin()),
        ("asinh(x)", x.asinh()), ("atan(x)", x.atan()), ("atanh(x)", x.atanh()),
        ("cbrt(x)", x.cbrt()), ("ceil(x)", 1.0), ("cos(x)", x.cos()), ("cosh(x)", x.cosh()),
        ("erf(x)", 0.623_240_882), ("erfc(x)", 0.376_759_118), ("exp(x)", x.exp()),
        ("exp2(x)", x.exp2()), ("expm1(x)", x.exp_m1()), ("fabs(-x)", x), ("floor(y)", 1.0),
        ("log(x)", x.ln()), ("log10(x)", x.log10()), ("log1p(x)", x.ln_1p()), ("log2(x)", x.log2()),
        ("rint(y + 1)", 2.0), ("round(y + 1)", 3.0), ("rsqrt(x)", x.sqrt().recip()),
        ("sin(x)", x.sin()), ("sinh(x)", x.sinh()), ("sqrt(x)", x.sqrt()), ("tan(x)", x.tan()),
        ("tanh(x)", x.tanh()), ("trunc(-y)", -1.0), ("atan2(x, y)", x.atan2(y)),
        ("copysign(x, -y)", -x), ("fmax(x, y)", y), ("fmin(x, y)", x), ("fmod(y, x)", y % x),
        ("hypot(x, y)", x.hypot(y)), ("pow(x, y)", x.powf(y)), ("fma(x, y, z)", x * y + z),
    ];
    let manual = crate::page("docs/embedding.md");
    let listed = hotbay::plugin_api::portable::math_functions().map(|(name, _)| name);
    for name in listed.chain(["rsqrt"]) {
        assert!(expected.iter().any(|(call, _)| call.starts_with(&format!("{name}("))), "{name}");
        assert!(manual.contains(&format!("`{name}`")), "{name}");
    }
    let calls = expected.iter().flat_map(|(call, _)| [call.to_string(), call.replace('(', "f(")]);
    let branches: String =
        calls.enumerate().map(|(at, call)| format!("if (i == {at}) out = {call};\n")).collect();
    let body = format!("const f32 y = x + 0.875f, z = x - 0.375f;\n{branches}");
    let got: Vec<f32> = map(stream, &body, ("x", &vec![x as f32; 2 * expected.len()]));
    for (both, (call, wanted)) in got.chunks(2).zip(expected) {
        assert!(both.iter().all(|&it| (f64::from(it) - wanted).abs() < 2e-6), "{call}: {both:?}");
    }
    let body = "out = 100 * sizeof(expf(0.5)) + 10 * sizeof(rsqrt(i)) + sizeof(rsqrt(x))";
    assert_eq!(map::<f32, u32>(stream, body, ("x", &[1.0])), [484]);
}

fn extremes(stream: &Stream) {
    let floats = [-2.5, 7.0, f32::NAN, -0.0];
    assert_eq!(
        map::<_, f32>(stream, "out = max(min(x, 3), -1)", ("x", &floats)),
        [-1., 3., 3., 0.]
    );
    assert_eq!(map::<_, f32>(stream, "out = 1 / abs(x)", ("x", &floats))[3], f32::INFINITY);
    // No double holds these numbers, and each argument is computed once.
    let large = [(1_i64 << 60) + 1, -(1 << 60) - 3];
    let body = "int n = 0; out = max(abs(x), n++) + min(n++, 9) + n + (abs(-3) - 5 < 0)";
    assert_eq!(map::<_, i64>(stream, body, ("x", &large)), [(1 << 60) + 5, (1 << 60) + 7]);
}

fn early_returns(stream: &Stream) {
    // Enough elements for a backend to take several at a time.
    let values = [-4.0_f32, 4.0, 9.0, 0.0].repeat(8);
    let body = "if (x == 0) return;
                for (int n = 0; n < 2; n++) if (x < 0) { out = -1; return; }
                const f32 root = sqrt(x); out = root";
    assert_eq!(map::<_, f32>(stream, body, ("x", &values)), [-1., 2., 3., 0.].repeat(8));
    let body = "if (x < 0) return out = 5; else out = x";
    assert_eq!(map::<_, f32>(stream, body, ("x", &values)), [5., 4., 9., 0.].repeat(8));

    let body = "if (x < 0) { out = 100; return; } if (x == 0) return 1000; out = x";
    let source = KernelSource::reduce(Reduction::Sum, body).input::<f32>("x").output::<f32>("out");
    let (x, mut sum) = (stream.upload(&values).unwrap(), stream.alloc::<f32>(1).unwrap());
    stream.run(&compile(stream, &source).unwrap(), values.len(), args![&x, &mut sum]).unwrap();
    assert_eq!(stream.download(&sum).unwrap(), [8.0 * 1113.0]);
}

fn any_identifier(stream: &Stream) {
    let names = "class this template not and true bool typeof asm half kernel local linux unix M_PI \
                 NULL FLT_MAX threadIdx float4 uint dot select barrier min exp expf at _x u8 defined";
    let steps: String =
        names.split(' ').map(|it| format!("f32 {it} = out; out = {it} + 1; ")).collect();
    let body = format!("out = min(new, 2) + exp(0); {steps}");
    let expected = 3.0 + names.split(' ').count() as f32;
    assert_eq!(map::<f32, f32>(stream, &body, ("new", &[5.0])), [expected]);

    let source = KernelSource::map("i64 = at(this, 1) + this_len + _[0] + M_E");
    let source =
        source.table::<f16>("this").table::<u8>("_").scalar::<i32>("M_E").output::<i32>("i64");
    let halves = stream.upload(&[1.0, 20.0].map(f16::from_f32)).unwrap();
    let (bytes, mut out) = (stream.upload(&[100_u8]).unwrap(), stream.alloc::<i32>(1).unwrap());
    let arguments = args![&halves, &bytes, 3000_i32, &mut out];
    stream.run(&compile(stream, &source).unwrap(), 1, arguments).unwrap();
    assert_eq!(stream.download(&out).unwrap(), [3122]);
}

fn errors(stream: &Stream) {
    for (body, words) in [
        ("extern f32 nowhere(f32); out = nowhere(i)", "nowhere"),
        ("out = t[0]", "`t` is a table of f16, which only `at` can read"),
    ] {
        let source = KernelSource::map(body).table::<f16>("t").output::<f32>("out");
        let error = compile(stream, &source).unwrap_err();
        assert!(
            *error.code() == Code::COMPILE_ERROR && error.message().contains(words),
            "{error:?}"
        );
    }
}
