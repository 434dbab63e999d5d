//! Private copies of plugin files. Only a copy is ever loaded: writing over a mapped file crashes
//! the process, and a file that others can change cannot be trusted to be the one that was hashed.

#[cfg_attr(unix, path = "staging/unix.rs")]
#[cfg_attr(windows, path = "staging/windows.rs")]
mod system;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::catalog::{Origin, Plugin, Sibling};
use crate::config::Settings;
use crate::error::{Code, Error, Result};
use crate::file::open_regular;
use crate::process::Process;

const PREFIX: &str = "hotbay-stage-";

/// One host's folders, one in each place that it is using.
#[derive(Default)]
pub(crate) struct Staging {
    roots: Mutex<Vec<(PathBuf, Weak<Root>)>>,
}

/// A folder that is removed when dropped, though not by a forked child.
struct Folder(PathBuf, Process);

impl Folder {
    fn new(parent: &Path, prefix: &str) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        system::make_private(&mut builder);
        // The loader knows a library by its path, so no name may come twice.
        let folder = builder.prefix(prefix).rand_bytes(12).tempdir_in(parent)?;
        Ok(Self(folder.keep(), Process::current()))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if self.1.is_current() {
            // What cannot be removed now, the next host to start will.
            let _ = fs::remove_dir_all(&self.0);
        }
    }
}

/// Its lock shows other hosts that its owner is alive.
struct Root {
    folder: Folder,
    _lock: File,
}

/// A copy of one plugin, with the libraries that it expects beside it.
pub(crate) struct Staged {
    file: PathBuf,
    _folder: Folder,
    root: Arc<Root>,
}

impl Staged {
    pub(crate) fn path(&self) -> &Path {
        &self.file
    }

    /// The folder that holds this copy, and every other that the host has made in the same place.
    pub(crate) fn root(&self) -> &Path {
        &self.root.folder.0
    }
}

impl AsRef<Path> for Staged {
    fn as_ref(&self) -> &Path {
        self.path()
    }
}

impl Staging {
    /// Copies `plugin`. Returns `None` if the file no longer has the bytes that were admitted.
    pub(crate) fn stage(&self, plugin: &Plugin, settings: &Settings) -> Result<Option<Staged>> {
        let Origin::File { path, bytes, sha256, siblings } = &plugin.origin else {
            return Ok(None);
        };
        let name = path.file_name().unwrap_or_default();
        let mut failures = Vec::new();
        for place in places(settings) {
            let Ok(source) = open_regular(bytes) else { return Ok(None) };
            match self.root_in(&place).and_then(|root| copy(root, source, name.as_ref(), siblings))
            {
                Ok(staged) => {
                    if let Some(failure) =
                        failures.first().filter(|_| settings.staging_dir.is_some())
                    {
                        tracing::warn!(
                            "`staging_dir` is not usable ({failure}); using {}",
                            place.display()
                        );
                    }
                    let is_same = |copy: Plugin| {
                        copy.sha256() == Some(sha256) && copy.manifest == plugin.manifest
                    };
                    return Ok(Plugin::read(staged.path()).is_ok_and(is_same).then_some(staged));
                }
                Err(error) => failures.push(format!("{}: {error}", place.display())),
            }
        }
        let message = format!("no private copy could be made ({})", failures.join("; "));
        let help = "set `staging_dir` to a writable folder that has room and allows execution";
        Err(Error::new(Code::STAGING_FAILED, message, help))
    }

    fn root_in(&self, place: &Path) -> io::Result<Arc<Root>> {
        let mut roots = self.roots.lock();
        // A cleaner of temporary files may have removed it.
        let is_there = |root: &Arc<Root>| root.folder.0.is_dir();
        roots.retain(|(_, root)| root.upgrade().is_some_and(|root| is_there(&root)));
        if let Some(root) =
            roots.iter().find(|(known, _)| known == place).and_then(|(_, root)| root.upgrade())
        {
            return Ok(root);
        }
        fs::create_dir_all(place)?;
        system::check_executable(place)?;
        clear_stale(place);
        // Another host may take the folder for stale in the moment before it is locked.
        for _ in 0..8 {
            let folder = Folder::new(place, PREFIX)?;
            match lock(&folder.0) {
                Ok(Some(lock)) if folder.0.join("lock").exists() => {
                    let root = Arc::new(Root { folder, _lock: lock });
                    roots.push((place.to_owned(), Arc::downgrade(&root)));
                    return Ok(root);
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Err(io::Error::other("new folders there keep vanishing"))
    }
}

fn places(settings: &Settings) -> Vec<PathBuf> {
    let user = directories::BaseDirs::new();
    let runtime = user.as_ref().and_then(|user| user.runtime_dir()).map(Path::to_owned);
    let cache = user.as_ref().map(|user| user.cache_dir().join("hotbay"));
    let memory = cfg!(target_os = "linux").then(|| "/dev/shm".into());
    let places = [settings.staging_dir.clone(), Some(std::env::temp_dir()), runtime, cache, memory];
    places.into_iter().flatten().filter_map(|place| std::path::absolute(place).ok()).collect()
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

/// Removes what this user's hosts left behind when they were killed.
fn clear_stale(place: &Path) {
    let entries = fs::read_dir(place).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX)) {
        if entry.metadata().is_ok_and(|metadata| metadata.is_dir() && system::is_ours(&metadata))
            && let Ok(Some(held)) = lock(&entry.path())
        {
            let _ = fs::remove_dir_all(entry.path());
            // On Windows the lock's file, and so its folder, may stay until it is closed.
            drop(held);
            let _ = fs::remove_dir(entry.path());
        }
    }
}

fn copy(root: Arc<Root>, source: File, name: &Path, siblings: &[Sibling]) -> io::Result<Staged> {
    let folder = Folder::new(&root.folder.0, "")?;
    // The copy sits deep enough for a sibling in `../lib` to have its place in the folder too.
    let ups = |sibling: &Sibling| {
        sibling.relative.components().filter(|part| *part == Component::ParentDir).count()
    };
    let depth = 1 + siblings.iter().map(ups).max().unwrap_or(0);
    let dir = (0..depth).fold(folder.0.clone(), |dir, _| dir.join("plugin"));
    fs::create_dir_all(&dir)?;
    let len = source.metadata()?.len();
    io::copy(&mut source.take(len), &mut File::create_new(dir.join(name))?)?;
    for sibling in siblings {
        let link = dir.join(&sibling.relative);
        fs::create_dir_all(link.parent().unwrap_or(&dir))?;
        if !link.exists() {
            system::place_sibling(&sibling.path, &link)?;
        }
    }
    Ok(Staged { file: dir.join(name), _folder: folder, root })
}
