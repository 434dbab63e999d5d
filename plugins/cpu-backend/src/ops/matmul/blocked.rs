//! A product that is bound by arithmetic. It is cut into tiles that workers take, and each tile into blocks of
//! `b` that are packed to stay in the second-level cache while every row of `a` passes by.

use hotbay_plugin_api::Result;

use super::cut::Cut;
use super::factor::rows_of;
use super::lane::{Lane, Rows};
use super::lines::{Block, Grain};
use super::output::Tile;
use super::product::Product;
use super::strip::{self, ROWS, Strip};
use crate::workers::Workers;

/// A block of `b` takes half of a small second-level cache. The deeper it is, the less often the
/// result is read and written.
const BLOCK_BYTES: usize = 256 << 10;
const MOST_DEPTH: usize = 1024;
/// See [`is_hungry`].
const MOST_HUNGRY_ROWS: usize = 64;
const HUNGRY_DEPTH: usize = 192;
/// The most that a block has across.
const WIDEST_BYTES: usize = 1024;
/// Tiles side by side read the same rows of `a`, of which this much stays in the third-level cache.
const SHARED_BYTES: usize = 4 << 20;
/// With fewer rows than this to pass by it, packing a block would cost more than that saves.
const FEWEST_ROWS: usize = 86 * ROWS;
/// The most room for a tile whose sums wait in scratch memory.
const STAGED_BYTES: usize = 240 << 10;
/// Such sums are stored after each run of this many strips, while they are still in a near cache.
const STRIPS_IN_A_RUN: usize = 16;

/// # Safety
///
/// As for [`Product::multiply`].
pub(super) unsafe fn multiply<W: Lane>(workers: &Workers, product: &Product<W>) -> Result<()> {
    let cuts = cuts(product, largest_tile(product), product.hands(workers));
    // SAFETY: the caller's promise. The tiles lie inside the result, and do not overlap.
    product
        .for_tiles(workers, cuts, &|tile, scratch| unsafe { multiply_tile(product, tile, scratch) })
}

/// Whether fetching `b` from memory costs about as much as multiplying by it. Blocks are then shallow, so that
/// they have long runs of memory, and the next is fetched while one is used.
fn is_hungry<W>(product: &Product<W>) -> bool {
    product.b.grain() == Grain::Across && product.m <= MOST_HUNGRY_ROWS
}

/// Cuts `k` into equal parts.
fn block_depth<W: Lane>(product: &Product<W>) -> usize {
    let most = if is_hungry(product) { HUNGRY_DEPTH } else { MOST_DEPTH };
    product.depth.div_ceil(product.depth.div_ceil(most)).next_multiple_of(W::LINE)
}

/// Whether one block has all of `k`. Each run of strips is then done with its sums before the next begins.
fn has_one_pass<W: Lane>(product: &Product<W>) -> bool {
    block_depth(product) >= product.depth
}

/// The most rows and columns that the caches and the scratch memory allow.
fn largest_tile<W: Lane>(product: &Product<W>) -> (usize, usize) {
    let bytes = (BLOCK_BYTES / block_depth(product)).min(WIDEST_BYTES);
    let cols = (bytes / size_of::<W>() / 32 * 32).min(product.n.next_multiple_of(32));
    let is_in_place = product.c.in_place(&Tile { batch: 0, rows: 0..1, cols: 0..1 }).is_some();
    let rows = match is_in_place || has_one_pass(product) {
        true => (SHARED_BYTES / size_of::<W>() / product.depth).max(FEWEST_ROWS),
        false => STAGED_BYTES / size_of::<W>() / cols / ROWS * ROWS,
    };
    (rows, cols)
}

/// Cuts the result until its tiles are small enough, and can be shared evenly.
fn cuts<W: Lane>(product: &Product<W>, most: (usize, usize), hands: usize) -> [Cut; 2] {
    let &Product { batch, m, n, a, .. } = product;
    let unit = strip::narrowest::<W>();
    // Tiles above each other pack the same block twice. Those side by side take `a` twice, which costs much
    // less if it is only read.
    let is_read = a.in_place(&Block { batch: 0, lines: 0..1, inner: 0..1 }).is_some();
    let tallness = if is_read { 4 } else { 1 };
    let mut rows = Cut::new(m, ROWS, m.div_ceil(most.0));
    let mut cols = Cut::new(n, unit, n.div_ceil(most.1));
    loop {
        let (height, width, tiles) =
            (rows.longest(), cols.longest(), batch * rows.parts * cols.parts);
        let is_even = tiles.is_multiple_of(hands) || tiles >= 16 * hands;
        if is_even || (height <= 4 * ROWS && width <= 32) {
            return [rows, cols];
        }
        if width > 32 && tallness * width >= height {
            cols = cols.finer();
        } else {
            rows = rows.finer();
        }
    }
}

/// # Safety
///
/// The tile must lie inside the result, and no other thread may use it. It must be no larger than
/// [`largest_tile`] allows.
unsafe fn multiply_tile<W: Lane>(product: &Product<W>, tile: Tile, mut scratch: &mut [W]) {
    let Product { a, b, c, .. } = *product;
    let (most_depth, cols, height) = (block_depth(product), tile.cols.len(), tile.rows.len());
    // A spare line after each panel and row spreads them over the cache's sets.
    let packed_b = Rows::reserve(&mut scratch, cols.div_ceil(W::LINE), (most_depth + 1) * W::LINE);
    let packed_a = Rows::reserve(&mut scratch, ROWS, most_depth + W::LINE);
    let in_place = c.in_place(&tile);
    let reuses_sums = in_place.is_none() && has_one_pass(product);
    let (sums, alpha, first_beta) = in_place.unwrap_or_else(|| {
        let rows = if reuses_sums { STRIPS_IN_A_RUN * ROWS } else { height };
        (Rows::reserve(&mut scratch, rows, cols.next_multiple_of(W::LINE)), W::UNIT, W::default())
    });
    let block = |lines, start: usize| {
        let inner = start.min(product.depth)..product.depth.min(start + most_depth);
        Block { batch: tile.batch, lines, inner }
    };
    // The strips are of nearly one height, since a very low one cannot keep the processor busy.
    let strips = Cut::new(height, 1, height.div_ceil(ROWS));
    let rows_at = |strip: usize| {
        let rows = strips.part(strip);
        tile.rows.start + rows.start..tile.rows.start + rows.end
    };

    for start in (0..product.depth).step_by(most_depth) {
        let (right, beta) =
            (block(tile.cols.clone(), start), if start == 0 { first_beta } else { W::UNIT });
        let is_last = right.inner.end == product.depth;
        let next_b = (is_hungry(product) && !is_last)
            .then(|| b.ahead(&block(tile.cols.clone(), right.inner.end)));
        // SAFETY: the caller's promise keeps the block inside its factor, and the copy fits in its room.
        unsafe { b.pack_panels(&right, packed_b) };
        for first in (0..strips.parts).step_by(STRIPS_IN_A_RUN) {
            let run = first..strips.parts.min(first + STRIPS_IN_A_RUN);
            let rows = rows_at(run.start).start..rows_at(run.end).start;
            let sums = sums.from(if reuses_sums { 0 } else { rows.start - tile.rows.start }, 0);
            for strip in run {
                let left = block(rows_at(strip), start);
                let ahead = match next_b {
                    Some(next) => next.part(strip, strips.parts),
                    None => a.ahead(&block(rows_at(strip + 1), start)),
                };
                let (b, c) = (packed_b, sums.from(left.lines.start - rows.start, 0));
                let (rows, depth) = (left.lines.len(), left.inner.len());
                // SAFETY: as for `b`, and `sums` has room for the run.
                unsafe {
                    let a = rows_of(a, &left, packed_a);
                    Strip { rows, depth, cols, a, b, c, alpha, beta, ahead }.multiply();
                }
            }
            if is_last && in_place.is_none() {
                let done = Tile { batch: tile.batch, rows, cols: tile.cols.clone() };
                // SAFETY: the caller's promise, and every sum of the run is now whole.
                unsafe { c.finish(&done, sums) };
            }
        }
    }
}
