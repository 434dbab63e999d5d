//! The files by which a crash is remembered.
//!
//! A signal handler can do next to nothing. So each loaded build has a file ready in `running/`: one
//! byte, and then the record that would quarantine the build. The handler only sets that byte to the
//! signal's number. The process holds a lock on the file, so whoever gets the lock knows that the
//! process has ended.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use super::{Listing, Quarantine, Record, draft_in, trouble};
use crate::catalog::Candidate;
use crate::error::Result;
use crate::file::open_regular;
use crate::process::Process;

/// One loaded build's file. Dropping it removes the file, though not in a forked child.
pub(crate) struct CrashMark {
    file: File,
    path: PathBuf,
    process: Process,
}

impl CrashMark {
    /// Its first byte is 0 until a signal's number is written there.
    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    /// Sets the record that a crash would add.
    pub(crate) fn describe(&self, candidate: &Candidate) -> io::Result<()> {
        write_record(&self.file, candidate)
    }
}

impl Drop for CrashMark {
    fn drop(&mut self) {
        if self.process.is_current() {
            // What cannot be removed now, the next host to start will.
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Quarantine {
    fn marks_dir(&self) -> PathBuf {
        self.state_dir.join("running")
    }

    pub(crate) fn prepare_crash_mark(&self, candidate: &Candidate) -> Result<CrashMark> {
        let dir = self.marks_dir();
        let prepare = || {
            // The file is hidden until it is locked, so that nobody takes it for a dead process's.
            let draft = draft_in(&dir)?;
            write_record(draft.as_file(), candidate)?;
            draft.as_file().lock()?;
            let name = draft.path().file_name().unwrap_or_default().to_string_lossy();
            let path = dir.join(name.trim_start_matches('.'));
            Ok(CrashMark { file: draft.persist(&path)?, path, process: Process::current() })
        };
        prepare().map_err(|error| trouble(&dir, "written", &error))
    }

    /// Turns the marks of processes that have died into records. Returns those that could not be
    /// stored, whose marks stay for the next time.
    pub(super) fn collect_crashes(&self) -> Listing {
        let mut unsaved = Listing::default();
        for entry in fs::read_dir(self.marks_dir()).into_iter().flatten().flatten() {
            let path = entry.path();
            let Some(file) = abandoned(&path) else { continue };
            if let Some(record) = crash_in(&file)
                && let Err(error) = self.add(&record)
            {
                unsaved.records.push(record);
                unsaved.warnings.push(error);
            } else {
                let _ = fs::remove_file(path);
            }
        }
        unsaved
    }
}

fn write_record(mut file: &File, candidate: &Candidate) -> io::Result<()> {
    let bytes = [&[0], Record::of(candidate, "").to_json().as_bytes()].concat();
    file.rewind()?;
    file.write_all(&bytes)?;
    file.set_len(bytes.len() as u64)
}

/// Opens and locks a mark whose process has ended.
fn abandoned(path: &Path) -> Option<File> {
    let is_draft = path.file_name()?.as_encoded_bytes().starts_with(b".");
    open_regular(path).ok().filter(|file| !is_draft && file.try_lock().is_ok())
}

fn crash_in(mut file: &File) -> Option<Record> {
    let mut signal = [0];
    file.read_exact(&mut signal).ok().filter(|()| signal != [0])?;
    let record = Record::from_json(file).ok().filter(Record::is_well_named)?;
    let time = file.metadata().and_then(|metadata| metadata.modified()).ok()?;
    Some(record.dated(time, &format!("it crashed the process, with signal {}", signal[0])))
}
