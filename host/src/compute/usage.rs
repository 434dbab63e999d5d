//! Which streams may have queued work that uses a buffer or a kernel.
//!
//! A stream is known by its slot in the bay's register. A slot is reused only after its stream has
//! drained, so a stale mark costs at most a needless wait. Rust's borrows keep a write apart from
//! every other use, and each stream changes the marks only when the set of users changes.

use std::sync::atomic::{
    AtomicU64, AtomicUsize,
    Ordering::{Acquire, Release},
};

/// Slots from here up share one bit.
const SHARED_BIT: usize = 63;
const NOBODY: usize = usize::MAX;

pub(super) struct Usage {
    /// The stream that wrote last.
    writer: AtomicUsize,
    /// Streams that have read since, each ordered after that write.
    readers: AtomicU64,
}

fn bit(slot: usize) -> u64 {
    1 << slot.min(SHARED_BIT)
}

impl Usage {
    pub(super) fn new() -> Self {
        Self { writer: AtomicUsize::new(NOBODY), readers: AtomicU64::new(0) }
    }

    /// Whether the stream in `slot` may go ahead with no ordering and no new mark.
    #[inline]
    pub(super) fn is_ready(&self, slot: usize, writes: bool) -> bool {
        let (writer, readers) = (self.writer.load(Acquire), self.readers.load(Acquire));
        if writes {
            writer == slot && readers == 0
        } else {
            writer == slot || (readers & bit(slot) != 0 && (slot < SHARED_BIT || writer == NOBODY))
        }
    }

    /// Whether the stream in `slot` may have work that a read, or a write, must come after.
    pub(super) fn conflicts(&self, slot: usize, writes: bool) -> bool {
        self.writer.load(Acquire) == slot || (writes && self.readers.load(Acquire) & bit(slot) != 0)
    }

    pub(super) fn is_untouched(&self) -> bool {
        self.writer.load(Acquire) == NOBODY && self.readers.load(Acquire) == 0
    }

    /// Records a use that has been ordered after every conflicting one.
    pub(super) fn mark(&self, slot: usize, writes: bool) {
        if writes {
            self.writer.store(slot, Release);
            self.readers.store(0, Release);
        } else {
            self.readers.fetch_or(bit(slot), Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    const SLOTS: [usize; 6] = [0, 1, 62, 63, 64, 200];

    proptest! {
        #![proptest_config(crate::seeded(256))]

        /// Each stream keeps the set of uses that it is known to come after.
        #[test]
        fn every_use_comes_after_those_that_it_conflicts_with(
            uses in prop::collection::vec((0..SLOTS.len(), any::<bool>()), 0..40),
        ) {
            let usage = Usage::new();
            let mut after = vec![BTreeSet::new(); SLOTS.len()];
            for (now, &(stream, writes)) in uses.iter().enumerate() {
                if !usage.is_ready(SLOTS[stream], writes) {
                    for other in (0..SLOTS.len()).filter(|&n| usage.conflicts(SLOTS[n], writes)) {
                        let theirs = after[other].clone();
                        after[stream].extend(theirs);
                    }
                    usage.mark(SLOTS[stream], writes);
                }
                for (earlier, &(_, wrote)) in uses[..now].iter().enumerate() {
                    prop_assert!(!(writes || wrote) || after[stream].contains(&earlier));
                }
                after[stream].insert(now);
            }
        }
    }
}
