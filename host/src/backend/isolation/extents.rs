//! Which bytes of a block are free.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The free runs of a block. No two touch.
#[derive(Default)]
pub(super) struct Extents {
    /// The end of each run, by its start.
    by_start: BTreeMap<usize, usize>,
    /// The length and the start of each run.
    by_len: BTreeSet<(usize, usize)>,
}

impl Extents {
    pub(super) fn free_bytes(&self) -> usize {
        self.by_len.iter().map(|(len, _)| len).sum()
    }

    /// Takes `len` bytes that start at a multiple of `align`, from one of the shortest runs that fit.
    pub(super) fn take(&mut self, len: usize, align: usize) -> Option<Range<usize>> {
        let shortest = |len| self.by_len.range((len, 0)..).next().map(|&(len, at)| at..at + len);
        let fits = |run: &Range<usize>| run.start.next_multiple_of(align) + len <= run.end;
        let run = shortest(len).filter(fits).or_else(|| shortest(len.checked_add(align - 1)?))?;
        let start = run.start.next_multiple_of(align);
        self.remove(&run);
        self.insert(run.start..start);
        self.insert(start + len..run.end);
        Some(start..start + len)
    }

    /// Frees `range`, and returns the run that it is now a part of.
    pub(super) fn give(&mut self, range: Range<usize>) -> Range<usize> {
        let before = self.by_start.range(..range.start).next_back();
        let start = before.filter(|(_, end)| **end == range.start).map_or(range.start, |it| *it.0);
        let end = self.by_start.get(&range.end).copied().unwrap_or(range.end);
        self.remove(&(start..range.start));
        self.remove(&(range.end..end));
        self.insert(start..end);
        start..end
    }

    fn insert(&mut self, run: Range<usize>) {
        if !run.is_empty() {
            self.by_start.insert(run.start, run.end);
            self.by_len.insert((run.len(), run.start));
        }
    }

    fn remove(&mut self, run: &Range<usize>) {
        if self.by_len.remove(&(run.len(), run.start)) {
            self.by_start.remove(&run.start);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SIZE: usize = 1000;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn no_byte_is_taken_twice_and_all_come_back_as_one_run(
            steps in prop::collection::vec((1..200_usize, 0..6_u32, any::<Option<usize>>()), 1..60),
        ) {
            let (mut extents, mut taken) = (Extents::default(), Vec::<Range<usize>>::new());
            extents.give(0..SIZE);
            for (len, shift, freed) in steps {
                if let Some(index) = freed.filter(|_| !taken.is_empty()) {
                    extents.give(taken.swap_remove(index % taken.len()));
                }
                if let Some(range) = extents.take(len, 1 << shift) {
                    assert_eq!((range.len(), range.start % (1 << shift)), (len, 0));
                    assert!(range.end <= SIZE);
                    assert!(taken.iter().all(|it| it.end <= range.start || range.end <= it.start));
                    taken.push(range);
                }
                assert_eq!(extents.free_bytes() + taken.iter().map(|it| it.len()).sum::<usize>(), SIZE);
            }
            assert!(!taken.is_empty());
            let last = taken.into_iter().map(|range| extents.give(range)).last();
            assert_eq!(last, Some(0..SIZE));
        }
    }
}
