//! Opening a path that may turn out to be anything, and telling when its file has changed.

use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

/// Opens a regular file for reading. A FIFO, a device or a folder is an error, and never blocks.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    let regular = |metadata: Metadata| match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(io::Error::other("it is a folder, not a file")),
        _ => Err(io::Error::other("it is not a regular file")),
    };
    // Merely opening a device can have an effect, so look first; then again, at what was opened.
    regular(path.metadata()?)?;
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NONBLOCK);
    let file = options.read(true).open(path)?;
    regular(file.metadata()?)?;
    Ok(file)
}

/// Changes whenever a file's bytes may have. It includes the change time, which no tool can
/// set back as it can the modification time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    /// The device and the inode, where the system has them.
    pub(crate) identity: Option<(u64, u64)>,
    pub(crate) len: u64,
    pub(crate) modified: Option<SystemTime>,
    changed: Option<SystemTime>,
}

impl Stamp {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let (identity, changed) = {
            use std::os::unix::fs::MetadataExt;
            let since_epoch =
                Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
            (
                Some((metadata.dev(), metadata.ino())),
                SystemTime::UNIX_EPOCH.checked_add(since_epoch),
            )
        };
        #[cfg(not(unix))]
        let (identity, changed) = (None, metadata.modified().ok());
        Self { identity, len: metadata.len(), modified: metadata.modified().ok(), changed }
    }

    /// Whether a write at `time` could have left this stamp as it is, the clock being coarse.
    pub(crate) fn is_fresh_at(&self, time: SystemTime) -> bool {
        self.changed.is_some_and(|changed| {
            let whole_seconds =
                changed.duration_since(SystemTime::UNIX_EPOCH).is_ok_and(|t| t.subsec_nanos() == 0);
            let tick = Duration::from_millis(if whole_seconds { 2000 } else { 15 });
            time.duration_since(changed).unwrap_or_else(|ahead| ahead.duration()) < tick
        })
    }
}
