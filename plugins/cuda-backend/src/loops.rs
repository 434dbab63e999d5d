//! Launches the loops of `loops.cuh`.

use hotbay_plugin_api::driver::{self, PARTIALS_BYTES};
use hotbay_plugin_api::{MemoryKind, Result};

use crate::module::{Function, Shape};
use crate::stream::Stream;

pub(crate) const SOURCE: &str = include_str!("loops.cuh");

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

/// Queues a kernel that takes `slots` and then `HB_PASS_PARAMS`, once for each pass.
///
/// # Safety
///
/// As for [`Function::launch`], over `rows` by `cols` elements.
pub(crate) unsafe fn reduce(
    stream: &mut Stream,
    function: &Function,
    slots: &[u64],
    (rows, cols): (usize, usize),
) -> Result<()> {
    for pass in driver::passes(rows, cols, THREADS) {
        let mut partials = |is_used: bool| match &mut stream.workspace.partials {
            _ if !is_used => Ok(0),
            Some(block) => Ok(block.address),
            none => (stream.gpu.pool.allocate(MemoryKind::Device, PARTIALS_BYTES))
                .map(|block| none.insert(block).address),
        };
        let (from, to) = (partials(pass.reads_partials)?, partials(pass.writes_partials)?);
        let own =
            [rows as u64, pass.cols as u64, pass.parts as u64, pass.lane_bits.into(), from, to];
        // SAFETY: the caller's promise. The partial results are this stream's own, and they fit.
        unsafe { function.launch(stream, blocks(pass.blocks), &[slots, &own].concat()) }?;
    }
    Ok(())
}
