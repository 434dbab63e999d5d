//! The builds that must not run again: one small file for each, in the user's state directory.
//!
//! The files are data that users keep, so their format is a promise. Trouble with them only ever
//! gives a warning.

// Windows sets no marks.
#[cfg_attr(windows, expect(dead_code))]
mod crash_marks;
mod record;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

#[cfg(unix)]
pub(crate) use crash_marks::CrashMark;
pub use record::Record;

use crate::catalog::Candidate;
use crate::config::Settings;
use crate::error::{Code, Error, Result};

/// The quarantine on disk. It is public for the command alone, and may change in any release.
#[derive(Clone, Debug)]
pub struct Quarantine {
    state_dir: PathBuf,
}

/// What a quarantine holds.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    /// The builds, oldest first.
    pub records: Vec<Record>,
    /// What could not be read.
    pub warnings: Vec<Error>,
}

impl Listing {
    /// Why this build must not run with this config, if it must not.
    pub(crate) fn reason(&self, candidate: &Candidate) -> Option<Error> {
        let record = self.records.iter().find(|record| record.covers(candidate))?;
        Some(record.refusal().about(candidate.plugin.subject()))
    }
}

impl Quarantine {
    pub(crate) fn of(settings: &Settings) -> Result<Self> {
        let variable = || std::env::var_os("HOTBAY_STATE_DIR").filter(|dir| !dir.is_empty());
        let users = || {
            let user = directories::BaseDirs::new()?;
            Some(user.state_dir().unwrap_or(user.data_local_dir()).join("hotbay"))
        };
        let dir = settings.state_dir.clone().or_else(|| variable().map(Into::into)).or_else(users);
        let state_dir = dir.and_then(|dir| std::path::absolute(dir).ok()).ok_or_else(|| {
            Error::new(Code::UNAVAILABLE, "this user has no state directory", "set `state_dir`")
        })?;
        Ok(Self { state_dir })
    }

    /// The folder of its files.
    pub fn dir(&self) -> PathBuf {
        self.state_dir.join("quarantine")
    }

    /// Reads every record, after adding those of the builds that have crashed a process.
    pub fn list(&self) -> Result<Listing> {
        let (mut listing, dir) = (self.collect_crashes(), self.dir());
        let files = match fs::read_dir(&dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(listing),
            files => files.and_then(Iterator::collect::<io::Result<Vec<_>>>),
        };
        for file in files.map_err(|error| trouble(&dir, "read", &error))? {
            let (record, warning) = Record::read(&file.path());
            listing.records.extend(record);
            listing.warnings.extend(warning);
        }
        listing.records.sort_by(|a, b| (&a.time, &a.sha256).cmp(&(&b.time, &b.sha256)));
        Ok(listing)
    }

    /// Stores a record, whole or not at all.
    pub fn add(&self, record: &Record) -> Result<()> {
        let dir = self.dir();
        let write = || {
            let mut file = draft_in(&dir)?;
            file.write_all(record.to_json().as_bytes())?;
            file.as_file().sync_all()?;
            file.persist(dir.join(record.file_name()))?;
            Ok(())
        };
        write().map_err(|error| trouble(&dir, "written", &error))
    }

    /// Deletes a record.
    pub fn remove(&self, record: &Record) -> Result<()> {
        let path = self.dir().join(record.file_name());
        fs::remove_file(&path).map_err(|error| trouble(&path, "removed", &error))
    }
}

/// A new hidden file in `dir`. Others may read it: an operator and a service are often two users.
fn draft_in(dir: &Path) -> io::Result<tempfile::NamedTempFile> {
    let (mut folders, mut files) = (fs::DirBuilder::new(), tempfile::Builder::new());
    #[cfg(unix)]
    {
        use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
        folders.mode(0o755);
        files.permissions(fs::Permissions::from_mode(0o644));
    }
    folders.recursive(true).create(dir)?;
    files.prefix(".").rand_bytes(12).tempfile_in(dir)
}

fn trouble(path: &Path, verb: &str, cause: &io::Error) -> Error {
    let message = format!("the quarantine's {} cannot be {verb}: {cause}", path.display());
    let help = "set `state_dir` or HOTBAY_STATE_DIR to a folder that this user may read and write";
    Error::new(Code::UNAVAILABLE, message, help)
}

/// One host's view of the quarantine: what was on disk at the last scan, and what it added since.
#[derive(Default)]
pub(crate) struct QuarantineView(Mutex<Seen>);

#[derive(Default)]
struct Seen {
    stored: Listing,
    /// Records that could not be written, and so last only as long as the host.
    unsaved: Vec<Record>,
}

impl QuarantineView {
    /// Reads the files again. While the folder cannot be read, what it last held stays in force.
    pub(crate) fn refresh(&self, settings: &Settings) {
        let mut seen = self.0.lock();
        match Quarantine::of(settings).and_then(|quarantine| quarantine.list()) {
            Ok(listing) => seen.stored = listing,
            Err(error) => seen.stored.warnings = vec![error],
        }
    }

    pub(crate) fn listing(&self) -> Listing {
        let seen = self.0.lock();
        let mut listing = seen.stored.clone();
        listing.records.extend_from_slice(&seen.unsaved);
        listing
    }

    /// An error means that the record was not stored. It holds for this host all the same.
    pub(crate) fn add(&self, record: Record, settings: &Settings) -> Result<()> {
        let mut seen = self.0.lock();
        let added = Quarantine::of(settings).and_then(|quarantine| quarantine.add(&record));
        if added.is_ok() { &mut seen.stored.records } else { &mut seen.unsaved }.push(record);
        added.map_err(|error| error.followed_by("it lasts only for this process"))
    }
}
