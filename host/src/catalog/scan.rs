//! Lists the plugin directories, and reads only the files that have changed.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::Plugin;
use crate::error::{Code, Error, Result};
use crate::file::{Stamp, check_not_world_writable};

#[derive(Default)]
pub(crate) struct Scanner {
    known: HashMap<PathBuf, (Stamp, Result<Arc<Plugin>>)>,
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
                    check_name(&path)?;
                    if !allow_world_writable {
                        check_writers(&path, &metadata)?;
                    }
                    self.read(&path, stamp, earlier.remove(&path))
                });
                scan.files.push(Found {
                    path,
                    stamp,
                    plugin: plugin.map(|plugin| plugin.with_siblings()),
                });
            }
        }
        scan
    }

    fn read(
        &mut self,
        path: &Path,
        stamp: Stamp,
        earlier: Option<(Stamp, Result<Arc<Plugin>>)>,
    ) -> Result<Arc<Plugin>> {
        let (plugin, keep) = match earlier {
            Some((same, plugin)) if same == stamp => (plugin, true),
            _ => {
                tracing::debug!(?path, "reading a plugin file");
                let fresh = stamp.is_fresh_at(SystemTime::now());
                let plugin = Plugin::read(path).map(Arc::new);
                let passing = plugin.as_ref().is_err_and(|error| *error.code() == Code::UNREADABLE);
                (plugin, !fresh && !passing)
            }
        };
        if keep {
            self.known.insert(path.to_owned(), (stamp, plugin.clone()));
        }
        plugin
    }
}

fn list(dir: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths =
        fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| is_library(path));
    paths.sort();
    Ok(paths)
}

/// Hidden files are how `rsync` and others write before they rename, so they do not count.
pub(crate) fn is_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let versioned = unversioned.ends_with(".so") && name[unversioned.len()..].starts_with('.');
    !name.starts_with('.')
        && (versioned || [".so", ".dll", ".dylib"].iter().any(|end| name.ends_with(end)))
}

fn check_name(path: &Path) -> Result<()> {
    match path.file_name().unwrap_or_default().to_str() {
        Some(_) => Ok(()),
        None => Err(Error::new(Code::UNREADABLE, "its name is not UTF-8", "rename it")
            .about(path.display())),
    }
}

/// Whoever can write to the file, or to a folder that holds it, can run code as this process.
fn check_writers(path: &Path, metadata: &Metadata) -> Result<()> {
    let target = path.is_symlink().then(|| path.canonicalize().ok()).flatten();
    let folders = [Some(path), target.as_deref()].into_iter().filter_map(|end| end?.parent());
    let file = metadata.is_file().then_some((path, "it"));
    (file.into_iter().chain(folders.map(|dir| (dir, "its folder"))))
        .try_for_each(|(place, what)| check_not_world_writable(place, what))
        .map_err(|error| error.about(path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_finished_libraries_are_looked_at() {
        for name in ["libx.so", "libx.so.1", "libx.so.1.20.3", "X.DLL", "x-1.2.so"] {
            assert!(is_library(Path::new(name)), "{name}");
        }
        for name in
            ["libx.so.tmp", "libx.so~", ".libx.so.Ab12", ".x.so", "libx.d", "x.so1", "..data"]
        {
            assert!(!is_library(Path::new(name)), "{name}");
        }
    }
}
