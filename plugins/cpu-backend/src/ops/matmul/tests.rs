//! Products on each set of instructions that can run here, against the plain loop. The end-to-end tests reach
//! only the best set.

use hotbay_plugin_api::Element;

use super::isa::{Level, with_isa};
use super::*;
use crate::workers::Crew;

/// Each reaches another way of multiplying, or another edge of one: thin with either side, more than one block
/// along `k`, more than one tile or run of strips, hungry, flipped, and in slabs.
const SIZES: [[usize; 3]; 16] = [
    [1, 1, 1],
    [1, 67, 131],
    [2, 6301, 5],
    [4, 33, 70],
    [7, 130, 70],
    [10, 1301, 67],
    [131, 19, 3],
    [13, 401, 77],
    [17, 1100, 41],
    [67, 35, 300],
    [101, 1031, 70],
    [700, 9, 139],
    [33, 5, 2100],
    [1, 3, 30001],
    [1, 1201, 901],
    [3, 4099, 261],
];

fn multiply<T: Element>(
    [m, k, n]: [usize; 3],
    variant: usize,
    [a, b]: &[Vec<T>; 2],
    c: &mut [impl Element],
    run: impl FnOnce(&Matmul<Place>) -> Result<()>,
) {
    let matrix = |data, rows: usize, cols: usize, transposed| {
        let leading = if transposed { rows } else { cols } + variant / 3;
        Matrix { data, transposed, leading, stride: (rows + 1) * (cols + 1) }
    };
    let place = |values: &[T]| Place::of_pointer(values.as_ptr().cast_mut());
    let op = Matmul {
        input_type: T::TYPE,
        output_type: T::TYPE,
        m,
        k,
        n,
        // Only a single product is cut into slabs.
        batch: if k * n > 1 << 20 { 1 } else { 2 },
        alpha: [1.0, -2.0][variant % 2],
        beta: [0.0, 3.0][variant / 2],
        a: matrix(place(a), m, k, variant & 2 != 0),
        b: matrix(place(b), k, n, variant & 1 != 0),
        c: matrix(Place::of_slice(c), m, n, false),
    };
    run(&op).unwrap();
}

fn numbers<T>(rows: usize, cols: usize, from: impl Fn(i8) -> T) -> Vec<T> {
    (0..2 * (rows + 1) * (cols + 1))
        .map(|at| from((at.wrapping_mul(at + cols) % 251) as u8 as i8))
        .collect()
}

/// The numbers must be small enough for every sum to be exact.
fn agrees_with_the_plain_loop<T, O>(input: fn(i8) -> T, output: fn(i8) -> O)
where
    T: Stored + Number<Wide = O::Wide>,
    O: Number<Wide = <T::Lane as Number>::Wide>,
{
    let workers = Workers::new(1);
    for (sizes @ [m, k, n], variant) in
        SIZES.into_iter().flat_map(|it| [0, 1, 2, 3].map(|variant| (it, variant)))
    {
        let (factors, mut expected) =
            ([numbers(m, k, input), numbers(k, n, input)], numbers(m, n, output));
        multiply(sizes, variant, &factors, &mut expected, |op| plain::<T, O>(&workers, op));
        Level::with_each(|| {
            let mut got = numbers(m, n, output);
            multiply(sizes, variant, &factors, &mut got, |op| by_vectors::<T, O>(&workers, op));
            let is_same =
                got.iter().zip(&expected).all(|(got, expected)| got.widen() == expected.widen());
            assert!(is_same, "{} to {}: {sizes:?}, variant {variant}", T::TYPE, O::TYPE);
        });
    }
}

#[test]
fn every_set_of_instructions_gives_the_plain_loops_product() {
    fn small(value: i8) -> f32 {
        f32::from(value % 5)
    }
    agrees_with_the_plain_loop(small, small);
    agrees_with_the_plain_loop(f64::from, f64::from);
    agrees_with_the_plain_loop(|it| bf16::from_f32(small(it)), |it| bf16::from_f32(small(it)));
    agrees_with_the_plain_loop(|it| f16::from_f32(small(it)), |it| f16::from_f32(small(it)));
    agrees_with_the_plain_loop(|it| it, i32::from);
    agrees_with_the_plain_loop(|it| it, |it| it);
}

#[test]
fn every_set_of_instructions_scales_weights_of_8_bits_alike() {
    let rows = |first, len: usize| Strided { first, steps: [0, len, 1] };
    for [m, k, n] in [[1, 77, 9], [4, 1301, 5], [13, 130, 21]] {
        let groups = usize::div_ceil(k, 32);
        let (mut x, mut weights) = (numbers(m, k, |it| f32::from(it % 5)), numbers(n, k, |it| it));
        let mut scales = numbers(n, groups, |it| f32::from(it % 4) / 2.0);
        let dot = |at: usize| -> f32 {
            let (row, col) = (at / n, at % n);
            let term = |i| {
                x[row * k + i] * f32::from(weights[col * k + i]) * scales[col * groups + i / 32]
            };
            (0..k).map(term).sum()
        };
        let expected: Vec<_> = (0..m * n).map(dot).collect();
        Level::with_each(|| {
            let mut out = vec![f32::NAN; m * n];
            let linear = Linear {
                m,
                k,
                n,
                x: rows(Place::of_slice(&mut x), k),
                weights: (DataType::I8, rows(Place::of_slice(&mut weights), k)),
                scales: rows(Place::of_slice(&mut scales), groups),
                bias: None,
                out: rows(Place::of_slice(&mut out), n),
            };
            // SAFETY: each vector has at least its operand's size, and nothing else uses it.
            unsafe { linear.run(&Workers::new(1)) }.unwrap();
            assert_eq!(out, expected, "{m} by {k} by {n}");
        });
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let (one, five) = (Workers::new(1), std::sync::Arc::new(Workers::new(5)));
    let _crew = Crew::start(&five).unwrap();
    let mut shared = 0;
    for (sizes @ [m, k, n], variant) in
        SIZES.into_iter().flat_map(|it| [0, 1, 2, 3].map(|variant| (it, variant)))
    {
        let inexact = |it: i8| f32::from(it) / 37.0;
        let factors = [numbers(m, k, inexact), numbers(k, n, inexact)];
        let results = [&one, &*five].map(|workers| {
            let mut c = numbers(m, n, inexact);
            multiply(sizes, variant, &factors, &mut c, |op| by_vectors::<f32, f32>(workers, op));
            c
        });
        assert!(results[0] == results[1], "{sizes:?}, variant {variant}");
        shared += usize::from(2 * m * k * n >= 2 * SHARED_FROM);
    }
    assert!(shared >= 16, "too few of the products are large enough to be shared");
}

#[test]
fn vectors_are_rounded_to_half_types_as_single_values_are() {
    Level::with_each(|| {
        for high in 0..=u32::from(u16::MAX) {
            let values = [0, 1, 0xfff, 0x1000, 0x3000, 0x7fff, 0x8000, 0x8001]
                .map(|low| f32::from_bits(high << 16 | low));
            let (brains, halves) =
                with_isa!(f32, |isa| (isa.narrow_bf16(values), isa.narrow_f16(values)));
            assert_eq!(brains.map(bf16::to_bits), values.map(|it| bf16::from_f32(it).to_bits()));
            assert_eq!(halves.map(f16::to_bits), values.map(|it| f16::from_f32(it).to_bits()));
        }
    });
}
