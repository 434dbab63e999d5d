//! The libraries that a plugin finds beside itself: on Linux, through `$ORIGIN`.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::binary::{self, Needs};
use crate::file::{Stamp, open_regular};

/// The search stops at this many.
const MOST_SIBLINGS: usize = 64;

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Sibling {
    /// The name that it is linked by.
    pub(crate) name: String,
    /// Where the plugin looks for it, relative to the plugin's folder.
    pub(crate) relative: PathBuf,
    /// Where it is.
    pub(crate) path: PathBuf,
    /// Its size and modification time. It is not hashed: vendors' libraries are huge.
    pub(crate) stamp: (u64, Option<SystemTime>),
}

/// Those that `plugin` needs, directly or not. Each comes after the ones that it needs.
pub(super) fn find(plugin: &Path, needs: &Needs) -> Vec<Sibling> {
    // If the plugin is a link, its libraries may be beside either end.
    let ends = [Some(plugin.to_owned()), plugin.canonicalize().ok()];
    let roots = ends.iter().filter_map(|end| end.as_ref()?.parent()).collect();
    let mut search = Search { roots, seen: Vec::new(), found: Vec::new() };
    search.visit(Path::new(""), needs, &[]);
    search.found
}

struct Search<'a> {
    roots: Vec<&'a Path>,
    seen: Vec<String>,
    found: Vec<Sibling>,
}

impl Search<'_> {
    /// `dir` is the needing file's folder, and `inherited` where those that led to it looked.
    fn visit(&mut self, dir: &Path, needs: &Needs, inherited: &[PathBuf]) {
        let own = needs.beside.iter().map(|beside| dir.join(beside));
        let folders: Vec<_> = own.chain(inherited.iter().cloned()).take(MOST_SIBLINGS).collect();
        for name in needs.libraries.iter().filter(|name| is_bare(name)) {
            if self.seen.contains(name) || self.seen.len() == MOST_SIBLINGS {
                continue;
            }
            let mut places = folders
                .iter()
                .flat_map(|folder| self.roots.iter().map(move |root| (*root, folder)));
            let Some(((stamp, needs), path, folder)) = places.find_map(|(root, folder)| {
                let path = root.join(folder).join(name);
                // One that is cut off or foreign is left for the loader to miss.
                Some((read_library(&path)?, path, folder))
            }) else {
                continue;
            };
            self.seen.push(name.clone());
            self.visit(folder, &needs, &folders);
            let (name, relative) = (name.clone(), folder.join(name));
            self.found.push(Sibling { name, relative, path, stamp: (stamp.len, stamp.modified) });
        }
    }
}

fn is_bare(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|file| file == name)
}

/// The names of all the libraries that `file` links directly.
pub(crate) fn needed_libraries(file: &Path) -> Vec<String> {
    read_library(file).map(|(_, needs)| needs.libraries).unwrap_or_default()
}

fn read_library(path: &Path) -> Option<(Stamp, Needs)> {
    let mut file = open_regular(path).ok()?;
    let stamp = Stamp::of(path, &file.metadata().ok()?);
    Some((stamp, binary::read(&mut file, stamp.len).ok()?.needs))
}
