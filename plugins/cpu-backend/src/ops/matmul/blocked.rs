//! The product of floats. It is cut into tiles that workers take, and each tile into blocks of `b`
//! that are packed to stay in the second-level cache while every row of `a` passes by.
//!
//! Each sum is taken in the same order however the result is cut, so the number of threads changes
//! no bit of it.

use std::array::from_fn;
use std::ops::Range;

use hotbay_plugin_api::{Matmul, Matrix, Result};

use super::strip::{Float, ROWS, Rows, Strip, prefetch};
use super::{SHARED_FROM, finish, multiplications, scales};
use crate::memory::Place;
use crate::ops::number::{Arithmetic, Number};
use crate::ops::vectorized;
use crate::workers::Workers;

/// A block of `b` is this many rows of this many bytes: half of a small second-level cache.
const DEPTH: usize = 256;
const WIDTH_BYTES: usize = 1024;
/// The most rows in a tile whose sums wait in scratch memory.
const STAGED_ROWS: usize = 40 * ROWS;
/// Up to this many rows, packing a transposed `b` costs more than multiplying by it.
const THIN: usize = 16;

/// One matrix of a batch, with its elements anywhere.
#[derive(Clone, Copy)]
struct View<T> {
    first: *mut T,
    row_step: usize,
    col_step: usize,
}

impl<T: Number> View<T> {
    fn of(matrix: &Matrix<Place>, batch: usize) -> Self {
        let (row_step, col_step) = matrix.steps();
        Self { first: matrix.data.at(batch * matrix.stride), row_step, col_step }
    }

    #[inline(always)]
    fn at(self, row: usize, col: usize) -> *mut T {
        self.first.wrapping_add(row * self.row_step + col * self.col_step)
    }

    fn from(self, row: usize, col: usize) -> Self {
        Self { first: self.at(row, col), ..self }
    }

    /// Itself, if a strip can use it where it lies.
    fn in_place(self) -> Option<Rows<T::Wide>> {
        let fits = self.col_step == 1 && size_of::<T>() == size_of::<T::Wide>();
        fits.then_some(Rows { first: self.first.cast(), step: self.row_step })
    }
}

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
                let next_a = a.from(ROWS, 0).in_place().unwrap_or(packed_a);
                let a = a.in_place().unwrap_or_else(|| pack_a(a, rows, depth, packed_a));
                let (b, c) = (packed_b, Rows { first: sums.at(row, 0), ..sums });
                Float::multiply(&Strip { rows, depth, cols, a, b, c, alpha, beta, next_a });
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

/// # Safety
///
/// Both sides must hold `rows` by `depth` elements.
unsafe fn pack_a<T: Number>(
    a: View<T>,
    rows: usize,
    depth: usize,
    to: Rows<T::Wide>,
) -> Rows<T::Wide> {
    for inner in 0..depth {
        // SAFETY: the caller's promise.
        (0..rows).for_each(|row| unsafe { *to.at(row, inner) = (*a.at(row, inner)).widen() });
    }
    to
}

/// Copies a block into panels, as a [`Strip`] takes them.
///
/// # Safety
///
/// `b` must hold `depth` by `cols` elements, adjacent in one direction, and `to` their panels.
unsafe fn pack_b<T: Number<Wide: Float>>(b: View<T>, depth: usize, cols: usize, to: Rows<T::Wide>) {
    /// How many rows ahead to prefetch: the processor does not follow rows that lie far apart.
    const AHEAD: usize = 4;
    vectorized(
        #[inline(always)]
        move || {
            let line = T::Wide::LINE;
            let place = |inner: usize, col: usize| to.at(col / line, inner * line + col % line);
            // SAFETY: the caller's promise. Each use below names eight elements inside the block.
            let read = |from: *mut T| unsafe { from.cast::<[T; 8]>().read() };
            // SAFETY: as above, and a line is a multiple of eight.
            let write =
                |inner, col, values| unsafe { place(inner, col).cast::<[_; 8]>().write(values) };
            // Whole eights go by vectors, whichever way `b` lies. The rest goes one by one.
            let whole_cols = cols / 8 * 8;
            let whole_depth = if b.col_step == 1 { depth } else { depth / 8 * 8 };
            if b.col_step == 1 {
                for inner in 0..depth {
                    let row = b.at(inner, 0);
                    for col in (0..whole_cols).step_by(8) {
                        prefetch(row.wrapping_add(AHEAD * b.row_step + col));
                        let values = read(row.wrapping_add(col));
                        write(inner, col, from_fn(|lane| values[lane].widen()));
                    }
                }
            } else {
                for col in (0..whole_cols).step_by(8) {
                    for inner in (0..whole_depth).step_by(8) {
                        let square: [_; 8] = from_fn(|lane| read(b.at(inner, col + lane)));
                        for row in 0..8 {
                            write(inner + row, col, from_fn(|lane| square[lane][row].widen()));
                        }
                    }
                }
            }
            for inner in 0..depth {
                let done = if inner < whole_depth { whole_cols } else { 0 };
                for col in done..cols.next_multiple_of(line) {
                    // SAFETY: the caller's promise. Stale padding might be subnormal, and so slow.
                    unsafe {
                        *place(inner, col) =
                            if col < cols { (*b.at(inner, col)).widen() } else { T::Wide::ZERO };
                    }
                }
            }
        },
    );
}
