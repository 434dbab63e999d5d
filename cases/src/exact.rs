//! Operands of whole numbers, whose results are judged exactly and in linear time.
//!
//! Integers take their whole range, since they wrap alike in every right backend. Floats are kept so
//! small that every partial sum fits in the narrowest type of the op. Where a scale is a fraction,
//! what it multiplies is even.

mod product;
mod whole;

use hotbay_plugin_api::DataType;

use crate::POISON;
use crate::case::{Case, Shape};
use crate::random::Random;
use whole::{Source, expect, read, write};

/// Long arrays are judged in pieces of this many elements.
const PIECE: usize = 1024;

pub(crate) fn fill(case: &Case, [a, b, out]: [&mut [u8]; 3]) {
    let (input, mut random) = (case.types.0, Random::new(case.cost() as u64));
    match case.shape {
        Shape::Matmul(shape) => return product::fill(case, &shape, [a, b, out], &mut random),
        Shape::Axpy(_) => {
            Source::new(input, 11, 2).fill(a, &mut random);
            return Source::new(input, 11, 1).fill(out, &mut random);
        }
        Shape::Add(_) | Shape::Mul(_) => {
            let source = Source::new(input, 11, 1);
            source.fill(a, &mut random);
            source.fill(b, &mut random);
        }
        Shape::Sum(_, cols) => Source::for_sum(input, cols, 1).fill(a, &mut random),
        Shape::Max(_, cols) => fill_with_peaks(input, cols, a, &mut random),
    }
    out.fill(POISON);
}

/// Gives each row one greatest element. The rows take turns to have it last, first and anywhere.
fn fill_with_peaks(data_type: DataType, cols: usize, bytes: &mut [u8], random: &mut Random) {
    let bits = if data_type.is_float() { 8 } else { 8 * data_type.size() };
    let is_unsigned = data_type.widened() == DataType::U64;
    let lowest = if is_unsigned { 0 } else { -1_i64 << (bits - 1) };
    let mut values = vec![0; cols];
    for (row, bytes) in bytes.chunks_mut(cols * data_type.size()).enumerate() {
        // Some rows use only the lower half of the range, which a signed type has for negatives.
        let bits = if (row + cols) % 4 == 1 { bits - 1 } else { bits };
        let mut any = || (random.word() >> (65 - bits)) as i64;
        values.fill_with(|| lowest.wrapping_add(any()));
        let peak = lowest.wrapping_add(any()).wrapping_add(1 << (bits - 1));
        values[[cols - 1, 0, random.within(0..=cols - 1)][row % 3]] = peak;
        write(data_type, &values, bytes);
    }
}

pub(crate) fn judge(case: &Case, [a, b, old]: [&[u8]; 3], got: &[u8]) -> Result<(), String> {
    let (input, output) = case.types;
    let (mut left, mut right) = (Vec::new(), Vec::new());
    let mut elementwise = |second: &[u8], formula: &dyn Fn(i64, i64) -> i64| {
        let bytes = PIECE * input.size();
        let pieces = a.chunks(bytes).zip(second.chunks(bytes)).zip(got.chunks(bytes));
        pieces.enumerate().try_for_each(|(index, ((a, b), got))| {
            read(input, a, &mut left);
            read(input, b, &mut right);
            for (a, &b) in left.iter_mut().zip(&right) {
                *a = formula(*a, b);
            }
            expect(output, got, &left, index * PIECE)
        })
    };
    let by_rows = |rows: usize, cols: usize, reduce: &dyn Fn(&[i64]) -> i64| {
        let (bytes, mut values) = (cols * input.size(), Vec::new());
        let results = (0..rows).map(|row| {
            read(input, &a[row * bytes..][..bytes], &mut values);
            reduce(&values)
        });
        expect(output, got, &results.collect::<Vec<_>>(), 0)
    };
    match case.shape {
        Shape::Matmul(shape) => product::judge(case, &shape, [a, b, old], got),
        Shape::Add(_) => elementwise(b, &i64::wrapping_add),
        Shape::Mul(_) => elementwise(b, &i64::wrapping_mul),
        Shape::Axpy(_) => {
            let alpha = whole::Factor::new(case.scales()[0]);
            elementwise(old, &|x, y| alpha.times(x).wrapping_add(y))
        }
        Shape::Sum(rows, cols) => {
            by_rows(rows, cols, &|row| row.iter().copied().fold(0, i64::wrapping_add))
        }
        Shape::Max(rows, cols) => {
            // The top bit of a u64 is read as a sign.
            let flip = if input == DataType::U64 { i64::MIN } else { 0 };
            by_rows(rows, cols, &|row| {
                row.iter().fold(i64::MIN, |max, it| max.max(it ^ flip)) ^ flip
            })
        }
    }
}
