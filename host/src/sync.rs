//! The locks, atomics, clock and threads that the bay's protocols are written in.
//!
//! In this crate's unit tests they belong to a model checker, which then chooses how the threads
//! of the real code interleave.

#[cfg(all(test, unix))]
mod model;
#[cfg(all(test, unix))]
pub(crate) use model::*;
#[cfg(not(all(test, unix)))]
pub(crate) use {
    parking_lot::{Condvar, Mutex, MutexGuard},
    std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize},
    std::thread::{Builder, JoinHandle, sleep},
    std::time::Instant,
};

use crate::error::{Code, Error, Result};

/// Starts a named thread, in the default floating-point mode. A process that has no thread to spare gets
/// an error, not a panic.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    spawn_boxed(name, Box::new(work))
}

/// With a box, the code that starts a thread is compiled only once.
fn spawn_boxed(name: &str, work: Box<dyn FnOnce() + Send>) -> Result<JoinHandle<()>> {
    let start = || {
        crate::float_mode::reset();
        work();
    };
    Builder::new().name(name.to_owned()).spawn(start).map_err(no_thread)
}

pub(crate) fn no_thread(cause: std::io::Error) -> Error {
    let message = format!("a thread could not start: {cause}");
    Error::new(Code::UNAVAILABLE, message, "raise the limit on processes or memory")
}
