//! Operands with fractions, NaN and infinities, and the plain reference that judges their results.

use crate::POISON;
use crate::case::{Case, Shape, Values};
use crate::number::{Number, compare, decode, encode, sample};
use crate::product::{Product, Scale};

/// An element-wise case of [`Values::Special`] has each pair of these.
pub(crate) const SPECIALS: [f64; 5] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, 1.0];

pub(crate) fn fill(case: &Case, operands: [&mut [u8]; 3]) {
    let ((input, output), [a, b, out]) = (case.types, case.lens());
    let mut values = [sample(input, a, 1), sample(input, b, 2), sample(output, out, 3)];
    match (case.shape, case.values) {
        // When beta is 0, `c` is not read, so NaNs there must leave no trace.
        (Shape::Matmul(Product { beta: Scale::Zero, .. }), _) => values[2].fill(POISON),
        (Shape::Sum(_, cols) | Shape::Max(_, cols), Values::Special) => {
            for on_diagonal in values[0].chunks_mut(input.size()).step_by(cols + 1) {
                on_diagonal.fill(POISON);
            }
        }
        (_, Values::Negative) => {
            values[0] = encode(input, (0..a).map(|index| -1.0 - (index * 7 % 97) as f64));
        }
        (shape, Values::Special) => {
            let second = if matches!(shape, Shape::Axpy(_)) { 2 } else { 1 };
            values[0] = encode(input, SPECIALS.into_iter().flat_map(|it| [it; SPECIALS.len()]));
            values[second] = encode(input, SPECIALS.repeat(SPECIALS.len()));
        }
        _ => {}
    }
    for (operand, values) in operands.into_iter().zip(values) {
        operand.copy_from_slice(&values);
    }
}

pub(crate) fn judge(case: &Case, [a, b, old]: [&[u8]; 3], got: &[u8]) -> Result<(), String> {
    let (input, output) = case.types;
    let (a, b, mut out) = (decode(input, a), decode(input, b), decode(output, old));
    let [alpha, beta] = case.scales().map(|scale| {
        if output.is_float() { Number::real(scale) } else { Number::Whole(scale as i128) }
    });
    let sum = |terms: &mut dyn Iterator<Item = Number>| terms.fold(Number::Whole(0), |a, b| a + b);
    let mut each = |result: &dyn Fn(usize, Number) -> Number| {
        for (index, element) in out.iter_mut().enumerate() {
            *element = result(index, *element);
        }
    };
    // The number of roundings that lead to each element.
    let steps = match case.shape {
        Shape::Add(_) => {
            each(&|index, _| a[index] + b[index]);
            1
        }
        Shape::Mul(_) => {
            each(&|index, _| a[index] * b[index]);
            1
        }
        Shape::Axpy(_) => {
            each(&|index, old| alpha * a[index] + old);
            2
        }
        Shape::Sum(_, cols) => {
            each(&|row, _| sum(&mut a[row * cols..][..cols].iter().copied()));
            cols
        }
        Shape::Max(_, cols) => {
            let greatest = |row: &[Number]| row.iter().copied().fold(row[0], Number::max);
            each(&|row, _| greatest(&a[row * cols..][..cols]));
            0
        }
        Shape::Matmul(product @ Product { sizes: [m, k, n], batch, .. }) => {
            let [in_a, in_b, in_c] = product.layouts();
            for index in 0..batch * m * n {
                let (matrix, row, col) = (index / (m * n), index / n % m, index % n);
                let term =
                    |inner| a[in_a.index(matrix, row, inner)] * b[in_b.index(matrix, inner, col)];
                let dot = alpha * sum(&mut (0..k).map(term));
                let place = &mut out[in_c.index(matrix, row, col)];
                *place = if product.beta == Scale::Zero { dot } else { dot + beta * *place };
            }
            k + 3
        }
    };
    compare(case.types, got, &out, steps)
}
