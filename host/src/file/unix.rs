//! Files on Linux.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

pub(super) fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

pub(super) fn identity_and_change(
    _: &Path,
    metadata: &Metadata,
) -> (Option<(u64, u64)>, Option<SystemTime>) {
    let since_epoch = Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
    (Some((metadata.dev(), metadata.ino())), SystemTime::UNIX_EPOCH.checked_add(since_epoch))
}

pub(super) fn is_world_writable(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.mode() & 0o002 != 0)
}

pub(super) fn command_to_protect(path: &Path) -> String {
    format!("chmod o-w {}", path.display())
}
