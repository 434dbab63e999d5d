//! Standard output on Linux.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;

use super::INTERRUPTED;

/// A reader that has stopped reading must not keep the command from ending when it is told to.
pub(super) fn wait_for_reader(sink: &File) -> io::Result<()> {
    const PATIENCE_MS: i32 = 2000;
    let mut wanted = libc::pollfd { fd: sink.as_raw_fd(), events: libc::POLLOUT, revents: 0 };
    loop {
        let is_last_chance = INTERRUPTED.load(Relaxed);
        // SAFETY: the pointer is to one local.
        if unsafe { libc::poll(&mut wanted, 1, PATIENCE_MS) } > 0 {
            return Ok(());
        }
        if is_last_chance {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
    }
}
