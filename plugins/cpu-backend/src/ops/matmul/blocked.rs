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

/// A block of `b` takes half of a small second-level cache. The deeper it is, the less often the
/// result is read and written.
const BLOCK_BYTES: usize = 256 << 10;
const MOST_DEPTH: usize = 1024;
/// A block's rows are a multiple of the widest strip of registers, and at most four.
const NARROWEST_BYTES: usize = BLOCK_BYTES / MOST_DEPTH;
/// Tiles side by side read the same rows of `a`, of which this much stays in the third-level cache.
const SHARED_BYTES: usize = 4 << 20;
/// With fewer rows than this to pass by it, packing a block would cost more than that saves.
const FEWEST_ROWS: usize = 86 * ROWS;
/// The most rows in a tile whose sums wait in scratch memory.
const STAGED_ROWS: usize = 40 * ROWS;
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
    let (height, width) = tile_size(op, largest_tile::<O>(op), hands);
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

/// Cuts `k` into equal parts.
fn block_depth(k: usize) -> usize {
    k.div_ceil(k.div_ceil(MOST_DEPTH))
}

/// The most rows and columns that the caches and the scratch memory allow.
fn largest_tile<O: Number>(op: &Matmul<Place>) -> (usize, usize) {
    let size = size_of::<O::Wide>();
    let rows = match View::<O>::of(&op.c, 0).in_place() {
        Some(_) => (SHARED_BYTES / size / op.k).max(FEWEST_ROWS),
        None => STAGED_ROWS,
    };
    (rows, (MOST_DEPTH / block_depth(op.k)).min(4) * NARROWEST_BYTES / size)
}

/// Cuts the result until its tiles are small enough, and can be shared evenly.
fn tile_size(op: &Matmul<Place>, most: (usize, usize), hands: usize) -> (usize, usize) {
    let (mut down, mut across) = (op.m.div_ceil(most.0), op.n.div_ceil(most.1));
    loop {
        let height = op.m.div_ceil(down).next_multiple_of(ROWS);
        let width = op.n.div_ceil(across).next_multiple_of(32);
        let tiles = op.batch * op.m.div_ceil(height) * op.n.div_ceil(width);
        let is_even = tiles.is_multiple_of(hands) || tiles >= 8 * hands;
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
/// [`largest_tile`] allows.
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
    let most_depth = block_depth(op.k);

    // A spare line after each panel and row spreads them over the cache's sets.
    let mut rest = scratch;
    let mut reserve = |count: usize, step: usize| {
        let part = rest.split_off_mut(..count * step).expect("the scratch memory holds a tile");
        Rows { first: part.as_mut_ptr(), step }
    };
    let packed_b = reserve(cols.div_ceil(line), (most_depth + 1) * line);
    let packed_a = reserve(ROWS, most_depth + line);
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
