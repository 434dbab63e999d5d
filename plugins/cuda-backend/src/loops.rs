//! Launches the loops of `loops.cuh`.

use hotbay_plugin_api::{MemoryKind, Result};

use crate::module::{Function, Shape};
use crate::stream::Stream;

pub(crate) const SOURCE: &str = include_str!("loops.cuh");

/// `HB_THREADS`.
const THREADS: usize = 256;
/// More blocks than this would fill no GPU further, so the loops go round instead.
const MOST_BLOCKS: usize = 1 << 16;
/// The most parts that a reduction's rows are cut into, in all.
const PARTS: usize = 2048;
/// The fewest elements that are worth a part of their own.
const PART: usize = 16 * THREADS;

pub(crate) fn blocks(count: usize) -> Shape {
    let grid = [count.clamp(1, MOST_BLOCKS) as u32, 1, 1];
    Shape { grid, block: [THREADS as u32, 1, 1], shared_bytes: 0 }
}

/// The shape for `hb_each` over `len` indices.
pub(crate) fn each(len: usize) -> Shape {
    blocks(len.div_ceil(THREADS))
}

/// Queues a kernel that takes `slots` and then `HB_PASS_PARAMS`: once, or twice if there are few
/// rows and they are long. The order of combining depends on the shape alone.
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
    let pass = |stream: &Stream, cols: usize, parts: usize, from: u64, to: u64| {
        let lanes = cols.div_ceil(4 * parts).min(THREADS).next_power_of_two();
        let own = [rows as u64, cols as u64, parts as u64, lanes.ilog2().into(), from, to];
        let shape = blocks((rows * parts).div_ceil(THREADS / lanes));
        // SAFETY: the caller's promise. The partial results are this stream's own, and there are
        // at most `PARTS` of them, of at most eight bytes.
        unsafe { function.launch(stream, shape, &[slots, &own].concat()) }
    };
    let parts = (cols / PART).min(PARTS / rows);
    if parts < 2 {
        return pass(stream, cols, 1, 0, 0);
    }
    let partials = match &mut stream.workspace.partials {
        Some(block) => block.address,
        none => none.insert(stream.gpu.pool.allocate(MemoryKind::Device, 8 * PARTS)?).address,
    };
    pass(stream, cols, parts, 0, partials)?;
    pass(stream, parts, 1, partials, 0)
}
