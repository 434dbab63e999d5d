//! Private copies of plugins. Only a copy is ever loaded: writing over a mapped file crashes the
//! process, and a file that others can change cannot be trusted to be the one that was hashed.

#[cfg_attr(unix, path = "staging/unix.rs")]
#[cfg_attr(windows, path = "staging/windows.rs")]
mod system;

mod root;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use hotbay_plugin_api::places;
use parking_lot::Mutex;

use crate::catalog::{Bundle, Origin, Plugin, Sibling};
use crate::config::Settings;
use crate::error::{Code, Error, Result};
use crate::file::{self, open_regular};
use crate::modules::loaded_modules;
use root::{Folder, Root};

/// A single file's copy can reach this many folders above its own, as in `../../share`.
const LEVELS_ABOVE: usize = 2;

/// One host's folders, one in each place that it is using.
#[derive(Default)]
pub(crate) struct Staging {
    roots: Mutex<Vec<(PathBuf, Weak<Root>)>>,
    /// Copies from which a library is still loaded, though their plugins are not.
    in_use: Mutex<Vec<Arc<Staged>>>,
}

/// A copy of one plugin, with what it expects around it.
pub(crate) struct Staged {
    /// The copy of the file, or of the bundle.
    whole: PathBuf,
    library: PathBuf,
    siblings: Vec<Sibling>,
    has_crashed: AtomicBool,
    /// It is taken only by `drop`.
    folder: Option<Folder>,
    root: Arc<Root>,
}

impl Staged {
    /// The library to load.
    pub(crate) fn path(&self) -> &Path {
        &self.library
    }

    pub(crate) fn siblings(&self) -> &[Sibling] {
        &self.siblings
    }

    /// The folder that holds this copy, and every other that the host has made in the same place.
    pub(crate) fn root(&self) -> &Path {
        &self.root.folder.path
    }

    /// The build has crashed a trial or a worker, whose core needs this copy.
    pub(crate) fn note_crash(&self) {
        self.has_crashed.store(true, Relaxed);
    }
}

/// The copy, as something to make another copy from.
impl AsRef<Path> for Staged {
    fn as_ref(&self) -> &Path {
        &self.whole
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if let Some(folder) = self.folder.take().filter(|_| *self.has_crashed.get_mut()) {
            self.root.keep_for_cores(folder);
        }
    }
}

impl Staging {
    /// Copies `plugin`. Returns `None` if it no longer has the bytes that were admitted.
    pub(crate) fn stage(&self, plugin: &Plugin, settings: &Settings) -> Result<Option<Staged>> {
        let Origin::File { path, bytes, sha256, siblings, in_bundle } = &plugin.origin else {
            return Ok(None);
        };
        let mut failures = Vec::new();
        for place in places::for_code(settings.staging_dir.as_deref()) {
            let root = self.root_in(&place);
            let staged = match in_bundle {
                Some(library) => {
                    let Ok(source) = Bundle::list(bytes) else { return Ok(None) };
                    root.and_then(|root| copy_bundle(root, &source, (path, library), siblings))
                }
                None => {
                    let Ok(source) = open_regular(bytes) else { return Ok(None) };
                    root.and_then(|root| copy_file(root, source, path, siblings))
                }
            };
            match staged {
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
                    return Ok(Plugin::read(&staged.whole).is_ok_and(is_same).then_some(staged));
                }
                Err(error) => failures.push(format!("{}: {error}", place.display())),
            }
        }
        let message = format!("no private copy could be made ({})", failures.join("; "));
        let help = "set `staging_dir` to a writable folder that has room and allows execution";
        Err(Error::new(Code::STAGING_FAILED, message, help))
    }

    /// Takes a copy whose plugin is being unloaded. If a library was loaded from it, it stays until the
    /// host ends, since that library may stay too, and may yet look for its own neighbours.
    pub(crate) fn release(&self, copy: Arc<Staged>) {
        let Some(Folder { path: folder, .. }) = &copy.folder else { return };
        let mut modules = loaded_modules().into_iter().map(|module| module.path);
        if modules.any(|path| path.starts_with(folder) && path != copy.library) {
            self.in_use.lock().push(copy);
        }
    }

    fn root_in(&self, place: &Path) -> io::Result<Arc<Root>> {
        let mut roots = self.roots.lock();
        // A cleaner of temporary files may have removed it.
        roots.retain(|(_, root)| root.upgrade().is_some_and(|root| root.folder.path.is_dir()));
        if let Some(root) =
            roots.iter().find(|(known, _)| known == place).and_then(|(_, root)| root.upgrade())
        {
            return Ok(root);
        }
        places::prepare(place)?;
        let root = Arc::new(Root::new(place)?);
        roots.push((place.to_owned(), Arc::downgrade(&root)));
        Ok(root)
    }
}

/// `path` is the original bundle's, and `library` is the plugin's within it.
fn copy_bundle(
    root: Arc<Root>,
    source: &Bundle,
    (path, library): (&Path, &Path),
    siblings: &[Sibling],
) -> io::Result<Staged> {
    let folder = Folder::new(&root.folder.path, "")?;
    let whole = folder.path.join(path.file_name().unwrap_or_default());
    source.copy_to(&whole)?;
    let copied = |sibling: &Sibling| {
        let bytes = whole.join(sibling.path.strip_prefix(path).ok()?);
        Some(Sibling { bytes, ..sibling.clone() })
    };
    let (library, siblings) = (whole.join(library), siblings.iter().filter_map(copied).collect());
    let (has_crashed, folder) = (AtomicBool::new(false), Some(folder));
    Ok(Staged { whole, library, siblings, has_crashed, folder, root })
}

/// The copy sits in a likeness of the folder of the original at `path`, and of the folders above it
/// as far as the plugin may look. So the loader, the plugin and a debugger all find what is there.
fn copy_file(
    root: Arc<Root>,
    source: File,
    path: &Path,
    siblings: &[Sibling],
) -> io::Result<Staged> {
    let folder = Folder::new(&root.folder.path, "")?;
    let ups = |it: &Sibling| it.place.components().filter(|it| *it == Component::ParentDir).count();
    let depth = siblings.iter().map(ups).max().unwrap_or(0).max(LEVELS_ABOVE);
    // If the plugin is a link, what it needs may be beside either end.
    let ends = [Some(path.to_owned()), path.canonicalize().ok()];
    let mut homes: Vec<_> =
        ends.iter().filter_map(|end| end.as_ref()?.parent()?.canonicalize().ok()).collect();
    homes.dedup();
    let name_at = |level| homes.first()?.ancestors().nth(level)?.file_name();
    let names = (0..depth).rev().map(|level| name_at(level).unwrap_or(OsStr::new("plugin")));
    let dir = folder.path.join(PathBuf::from_iter(names));
    fs::create_dir_all(&dir)?;
    let (whole, len) = (dir.join(path.file_name().unwrap_or_default()), source.metadata()?.len());
    file::copy(source, len, &whole)?;

    let mut siblings = siblings.to_vec();
    for sibling in siblings.iter_mut().filter(|sibling| sibling.place.is_relative()) {
        let place = dir.join(&sibling.place);
        fs::create_dir_all(place.parent().unwrap_or(&dir))?;
        if !place.exists() {
            system::place_sibling(sibling, place)?;
        }
    }
    for home in &homes {
        for (original, likeness) in home.ancestors().zip(dir.ancestors()).take(depth + 1) {
            // A folder such as `/tmp` is large, and holds nothing that a plugin may trust.
            if original == home || !file::is_world_writable(original) {
                system::mirror(original, likeness)?;
            }
        }
    }
    let (has_crashed, folder) = (AtomicBool::new(false), Some(folder));
    Ok(Staged { library: whole.clone(), whole, siblings, has_crashed, folder, root })
}
