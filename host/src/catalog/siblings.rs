//! The libraries that a plugin brings along, as against those that it takes from the system.
//!
//! The search follows the loader's own. It decides only what the host watches and compares, since
//! the loader does the loading.

use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use super::binary::{self, Needs};
use crate::error::Code;
use crate::file::path_as_bytes;

/// The search stops at this many.
const MOST_SIBLINGS: usize = 64;
/// glibc looks in these subfolders first, if the processor is recent enough.
const VARIANTS: [&str; 3] =
    ["glibc-hwcaps/x86-64-v4", "glibc-hwcaps/x86-64-v3", "glibc-hwcaps/x86-64-v2"];

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Sibling {
    /// The name that it is linked by.
    pub(crate) name: String,
    /// Where the plugin looks for it, relative to the plugin's folder. It is absolute if the run
    /// path names a folder outright, and empty if the plugin does not link it.
    #[serde(with = "path_as_bytes")]
    pub(crate) place: PathBuf,
    /// Where the operator has put it.
    #[serde(with = "path_as_bytes")]
    pub(crate) path: PathBuf,
    /// Where it is loaded from: `path`, or its place in a private copy.
    #[serde(with = "path_as_bytes")]
    pub(crate) bytes: PathBuf,
    /// The plugin is sure to be linked to this very file. Otherwise the loader may choose another of
    /// this name, or the plugin may load it later.
    pub(crate) is_linked: bool,
    /// Its size and modification time. It is not hashed: vendors' libraries are huge.
    pub(crate) stamp: (u64, Option<SystemTime>),
    /// If it is in a bundle and may use other files there, a hash of those. Once it is loaded, it goes
    /// on using the ones in the copy that it came from.
    pub(crate) surroundings: Option<String>,
}

impl Sibling {
    /// Returns nothing if `path` is no file.
    pub(crate) fn new(name: &str, place: PathBuf, path: PathBuf) -> Option<Self> {
        let (name, stamp) = (name.to_owned(), stamp_of(&path)?);
        Some(Self {
            name,
            place,
            bytes: path.clone(),
            path,
            is_linked: false,
            stamp,
            surroundings: None,
        })
    }

    /// Whether the plugin links a library of its name, and does not only have one in its bundle.
    pub(crate) fn is_needed(&self) -> bool {
        !self.place.as_os_str().is_empty()
    }

    /// Whether its file is still the one that was found.
    pub(crate) fn is_unchanged(&self) -> bool {
        stamp_of(&self.bytes) == Some(self.stamp)
    }
}

fn stamp_of(path: &Path) -> Option<(u64, Option<SystemTime>)> {
    let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
    // A time before 1970 cannot be sent to a child.
    Some((metadata.len(), metadata.modified().ok().map(|it| it.max(SystemTime::UNIX_EPOCH))))
}

/// Those that a single file needs, directly or not. Each comes after the ones that it needs.
pub(super) fn of_file(plugin: &Path, needs: &Needs) -> Vec<Sibling> {
    // If the plugin is a link, its libraries may be beside either end.
    let ends = [Some(plugin.to_owned()), plugin.canonicalize().ok()];
    let roots = ends.iter().filter_map(|end| end.as_ref()?.parent()).collect();
    let mut search = Search { roots, bundle: None, seen: Vec::new(), found: Vec::new() };
    search.visit(Path::new(""), needs, &[]);
    search.found
}

/// The same for the plugin of the bundle at `root`, followed by the bundle's other `libraries`.
/// The other paths are relative to `root`.
pub(super) fn of_bundle<'a>(
    (root, plugin): (&Path, &Path),
    needs: &Needs,
    libraries: impl Iterator<Item = &'a PathBuf>,
) -> Vec<Sibling> {
    let (plugin, bundle) = (root.join(plugin), root.canonicalize().ok());
    let roots = plugin.parent().into_iter().collect();
    let mut search = Search { roots, bundle, seen: Vec::new(), found: Vec::new() };
    // A library that was copied from a system has no run path, and must still find its neighbours.
    let usual: &[PathBuf] = if cfg!(windows) { &[] } else { &["".into(), "lib".into()] };
    search.visit(Path::new(""), needs, usual);
    let (mut found, real_plugin) = (search.found, plugin.canonicalize().ok());
    for path in libraries.map(|library| root.join(library)) {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let is_known = found.iter().any(|it| it.name == name && it.is_linked || it.path == path);
        if !is_known && path.canonicalize().ok() != real_plugin {
            found.extend(Sibling::new(&name, PathBuf::new(), path));
        }
    }
    found
}

struct Search<'a> {
    /// The plugin's folder, by each of its names.
    roots: Vec<&'a Path>,
    /// The real path of the bundle, if there is one. Nothing outside it is copied with it.
    bundle: Option<PathBuf>,
    seen: Vec<String>,
    found: Vec<Sibling>,
}

/// A folder in which the loader may look, relative to the plugin's unless it is absolute.
#[derive(Clone)]
struct Folder {
    path: PathBuf,
    /// Otherwise that depends on the processor, or on how the system's loader was built.
    is_certain: bool,
}

impl Search<'_> {
    /// `dir` is the needing file's folder, and `inherited` where those that led to it looked.
    fn visit(&mut self, dir: &Path, needs: &Needs, inherited: &[PathBuf]) {
        let own = needs.search_path.iter().filter_map(|entry| in_folder(dir, entry));
        let search_path: Vec<_> =
            own.chain(inherited.iter().cloned()).take(MOST_SIBLINGS).collect();
        let folders: Vec<_> = search_path.iter().flat_map(|entry| expand(entry)).collect();
        for name in &needs.libraries {
            if self.seen.contains(name) || self.seen.len() == MOST_SIBLINGS {
                continue;
            }
            // A library beside the plugin is loaded ahead of it, and so comes before any other.
            let is_overridden = needs.yields_to_environment && is_on_search_path(name);
            let is_searched = |it: &&Folder| it.path.is_relative() || !is_overridden;
            let places = match Path::new(name).file_name().is_some_and(|file| file == &**name) {
                true => folders
                    .iter()
                    .filter(is_searched)
                    .map(|it| (it.path.join(name), it.is_certain))
                    .collect(),
                false => Vec::from_iter(in_folder(dir, name).map(|place| (place, true))),
            };
            self.choose(name, places, &search_path);
        }
    }

    /// Takes each file that the loader might, up to the first that it is sure to.
    fn choose(&mut self, name: &str, places: Vec<(PathBuf, bool)>, search_path: &[PathBuf]) {
        let mut has_rival = false;
        for (place, is_certain) in places {
            let Some(mut sibling) = self.look_at(name, &place) else { continue };
            let library = binary::read_file(&sibling.path);
            // The loader passes over a library for another processor.
            if library.as_ref().is_err_and(|error| *error.code() == Code::WRONG_ARCHITECTURE) {
                self.found.push(sibling);
                continue;
            }
            if !has_rival {
                self.seen.push(name.to_owned());
            }
            if let Ok(library) = library {
                self.visit(place.parent().unwrap_or(&place), &library.needs, search_path);
            }
            sibling.is_linked = is_certain && !has_rival;
            self.found.push(sibling);
            if is_certain {
                return;
            }
            has_rival = true;
        }
    }

    fn look_at(&self, name: &str, place: &Path) -> Option<Sibling> {
        let is_copied = |path: &PathBuf| {
            self.bundle.as_ref().is_none_or(|bundle| {
                place.is_relative() && path.canonicalize().is_ok_and(|it| it.starts_with(bundle))
            })
        };
        let mut paths = self.roots.iter().map(|root| root.join(place)).filter(is_copied);
        paths.find_map(|path| Sibling::new(name, place.to_owned(), path))
    }
}

/// What a path in a file's header means, if the file is in `dir`. A relative path would start at the
/// current folder, and is left to the loader.
fn in_folder(dir: &Path, entry: &str) -> Option<PathBuf> {
    match entry.strip_prefix("$ORIGIN").or(entry.strip_prefix("${ORIGIN}")) {
        Some(rest) => Some(dir.join(rest.trim_start_matches('/'))),
        None => Some(PathBuf::from(entry)).filter(|path| path.is_absolute()),
    }
}

/// The folders that one entry of a run path may stand for, in the order in which they are searched.
fn expand(entry: &Path) -> Vec<Folder> {
    let architecture = std::env::consts::ARCH;
    let mut paths = vec![PathBuf::new()];
    for part in entry.components() {
        let meanings = match part {
            Component::Normal(name) if name == "$LIB" || name == "${LIB}" => {
                vec![format!("lib/{architecture}-linux-gnu").into(), "lib64".into(), "lib".into()]
            }
            Component::Normal(name) if name == "$PLATFORM" || name == "${PLATFORM}" => {
                vec!["haswell".into(), architecture.into()]
            }
            other => vec![PathBuf::from(other.as_os_str())],
        };
        let longer = paths.iter().flat_map(|path| meanings.iter().map(|it| path.join(it)));
        paths = longer.take(MOST_SIBLINGS).collect();
    }
    let is_certain = paths.len() == 1;
    let with_variants = |path: PathBuf| {
        let variants = VARIANTS.map(|it| Folder { path: path.join(it), is_certain: false });
        variants.into_iter().filter(|_| cfg!(unix)).chain([Folder { path, is_certain }])
    };
    paths.into_iter().flat_map(with_variants).collect()
}

/// Whether a folder in `LD_LIBRARY_PATH` has a library of this name.
pub(crate) fn is_on_search_path(name: &str) -> bool {
    let list = std::env::var_os("LD_LIBRARY_PATH").filter(|list| cfg!(unix) && !list.is_empty());
    list.is_some_and(|list| std::env::split_paths(&list).any(|dir| dir.join(name).is_file()))
}

/// The names of all the libraries that `file` links directly.
pub(crate) fn needed_libraries(file: &Path) -> Vec<String> {
    binary::read_file(file).map(|library| library.needs.libraries).unwrap_or_default()
}
