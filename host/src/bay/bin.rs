//! The residents that the program has dropped and that no work uses any more.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::key::Key;
use crate::sync::{AtomicBool, Mutex};

/// Whoever learns that a resident's last work has ended may hold locks, so it only puts the key
/// here. A thread that holds none then has the backend destroy the resident.
#[derive(Default)]
pub(super) struct Bin {
    keys: Mutex<Vec<Key>>,
    has_keys: AtomicBool,
}

impl Bin {
    pub(super) fn put(&self, key: Key) {
        let mut keys = self.keys.lock();
        keys.push(key);
        self.has_keys.store(true, Release);
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        !self.has_keys.load(Acquire)
    }

    /// Takes out the latest key that `is_wanted`.
    pub(super) fn take(&self, is_wanted: impl Fn(Key) -> bool) -> Option<Key> {
        let mut keys = self.keys.lock();
        let key = keys.iter().rposition(|&key| is_wanted(key)).map(|index| keys.swap_remove(index));
        self.has_keys.store(!keys.is_empty(), Release);
        key
    }
}
