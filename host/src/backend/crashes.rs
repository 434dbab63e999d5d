//! Tells whether a crash of the process is a build's doing, and marks a file if it is.

#[cfg_attr(unix, path = "crashes/unix.rs")]
#[cfg_attr(windows, path = "crashes/windows.rs")]
mod system;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

pub(crate) use system::CrashWatch;

/// The number of [`ProgramCode`]s.
static PROGRAM_CODE: AtomicUsize = AtomicUsize::new(0);

/// Stands for code of the program's that a backend has compiled. While there is any, a crash in code
/// of unknown origin may be the program's, even inside a call to the backend.
pub(crate) struct ProgramCode(());

impl ProgramCode {
    pub(crate) fn new() -> Self {
        PROGRAM_CODE.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for ProgramCode {
    fn drop(&mut self) {
        PROGRAM_CODE.fetch_sub(1, SeqCst);
    }
}

/// The number of [`UncheckedCall`]s.
static UNCHECKED_CALLS: AtomicUsize = AtomicUsize::new(0);

/// Stands for a call in progress of an op that takes the program's indices. While there is any, even a
/// crash in a build's own code may be the program's doing.
pub(crate) struct UncheckedCall(());

impl UncheckedCall {
    pub(crate) fn new() -> Self {
        UNCHECKED_CALLS.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for UncheckedCall {
    fn drop(&mut self) {
        UNCHECKED_CALLS.fetch_sub(1, SeqCst);
    }
}
