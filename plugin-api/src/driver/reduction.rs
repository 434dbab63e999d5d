//! Spreads the rows of a reduction over blocks of threads.

/// The most parts that rows are cut into, in all.
const PARTS: usize = 2048;
/// The fewest elements that are worth a part of their own.
const PART: usize = 4096;

/// The scratch memory that holds the partial results of any reduction.
pub const PARTIALS_BYTES: usize = 8 * PARTS;

/// One launch of a reduction. Each row is cut into `parts`, and `2^lane_bits` threads share a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pass {
    /// Elements in each row that this pass reads.
    pub cols: usize,
    /// Parts in each row.
    pub parts: usize,
    /// The logarithm of the threads that share a part.
    pub lane_bits: u32,
    /// The blocks that give each part its threads.
    pub blocks: usize,
    /// It reads the partial results, not the input.
    pub reads_partials: bool,
    /// It writes one partial result for each part, row by row, not the output.
    pub writes_partials: bool,
}

/// The launches that reduce `rows`, never 0, of `cols` elements with `threads`, a power of two, in
/// a block: one, or two if the rows are few and long. They depend on nothing else, so neither does
/// the order of combining.
pub fn passes(rows: usize, cols: usize, threads: usize) -> impl Iterator<Item = Pass> {
    let pass = |cols: usize, parts: usize, reads_partials| {
        let lanes = cols.div_ceil(4 * parts).min(threads).next_power_of_two();
        let (lane_bits, blocks) = (lanes.ilog2(), (rows * parts).div_ceil(threads / lanes));
        Pass { cols, parts, lane_bits, blocks, reads_partials, writes_partials: parts > 1 }
    };
    let parts = (cols / PART).min(PARTS / rows).max(1);
    std::iter::once(pass(cols, parts, false)).chain((parts > 1).then(|| pass(parts, 1, true)))
}
