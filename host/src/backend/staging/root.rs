//! The folders that hold private copies: who owns each, and when it is removed.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;

use super::system;
use crate::process::Process;

const PREFIX: &str = "hotbay-stage-";
/// A root has a file of this name if its process may dump core. A core names the copies that were
/// loaded, and a debugger has no symbols without them.
const FOR_CORES: &str = "for-cores";
/// So many copies are kept for the cores of one host's workers, and so many roots for those of hosts.
const MOST_KEPT: usize = 4;
const LONGEST_KEPT: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// A folder that is removed when dropped, though not by a forked child.
pub(super) struct Folder {
    pub(super) path: PathBuf,
    process: Process,
    is_kept: bool,
}

impl Folder {
    pub(super) fn new(parent: &Path, prefix: &str) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        system::make_private(&mut builder);
        // The loader knows a library by its path, so no name may come twice.
        let path = builder.prefix(prefix).rand_bytes(12).tempdir_in(parent)?.keep();
        Ok(Self { path, process: Process::current(), is_kept: false })
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if self.process.is_current() && !self.is_kept {
            // What cannot be removed now, the next host to start will.
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

/// One host's folder in one place. Its lock shows other hosts that its owner is alive.
pub(super) struct Root {
    /// The copies of builds that have crashed a child process, the latest last.
    crashed: Mutex<VecDeque<Folder>>,
    pub(super) folder: Folder,
    _lock: File,
}

impl Root {
    pub(super) fn new(place: &Path) -> io::Result<Self> {
        clear_stale(place);
        // Another host may take the folder for stale in the moment before it is locked.
        for _ in 0..8 {
            let folder = Folder::new(place, PREFIX)?;
            match lock(&folder.path) {
                Ok(Some(lock)) if folder.path.join("lock").exists() => {
                    if system::may_dump_core() {
                        File::create(folder.path.join(FOR_CORES))?;
                    }
                    return Ok(Self { crashed: Mutex::default(), folder, _lock: lock });
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Err(io::Error::other("new folders there keep vanishing"))
    }

    /// Keeps a copy that a child's core may name, also after the host has ended.
    pub(super) fn keep_for_cores(&self, copy: Folder) {
        if system::may_dump_core() {
            let mut crashed = self.crashed.lock();
            crashed.push_back(copy);
            if crashed.len() > MOST_KEPT {
                crashed.pop_front();
            }
        }
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        for copy in self.crashed.get_mut() {
            (copy.is_kept, self.folder.is_kept) = (true, true);
        }
    }
}

/// Locks a root, unless a living host has it.
fn lock(root: &Path) -> io::Result<Option<File>> {
    // Windows locks no file that is open only for appending.
    let file = File::options().create(true).read(true).append(true).open(root.join("lock"))?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(fs::TryLockError::WouldBlock) => Ok(None),
        Err(fs::TryLockError::Error(error)) => Err(error),
    }
}

/// Removes what this user's hosts have left behind, but for the latest roots that a core may name.
fn clear_stale(place: &Path) {
    let mut stale = Vec::new();
    let entries = fs::read_dir(place).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX)) {
        if entry.metadata().is_ok_and(|metadata| metadata.is_dir() && system::is_ours(&metadata))
            && let Ok(Some(held)) = lock(&entry.path())
        {
            stale.push((time_kept(&entry.path()).unwrap_or(Duration::MAX), entry.path(), held));
        }
    }
    stale.sort_by_key(|(age, ..)| *age);
    for (rank, (age, root, held)) in stale.into_iter().enumerate() {
        if rank >= MOST_KEPT || age > LONGEST_KEPT {
            let _ = fs::remove_dir_all(&root);
            // On Windows the lock's file, and so its folder, may stay until it is closed.
            drop(held);
            let _ = fs::remove_dir(root);
        }
    }
}

/// How long a stale root has been kept for cores, if it is. The first host to find it starts the
/// clock, since the root may have been made months before the crash.
fn time_kept(root: &Path) -> Option<Duration> {
    let mark = root.join(FOR_CORES);
    if mark.metadata().ok()?.len() == 0 {
        fs::write(&mark, "found").ok()?;
    }
    Some(mark.metadata().and_then(|it| it.modified()).ok()?.elapsed().unwrap_or_default())
}
