//! A product with few rows, as in decoding. Reading `b` is most of its cost, so `b` is never packed.

use std::ops::Range;

use hotbay_plugin_api::Result;

use super::cut::Cut;
use super::lane::{Lane, Rows};
use super::lines::{Block, Grain};
use super::output::Tile;
use super::product::Product;
use crate::memory::Place;
use crate::ops::number::Arithmetic;
use crate::workers::Workers;

/// What is read again for each line or pass stays in the first-level cache, as far as it can.
const HOT_BYTES: usize = 24 << 10;
/// Shorter steps than this many lanes cost more than leaving that cache does.
const SHORTEST_STEP: usize = 512;
/// A worker takes at most this much of `b` at a time, where that is one run of memory.
const PIECE_BYTES: usize = 1 << 20;
/// See [`slab_count`].
const MOST_SLABS: usize = 8;
const SLAB_BYTES: usize = 2 << 20;

/// With more rows than these, a blocked product was measured to be faster.
pub(super) fn suits<W: Lane>(product: &Product<W>) -> bool {
    match product.b.grain() {
        Grain::Along => product.m <= 10,
        // Each few rows widen `b` again, where a blocked product widens it once.
        Grain::Across if product.b.size() < size_of::<W>() => product.m <= 7,
        Grain::Across => product.m <= 12,
        Grain::Neither => false,
    }
}

/// # Safety
///
/// As for [`Product::multiply`], and it must [suit](suits).
pub(super) unsafe fn multiply<W: Lane>(workers: &Workers, product: &Product<W>) -> Result<()> {
    let &Product { batch, m, depth, n, b, .. } = product;
    if let Some(slabs) = slab_count(product) {
        // SAFETY: the caller's promise.
        return unsafe { multiply_in_slabs(workers, product, slabs) };
    }
    let hot = (HOT_BYTES / size_of::<W>() / m).max(SHORTEST_STEP) / 64 * 64;
    // One row's sums may leave that cache: they are little beside `b`, which is then read in longer runs.
    let widest = if m == 1 && b.grain() == Grain::Across { 4 * hot } else { hot };
    let (hands, mut parts) = (product.hands(workers), n.div_ceil(widest));
    if b.grain() == Grain::Along {
        // Spare pieces even out the workers' ends. The other way, they would shorten each run of memory.
        let most_lines = (PIECE_BYTES / (depth * W::DEPTH * b.size())).max(64);
        parts = parts.max(n.div_ceil(most_lines)).max((4 * (hands - 1)).div_ceil(batch));
    }
    let parts = if batch >= 4 * hands { parts } else { parts.next_multiple_of(hands) };
    let unit = if b.grain() == Grain::Along { 8 } else { 32 };
    let most_depth = depth.div_ceil(depth.div_ceil(hot)).next_multiple_of(64);
    product.for_tiles(workers, [Cut::new(m, m, 1), Cut::new(n, unit, parts)], &|tile, mut room| {
        let sums = Rows::reserve(&mut room, m, padded::<W>(tile.cols.len()));
        // SAFETY: the caller's promise. The tiles lie inside the result, and do not overlap.
        unsafe {
            sums.first.write_bytes(0, m * sums.step);
            add_products(product, &tile, (0..depth, most_depth), sums, room);
            product.c.finish(&tile, sums);
        }
    })
}

/// A spare cache line after each row spreads the rows over the cache's sets.
fn padded<W: Lane>(len: usize) -> usize {
    len.next_multiple_of(W::LINE) + W::LINE
}

/// Into how many *slabs* of stored rows to cut a `b` whose lines lie side by side, if any. A worker reads a
/// slab as one run of memory, which is a quarter faster than reading a part of every row. The count follows
/// only the shape, since it decides the order of the additions.
fn slab_count<W: Lane>(product: &Product<W>) -> Option<usize> {
    let &Product { batch, m, depth, n, b, .. } = product;
    let bytes = (depth * W::DEPTH * b.size()).saturating_mul(n);
    let suits = b.grain() == Grain::Across && batch == 1 && m * n * size_of::<W>() <= HOT_BYTES;
    (suits && bytes >= SLAB_BYTES / 2 && depth >= 64 * m)
        .then(|| (bytes / SLAB_BYTES / 2).next_power_of_two().clamp(2, MOST_SLABS))
}

/// # Safety
///
/// As for [`multiply`], and `slabs` must be the [`slab_count`].
unsafe fn multiply_in_slabs<W: Lane>(
    workers: &Workers,
    product: &Product<W>,
    slabs: usize,
) -> Result<()> {
    let &Product { m, depth, n, c, .. } = product;
    let thickness = depth.div_ceil(slabs).next_multiple_of(W::LINE);
    let width = n.div_ceil(product.hands(workers).div_ceil(slabs)).next_multiple_of(64);
    let (slabs, parts) = (depth.div_ceil(thickness), n.div_ceil(width));
    let (mut scratch, step) = (workers.scratch(), padded::<W>(n));
    let all = &mut scratch.get::<W>()[..slabs * m * step];
    let first = Place::of_pointer(all.as_mut_ptr());
    workers.split(slabs * parts, 1, |pieces| {
        for (slab, col) in pieces.map(|piece| (piece / parts, piece % parts * width)) {
            let tile = Tile { batch: 0, rows: 0..m, cols: col..n.min(col + width) };
            let inner = slab * thickness..depth.min((slab + 1) * thickness);
            let sums = Rows::<W> { first: first.at(slab * m * step + col), step };
            // SAFETY: the caller's promise. Each piece has sums of its own, up to a whole cache line.
            unsafe {
                for row in 0..m {
                    sums.at(row, 0).write_bytes(0, tile.cols.len().next_multiple_of(W::LINE));
                }
                add_products(product, &tile, (inner, SHORTEST_STEP), sums, workers.scratch().get());
            }
        }
    })?;
    let (totals, others) = all.split_at_mut(m * step);
    for slab in others.chunks(m * step) {
        for (total, sum) in totals.iter_mut().zip(slab) {
            *total = W::narrow(total.widen().plus(sum.widen()));
        }
    }
    let (whole, first) = (Tile { batch: 0, rows: 0..m, cols: 0..n }, totals.as_mut_ptr());
    // SAFETY: the caller's promise, and the totals have the result's shape.
    unsafe { c.finish(&whole, Rows { first, step }) };
    Ok(())
}

/// Adds a tile's products over a range of `k` to `sums`, at most `most_depth` lanes at a time.
///
/// # Safety
///
/// The tile and the range must lie inside the product. `sums` must have the tile's shape, with its rows padded
/// to a cache line.
unsafe fn add_products<W: Lane>(
    &Product { m, a, b, .. }: &Product<W>,
    tile: &Tile,
    (inner, most_depth): (Range<usize>, usize),
    sums: Rows<W>,
    mut scratch: &mut [W],
) {
    let packed = Rows::reserve(&mut scratch, m, padded::<W>(most_depth));
    for start in inner.clone().step_by(most_depth) {
        let inner = start..inner.end.min(start + most_depth);
        let block = |lines| Block { batch: tile.batch, lines, inner: inner.clone() };
        // SAFETY: the caller's promise keeps each block inside its factor, and the copy fits in its room.
        unsafe {
            a.pack_rows(&block(0..m), packed);
            b.add_products(&block(tile.cols.clone()), packed, m, sums);
        }
    }
}
