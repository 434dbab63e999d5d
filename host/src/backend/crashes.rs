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
