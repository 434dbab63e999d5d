//! What backends over a vendor's driver have in common.

mod keep;
mod maybe_owned;
mod recent;
mod reduction;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

#[doc(hidden)]
pub use keep::KEEP;
pub(crate) use keep::attach;
pub use keep::keep;
pub use maybe_owned::{MaybeOwned, Release};
pub use recent::Recent;
pub use reduction::{PARTIALS_BYTES, Pass, passes};

use crate::{Progress, Result};

/// A nap would add to the latency of short work, so polling starts without any for this long.
const EAGER: Duration = Duration::from_micros(200);
const NAP: Duration = Duration::from_micros(20);

/// Makes a wait with a timeout from a driver's query. It calls `look` at least once, and until it
/// answers anything but [`Progress::Pending`].
pub fn poll(timeout: Duration, mut look: impl FnMut() -> Result<Progress>) -> Result<Progress> {
    let mut start = None;
    while look()? == Progress::Pending {
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited >= timeout => return Ok(Progress::Pending),
            waited if waited < EAGER => std::thread::yield_now(),
            _ => std::thread::sleep(NAP),
        }
    }
    Ok(Progress::Done)
}

/// Locks a mutex whose critical sections never leave its data half-changed. A backend lives on
/// after a panic in one call, so such a lock must not stay poisoned.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
