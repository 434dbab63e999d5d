//! One stream's table of the buffers and kernels that it reads while other streams use them too.
//!
//! Every call on shared weights looks here, and a general hash map made such a call measurably slower.
//! This table is quicker because its keys come hashed, and because nothing is ever removed: a key is
//! a place in the register, which the next resident takes over.

use std::sync::Arc;

use crate::sync::AtomicU64;

/// The number of a stream's latest read of a resident. Only that stream writes it, and it has cache
/// lines of its own, so threads that read one buffer share nothing.
#[repr(align(128))]
pub(super) struct LastRead(pub(super) AtomicU64);

/// A resident's key in every stream's table.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ReadKey(usize);

impl ReadKey {
    /// Different places give different keys, whose low bits are well spread.
    pub(super) fn new(place: usize) -> Self {
        Self((place as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32) as usize)
    }
}

pub(super) struct Read {
    pub(super) key: ReadKey,
    /// The era of the resident in which the stream was ordered after its writer.
    pub(super) era: u64,
    pub(super) last: Arc<LastRead>,
}

#[derive(Default)]
pub(super) struct Reads {
    /// None, or a power of two of which at most half are taken.
    slots: Vec<Option<Read>>,
    taken: usize,
}

impl Reads {
    /// The slot that has this key, or else the free one where it belongs.
    fn find(&self, key: ReadKey) -> (usize, Option<&Read>) {
        let mut index = key.0;
        loop {
            index &= self.slots.len().wrapping_sub(1);
            match self.slots.get(index) {
                Some(Some(read)) if read.key != key => index += 1,
                slot => return (index, slot.and_then(Option::as_ref)),
            }
        }
    }

    /// The stream's record for a resident, if it was made in the resident's present `era`.
    #[inline(always)]
    pub(super) fn get(&self, key: ReadKey, era: u64) -> Option<&LastRead> {
        // No two residents have the same era, so a match in the first slot needs no other check.
        match self.slots.get(key.0 & self.slots.len().wrapping_sub(1)) {
            Some(Some(read)) if read.era == era => Some(&read.last),
            _ => self.search(key, era),
        }
    }

    #[cold]
    fn search(&self, key: ReadKey, era: u64) -> Option<&LastRead> {
        self.find(key).1.filter(|read| read.era == era).map(|read| &*read.last)
    }

    pub(super) fn insert(&mut self, read: Read) {
        if 2 * (self.taken + 1) > self.slots.len() {
            let slots = (0..(2 * self.slots.len()).max(4)).map(|_| None).collect();
            let earlier = std::mem::replace(self, Self { slots, taken: 0 });
            earlier.slots.into_iter().flatten().for_each(|read| self.insert(read));
        }
        let (index, _) = self.find(read.key);
        self.taken += usize::from(self.slots[index].replace(read).is_none());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn it_has_the_latest_era_of_each_resident_and_no_other(places in prop::collection::vec(0..300_usize, 0..400)) {
            let (mut table, mut map) = (Reads::default(), HashMap::new());
            for (era, &place) in (0..).zip(&places) {
                let last = Arc::new(LastRead(AtomicU64::new(0)));
                table.insert(Read { key: ReadKey::new(place), era, last });
                map.insert(place, era);
            }
            for (era, place) in (0..).zip(places) {
                let is_found = table.get(ReadKey::new(place), era).is_some();
                prop_assert_eq!(is_found, map[&place] == era);
            }
        }
    }
}
