//! Lists the plugin directories, and reads only the files that have changed.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::Plugin;
use super::binary::is_library;
use super::bundle::{Bundle, incomplete, is_bundle};
use crate::error::{Code, Error, Result};
use crate::file::{Stamp, check_not_world_writable};

/// A bundle with no seal counts as whole only once nothing in it has changed for this long.
const SETTLING: Duration = Duration::from_secs(1);

/// What has been read, and what the file or bundle looked like then.
type Known = HashMap<PathBuf, (Look, Result<Arc<Plugin>>)>;

#[derive(Default)]
pub(crate) struct Scanner {
    known: Known,
}

#[derive(PartialEq)]
enum Look {
    File(Stamp),
    Bundle(Bundle),
}

pub(super) struct Found {
    pub(super) path: PathBuf,
    pub(super) stamp: Option<Stamp>,
    pub(super) plugin: Result<Arc<Plugin>>,
}

#[derive(Default)]
pub(super) struct Scan {
    pub(super) files: Vec<Found>,
    pub(super) unreadable: Vec<(PathBuf, Error)>,
    /// Every folder of every bundle.
    pub(super) bundle_folders: Vec<PathBuf>,
}

impl Scanner {
    pub(super) fn scan(&mut self, dirs: &[PathBuf], allow_world_writable: bool) -> Scan {
        let mut scan = Scan::default();
        let mut earlier = std::mem::take(&mut self.known);
        let mut seen = HashSet::new();
        for dir in dirs {
            let paths = match list(dir) {
                Ok(paths) => paths,
                Err(error) => {
                    scan.unreadable.push((dir.clone(), Error::unreadable(dir, &error)));
                    continue;
                }
            };
            for path in paths {
                let found = fs::metadata(&path)
                    .map(|metadata| (Stamp::of(&path, &metadata), metadata))
                    .map_err(|error| Error::unreadable(&path, &error));
                let stamp = found.as_ref().ok().map(|(stamp, _)| *stamp);
                // Several names for one file are one plugin.
                if stamp.and_then(|stamp| stamp.identity).is_some_and(|file| !seen.insert(file)) {
                    continue;
                }
                let plugin = found.and_then(|(stamp, metadata)| {
                    let look = match is_bundle(&path) {
                        true => Look::Bundle(Bundle::list(&path).inspect_err(|_| {
                            scan.bundle_folders.push(path.clone());
                        })?),
                        false => Look::File(stamp),
                    };
                    if let Look::Bundle(bundle) = &look {
                        scan.bundle_folders.extend(bundle.folders());
                    }
                    if !allow_world_writable {
                        check_writers(&path, &metadata, &look)?;
                    }
                    self.read(&path, look, &mut earlier)
                });
                let plugin = plugin.map(|plugin| plugin.with_siblings());
                let plugin = plugin.map_err(|error| error.about(path.display()));
                scan.files.push(Found { path, stamp, plugin });
            }
        }
        scan
    }

    fn read(&mut self, path: &Path, look: Look, earlier: &mut Known) -> Result<Arc<Plugin>> {
        let (plugin, keep) = match earlier.remove(path) {
            Some((same, plugin)) if same == look => (plugin, true),
            _ => {
                tracing::debug!(?path, "reading a plugin file");
                let is_fresh = match &look {
                    Look::File(stamp) => stamp.is_fresh_at(SystemTime::now()),
                    Look::Bundle(bundle) => {
                        wait_until_settled(path, bundle)?;
                        bundle.stamps().any(|stamp| stamp.is_fresh_at(SystemTime::now()))
                    }
                };
                let plugin = Plugin::read(path).map(Arc::new);
                if let Look::Bundle(bundle) = &look {
                    check_unchanged(path, bundle)?;
                }
                let passing = plugin.as_ref().is_err_and(|error| *error.code() == Code::UNREADABLE);
                (plugin, !is_fresh && !passing)
            }
        };
        if keep {
            self.known.insert(path.to_owned(), (look, plugin.clone()));
        }
        plugin
    }
}

/// Nothing but time tells that an unsealed bundle's last file has arrived. The scan waits, and does
/// not come back later, so that a host that has just started does not pass the bundle over.
fn wait_until_settled(path: &Path, bundle: &Bundle) -> Result<()> {
    let Some(changed) = bundle.last_change().filter(|_| !bundle.is_sealed()) else { return Ok(()) };
    // A file server's clock may be ahead of this one.
    std::thread::sleep(SETTLING.saturating_sub(changed.elapsed().unwrap_or_default()));
    check_unchanged(path, bundle)
}

fn check_unchanged(path: &Path, bundle: &Bundle) -> Result<()> {
    if Bundle::list(path)? == *bundle { Ok(()) } else { Err(incomplete("it is being written")) }
}

fn list(dir: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths =
        fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| is_library(path) || is_bundle(path));
    paths.sort();
    Ok(paths)
}

/// Whoever can write to the file, or to a folder that holds it, can run code as this process.
fn check_writers(path: &Path, metadata: &Metadata, look: &Look) -> Result<()> {
    match look {
        Look::Bundle(bundle) => bundle.check_writers()?,
        Look::File(_) if metadata.is_file() => check_not_world_writable(path, "it")?,
        Look::File(_) => {}
    }
    let target = path.is_symlink().then(|| path.canonicalize().ok()).flatten();
    let mut folders = [Some(path), target.as_deref()].into_iter().filter_map(|end| end?.parent());
    folders.try_for_each(|dir| check_not_world_writable(dir, "its folder"))
}
