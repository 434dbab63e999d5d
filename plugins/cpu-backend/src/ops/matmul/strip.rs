//! The innermost loops of a blocked product: a few rows of `a` times a packed block of `b`.

use bytemuck::Zeroable;
use pulp::Simd;

use super::isa::{Isa, prefetch, with_isa};
use super::lane::{Lane, Rows, Vector, lanes};

/// The most rows in a strip. With two vectors to a row, they fill 12 of AVX2's 16 registers.
pub(super) const ROWS: usize = 6;
/// Places along `k` in one turn of the innermost loop.
const TURN: usize = 4;

/// The fewest columns that are whole panels and keep the processor busy, which takes two vectors.
pub(super) fn narrowest<W: Lane>() -> usize {
    fn two_vectors<W: Lane, I: Isa>(_: I) -> usize {
        2 * lanes::<W, I>()
    }
    with_isa!(f32, |isa| two_vectors::<W, _>(isa)).max(W::LINE)
}

/// Runs of memory that will be needed next. A strip fetches them a little at each turn, since a burst of
/// prefetches would stall it.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    /// The run that is being fetched, and the turns that it has had.
    run: *const u8,
    done: usize,
    runs: usize,
    len: usize,
    step: usize,
    /// The turns for each run, and the bytes for each turn.
    turns: usize,
    pace: usize,
}

impl Ahead {
    pub(super) fn new(run: *const u8, runs: usize, len: usize, step: usize) -> Self {
        Self { run, done: 0, runs, len, step, turns: 1, pace: 0 }
    }

    /// One of `count` equal parts.
    pub(super) fn part(self, index: usize, count: usize) -> Self {
        let (first, end) = (self.runs * index / count, self.runs * (index + 1) / count);
        Self { run: self.run.wrapping_add(first * self.step), runs: end - first, ..self }
    }

    /// Where to fetch from in the next turns, and for how many of them: at least 1, and at most `most`.
    #[inline(always)]
    fn take(&mut self, most: usize) -> (*const u8, usize) {
        let (from, count) =
            (self.run.wrapping_add(self.done * self.pace), most.min(self.turns - self.done));
        self.done += count;
        if self.done == self.turns {
            (self.run, self.done) = (self.run.wrapping_add(self.step), 0);
        }
        (from, count)
    }
}

/// `c = alpha * a * b + beta * c`, for 1 to [`ROWS`] rows.
#[derive(Clone, Copy)]
pub(super) struct Strip<W> {
    pub(super) rows: usize,
    pub(super) depth: usize,
    pub(super) cols: usize,
    pub(super) a: Rows<W>,
    /// Panels of `depth` lines, each [`Lane::LINE`] columns wide. The last is padded.
    pub(super) b: Rows<W>,
    pub(super) c: Rows<W>,
    pub(super) alpha: W,
    /// When it is 0, `c` is not read.
    pub(super) beta: W,
    pub(super) ahead: Ahead,
}

impl<W: Lane> Strip<W> {
    /// # Safety
    ///
    /// The operands must have the sizes given, and no other thread may use `c` or write the others.
    pub(super) unsafe fn multiply(&self) {
        #[inline(always)]
        unsafe fn on<W: Lane, I: Isa>(isa: I, strip: &Strip<W>) {
            // SAFETY: the caller's promise.
            unsafe {
                if const { <I::Simd as Simd>::REGISTER_COUNT >= 32 } {
                    strip.tiles::<I, 4>(isa)
                } else {
                    strip.tiles::<I, 2>(isa)
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe { with_isa!(W, |isa| on(isa, self)) }
    }

    /// Works in tiles that are `WIDEST` vectors wide, and narrower ones at the edge.
    #[inline(always)]
    unsafe fn tiles<I: Isa, const WIDEST: usize>(&self, isa: I) {
        let (lanes, mut ahead, mut col) = (lanes::<W, I>(), self.ahead, 0);
        let turns = self.cols.div_ceil(WIDEST * lanes) * self.depth.div_ceil(TURN);
        ahead.turns = (turns / ahead.runs.max(1)).max(TURN);
        ahead.pace = ahead.len.div_ceil(ahead.turns).min(64);
        while col < self.cols {
            macro_rules! tile {
                ($vectors:expr) => {{
                    // SAFETY: the caller's promise, and each of the vectors starts inside `c`.
                    unsafe {
                        match self.rows {
                            1 => self.tile::<I, 1, $vectors>(isa, col, &mut ahead),
                            2 => self.tile::<I, 2, $vectors>(isa, col, &mut ahead),
                            3 => self.tile::<I, 3, $vectors>(isa, col, &mut ahead),
                            4 => self.tile::<I, 4, $vectors>(isa, col, &mut ahead),
                            5 => self.tile::<I, 5, $vectors>(isa, col, &mut ahead),
                            _ => self.tile::<I, ROWS, $vectors>(isa, col, &mut ahead),
                        }
                    }
                    $vectors * lanes
                }};
            }
            col += match (self.cols - col).div_ceil(lanes) {
                left if left >= WIDEST => tile!(WIDEST),
                2.. if WIDEST > 2 => tile!(2),
                _ => tile!(1),
            };
        }
    }

    /// Computes `R` rows of `V` vectors in registers.
    ///
    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply). The strip has `R` rows, `col` is a multiple of the
    /// tile's width, and only the last vector may reach past the last column.
    #[inline(always)]
    unsafe fn tile<I: Isa, const R: usize, const V: usize>(
        &self,
        isa: I,
        col: usize,
        ahead: &mut Ahead,
    ) {
        let Self { depth, cols, a, b, c, alpha, beta, .. } = *self;
        let (lanes, panels) = (lanes::<W, I>(), b.from(col / W::LINE, col % W::LINE));
        for row in 0..R {
            (0..V * lanes).step_by(W::LINE).for_each(|at| prefetch(c.at(row, col + at)));
            prefetch(c.at(row, col + V * lanes - 1));
        }

        let zero = <Vector<W, I>>::zeroed();
        let mut sums = [[zero; V]; R];
        macro_rules! add_products {
            ($inner:expr) => {
                let mut right = [zero; V];
                for (vector, value) in right.iter_mut().enumerate() {
                    let (panel, lane) = (vector * lanes / W::LINE, vector * lanes % W::LINE);
                    // SAFETY: the vector is inside a panel.
                    *value = unsafe { panels.load(panel, $inner * W::LINE + lane) };
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: the row and the column are inside `a`.
                    let left = W::splat(isa, unsafe { a.at(row, $inner).read() });
                    for (sum, &right) in sums.iter_mut().zip(&right) {
                        *sum = W::mul_add(isa, [left, right, *sum]);
                    }
                }
            };
        }
        let (mut done, pace) = (0, ahead.pace);
        while done < depth / TURN {
            let (mut next, count) = ahead.take(depth / TURN - done);
            for turn in done..done + count {
                prefetch(next);
                next = next.wrapping_add(pace);
                for inner in 0..TURN {
                    add_products!(TURN * turn + inner);
                }
            }
            done += count;
        }
        for inner in depth / TURN * TURN..depth {
            add_products!(inner);
        }

        let reads_c = beta != W::default();
        let (alpha, beta) = (W::splat(isa, alpha), W::splat(isa, beta));
        macro_rules! update {
            ($rows:expr, $row:expr, $col:expr, $sum:expr) => {
                // SAFETY: the place holds a whole vector, and is this thread's.
                unsafe {
                    let old = if reads_c {
                        W::scale_add(isa, [beta, $rows.load($row, $col), zero])
                    } else {
                        zero
                    };
                    $rows.store($row, $col, W::scale_add(isa, [alpha, $sum, old]));
                }
            };
        }
        if col + V * lanes <= cols {
            for (row, sums) in sums.iter().enumerate() {
                for (vector, &sum) in sums.iter().enumerate() {
                    update!(c, row, col + vector * lanes, sum);
                }
            }
            return;
        }
        // The vectors of a tile at the edge go through this line.
        let mut line = [W::default(); 16];
        let edge = Rows { first: line.as_mut_ptr(), step: 0 };
        // A copy, so that indexing it does not keep the sums out of the registers.
        let sums = std::hint::black_box(sums);
        for (index, &sum) in sums.as_flattened().iter().enumerate() {
            let start = col + index % V * lanes;
            let (place, count) = (c.at(index / V, start), lanes.min(cols - start));
            // SAFETY: `count` elements are inside the row, and a vector fits in the line.
            unsafe { place.copy_to_nonoverlapping(edge.first, count) };
            update!(edge, 0, 0, sum);
            // SAFETY: as above.
            unsafe { place.copy_from_nonoverlapping(edge.first, count) };
        }
    }
}
