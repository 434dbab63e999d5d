//! What backends over a vendor's driver have in common.

mod keep;
mod maybe_owned;
mod poll;
mod recent;
mod reduction;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[doc(hidden)]
pub use keep::KEEP;
pub(crate) use keep::attach;
pub use keep::keep;
pub use maybe_owned::{MaybeOwned, Release};
pub use poll::poll;
pub use recent::Recent;
pub use reduction::{PARTIALS_BYTES, Pass, passes};

/// Locks a mutex whose critical sections never leave its data half-changed. A backend lives on
/// after a panic in one call, so such a lock must not stay poisoned.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
