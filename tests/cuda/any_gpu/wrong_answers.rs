//! Every built-in op must give what the CPU backend gives, and touch nothing around its result.

use hotbay::{Buffer, Matmul, Stream};
use hotbay_plugin_api::{DataType, Element, Scalar, bf16, f16, with_element};
use serde_json::json;

use crate::rig::{Hosted, Rig};

fn from_bits<T: Element>(bits: u64) -> T {
    bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()])
}

fn number<T: Element>(value: f32) -> T {
    from_bits(match T::TYPE {
        DataType::F16 => Scalar::new(f16::from_f32(value)).bits(),
        DataType::Bf16 => Scalar::new(bf16::from_f32(value)).bits(),
        DataType::F32 => value.to_bits().into(),
        DataType::F64 => f64::from(value).to_bits(),
        _ => value as i64 as u64,
    })
}

fn noise(len: usize, seed: u64) -> impl Iterator<Item = u64> {
    (0..len as u64).map(move |index| {
        let mixed = (index + (seed << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed ^ mixed >> 32
    })
}

/// Any bits: integers that wrap, and floats that are subnormal, infinite or NaN.
fn wild<T: Element>(len: usize, seed: u64) -> Vec<T> {
    noise(len, seed).map(from_bits).collect()
}

/// Values whose sums are the same in any order, though a half type must round them.
fn exact<T: Element>(len: usize, seed: u64) -> Vec<T> {
    let small = |bits| number((bits % 41) as f32 - 17.0);
    if T::TYPE.is_float() { noise(len, seed).map(small).collect() } else { wild(len, seed) }
}

fn compare<T: Element>(hosted: &Hosted, what: &str, work: impl Fn(&Stream) -> Buffer<T>) {
    let [got, wanted] = ["cuda:0", "cpu:0"].map(|id| {
        let stream = hosted.stream_on(id);
        stream.download(&work(&stream)).unwrap()
    });
    let is_nan = |value: &T| value.partial_cmp(value).is_none();
    for (index, (got, wanted)) in got.iter().zip(&wanted).enumerate() {
        let same = got == wanted || is_nan(got) && is_nan(wanted);
        assert!(same, "{what} to {} gave {got:?} at {index}, not {wanted:?}", T::TYPE);
    }
}

/// Runs `check::<T, O>` for each type `T` of `types`, and each `O` that it can be stored as.
macro_rules! for_types {
    ($types:expr, $check:ident($($arg:expr),*)) => {
        for input in $types {
            for output in std::collections::BTreeSet::from([input, input.widened()]) {
                with_element!(input, T => match output {
                    _ if output == input => $check::<T, T>($($arg),*),
                    DataType::F32 => $check::<T, f32>($($arg),*),
                    DataType::I64 => $check::<T, i64>($($arg),*),
                    _ => $check::<T, u64>($($arg),*),
                }, else unreachable!());
            }
        }
    };
}

/// With no pool, each buffer ends where its allocation does.
fn start(rig: &Rig) -> Hosted<'_> {
    rig.start(json!({"pool_bytes": 0}))
}

fn elementwise<T: Element>(hosted: &Hosted) {
    // From the start, a range is aligned for whole packs, and from 1 it is not.
    for range in [0..1, 0..16, 0..4500, 1..700] {
        let (len, what) = (range.len(), format!("{range:?} of"));
        let operands = |stream: &Stream, values: fn(usize, u64) -> Vec<T>| {
            let upload = |len, seed| stream.upload(&values(len, seed)).unwrap();
            (upload(len, 1), upload(len, 2), upload(range.end + 20, 3))
        };
        compare(hosted, &format!("{what} add"), |stream| {
            let (a, b, mut out) = operands(stream, wild);
            stream.add(&a, &b, out.slice_mut(range.clone()).unwrap()).unwrap();
            out
        });
        compare(hosted, &format!("{what} mul"), |stream| {
            let (a, b, mut out) = operands(stream, wild);
            stream
                .mul(
                    b.slice(len / 2..).unwrap(),
                    a.slice(..len - len / 2).unwrap(),
                    out.slice_mut(..len - len / 2).unwrap(),
                )
                .unwrap();
            out
        });
        compare(hosted, &format!("{what} axpy"), |stream| {
            let (x, _, mut y) = operands(stream, exact);
            stream.axpy(number(-73.0), &x, y.slice_mut(range.clone()).unwrap()).unwrap();
            y
        });
        compare(hosted, &format!("{what} fill"), |stream| {
            let (_, _, mut out) = operands(stream, wild);
            for (value, skip) in [(0x0123_4567_89ab_cdef, 0), (0x0102_0102_0102_0102, len / 2)] {
                let place = out.slice_mut(range.start + skip..range.end).unwrap();
                stream.fill(place, from_bits(value)).unwrap();
            }
            out
        });
    }
}

#[test]
fn add_mul_axpy_and_fill_at_any_length_and_alignment() {
    let rig = Rig::any();
    let hosted = start(&rig);
    for &data_type in DataType::ALL {
        with_element!(data_type, T => elementwise::<T>(&hosted), else unreachable!());
    }
}

/// Rows of one thread, of part of a warp, of several warps and of a whole block, and rows that take
/// two passes. Some are whole packs of 16 bytes, and some are not.
fn rows_of<T>() -> [(usize, usize); 8] {
    let pack = 16 / size_of::<T>();
    let (warps, block, cut) = (200 * pack, 600 * pack + 1, 8200 * pack);
    [(1, 1), (300, 3), (37, 45), (19, 30 * pack), (5, warps), (3, block), (1, cut + 1), (2, cut)]
}

fn sum<T: Element, O: Element>(hosted: &Hosted) {
    for (rows, cols) in rows_of::<T>().into_iter().chain([(5, 0)]) {
        compare(hosted, &format!("sum of {rows} by {cols} {}", T::TYPE), |stream| {
            let input = stream.upload(&exact::<T>(rows * cols, 4)).unwrap();
            let mut out = stream.upload(&wild::<O>(rows + 2, 5)).unwrap();
            stream.sum(&input, out.slice_mut(1..=rows).unwrap()).unwrap();
            out
        });
    }
}

fn max<T: Element>(hosted: &Hosted) {
    for (rows, cols) in rows_of::<T>() {
        let mut values = exact::<T>(rows * cols, 6);
        // One row is below zero throughout, and one ends in the winner, if there is a NaN.
        values[..cols].iter_mut().zip(noise(cols, 7)).for_each(|(value, bits)| {
            *value = number(-1.0 - (bits % 100) as f32);
        });
        if rows > 1 {
            values[2 * cols - 1] = number(f32::NAN);
        }
        compare(hosted, &format!("max of {rows} by {cols}"), |stream| {
            let mut out = stream.upload(&wild::<T>(rows + 2, 8)).unwrap();
            stream.max(&stream.upload(&values).unwrap(), out.slice_mut(1..=rows).unwrap()).unwrap();
            out
        });
    }
}

#[test]
fn sum_and_max_of_any_shape() {
    let rig = Rig::any();
    let hosted = start(&rig);
    for_types!(DataType::ALL.iter().copied(), sum(&hosted));
    for &data_type in DataType::ALL {
        with_element!(data_type, T => max::<T>(&hosted), else unreachable!());
    }
}

fn matmul<T: Element, O: Element>(hosted: &Hosted) {
    let padded = Matmul::new(5, 7, 6).batch(3).leading(9, 8, 11).strides(70, 0, 60);
    for (shape, [a, b, c]) in [
        (Matmul::new(1, 1, 1), [1, 1, 1]),
        (Matmul::new(66, 35, 70), [66 * 35, 35 * 70, 66 * 70]),
        (Matmul::new(65, 17, 3).transpose_a().alpha(-2.0), [65 * 17, 17 * 3, 65 * 3]),
        (Matmul::new(3, 18, 65).transpose_b().beta(3.0), [3 * 18, 18 * 65, 3 * 65]),
        (padded.transpose_a().transpose_b().alpha(3.0).beta(-1.0), [200, 48, 180]),
        // Results side by side, as attention heads are.
        (Matmul::new(4, 5, 3).batch(2).leading(10, 3, 6).strides(5, 15, 3), [40, 30, 24]),
        (Matmul::new(4, 0, 5).beta(2.0), [0, 0, 20]),
    ] {
        compare(hosted, &format!("{shape:?} of {}", T::TYPE), |stream| {
            let upload = |len, seed| stream.upload(&exact::<T>(len + 1, seed)).unwrap();
            let (a, b) = (upload(a, 9), upload(b, 10));
            let mut old = exact::<O>(c + 2, 11);
            if shape == shape.beta(0.0) {
                old.fill(number(f32::NAN));
            }
            let mut c = stream.upload(&old).unwrap();
            let (a, b) = (a.slice(1..).unwrap(), b.slice(1..).unwrap());
            stream.matmul(shape, a, b, c.slice_mut(1..).unwrap()).unwrap();
            c
        });
    }
}

#[test]
fn matmul_by_the_built_in_kernel() {
    let rig = Rig::any();
    let hosted = start(&rig);
    for_types!(DataType::ALL.iter().copied(), matmul(&hosted));
    assert_eq!(hosted.metrics()["cublas_calls"], 0.0);
}

#[test]
fn matmul_by_cublas() {
    let rig = Rig::any();
    let hosted = rig.start(json!({"pool_bytes": 0, "use_cublas": true}));
    for_types!(DataType::ALL.iter().copied().filter(|one| one.is_float()), matmul(&hosted));
    // Six pairs of types, and six shapes that have terms.
    assert_eq!(hosted.metrics()["cublas_calls"], 36.0, "was cuBLAS found?");

    compare(&hosted, "zero times NaN", |stream| {
        let (nan, mut c) = (stream.upload(&[f32::NAN]).unwrap(), stream.alloc::<f32>(1).unwrap());
        stream.matmul(Matmul::new(1, 1, 1).alpha(0.0), &nan, &nan, &mut c).unwrap();
        c
    });
}

#[test]
fn tf32_is_used_only_when_it_is_allowed() {
    // TF32 cannot hold this number. The product is large enough for cuBLAS to choose tensor cores.
    const FINE: f32 = 1.0 + 1.0 / 8192.0;
    const SIDE: usize = 128;
    let rig = Rig::any();
    let mut hosted = rig.start(json!({"use_cublas": true}));
    let stream = hosted.stream();
    let product = || {
        let [a, b] = [FINE, 1.0].map(|value| stream.upload(&[value; SIDE * SIDE]).unwrap());
        let mut c = stream.alloc::<f32>(SIDE * SIDE).unwrap();
        stream.matmul(Matmul::new(SIDE, SIDE, SIDE), &a, &b, &mut c).unwrap();
        stream.download(&c).unwrap()[0] / SIDE as f32
    };
    assert_eq!(product(), FINE);
    rig.configure(json!({"use_cublas": true, "allow_tf32": true}));
    hosted.wait_for(json!({"event": "reconfigured"}));
    let has_tf32 = hosted.gpu().facts().compute_capability.unwrap().major >= 8;
    assert_eq!(product(), if has_tf32 { 1.0 } else { FINE });

    // Health checks run the shapes in use, and must not take the rounding for a wrong answer.
    (0..3).for_each(|_| hosted.host.accelerators().refresh().unwrap());
    assert_eq!(hosted.gpu().health().status, hotbay::Health::Healthy);
}

#[test]
fn the_command_checks_known_answers() {
    let rig = Rig::any();
    rig.configure(json!({}));
    let (passed, events) = rig.events(rig.command("run --once --policy require-gpu --no-builtin"));
    assert!(passed, "{events:#?}");
    let ready = events.iter().find(|event| event["event"] == "ready").unwrap();
    assert!(ready["devices"].as_array().unwrap().contains(&json!("cuda:0")));
}
