//! The innermost loops of a thin product, which read `b` once, where it lies.
//!
//! Both add to `sums` the products of some rows of `a` with each line of `b`. `a` must be as
//! [`pack::rows`](super::pack::rows) leaves it, the rows of `sums` must be padded to a cache line, and the
//! block must lie inside its factor. With scales, it must start at a multiple of 64 along `k`.

use bytemuck::Zeroable;

use super::isa::{Isa, prefetch};
use super::lane::{Lane, Rows, Vector, lanes};
use super::lines::{Lines, SCALED_TOGETHER, Stored};

/// A tile has up to three rows of this many vectors, which with their factors fill AVX2's 16 registers.
const WIDTH: usize = 4;

/// Runs `$tile` on all the rows, with `$row` as the first of `$count` at a time.
macro_rules! by_rows {
    ($rows:expr, |$row:ident, $count:ident| $tile:expr) => {{
        let mut $row = 0;
        while $row < $rows {
            macro_rules! take {
                ($height:literal) => {{
                    const $count: usize = $height;
                    $tile;
                    $height
                }};
            }
            $row += match $rows - $row {
                1 => take!(1),
                2 | 4 => take!(2),
                _ => take!(3),
            };
        }
    }};
}

/// For a `b` whose lines lie along memory. Each sum is taken in the lanes of a vector.
///
/// # Safety
///
/// See the module.
#[inline(always)]
pub(super) unsafe fn dots<T: Stored, I: Isa>(
    isa: I,
    a: Rows<T::Lane>,
    rows: usize,
    b: Lines<T>,
    sums: Rows<T::Lane>,
) {
    const AHEAD_BYTES: usize = 512;
    // A tile has a line from each quarter of the block. Lines often follow each other in memory, and each quarter
    // is then one long run, which the processor fetches best.
    let tiles = b.count.div_ceil(WIDTH);
    // Fetching the next of very long lines would push those in use out of the first-level cache.
    let ahead = match b.elements * size_of::<T>() {
        bytes @ ..=4096 => AHEAD_BYTES.div_ceil(bytes) * b.line_step,
        _ => AHEAD_BYTES / size_of::<T>(),
    };
    for tile in 0..tiles {
        let lines = std::array::from_fn(|quarter| quarter * tiles + tile);
        // SAFETY: the caller's promise.
        by_rows!(rows, |row, R| unsafe {
            dot_tile::<T, I, R>(isa, a.from(row, 0), (b, lines, ahead), sums.from(row, 0))
        });
    }
}

/// It fetches what lies `ahead` elements beyond what it reads.
#[inline(always)]
unsafe fn dot_tile<T: Stored, I: Isa, const R: usize>(
    isa: I,
    a: Rows<T::Lane>,
    (b, places, ahead): (Lines<T>, [usize; WIDTH], usize),
    to: Rows<T::Lane>,
) {
    let lanes = lanes::<T::Lane, I>();
    // The last line stands in for any beyond it, whose sums fall in the padding.
    let lines = places.map(|line| line.min(b.count - 1));
    let mut sums = [[<Vector<T::Lane, I>>::zeroed(); WIDTH]; R];
    macro_rules! add_products {
        ($read:ident, $inner:expr) => {
            // SAFETY: the caller's promise. `a` is padded, and `along` gets only whole vectors.
            unsafe {
                let left: [_; R] = std::array::from_fn(|row| a.load(row, $inner));
                for index in 0..WIDTH {
                    let right = b.$read(isa, lines[index], $inner);
                    for row in 0..R {
                        sums[row][index] =
                            T::Lane::mul_add(isa, [left[row], right, sums[row][index]]);
                    }
                }
            }
        };
    }
    // Each turn takes a cache line of each line.
    let turn = 64 / size_of::<T>() / T::Lane::DEPTH;
    let mut inner = 0;
    // Weights that share a scale are summed first, and scaled once. A block starts where such a group does.
    while const { T::IS_SCALED } && inner + SCALED_TOGETHER <= b.whole_depth() {
        for (index, line) in lines.into_iter().enumerate() {
            let (from, mut parts) = (b.along_at(line, inner), [Zeroable::zeroed(); R]);
            prefetch(from.wrapping_add(ahead));
            // SAFETY: the caller's promise, and the whole group is inside the block.
            unsafe {
                for at in (0..SCALED_TOGETHER / lanes).map(|vector| vector * lanes) {
                    let right = T::along(isa, from.add(at));
                    for (row, part) in parts.iter_mut().enumerate() {
                        *part = T::Lane::mul_add(isa, [a.load(row, inner + at), right, *part]);
                    }
                }
                let scale = T::Lane::splat(isa, bytemuck::cast(*b.scale_at(line, inner)));
                for (sums, part) in sums.iter_mut().zip(parts) {
                    sums[index] = T::Lane::scale_add(isa, [scale, part, sums[index]]);
                }
            }
        }
        inner += SCALED_TOGETHER;
    }
    while const { !T::IS_SCALED } && inner + turn <= b.whole_depth() {
        for line in lines {
            prefetch(b.along_at(line, inner).wrapping_add(ahead));
        }
        for vector in 0..turn / lanes {
            add_products!(along, inner + vector * lanes);
        }
        inner += turn;
    }
    while inner + lanes <= b.whole_depth() {
        add_products!(along, inner);
        inner += lanes;
    }
    if inner < b.depth {
        add_products!(along_edge, inner);
    }
    for (row, sums) in sums.into_iter().enumerate() {
        for (index, vector) in places.into_iter().zip(sums) {
            // SAFETY: the caller's promise.
            unsafe { *to.at(row, index) = (*to.at(row, index)).plus_lanes(isa, vector) };
        }
    }
}

/// For a `b` whose lines lie side by side. It passes over all the sums for each few stored rows of `b`, so
/// that it reads each of those from end to end.
///
/// # Safety
///
/// See the module.
#[inline(always)]
pub(super) unsafe fn sweep<T: Stored, I: Isa>(
    isa: I,
    a: Rows<T::Lane>,
    rows: usize,
    b: Lines<T>,
    sums: Rows<T::Lane>,
) {
    /// The stored rows in one pass.
    const PASS: usize = 8;
    let (step, lanes) = (PASS / T::Lane::DEPTH, lanes::<T::Lane, I>());
    for pass in 0..b.depth.div_ceil(step) {
        let inner = pass * step..b.depth.min((pass + 1) * step);
        let mut line = 0;
        macro_rules! tile {
            ($rows:expr, $vectors:expr, $row:expr) => {
                // SAFETY: the caller's promise. Only a tile of one vector has lines outside the block.
                unsafe {
                    sweep_tile::<T, I, { $rows }, { $vectors }>(
                        isa,
                        a.from($row, 0),
                        (b, line, inner.clone()),
                        sums.from($row, line),
                    )
                }
            };
        }
        // One row leaves the registers for a wider tile, which takes whole cache lines even of i8.
        while rows == 1 && line + 2 * WIDTH * lanes <= b.count {
            tile!(1, 2 * WIDTH, 0);
            line += 2 * WIDTH * lanes;
        }
        while line + WIDTH * lanes <= b.count {
            for row in 0..PASS {
                for part in 0..(WIDTH * lanes * size_of::<T>()).div_ceil(64) {
                    let here = b.row(inner.start, row).wrapping_add(line);
                    prefetch(here.wrapping_byte_add(128 + 64 * part));
                }
            }
            by_rows!(rows, |row, R| tile!(R, WIDTH, row));
            line += WIDTH * lanes;
        }
        while line < b.count {
            by_rows!(rows, |row, R| tile!(R, 1, row));
            line += lanes;
        }
    }
}

/// Only a tile of one vector may reach past the last line.
#[inline(always)]
unsafe fn sweep_tile<T: Stored, I: Isa, const R: usize, const V: usize>(
    isa: I,
    a: Rows<T::Lane>,
    (b, line, inner): (Lines<T>, usize, std::ops::Range<usize>),
    to: Rows<T::Lane>,
) {
    let lanes = lanes::<T::Lane, I>();
    let mut sums = [[<Vector<T::Lane, I>>::zeroed(); V]; R];
    // SAFETY: the caller's promise.
    unsafe {
        for (row, sums) in sums.iter_mut().enumerate() {
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = to.load(row, vector * lanes);
            }
        }
        for inner in inner {
            let mut left = [Zeroable::zeroed(); R];
            for (row, left) in left.iter_mut().enumerate() {
                *left = Lane::splat(isa, *a.at(row, inner));
            }
            for vector in 0..V {
                let right = match V {
                    1 => b.across_edge(isa, line, inner),
                    _ => b.across(isa, line + vector * lanes, inner),
                };
                for (sums, left) in sums.iter_mut().zip(left) {
                    sums[vector] = T::Lane::mul_add(isa, [left, right, sums[vector]]);
                }
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            for (vector, &sum) in sums.iter().enumerate() {
                to.store(row, vector * lanes, sum);
            }
        }
    }
}
