//! The CPU plugin's built-in ops against plain loops in f64.

use hotbay::{DataType, Element, Matmul, OpName, Stream, bf16, f16};
use hotbay_test_support::Site;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;

use crate::Rig;

pub(crate) trait Number: Element {
    /// Rounds a float, and wraps an integer.
    fn of(value: f64) -> Self;
}

macro_rules! numbers {
    ($($type:ty => $of:expr),*) => {$(
        impl Number for $type {
            fn of(value: f64) -> Self {
                let of: fn(f64) -> Self = $of;
                of(value)
            }
        }
    )*};
    ($($type:ty),*) => { numbers!($($type => |value| value as i64 as $type),*); };
}
numbers!(f16 => f16::from_f64, bf16 => bf16::from_f64, f32 => |value| value as f32, f64 => |value| value);
numbers!(i8, i16, i32, i64, u8, u16, u32, u64);

/// Whole numbers from 0 to 12, which every type holds, and whose sums f32 holds.
fn values(len: usize, seed: usize) -> Vec<f64> {
    (0..len).map(|n| ((n * 7 + n / 13 * 5 + seed) % 13) as f64).collect()
}

fn all<T: Number>(values: impl IntoIterator<Item = f64>) -> Vec<T> {
    values.into_iter().map(T::of).collect()
}

fn check_arrays<T: Number, Wide: Number>(stream: &Stream) {
    for len in [0, 1, 31, 33, 2049, 140_001] {
        let (a, b) = (values(len, 1), values(len, 5));
        let pairs = |op: fn(f64, f64) -> f64| all::<T>(a.iter().zip(&b).map(|(&a, &b)| op(a, b)));
        let (x, mut y) = (
            stream.upload(&all::<T>(a.clone())).unwrap(),
            stream.upload(&all::<T>(b.clone())).unwrap(),
        );
        // One element more on each side, which must stay as it is.
        let mut out = stream.upload(&all::<T>(vec![99.0; len + 2])).unwrap();
        let framed = |inner: Vec<T>| [vec![T::of(99.0)], inner, vec![T::of(99.0)]].concat();
        stream.add(&x, &y, out.slice_mut(1..=len).unwrap()).unwrap();
        assert!(
            stream.download(&out).unwrap() == framed(pairs(|a, b| a + b)),
            "add {} {len}",
            T::TYPE
        );
        stream.mul(&x, &y, out.slice_mut(1..=len).unwrap()).unwrap();
        assert!(
            stream.download(&out).unwrap() == framed(pairs(|a, b| a * b)),
            "mul {} {len}",
            T::TYPE
        );
        stream.axpy(T::of(11.0), &x, &mut y).unwrap();
        assert!(
            stream.download(&y).unwrap() == pairs(|a, b| 11.0 * a + b),
            "axpy {} {len}",
            T::TYPE
        );
    }
    for (rows, cols) in [(1, 0), (0, 0), (3, 1), (5, 67), (9000, 3), (2, 140_001)] {
        let a = values(rows * cols, 2);
        let by_row = |fold: fn(f64, f64) -> f64| {
            (0..rows)
                .map(|row| a[row * cols..][..cols].iter().copied().fold(0.0, fold))
                .collect::<Vec<_>>()
        };
        let x = stream.upload(&all::<T>(a.clone())).unwrap();
        let (mut out, mut wide) =
            (stream.alloc::<T>(rows).unwrap(), stream.alloc::<Wide>(rows).unwrap());
        stream.sum(&x, &mut out).unwrap();
        stream.sum(&x, &mut wide).unwrap();
        assert!(
            stream.download(&out).unwrap() == all(by_row(|a, b| a + b)),
            "sum {} {cols}",
            T::TYPE
        );
        assert!(
            stream.download(&wide).unwrap() == all(by_row(|a, b| a + b)),
            "wide sum {} {cols}",
            T::TYPE
        );
        if cols > 0 {
            stream.max(&x, &mut out).unwrap();
            assert!(
                stream.download(&out).unwrap() == all(by_row(f64::max)),
                "max {} {cols}",
                T::TYPE
            );
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Product {
    sizes: [usize; 4],
    transposed: [bool; 2],
    padding: usize,
    shares_b: bool,
    scales: [i8; 2],
}

fn check_product<T: Number, O: Number>(stream: &Stream, product: Product) {
    let Product { sizes: [batch, m, k, n], transposed, padding, shares_b, scales } = product;
    let [alpha, beta] = scales.map(f64::from);
    let stored = [
        if transposed[0] { (k, m) } else { (m, k) },
        if transposed[1] { (n, k) } else { (k, n) },
        (m, n),
    ];
    let leading = stored.map(|(_, cols)| cols + padding);
    let mut strides = [0, 1, 2].map(|index| stored[index].0 * leading[index] + padding);
    let [a, b, mut c] = [0, 1, 2].map(|index| values(batch * strides[index] + padding, index));
    strides[1] *= usize::from(!shares_b);
    let mut shape = Matmul::new(m, k, n).batch(batch).alpha(alpha).beta(beta);
    shape = shape
        .leading(leading[0], leading[1], leading[2])
        .strides(strides[0], strides[1], strides[2]);
    shape = if transposed[0] { shape.transpose_a() } else { shape };
    shape = if transposed[1] { shape.transpose_b() } else { shape };
    let mut out = stream.upload(&all::<O>(c.clone())).unwrap();
    let [x, y] = [&a, &b].map(|values| stream.upload(&all::<T>(values.clone())).unwrap());
    stream.matmul(shape, &x, &y, &mut out).unwrap();

    let at = |operand: usize, item: usize, row: usize, col: usize| {
        let (row, col) = if operand < 2 && transposed[operand] { (col, row) } else { (row, col) };
        item * strides[operand] + row * leading[operand] + col
    };
    for (item, row, col) in
        (0..batch * m * n).map(|index| (index / (m * n), index / n % m, index % n))
    {
        let dot: f64 =
            (0..k).map(|inner| a[at(0, item, row, inner)] * b[at(1, item, inner, col)]).sum();
        c[at(2, item, row, col)] = alpha * dot + beta * c[at(2, item, row, col)];
    }
    assert!(
        stream.download(&out).unwrap() == all::<O>(c),
        "{} to {}: {product:?}",
        T::TYPE,
        O::TYPE
    );
}

fn check_type<T: Number, Wide: Number>(stream: &Stream) {
    check_arrays::<T, Wide>(stream);
    let size = || prop_oneof![0..4_usize, 15..40_usize];
    let products = (
        [(0..4_usize).boxed(), size().boxed(), size().boxed(), size().boxed()],
        any::<[bool; 3]>(),
        0..3_usize,
        [-2..3_i8, -1..2],
    );
    let config = Config {
        cases: 60,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome =
        TestRunner::new(config).run(&products, |(sizes, [a, b, shares_b], padding, scales)| {
            let product = Product { sizes, transposed: [a, b], padding, shares_b, scales };
            check_product::<T, T>(stream, product);
            check_product::<T, Wide>(stream, product);
            Ok(())
        });
    outcome.unwrap();
}

#[test]
fn every_op_is_right_for_every_type() {
    let rig = Rig::cpu();
    macro_rules! check {
        ($($type:ty => $wide:ty),*) => { $(check_type::<$type, $wide>(&rig.stream);)* };
    }
    check!(f16 => f32, bf16 => f32, f32 => f32, f64 => f64, i8 => i64, i16 => i64, i32 => i64, i64 => i64);
    check!(u8 => u64, u16 => u64, u32 => u64, u64 => u64);
    let accelerator = rig.stream.context().accelerator();
    assert!(accelerator.supports(&OpName::MATMUL, DataType::F16, DataType::F32));
    assert!(!accelerator.supports(&OpName::MATMUL, DataType::F32, DataType::I8));
}

#[test]
fn products_that_are_shared_among_workers_are_right() {
    let rig = Rig::cpu();
    for sizes in [[1, 257, 65, 130], [1, 33, 200, 401], [3, 100, 101, 102], [9, 70, 60, 65]] {
        let product = Product {
            sizes,
            transposed: [false, true],
            padding: 1,
            shares_b: false,
            scales: [2, 1],
        };
        check_product::<f32, f32>(&rig.stream, product);
    }
    check_product::<i32, i64>(
        &rig.stream,
        Product {
            sizes: [1, 131, 130, 129],
            transposed: [true, false],
            padding: 0,
            shares_b: false,
            scales: [1, 0],
        },
    );
}

#[test]
fn products_that_span_several_blocks_are_right() {
    let rig = Rig::cpu();
    // Deep, wide, tall, and thin enough to be turned round.
    for sizes in [[1, 19, 2051, 23], [1, 17, 9, 530], [2, 250, 11, 10], [1, 3, 1030, 270]] {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            let product =
                Product { sizes, transposed, padding: 2, shares_b: true, scales: [1, -1] };
            check_product::<f32, f32>(&rig.stream, product);
            check_product::<f64, f64>(&rig.stream, product);
            check_product::<bf16, bf16>(&rig.stream, product);
            check_product::<f16, f32>(&rig.stream, product);
        }
    }
}

#[test]
fn the_number_of_threads_changes_no_bit_of_a_product() {
    let (m, k, n) = (150, 1100, 90);
    let inexact = |len: usize| (0..len).map(|n| (n as f32).sin()).collect::<Vec<_>>();
    let products = [1, 2, 7].map(|threads| {
        let config = json!({ "threads": threads, "compiler": null });
        let site = Site::with_cpu();
        site.configure(json!({ "plugins": { "cpu": { "config": config } } }));
        let rig = Rig::start(site, "cpu:0");
        let [a, b] = [m * k, k * n].map(|len| rig.stream.upload(&inexact(len)).unwrap());
        let mut c = rig.stream.alloc::<f32>(m * n).unwrap();
        rig.stream.matmul(Matmul::new(m, k, n), &a, &b, &mut c).unwrap();
        rig.stream.download(&c).unwrap()
    });
    assert!(products[0] == products[1] && products[0] == products[2]);
}

#[test]
fn nan_spreads_where_it_should_and_no_further() {
    let rig = Rig::cpu();
    let stream = &rig.stream;
    let mut out = stream.alloc::<f32>(1).unwrap();
    for (len, at) in [(1, 0), (100, 0), (100, 40), (100, 99), (200_000, 150_000)] {
        let mut values = vec![-1.0_f32; len];
        stream.max(&stream.upload(&values).unwrap(), &mut out).unwrap();
        assert_eq!(stream.download(&out).unwrap(), [-1.0]);
        values[at] = f32::NAN;
        stream.max(&stream.upload(&values).unwrap(), &mut out).unwrap();
        assert!(stream.download(&out).unwrap()[0].is_nan(), "{at} of {len}");
    }
    for side in [2, 40] {
        let ones = stream.upload(&vec![1.0_f32; side * side]).unwrap();
        let mut c = stream.upload(&vec![f32::NAN; side * side]).unwrap();
        stream.matmul(Matmul::new(side, side, side), &ones, &ones, &mut c).unwrap();
        assert_eq!(stream.download(&c).unwrap(), vec![side as f32; side * side], "beta is 0");
    }
}

#[test]
fn a_long_sum_stays_accurate() {
    let rig = Rig::cpu();
    let len = 1 << 23;
    let (mut x, mut out) =
        (rig.stream.alloc::<f32>(len).unwrap(), rig.stream.alloc::<f32>(1).unwrap());
    rig.stream.fill(&mut x, 0.1).unwrap();
    rig.stream.sum(&x, &mut out).unwrap();
    // Summed in order, it would be 4% off.
    let exact = f64::from(0.1_f32) * len as f64;
    assert!((f64::from(rig.stream.download(&out).unwrap()[0]) / exact - 1.0).abs() < 1e-6);
}

#[test]
fn the_largest_tile_fits_the_scratch_memory() {
    let rig = Rig::cpu();
    // Half results are staged, at the deepest block and at the widest.
    for (m, k, n) in [(240, 1024, 64), (240, 256, 256)] {
        let [a, b] = [m * k, k * n].map(|len| rig.stream.upload(&vec![f16::ONE; len]).unwrap());
        let mut c = rig.stream.alloc::<f16>(16 * m * n).unwrap();
        let shape = Matmul::new(m, k, n).batch(16).strides(0, 0, m * n);
        rig.stream.matmul(shape, &a, &b, &mut c).unwrap();
        assert!(rig.stream.download(&c).unwrap().iter().all(|sum| sum.to_f64() == k as f64));
    }
}
