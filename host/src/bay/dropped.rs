//! The residents that the program has dropped while one stream's queued work still uses them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::AcqRel;

use super::bin::Bin;
use super::key::Key;
use crate::sync::AtomicUsize;

/// A buffer is reused for a request that it exceeds by at most one part in this many.
const WASTE: usize = 8;

/// Why a dropped resident is in a stream's list.
#[derive(Clone)]
pub(super) enum Hold {
    /// It must outlive the work. The count is of the streams that have yet to let go of it.
    Shared(Arc<AtomicUsize>),
    /// It is device memory of this size that no other stream's work uses. So this stream may reuse
    /// it at once: whatever is queued later runs after the work that still uses it.
    Reusable(usize),
}

#[derive(Default)]
pub(super) struct Dropped {
    /// By the number of the last command that uses the resident.
    by_number: BTreeMap<(u64, Key), Hold>,
    /// The size, that number and the key of each reusable buffer.
    by_size: BTreeSet<(usize, Reverse<u64>, Key)>,
}

impl Dropped {
    pub(super) fn add(&mut self, number: u64, key: Key, hold: Hold) {
        if let Hold::Reusable(size) = hold {
            self.by_size.insert((size, Reverse(number), key));
        }
        self.by_number.insert((number, key), hold);
    }

    /// The number of the last command that any of them waits for.
    pub(super) fn last_awaited(&self) -> Option<u64> {
        self.by_number.last_key_value().map(|((number, _), _)| *number)
    }

    /// Lets go of all that only the commands up to `number` used.
    pub(super) fn let_go_up_to(&mut self, number: u64, bin: &Bin) {
        while let Some(first) = self.by_number.first_entry().filter(|it| it.key().0 <= number) {
            let ((number, key), hold) = first.remove_entry();
            let is_last = match hold {
                Hold::Shared(streams) => streams.fetch_sub(1, AcqRel) == 1,
                Hold::Reusable(size) => self.by_size.remove(&(size, Reverse(number), key)),
            };
            if is_last {
                bin.put(key);
            }
        }
    }

    /// Takes out the smallest reusable buffer that holds `size` bytes and wastes little, and returns
    /// its place in the register. Of equals it takes the one that was used last, since the others
    /// can be freed sooner.
    pub(super) fn take_fitting(&mut self, size: usize) -> Option<usize> {
        let smallest = (size, Reverse(u64::MAX), Key::Buffer(0));
        let found = *self.by_size.range(smallest..).next()?;
        let (own_size, Reverse(number), key @ Key::Buffer(index)) = found else { return None };
        (own_size - size <= size / WASTE).then(|| {
            self.by_size.remove(&found);
            self.by_number.remove(&(number, key));
            index
        })
    }
}
