//! The *lifeline* is a file in memory that the host keeps locked. A worker waits for the lock, and
//! so learns of the host's end, however that comes about. The lock belongs to the host's process:
//! neither a thread's end releases it, nor does a forked child keep it.
//!
//! A worker also notes in it how it is ending, since a program that ignores `SIGCHLD` gets no status.

use std::io;
use std::os::fd::OwnedFd;

use libc::c_int;
use rustix::fs::{FlockOperation, fcntl_lock};

use crate::backend::isolation::pages::memory_file;

/// The signals that a worker notes.
pub(crate) const FAULT_SIGNALS: [c_int; 5] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];
/// The note of a worker that has called `exit`.
pub(crate) const EXITED: c_int = -1;

pub(crate) fn create() -> io::Result<OwnedFd> {
    let file = memory_file("hotbay-lifeline", size_of::<c_int>())?;
    fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive)?;
    Ok(file)
}

/// It is safe in a signal handler.
pub(crate) fn write_note(file: &OwnedFd, note: c_int) {
    let _ = rustix::io::pwrite(file, &note.to_ne_bytes(), 0);
}

pub(crate) fn read_note(file: &OwnedFd) -> Option<c_int> {
    let mut bytes = [0; size_of::<c_int>()];
    rustix::io::pread(file, &mut bytes, 0).ok()?;
    Some(c_int::from_ne_bytes(bytes)).filter(|note| *note == EXITED || FAULT_SIGNALS.contains(note))
}
