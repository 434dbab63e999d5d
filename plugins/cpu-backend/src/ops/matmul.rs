//! The matrix product: `gemm` for floats, and a plain loop for integers and tiny shapes.

use std::ops::Range;

use hotbay_plugin_api::{Error, Matmul, Matrix, Result};

use super::number::{Arithmetic, Number};
use super::vectorized;
use crate::memory::Place;
use crate::stream::Stream;
use crate::workers::Workers;

/// Up to this many multiplications, a product takes the plain loop.
const TINY: usize = 4096;
/// The fewest multiplications that are worth a second worker.
const SHARED_FROM: usize = 1 << 20;

pub(super) fn submit<T: Number, O: Number<Wide = T::Wide>>(
    stream: &mut Stream,
    op: Matmul<Place>,
) -> Result<()> {
    let work = multiplications(&op);
    if work <= TINY || op.k == 0 || !T::TYPE.is_float() {
        return stream.submit(work, move |workers| plain::<T, O>(workers, &op));
    }
    // Never on the caller's thread: `gemm` keeps a large buffer for each thread that it has run
    // on, which only a thread that ends before the plugin is unloaded gives back.
    stream.submit(usize::MAX, move |workers| {
        if T::TYPE == T::TYPE.computed_as() {
            blocked::<T::Wide>(workers, &op)
        } else {
            through_f32::<T, O>(workers, &op)
        }
    })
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

/// Runs `gemm` on operands that are all of `W`, which is f32 or f64.
fn blocked<W: Arithmetic>(workers: &Workers, op: &Matmul<Place>) -> Result<()> {
    let hands = (multiplications(op) / SHARED_FROM).clamp(1, workers.count());
    // Whole products if there are enough of them; else slabs of each along its longer side.
    let slabs = if op.batch.is_multiple_of(hands) || op.batch >= 4 * hands { 1 } else { hands };
    let side = op.m.max(op.n);
    let thickness = side.div_ceil(slabs).next_multiple_of(16);
    let slabs = side.div_ceil(thickness);
    let tiles = op.batch * slabs;
    workers.split(tiles, if hands == 1 { tiles } else { tiles.div_ceil(4 * hands) }, |tiles| {
        for tile in tiles {
            let start = tile % slabs * thickness;
            let slab = start..side.min(start + thickness);
            let (rows, cols) = if op.m >= op.n { (slab, 0..op.n) } else { (0..op.m, slab) };
            // SAFETY: the tiles lie inside the result and do not overlap.
            unsafe { multiply_tile::<W>(op, tile / slabs, rows, cols) };
        }
    })
}

/// # Safety
///
/// The tile must lie inside the result, and no other thread may use it.
unsafe fn multiply_tile<W: Arithmetic>(
    op: &Matmul<Place>,
    batch: usize,
    rows: Range<usize>,
    cols: Range<usize>,
) {
    let (alpha, beta) = scales::<W>(op);
    let [a, b, c] = [op.a, op.b, op.c].map(|matrix| {
        let (row, col) = matrix.steps();
        (row as isize, col as isize)
    });
    // SAFETY: see `Place`, and the caller's promise. `gemm` calls our beta alpha, and the reverse.
    unsafe {
        gemm::gemm::<W>(
            rows.len(),
            cols.len(),
            op.k,
            element(&op.c, batch, rows.start, cols.start),
            c.1,
            c.0,
            beta != W::ZERO,
            element(&op.a, batch, rows.start, 0),
            a.1,
            a.0,
            element(&op.b, batch, 0, cols.start),
            b.1,
            b.0,
            beta,
            alpha,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}

/// Multiplies half types by way of dense f32 copies, so that each result is rounded once.
fn through_f32<T: Number, O: Number<Wide = T::Wide>>(
    workers: &Workers,
    op: &Matmul<Place>,
) -> Result<()> {
    let Matmul { m, k, n, .. } = *op;
    let scratch = |len: usize| {
        let mut values = Vec::new();
        values
            .try_reserve_exact(len)
            .map_err(|_| Error::out_of_memory("no room for an f32 copy of a matrix"))?;
        values.resize(len, T::Wide::ZERO);
        Ok::<_, Error>(values)
    };
    let (mut a, mut b, mut c) = (scratch(m * k)?, scratch(k * n)?, scratch(m * n)?);
    let dense = |values: &mut [T::Wide], leading| Matrix {
        data: Place::of_slice(values),
        transposed: false,
        leading,
        stride: 0,
    };
    for batch in 0..op.batch {
        for (copy, matrix, cols) in [(&mut a, &op.a, k), (&mut b, &op.b, n)] {
            for (row, values) in copy.chunks_mut(cols).enumerate() {
                for (col, value) in values.iter_mut().enumerate() {
                    // SAFETY: see `Place`. The index is inside the matrix.
                    *value = unsafe { element::<T>(matrix, batch, row, col).read() }.widen();
                }
            }
        }
        let (a, b, product) = (dense(&mut a, k), dense(&mut b, n), dense(&mut c, n));
        blocked::<T::Wide>(
            workers,
            &Matmul { batch: 1, alpha: 1.0, beta: 0.0, a, b, c: product, ..*op },
        )?;
        for (index, &dot) in c.iter().enumerate() {
            // SAFETY: see `Place`. The index is inside the result, which only this thread writes.
            unsafe { finish(element::<O>(&op.c, batch, index / n, index % n), dot, scales(op)) };
        }
    }
    Ok(())
}
