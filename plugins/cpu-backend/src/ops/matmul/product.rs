//! A product whose types are hidden, and the choice of how to compute it.
//!
//! The choice follows only the shapes, and each sum is taken in the same order however the result is cut.
//! So the number of threads changes no bit of it.

use hotbay_plugin_api::Result;

use super::cut::Cut;
use super::factor::Factor;
use super::lane::Lane;
use super::lines::Grain;
use super::output::{Flipped, Output, Tile};
use super::{SHARED_FROM, blocked, thin};
use crate::workers::Workers;

/// The fewest bytes of the factors that are worth a second worker.
const SHARED_FROM_BYTES: usize = 64 << 10;

/// No size is 0, and every element that the sizes name is valid until the product ends.
#[derive(Clone, Copy)]
pub(super) struct Product<'a, W> {
    pub(super) batch: usize,
    pub(super) m: usize,
    /// `k`, in lanes.
    pub(super) depth: usize,
    pub(super) n: usize,
    pub(super) a: &'a dyn Factor<W>,
    pub(super) b: &'a dyn Factor<W>,
    pub(super) c: &'a dyn Output<W>,
}

impl<W: Lane> Product<'_, W> {
    /// With `keeps_b`, a `b` whose lines lie along memory is never packed.
    ///
    /// # Safety
    ///
    /// The sizes must be those of the operands, and nothing else may use `c` or write the others meanwhile.
    pub(super) unsafe fn multiply(self, workers: &Workers, keeps_b: bool) -> Result<()> {
        let Self { m, n, a, b, c, .. } = self;
        let flipped = Product { m: n, n: m, a: b, b: a, c: &Flipped(c), ..self };
        // SAFETY: the caller's promise.
        unsafe {
            if thin::suits(&self) && (m <= n || keeps_b) {
                thin::multiply(workers, &self)
            } else if thin::suits(&flipped) && n < m && !keeps_b {
                thin::multiply(workers, &flipped)
            } else if b.grain() == Grain::Along && (keeps_b || n >= 2 * m) {
                // Only the right factor is packed, so this packs the smaller.
                blocked::multiply(workers, &flipped)
            } else {
                blocked::multiply(workers, &self)
            }
        }
    }

    /// How many workers it can keep busy.
    pub(super) fn hands(&self, workers: &Workers) -> usize {
        let &Self { batch, m, depth, n, a, b, .. } = self;
        let times = |factor: usize| factor.saturating_mul(batch).saturating_mul(depth);
        let for_reading = times((m * a.size() + n * b.size()) * W::DEPTH) / SHARED_FROM_BYTES;
        (times(m * n) / SHARED_FROM).max(for_reading).clamp(1, workers.count())
    }

    /// Cuts the result into tiles, and shares them out with scratch memory for each.
    pub(super) fn for_tiles(
        &self,
        workers: &Workers,
        [rows, cols]: [Cut; 2],
        work: &(dyn Fn(Tile, &mut [W]) + Sync),
    ) -> Result<()> {
        let (down, across, hands) = (rows.parts, cols.parts, self.hands(workers));
        let tiles = self.batch * down * across;
        // Small tiles go several at a time, but a worker must soon be free to serve another stream.
        let most = 64 * SHARED_FROM / (rows.longest() * cols.longest()).saturating_mul(self.depth);
        let piece = if hands == 1 { tiles } else { (tiles / (8 * hands)).min(most).max(1) };
        workers.split(tiles, piece, |tiles| {
            let mut scratch = workers.scratch();
            for tile in tiles {
                let (rows, cols) = (rows.part(tile / across % down), cols.part(tile % across));
                work(Tile { batch: tile / across / down, rows, cols }, scratch.get());
            }
        })
    }
}
