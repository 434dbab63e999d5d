//! Copies blocks of the factors into the layouts that the innermost loops take, widening them to lanes.

use std::mem::MaybeUninit;

use super::factor::{Factor, rows_of};
use super::isa::{Isa, prefetch, with_isa};
use super::lane::{Lane, Rows, lanes};
use super::lines::{Block, Grain, Lines, Stored};

/// Copies each line to a row, with zeros up to a whole cache line.
///
/// # Safety
///
/// The block must lie inside its factor, and `to` must have that room.
#[inline(always)]
pub(super) unsafe fn rows<T: Stored, I: Isa>(
    isa: I,
    from: Lines<T>,
    grain: Grain,
    to: Rows<T::Lane>,
) {
    let lanes = lanes::<T::Lane, I>();
    let whole = if grain == Grain::Along { from.whole_depth() / lanes * lanes } else { 0 };
    // SAFETY: the caller's promise.
    unsafe {
        for line in 0..from.count {
            for vector in 0..whole / lanes {
                to.store(line, vector * lanes, from.along(isa, line, vector * lanes));
            }
        }
        for inner in whole..from.depth.next_multiple_of(T::Lane::LINE) {
            for line in 0..from.count {
                *to.at(line, inner) = from.lane(line, inner);
            }
        }
    }
}

/// Copies a block into panels. Each is a cache line of neighbouring lines for each place along `k`. The last
/// is padded with zeros, since stale values might be subnormal, and so slow.
///
/// # Safety
///
/// The block must lie inside its factor, and `to` must have a row for each panel.
pub(super) unsafe fn panels<W: Lane>(factor: &dyn Factor<W>, block: &Block, to: Rows<W>) {
    /// So much of each line is widened at a time, and is still in the first-level cache when it is turned.
    const PART: usize = 256;
    let mut room = MaybeUninit::<[[f64; PART]; 8]>::uninit();
    let spare = Rows { first: room.as_mut_ptr().cast(), step: PART };
    for (panel, first) in block.lines.clone().step_by(W::LINE).enumerate() {
        let lines = first..block.lines.end.min(first + W::LINE);
        let to = Rows { first: to.at(panel, 0), step: W::LINE };
        // SAFETY: the caller's promise. `spare` has a part of as many lines as a cache line has lanes, and
        // only what has been packed there is read.
        unsafe {
            if lines.len() < W::LINE {
                to.first.write_bytes(0, block.inner.len() * W::LINE);
            }
            for start in block.inner.clone().step_by(PART) {
                let inner = start..block.inner.end.min(start + PART);
                let part = Block { batch: block.batch, lines: lines.clone(), inner };
                let to = to.from(start - block.inner.start, 0);
                transpose(rows_of(factor, &part, spare), lines.len(), part.inner.len(), to);
            }
        }
    }
}

/// [`panels`], for a factor whose grain is [`Grain::Across`].
///
/// # Safety
///
/// As for [`panels`].
#[inline(always)]
pub(super) unsafe fn panels_across<T: Stored, I: Isa>(isa: I, from: Lines<T>, to: Rows<T::Lane>) {
    /// How many rows ahead to prefetch: the processor does not follow rows that lie far apart.
    const AHEAD: usize = 8;
    let (line, lanes, whole) = (T::Lane::LINE, lanes::<T::Lane, I>(), from.count / T::Lane::LINE);
    // SAFETY: the caller's promise.
    unsafe {
        for inner in 0..from.depth {
            for panel in 0..whole {
                for row in 0..T::Lane::DEPTH {
                    prefetch(from.row(AHEAD + inner, row).wrapping_add(panel * line));
                }
                for vector in 0..line / lanes {
                    let values = from.across(isa, panel * line + vector * lanes, inner);
                    to.store(panel, inner * line + vector * lanes, values);
                }
            }
            for vector in 0..usize::from(whole * line < from.count) * line / lanes {
                let values = from.across_edge(isa, whole * line + vector * lanes, inner);
                to.store(whole, inner * line + vector * lanes, values);
            }
        }
    }
}

/// # Safety
///
/// `from` must hold `rows` by `cols` elements, and `to` must have room for them the other way.
pub(super) unsafe fn transpose<W: Lane>(from: Rows<W>, rows: usize, cols: usize, to: Rows<W>) {
    let (whole_rows, whole_cols) = (rows / 8 * 8, cols / 8 * 8);
    // SAFETY: the caller's promise.
    unsafe {
        with_isa!(f32, |isa| {
            for row in 0..rows / 8 {
                for col in 0..cols / 8 {
                    isa.transpose(from.from(8 * row, 8 * col), to.from(8 * col, 8 * row));
                }
            }
        });
        for row in 0..rows {
            for col in if row < whole_rows { whole_cols } else { 0 }..cols {
                *to.at(col, row) = *from.at(row, col);
            }
        }
    }
}
