//! Files on Linux.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

pub(super) fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

pub(super) fn create_like(path: &Path, original: &Metadata) -> io::Result<File> {
    let mode = if original.mode() & 0o100 == 0 { 0o644 } else { 0o755 };
    File::options().write(true).create_new(true).mode(mode).open(path)
}

/// Makes a folder and those above it, which only their owner may write to.
pub(crate) fn create_folders(path: &Path) -> io::Result<()> {
    std::fs::DirBuilder::new().mode(0o755).recursive(true).create(path)
}

pub(crate) fn link(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

/// Swaps two files or folders in one step. Some file systems cannot.
pub(crate) fn exchange(one: &Path, other: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    Ok(renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE)?)
}

pub(super) fn identity_and_change(
    _: &Path,
    metadata: &Metadata,
) -> (Option<(u64, u64)>, Option<SystemTime>) {
    let since_epoch = Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
    (Some((metadata.dev(), metadata.ino())), SystemTime::UNIX_EPOCH.checked_add(since_epoch))
}

pub(crate) fn is_world_writable(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.mode() & 0o002 != 0)
}

pub(super) fn command_to_protect(path: &Path) -> String {
    format!("chmod o-w {}", path.display())
}
