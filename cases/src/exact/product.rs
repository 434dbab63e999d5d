//! An exact matrix product, judged by Freivalds's method in time that follows its operands' sizes.
//!
//! For a random vector `r`, a right `c` has `c r = alpha a (b r) + beta old r`. A row for which that
//! fails is then computed in full, which names the wrong element. It also acquits a row that only
//! had to be rounded.

use hotbay_plugin_api::DataType;

use super::PIECE;
use super::whole::{Factor, Source, expect, read};
use crate::case::Case;
use crate::product::{Layout, Product, Scale};
use crate::random::Random;
use crate::{FENCE, POISON};

pub(super) fn fill(case: &Case, product: &Product, operands: [&mut [u8]; 3], random: &mut Random) {
    let ((input, output), k) = (case.types, product.sizes[1]);
    let [alpha, beta] = case.scales().map(Factor::new);
    let sources = [
        Some(Source::for_sum(input, k, alpha.step())),
        Some(Source::factor(input, k)),
        // When beta is 0, `c` is not read, so NaNs there must leave no trace.
        (product.beta != Scale::Zero).then(|| Source::new(output, 3, beta.step())),
    ];
    for (which, (bytes, layout)) in operands.into_iter().zip(product.layouts()).enumerate() {
        match &sources[which] {
            Some(source) => source.fill(bytes, random),
            None => bytes.fill(POISON),
        }
        let (data_type, guard) = [(input, POISON), (input, POISON), (output, FENCE)][which];
        layout.for_each_gap(data_type.size(), |gap| bytes[gap].fill(guard));
    }
}

/// One matrix of a batch.
#[derive(Clone, Copy)]
struct Matrix<'a> {
    bytes: &'a [u8],
    data_type: DataType,
    layout: Layout,
    index: usize,
}

impl Matrix<'_> {
    fn stored_row(&self, row: usize) -> &[u8] {
        &self.bytes[self.layout.row(self.index, row, self.data_type.size())]
    }

    fn transposed(mut self) -> Self {
        self.layout.is_transposed ^= true;
        self
    }

    fn times(&self, vector: &[i64], values: &mut Vec<i64>) -> Vec<i64> {
        let Layout { is_transposed, rows, cols, leading, .. } = self.layout;
        let mut result = vec![0_i64; if is_transposed { cols } else { rows }];
        // Short rows are read many at a time, with the gaps between them.
        let at_once = (PIECE / leading).max(1);
        for first in (0..rows).step_by(at_once).filter(|_| cols > 0) {
            let [head, tail] = [first, rows.min(first + at_once) - 1]
                .map(|row| self.layout.row(self.index, row, self.data_type.size()));
            read(self.data_type, &self.bytes[head.start..tail.end], values);
            let stored = values.chunks(leading).map(|row| &row[..cols]);
            if is_transposed {
                for (row, &factor) in stored.zip(&vector[first..]) {
                    for (sum, value) in result.iter_mut().zip(row) {
                        *sum = sum.wrapping_add(value.wrapping_mul(factor));
                    }
                }
            } else {
                for (row, sum) in stored.zip(&mut result[first..]) {
                    let terms = row.iter().zip(vector).map(|(a, &b)| a.wrapping_mul(b));
                    *sum = terms.fold(0, i64::wrapping_add);
                }
            }
        }
        result
    }
}

pub(super) fn judge(
    case: &Case,
    product: &Product,
    [a, b, old]: [&[u8]; 3],
    got: &[u8],
) -> Result<(), String> {
    let ((input, output), [m, _, n]) = (case.types, product.sizes);
    let ([in_a, in_b, in_c], [alpha, beta]) = (product.layouts(), case.scales().map(Factor::new));
    let ignored_bits = if output.is_float() { 0 } else { 64 - 8 * output.size() };
    // Odd weights keep a single error from wrapping to nothing.
    let mut random = Random::new(1);
    let weights: Vec<_> = (0..n).map(|_| (random.word() >> 44) as i64 | 1).collect();
    let combine = |dot, old| alpha.times(dot).wrapping_add(beta.times(old));
    let values = &mut Vec::new();
    for index in 0..product.batch {
        let matrix = |bytes, data_type, layout| Matrix { bytes, data_type, layout, index };
        let (a, b) = (matrix(a, input, in_a), matrix(b, input, in_b));
        let (old, got) = (matrix(old, output, in_c), matrix(got, output, in_c));
        let olds =
            if product.beta == Scale::Zero { vec![0; m] } else { old.times(&weights, values) };
        let (dots, found) =
            (a.times(&b.times(&weights, values), values), got.times(&weights, values));
        let is_off = |&row: &usize| {
            found[row].wrapping_sub(combine(dots[row], olds[row])) << ignored_bits != 0
        };
        for row in (0..m).filter(is_off) {
            let only_this_row: Vec<_> = (0..m).map(|other| i64::from(other == row)).collect();
            let dots = b.transposed().times(&a.transposed().times(&only_this_row, values), values);
            let mut expected = Vec::new();
            read(output, old.stored_row(row), &mut expected);
            for (element, dot) in expected.iter_mut().zip(dots) {
                *element = combine(dot, *element);
            }
            expect(output, got.stored_row(row), &expected, in_c.index(index, row, 0))?;
        }
    }
    check_gaps(in_c, output.size(), got)
}

/// Fails if anything was written between the result's rows or its matrices.
fn check_gaps(layout: Layout, size: usize, got: &[u8]) -> Result<(), String> {
    let mut written = None;
    layout.for_each_gap(size, |mut gap| {
        written = written.or_else(|| gap.find(|&index| got[index] != FENCE));
    });
    match written.map(|index| index / size) {
        Some(index) => Err(format!("element {index}, between the result's rows, was written")),
        None => Ok(()),
    }
}
