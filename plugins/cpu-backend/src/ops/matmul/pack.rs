//! Copies parts of the factors into the layouts that a strip takes, widening half types.

use std::array::from_fn;

use hotbay_plugin_api::Matrix;

use super::strip::{Float, Rows, prefetch};
use crate::memory::Place;
use crate::ops::number::{Arithmetic, Number};
use crate::ops::vectorized;

/// One matrix of a batch, with its elements anywhere.
#[derive(Clone, Copy)]
pub(super) struct View<T> {
    first: *mut T,
    row_step: usize,
    col_step: usize,
}

impl<T: Number> View<T> {
    pub(super) fn of(matrix: &Matrix<Place>, batch: usize) -> Self {
        let (row_step, col_step) = matrix.steps();
        Self { first: matrix.data.at(batch * matrix.stride), row_step, col_step }
    }

    #[inline(always)]
    pub(super) fn at(self, row: usize, col: usize) -> *mut T {
        self.first.wrapping_add(row * self.row_step + col * self.col_step)
    }

    pub(super) fn from(self, row: usize, col: usize) -> Self {
        Self { first: self.at(row, col), ..self }
    }

    /// Itself, if a strip can use it where it lies.
    pub(super) fn in_place(self) -> Option<Rows<T::Wide>> {
        let fits = self.col_step == 1 && size_of::<T>() == size_of::<T::Wide>();
        fits.then_some(Rows { first: self.first.cast(), step: self.row_step })
    }
}

/// # Safety
///
/// Both sides must hold `rows` by `depth` elements.
pub(super) unsafe fn pack_a<T: Number>(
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

/// Copies a block into panels, each a cache line wide.
///
/// # Safety
///
/// `b` must hold `depth` by `cols` elements, adjacent in one direction, and `to` their panels.
pub(super) unsafe fn pack_b<T: Number<Wide: Float>>(
    b: View<T>,
    depth: usize,
    cols: usize,
    to: Rows<T::Wide>,
) {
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
                        let row_of = |row: usize| from_fn(|lane| square[lane][row].widen());
                        (0..8).for_each(|row| write(inner + row, col, row_of(row)));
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
