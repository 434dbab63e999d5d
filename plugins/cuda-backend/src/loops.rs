//! Launches the loops of `loops.cuh`.

use hotbay_plugin_api::driver::{self, PARTIALS_BYTES};
use hotbay_plugin_api::{MemoryKind, Result};
use smallvec::SmallVec;

use crate::driver::{Function, Shape};
use crate::stream::Stream;

pub(crate) const SOURCE: &str = include_str!("loops.cuh");

/// The most that a thread moves in one instruction.
pub(crate) const PACK_BYTES: usize = 16;
/// `HB_THREADS`.
const THREADS: usize = 256;
/// More blocks than this would fill no GPU further, so the loops go round instead.
const MOST_BLOCKS: usize = 1 << 16;

pub(crate) fn blocks(count: usize) -> Shape {
    let grid = [count.clamp(1, MOST_BLOCKS) as u32, 1, 1];
    Shape { grid, block: [THREADS as u32, 1, 1], shared_bytes: 0 }
}

/// The shape for `hb_each` over `len` indices.
pub(crate) fn each(len: usize) -> Shape {
    blocks(len.div_ceil(THREADS))
}

/// Queues a kernel that takes `slots` and then `HB_PASS_PARAMS`, once for each pass. Its threads
/// take `pack` elements at a time.
///
/// # Safety
///
/// As for [`Stream::launch`], over `rows` by `cols` elements.
pub(crate) unsafe fn reduce(
    stream: &mut Stream,
    function: &Function,
    slots: &[u64],
    (rows, cols): (usize, usize),
    pack: usize,
) -> Result<()> {
    for pass in driver::passes(rows, cols.div_ceil(pack), THREADS) {
        let mut partials = |is_used: bool| match &mut stream.workspace.partials {
            _ if !is_used => Ok(0),
            Some(block) => Ok(block.address),
            none => (stream.gpu.pool.allocate(MemoryKind::Device, PARTIALS_BYTES))
                .map(|block| none.insert(block).address),
        };
        let (from, to) = (partials(pass.reads_partials)?, partials(pass.writes_partials)?);
        let cols = if pass.reads_partials { pass.cols } else { cols };
        let mut all = SmallVec::<[u64; 24]>::from_slice(slots);
        all.extend([rows as u64, cols as u64, pass.parts as u64, pass.lane_bits.into(), from, to]);
        // SAFETY: the caller's promise. The partial results are this stream's own, and they fit.
        unsafe { stream.launch(function, blocks(pass.blocks), &all) }?;
    }
    Ok(())
}
