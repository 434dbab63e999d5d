//! Puts a file or a bundle into a folder, so that no scan sees half of it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::catalog::{Bundle, is_bundle};
use crate::error::is_busy;
use crate::file::{self, open_regular};

/// A whole copy in a hidden folder, which is removed with whatever is then left in it.
pub(super) struct Incoming {
    folder: TempDir,
    copy: PathBuf,
    destination: PathBuf,
}

impl Incoming {
    /// Copies `source` to the file system of `destination`.
    pub(super) fn new(source: &Path, destination: &Path) -> io::Result<Self> {
        let dir = destination.parent().unwrap_or(destination);
        file::create_folders(dir)?;
        let folder = tempfile::Builder::new().prefix(".incoming-").tempdir_in(dir)?;
        let copy = folder.path().join(destination.file_name().unwrap_or_default());
        if is_bundle(source) {
            Bundle::list(source).map_err(io::Error::other)?.copy_to(&copy)?;
            Bundle::list(&copy).map_err(io::Error::other)?.sync()?;
        } else {
            file::copy(open_regular(source)?, u64::MAX, &copy)?;
            File::options().write(true).open(&copy)?.sync_all()?;
        }
        Ok(Self { folder, copy, destination: destination.to_owned() })
    }

    pub(super) fn path(&self) -> &Path {
        &self.copy
    }

    /// Puts the copy in the place of whatever is at its destination.
    pub(super) fn place(self) -> io::Result<()> {
        let Self { folder, copy, destination } = self;
        if !copy.is_dir() || destination.symlink_metadata().is_err() {
            return rename(&copy, &destination);
        }
        // A rename cannot replace a folder. A host waits out the moment between two renames.
        file::exchange(&copy, &destination).or_else(|_| {
            let aside = folder.path().join("replaced");
            rename(&destination, &aside)?;
            rename(&copy, &destination).inspect_err(|_| drop(rename(&aside, &destination)))
        })
    }
}

/// Windows replaces no file that is open, as it is for a moment when a host scans it.
fn rename(from: &Path, to: &Path) -> io::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        let Err(error) = fs::rename(from, to) else { return Ok(()) };
        let is_denied = cfg!(windows) && error.kind() == io::ErrorKind::PermissionDenied;
        if !(is_denied || is_busy(&error)) || Instant::now() > deadline {
            return Err(error);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}
