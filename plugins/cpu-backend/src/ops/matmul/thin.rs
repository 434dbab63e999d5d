//! A product with few rows, as in decoding. Reading `b` is most of its cost, so `b` is never packed.

use hotbay_plugin_api::Result;

use super::lane::{Lane, Rows};
use super::lines::{Block, Grain};
use super::output::Tile;
use super::product::Product;
use crate::workers::Workers;

/// What is read again for each line or pass stays in the first-level cache, as far as it can.
const HOT_BYTES: usize = 24 << 10;
/// A worker takes at most this much of `b` at a time, where that is one run of memory.
const PIECE_BYTES: usize = 1 << 20;

/// With more rows than these, a blocked product was measured to be faster.
pub(super) fn suits<W: Lane>(product: &Product<W>) -> bool {
    match product.b.grain() {
        Grain::Along => product.m <= 10,
        Grain::Across => product.m <= 12,
        Grain::Neither => false,
    }
}

/// # Safety
///
/// As for [`Product::multiply`], and it must [suit](suits).
pub(super) unsafe fn multiply<W: Lane>(workers: &Workers, product: &Product<W>) -> Result<()> {
    let &Product { batch, m, depth, n, b, .. } = product;
    let hot = (HOT_BYTES / size_of::<W>() / m).max(512) / 64 * 64;
    let (hands, mut parts) = (product.hands(workers), n.div_ceil(hot));
    if b.grain() == Grain::Along {
        // Spare pieces even out the workers' ends. The other way, they would shorten each run of memory.
        let most_lines = (PIECE_BYTES / (depth * W::DEPTH * b.size())).max(64);
        parts = parts.max(n.div_ceil(most_lines)).max((4 * (hands - 1)).div_ceil(batch));
    }
    let parts = if batch >= 4 * hands { parts } else { parts.next_multiple_of(hands) };
    let unit = if b.grain() == Grain::Along { 8 } else { 32 };
    let most_depth = depth.div_ceil(depth.div_ceil(hot)).next_multiple_of(64);
    product.for_tiles(workers, (m, n.div_ceil(parts).next_multiple_of(unit)), &|tile, scratch| {
        // SAFETY: the caller's promise. The tiles lie inside the result, and do not overlap.
        unsafe { multiply_tile(product, tile, most_depth, scratch) }
    })
}

unsafe fn multiply_tile<W: Lane>(
    product: &Product<W>,
    tile: Tile,
    most_depth: usize,
    mut scratch: &mut [W],
) {
    let &Product { m, depth, a, b, c, .. } = product;
    // A spare line after each row spreads the rows over the cache's sets.
    let packed = Rows::reserve(&mut scratch, m, most_depth + W::LINE);
    let sums = Rows::reserve(&mut scratch, m, tile.cols.len().next_multiple_of(W::LINE) + W::LINE);
    // SAFETY: the caller's promise keeps each block inside its factor, and each copy fits in its room.
    unsafe {
        sums.first.write_bytes(0, m * sums.step);
        for start in (0..depth).step_by(most_depth) {
            let block = |lines| Block {
                batch: tile.batch,
                lines,
                inner: start..depth.min(start + most_depth),
            };
            a.pack_rows(&block(0..m), packed);
            b.add_products(&block(tile.cols.clone()), packed, m, sums);
        }
        c.finish(&tile, sums);
    }
}
