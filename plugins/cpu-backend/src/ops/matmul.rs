//! The matrix product: blocked for floats, and a plain loop for integers.

mod blocked;
mod pack;
mod strip;

use hotbay_plugin_api::{DataType, Matmul, Matrix, Result, bf16, f16};

use super::number::{Arithmetic, Number};
use super::vectorized;
use crate::memory::Place;
use crate::stream::Stream;
use crate::workers::Workers;

/// The fewest multiplications that are worth a second worker.
const SHARED_FROM: usize = 1 << 19;

#[inline(never)]
pub(super) fn submit<T: Number, O: Number<Wide = T::Wide>>(
    stream: &mut Stream,
    op: Matmul<Place>,
) -> Result<()> {
    let work = multiplications(&op);
    let blocked: fn(&Workers, &Matmul<Place>) -> Result<()> = match (T::TYPE, O::TYPE) {
        _ if op.k == 0 || !T::TYPE.is_float() => {
            return stream.submit(work, move |workers| plain::<T, O>(workers, &op));
        }
        (DataType::F16, DataType::F16) => blocked::multiply::<f16, f16>,
        (DataType::F16, _) => blocked::multiply::<f16, f32>,
        (DataType::Bf16, DataType::Bf16) => blocked::multiply::<bf16, bf16>,
        (DataType::Bf16, _) => blocked::multiply::<bf16, f32>,
        (DataType::F32, _) => blocked::multiply::<f32, f32>,
        _ => blocked::multiply::<f64, f64>,
    };
    // A thin product is bound by moving its operands, not by multiplying them.
    let Matmul { m, k, n, batch, .. } = op;
    let moved = batch.saturating_mul(m * k + k * n + m * n);
    let nanoseconds = (work / 256).saturating_add(moved / 8).saturating_mul(size_of::<T::Wide>());
    stream.submit(nanoseconds, move |workers| blocked(workers, &op))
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
