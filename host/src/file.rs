//! Opening a path that may turn out to be anything, and telling when its file has changed.

#[cfg_attr(unix, path = "file/unix.rs")]
#[cfg_attr(windows, path = "file/windows.rs")]
mod system;

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};

pub(crate) use system::{create_folders, exchange, is_world_writable, link};

use crate::error::{Code, Error, Result};

/// Opens a regular file for reading. A FIFO, a device or a folder is an error, and never blocks.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    let regular = |metadata: Metadata| match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(io::Error::other("it is a folder, not a file")),
        _ => Err(io::Error::other("it is not a regular file")),
    };
    // Merely opening a device can have an effect, so look first; then again, at what was opened.
    regular(path.metadata()?)?;
    let file = system::open(path)?;
    regular(file.metadata()?)?;
    Ok(file)
}

pub(crate) fn sha256_of(file: File) -> io::Result<String> {
    let mut hash = Sha256::new();
    io::copy(&mut io::BufReader::with_capacity(1 << 16, file), &mut hash)?;
    Ok(format!("{:x}", hash.finalize()))
}

/// Whether two files have the same bytes. One that cannot be read has not.
pub(crate) fn is_same_content(one: &File, other: &Path) -> bool {
    let compare = || -> io::Result<bool> {
        let (mut one, other) = (one.try_clone()?, open_regular(other)?);
        io::Seek::rewind(&mut one)?;
        Ok(one.metadata()?.len() == other.metadata()?.len() && sha256_of(one)? == sha256_of(other)?)
    };
    compare().unwrap_or(false)
}

/// Copies up to `len` bytes to a new file, which only its owner may write. It stays executable.
pub(crate) fn copy(source: File, len: u64, to: &Path) -> io::Result<()> {
    let mut copy = system::create_like(to, &source.metadata()?)?;
    io::copy(&mut source.take(len), &mut copy).map(drop)
}

/// For `#[serde(with)]` on a path that passes between processes. It need not be UTF-8.
pub(crate) mod path_as_bytes {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(crate) fn serialize<S: Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(out)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(from).map(PathBuf::from)
    }
}

/// Fails if every user may write to `path`, which the error calls `what`.
pub(crate) fn check_not_world_writable(path: &Path, what: impl std::fmt::Display) -> Result<()> {
    if !is_world_writable(path) {
        return Ok(());
    }
    let command = system::command_to_protect(path);
    let help = format!("run `{command}`, or set `allow_world_writable` in the config");
    Err(Error::new(Code::WORLD_WRITABLE, format!("every user may write to {what}"), help))
}

/// Changes whenever a file's bytes may have. It includes the change time, which no tool can
/// set back as it can the modification time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    /// The device and the file's number on it, where the system has them.
    pub(crate) identity: Option<(u64, u64)>,
    pub(crate) len: u64,
    pub(crate) modified: Option<SystemTime>,
    pub(crate) changed: Option<SystemTime>,
}

impl Stamp {
    /// `metadata` must be that of `path`.
    pub(crate) fn of(path: &Path, metadata: &Metadata) -> Self {
        let (identity, changed) = system::identity_and_change(path, metadata);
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
