//! The matrix product: vectorized for floats and i8, and a plain loop for other integers.

// Each uses only those above it, but that `isa` and `lane`, and `pack` and `factor`, go together.
mod cut;
mod isa;
mod lane;
mod lines;

mod factor;
mod output;
mod pack;
mod strip;
mod unpacked;

mod blocked;
mod linear;
mod product;
mod thin;

#[cfg(test)]
mod tests;

use hotbay_plugin_api::{DataType, Matmul, Matrix, Op, Result, bf16, f16, with_element};

use super::number::{Arithmetic, Number};
use super::vectorized;
use crate::memory::Place;
use crate::stream::Stream;
use crate::workers::Workers;
use factor::Typed;
use lane::Lane;
pub(crate) use linear::Linear;
use lines::Stored;
pub(crate) use lines::Strided;
use output::Scaled;
use product::Product;

/// The fewest multiplications that are worth a second worker.
const SHARED_FROM: usize = 1 << 19;
/// So many products of two i8 cannot overflow an i32.
const MOST_EXACT_DEPTH: usize = (1 << 17) - 1;

/// It is not generic, so that the loops are compiled once, in this crate. The types must be supported.
#[inline(never)]
pub(super) fn submit(stream: &mut Stream, op: Matmul<Place>) -> Result<()> {
    use DataType::{Bf16, F16, F32, F64, I8, I32, I64};
    let work = multiplications(&op);
    let multiply: fn(&Workers, &Matmul<Place>) -> Result<()> = match (op.input_type, op.output_type)
    {
        (F16, F16) if op.k > 0 => by_vectors::<f16, f16>,
        (F16, F32) if op.k > 0 => by_vectors::<f16, f32>,
        (Bf16, Bf16) if op.k > 0 => by_vectors::<bf16, bf16>,
        (Bf16, F32) if op.k > 0 => by_vectors::<bf16, f32>,
        (F32, F32) if op.k > 0 => by_vectors::<f32, f32>,
        (F64, F64) if op.k > 0 => by_vectors::<f64, f64>,
        (I8, I8) if op.k > 0 => by_vectors::<i8, i8>,
        (I8, I32) if op.k > 0 => by_vectors::<i8, i32>,
        (I8, I64) if (1..=MOST_EXACT_DEPTH).contains(&op.k) => by_vectors::<i8, i64>,
        (I8, I32) => plain::<i8, i32>,
        (input, output) => {
            let multiply: fn(&Workers, &Matmul<Place>) -> Result<()> = with_element!(input, T => match input == output {
                true => plain::<T, T>,
                false => plain::<T, <T as Number>::Wide>,
            }, else return Err(Op::Matmul(op).unsupported()));
            return stream.submit(work, move |workers| multiply(workers, &op));
        }
    };
    // A thin product is bound by moving its operands, not by multiplying them.
    let (Matmul { m, k, n, batch, .. }, size) = (op, op.input_type.size());
    let moved = batch.saturating_mul(m * k + k * n + m * n).saturating_mul(size);
    let nanoseconds = (work / 64).saturating_mul(size.div_ceil(4)).max(moved / 32);
    stream.submit_shared(nanoseconds, move |workers| multiply(workers, &op))
}

fn by_vectors<T: Stored, O: Number<Wide = <T::Lane as Number>::Wide>>(
    workers: &Workers,
    op: &Matmul<Place>,
) -> Result<()> {
    let strided = |matrix: &Matrix<Place>, is_turned: bool| {
        let (down, across) = matrix.steps();
        let steps =
            if is_turned { [matrix.stride, across, down] } else { [matrix.stride, down, across] };
        Strided { first: matrix.data, steps }
    };
    let (&Matmul { m, k, n, batch, .. }, (alpha, beta)) = (op, scales(op));
    let (a, b) =
        (&Typed::<T>::new(strided(&op.a, false), k), &Typed::<T>::new(strided(&op.b, true), k));
    let c = &Scaled::<O> { c: strided(&op.c, false), alpha, beta, bias: None };
    // SAFETY: see `Place`.
    unsafe {
        Product { batch, m, depth: k.div_ceil(T::Lane::DEPTH), n, a, b, c }.multiply(workers, false)
    }
}

fn multiplications(op: &Matmul<Place>) -> usize {
    [op.m, op.n, op.k.max(1)].into_iter().fold(op.batch, usize::saturating_mul)
}

/// The address of an element of one of the batch's matrices.
#[inline(always)]
fn element<T>(matrix: &Matrix<Place>, batch: usize, row: usize, col: usize) -> *mut T {
    let (row_step, col_step) = matrix.steps();
    matrix.data.at(batch * matrix.stride + row * row_step + col * col_step)
}

/// Scales a finished dot product into the result.
///
/// # Safety
///
/// `c` must be an element of the result that no other thread uses.
#[inline(always)]
unsafe fn finish<O: Number>(c: *mut O, dot: O::Wide, (alpha, beta): (O::Wide, O::Wide)) {
    let mut value = alpha.times(dot);
    // SAFETY: the caller's promise.
    unsafe {
        if beta != Arithmetic::ZERO {
            value = value.plus(beta.times(c.read().widen()));
        }
        c.write(O::narrow(value));
    }
}

fn scales<W: Arithmetic>(op: &Matmul<Place>) -> (W, W) {
    (W::from_f64(op.alpha), W::from_f64(op.beta))
}

fn plain<T: Number, O: Number<Wide = T::Wide>>(
    workers: &Workers,
    op: &Matmul<Place>,
) -> Result<()> {
    const WIDTH: usize = 32;
    let scales = scales(op);
    let rows_per_piece = (SHARED_FROM / op.n.saturating_mul(op.k.max(1))).max(1);
    workers.split(op.batch * op.m, rows_per_piece, |rows| {
        vectorized(
            #[inline(always)]
            || {
                for (batch, row) in rows.map(|index| (index / op.m, index % op.m)) {
                    for first in (0..op.n).step_by(WIDTH) {
                        let dots = &mut [T::Wide::ZERO; WIDTH][..WIDTH.min(op.n - first)];
                        // SAFETY: see `Place`. Every index is inside its matrix, and each row of the
                        // result has one worker.
                        unsafe {
                            for inner in 0..op.k {
                                let a = element::<T>(&op.a, batch, row, inner).read().widen();
                                for (col, dot) in dots.iter_mut().enumerate() {
                                    let b = element::<T>(&op.b, batch, inner, first + col).read();
                                    *dot = dot.plus(a.times(b.widen()));
                                }
                            }
                            for (col, &dot) in dots.iter().enumerate() {
                                finish(element::<O>(&op.c, batch, row, first + col), dot, scales);
                            }
                        }
                    }
                }
            },
        );
    })
}
