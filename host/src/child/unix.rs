//! A child process on Linux.

use std::io::{Read, StdinLock};

/// A crash asks nobody anything here.
pub(super) fn crash_quietly() {}

pub(super) fn wait_for_end(mut input: StdinLock) {
    let _ = input.read_exact(&mut [0]);
}

/// Runs no exit handler, and needs no lock of the loader's.
pub(crate) fn exit_at_once(status: i32) -> ! {
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(status) }
}
