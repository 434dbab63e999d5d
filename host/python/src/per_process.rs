//! Statics that a forked child replaces, since a thread that it lacks may have held their locks.

use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

pub struct PerProcess<T>(AtomicPtr<T>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    #[inline]
    pub fn get(&'static self) -> &'static T {
        loop {
            // SAFETY: the pointer is null, or comes from a box that is never freed.
            if let Some(value) = unsafe { self.0.load(Acquire).as_ref() } {
                return value;
            }
            let _ = self.0.compare_exchange(null_mut(), Box::leak(Box::default()), AcqRel, Acquire);
        }
    }

    /// The old value is leaked, since it may be half changed.
    pub fn reset(&self) {
        self.0.store(null_mut(), Release);
    }
}
