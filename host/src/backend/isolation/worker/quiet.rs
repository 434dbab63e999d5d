//! The ABI allows a handover call only while no work is queued. This brings such moments about.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

#[derive(Default)]
pub(super) struct Quiet {
    lock: RwLock<()>,
    /// The number of threads that wait for a moment with no work.
    waiting: AtomicUsize,
}

/// Held from before work is queued until it has ended.
pub(super) type Working<'a> = RwLockReadGuard<'a, ()>;
/// No work is queued while this is held.
pub(super) type Drained<'a> = RwLockWriteGuard<'a, ()>;

impl Quiet {
    #[inline]
    pub(super) fn work(&self) -> Working<'_> {
        self.lock.read()
    }

    /// Whether those who are [`Working`] should queue no more until they have let go.
    #[inline]
    pub(super) fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) != 0
    }

    pub(super) fn drain(&self) -> Drained<'_> {
        self.waiting.fetch_add(1, Relaxed);
        let drained = self.lock.write();
        self.waiting.fetch_sub(1, Relaxed);
        drained
    }

    pub(super) fn try_drain(&self) -> Option<Drained<'_>> {
        self.lock.try_write()
    }
}
