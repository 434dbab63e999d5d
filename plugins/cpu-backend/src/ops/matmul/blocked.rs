//! The product of floats. It is cut into tiles that workers take, and each tile into blocks of `b`
//! that are packed to stay in the second-level cache while every row of `a` passes by.
//!
//! Each sum is taken in the same order however the result is cut, so the number of threads changes
//! no bit of it.

use std::ops::Range;

use hotbay_plugin_api::{Matmul, Matrix, Result};

use super::pack::{View, pack_a, pack_b};
use super::strip::{Float, ROWS, Rows, Strip};
use super::{SHARED_FROM, finish, multiplications, scales};
use crate::memory::Place;
use crate::ops::number::{Arithmetic, Number};
use crate::workers::Workers;

/// A block of `b` is this many rows of this many bytes: half of a small second-level cache.
const DEPTH: usize = 256;
const WIDTH_BYTES: usize = 1024;
/// The most rows in a tile whose sums wait in scratch memory.
const STAGED_ROWS: usize = 40 * ROWS;
/// Multiplications that take one worker some milliseconds.
const LONG: usize = 1 << 27;
/// Up to this many rows, packing a transposed `b` costs more than multiplying by it.
const THIN: usize = 16;

/// The same product with every matrix transposed.
fn flipped(op: &Matmul<Place>) -> Matmul<Place> {
    let flip = |matrix: Matrix<Place>| Matrix { transposed: !matrix.transposed, ..matrix };
    Matmul { m: op.n, n: op.m, a: flip(op.b), b: flip(op.a), c: flip(op.c), ..*op }
}

pub(super) fn multiply<T, O>(workers: &Workers, op: &Matmul<Place>) -> Result<()>
where
    T: Number<Wide: Float>,
    O: Number<Wide = T::Wide>,
{
    let op = &if op.b.transposed && op.m <= THIN && op.n > op.m { flipped(op) } else { *op };
    let hands = (multiplications(op) / SHARED_FROM).clamp(1, workers.count());
    let is_staged = View::<O>::of(&op.c, 0).in_place().is_none();
    let most = (if is_staged { STAGED_ROWS } else { op.m }, WIDTH_BYTES / size_of::<T::Wide>());
    let (height, width) = tile_size(op, most, hands);
    let (down, across) = (op.m.div_ceil(height), op.n.div_ceil(width));
    let tiles = op.batch * down * across;
    let piece = if hands == 1 { tiles } else { (tiles / (8 * hands)).max(1) };
    workers.split(tiles, piece, |tiles| {
        let mut scratch = workers.scratch();
        for tile in tiles {
            let (row, col) = (tile / across % down * height, tile % across * width);
            let (rows, cols) = (row..op.m.min(row + height), col..op.n.min(col + width));
            // SAFETY: see `Place`. The tiles lie inside the result and do not overlap.
            unsafe { multiply_tile::<T, O>(op, tile / across / down, rows, cols, scratch.get()) };
        }
    })
}

/// Cuts the result until its tiles are small enough, and can be shared evenly.
fn tile_size(op: &Matmul<Place>, most: (usize, usize), hands: usize) -> (usize, usize) {
    let (mut down, mut across) = (op.m.div_ceil(most.0), op.n.div_ceil(most.1));
    // Long work is cut finer, so that a worker which is held up leaves some of it to the others.
    let fewest = if hands > 1 && multiplications(op) / hands >= LONG { 4 * hands } else { hands };
    loop {
        let height = op.m.div_ceil(down).next_multiple_of(ROWS);
        let width = op.n.div_ceil(across).next_multiple_of(32);
        let tiles = op.batch * op.m.div_ceil(height) * op.n.div_ceil(width);
        let is_even = (tiles >= fewest && tiles.is_multiple_of(hands)) || tiles >= 8 * hands;
        if is_even || (height <= 4 * ROWS && width <= 32) {
            return (height, width);
        }
        // Tiles above each other pack the same block twice; those side by side only read `a` twice.
        if width > 32 && 4 * width >= height {
            across += 1;
        } else {
            down += 1;
        }
    }
}

/// # Safety
///
/// The tile must lie inside the result, and no other thread may use it. It must be no larger than
/// [`multiply`] allows.
unsafe fn multiply_tile<T, O>(
    op: &Matmul<Place>,
    batch: usize,
    rows: Range<usize>,
    cols: Range<usize>,
    scratch: &mut [T::Wide],
) where
    T: Number<Wide: Float>,
    O: Number<Wide = T::Wide>,
{
    let line = T::Wide::LINE;
    let a = View::<T>::of(&op.a, batch).from(rows.start, 0);
    let b = View::<T>::of(&op.b, batch).from(0, cols.start);
    let c = View::<O>::of(&op.c, batch).from(rows.start, cols.start);
    let (rows, cols) = (rows.len(), cols.len());
    let most_depth = op.k.div_ceil(op.k.div_ceil(DEPTH));

    // A spare line after each panel and row spreads them over the cache's sets.
    let mut rest = scratch;
    let mut reserve = |count: usize, step: usize| {
        let part = rest.split_off_mut(..count * step).expect("the scratch memory holds a tile");
        Rows { first: part.as_mut_ptr(), step }
    };
    let packed_b = reserve(cols.div_ceil(line), (most_depth + 1) * line);
    let packed_a = reserve(ROWS, DEPTH + line);
    let (sums, (alpha, first_beta)) = match c.in_place() {
        Some(c) => (c, scales(op)),
        None => (reserve(rows, cols), (T::Wide::ONE, T::Wide::ZERO)),
    };

    for inner in (0..op.k).step_by(most_depth) {
        let depth = most_depth.min(op.k - inner);
        let beta = if inner == 0 { first_beta } else { T::Wide::ONE };
        // SAFETY: the caller's promise keeps each part inside its matrix, and each copy fits in
        // what was reserved for it.
        unsafe {
            pack_b(b.from(inner, 0), depth, cols, packed_b);
            for row in (0..rows).step_by(ROWS) {
                let (rows, a) = (ROWS.min(rows - row), a.from(row, inner));
                let a = a.in_place().unwrap_or_else(|| pack_a(a, rows, depth, packed_a));
                let (b, c) = (packed_b, Rows { first: sums.at(row, 0), ..sums });
                Float::multiply(&Strip { rows, depth, cols, a, b, c, alpha, beta });
            }
        }
    }
    if c.in_place().is_none() {
        let scales = scales(op);
        for row in 0..rows {
            // SAFETY: the element is inside the tile, and its sum was written above.
            (0..cols).for_each(|col| unsafe { finish(c.at(row, col), *sums.at(row, col), scales) });
        }
    }
}
