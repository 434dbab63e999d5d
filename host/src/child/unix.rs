//! A child process on Linux.

use std::fs::File;
use std::io::{self, Read, StdinLock};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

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

/// Takes standard output for the caller alone. What a plugin prints goes to standard error.
pub(crate) fn claim_stdout() -> Option<File> {
    let own = io::stdout().as_fd().try_clone_to_owned().ok()?;
    // SAFETY: this only changes what the standard descriptor refers to.
    unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) };
    Some(own.into())
}

/// Whether another process or the system ended the child. No fault raises these signals.
pub(crate) fn was_killed(status: ExitStatus) -> bool {
    let from_outside = [libc::SIGKILL, libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGQUIT];
    status.signal().is_some_and(|signal| from_outside.contains(&signal))
}
