//! Cuts a length into parts that are as nearly equal as they can be. Parts of one fixed length would leave a
//! short last one, and so a worker with less to do than the others.

use std::ops::Range;

#[derive(Clone, Copy)]
pub(super) struct Cut {
    len: usize,
    /// Every part starts at a multiple of this.
    unit: usize,
    pub(super) parts: usize,
    /// The units in a short part, and how many parts have one more. Those come first.
    short: usize,
    longer: usize,
}

impl Cut {
    /// It has fewer parts than `wanted` if some would be empty. No argument may be 0.
    pub(super) fn new(len: usize, unit: usize, wanted: usize) -> Self {
        let units = len.div_ceil(unit);
        let parts = wanted.min(units);
        Self { len, unit, parts, short: units / parts, longer: units % parts }
    }

    /// The same length in one more part, if it has enough units.
    pub(super) fn finer(self) -> Self {
        Self::new(self.len, self.unit, self.parts + 1)
    }

    pub(super) fn longest(self) -> usize {
        self.part(0).len()
    }

    /// It is empty beyond the last.
    #[inline(always)]
    pub(super) fn part(self, index: usize) -> Range<usize> {
        let start =
            |index: usize| self.len.min((index * self.short + index.min(self.longer)) * self.unit);
        start(index)..start(index + 1)
    }
}
