//! Sum and max, and the plan by which every reduction is shared among the workers.
//!
//! Values are combined pairwise, so a sum's error grows with the logarithm of its length. The
//! order depends on the shape alone, never on the number of threads.

use std::ops::Range;

use hotbay_plugin_api::{Reduce, Result};

use super::number::{Arithmetic, Number};
use super::vectorized;
use crate::memory::Place;
use crate::stream::Stream;
use crate::workers::Workers;

/// Elements that one worker takes at a time.
const PIECE: usize = 1 << 16;
/// Elements that are combined in running lanes, not by halving.
const BLOCK: usize = 2048;
const LANES: usize = 32;

/// Reduces each row. `part` reduces some columns of a row, and `finish` combines a row's parts
/// and stores the result.
pub(crate) fn by_rows<A: Copy + Default + Send + Sync>(
    workers: &Workers,
    (rows, cols): (usize, usize),
    part: impl Fn(usize, Range<usize>) -> A + Sync,
    finish: impl Fn(usize, &[A]) + Sync,
) -> Result<()> {
    if cols <= PIECE {
        return workers.split(rows, PIECE / cols.max(8), |rows| {
            rows.for_each(|row| finish(row, &[part(row, 0..cols)]));
        });
    }
    let per_row = cols.div_ceil(PIECE);
    let mut parts = vec![A::default(); rows * per_row];
    let slots = Place::of_slice(&mut parts);
    workers.split(rows * per_row, 4, |indices| {
        for index in indices {
            let start = index % per_row * PIECE;
            let value = part(index / per_row, start..cols.min(start + PIECE));
            // SAFETY: the index is inside `parts`, and has one worker.
            unsafe { slots.at::<A>(index).write(value) };
        }
    })?;
    parts.chunks(per_row).enumerate().for_each(|(row, parts)| finish(row, parts));
    Ok(())
}

fn fold<T: Number>(
    values: &[T],
    identity: T::Wide,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide + Copy,
) -> T::Wide {
    if values.len() > BLOCK {
        let (left, right) = values.split_at((values.len() / 2).next_multiple_of(LANES));
        return combine(fold(left, identity, combine), fold(right, identity, combine));
    }
    let in_turn = |values: &[T]| values.iter().fold(identity, |all, one| combine(all, one.widen()));
    let (groups, rest) = values.as_chunks::<LANES>();
    if groups.is_empty() {
        return in_turn(rest);
    }
    let mut lanes = vectorized(
        #[inline(always)]
        || {
            let mut lanes = [identity; LANES];
            for group in groups {
                for (lane, value) in lanes.iter_mut().zip(group) {
                    *lane = combine(*lane, value.widen());
                }
            }
            lanes
        },
    );
    for width in [16, 8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = combine(lanes[lane], lanes[lane + width]);
        }
    }
    combine(lanes[0], in_turn(rest))
}

fn submit<T: Number, O: Number<Wide = T::Wide>>(
    stream: &mut Stream,
    op: Reduce<Place>,
    identity: T::Wide,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide + Copy + Send + Sync + 'static,
) -> Result<()> {
    let Reduce { rows, cols, input, out, .. } = op;
    stream.submit(rows.saturating_mul(8 + cols / 8), move |workers| {
        let part = |row: usize, range: Range<usize>| {
            // SAFETY: see `Place`. The range is inside the row.
            let values =
                unsafe { input.slice::<T>(row * cols + range.start..row * cols + range.end) };
            fold(values, identity, combine)
        };
        by_rows(workers, (rows, cols), part, |row, parts| {
            // SAFETY: see `Place`. Each row is finished once.
            unsafe { out.at::<O>(row).write(O::narrow(fold(parts, identity, combine))) };
        })
    })
}

pub(super) fn sum<T: Number, O: Number<Wide = T::Wide>>(
    stream: &mut Stream,
    op: Reduce<Place>,
) -> Result<()> {
    submit::<T, O>(stream, op, Arithmetic::ZERO, Arithmetic::plus)
}

pub(super) fn max<T: Number>(stream: &mut Stream, op: Reduce<Place>) -> Result<()> {
    submit::<T, T>(stream, op, Arithmetic::LOWEST, Arithmetic::greater)
}
