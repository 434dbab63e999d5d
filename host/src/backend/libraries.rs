//! Which library this process holds under each name, and which plugin brought it.
//!
//! The loader gives every file that asks for a name the first library that it loaded under that
//! name, and no plugin's library is ever unloaded. So a build may not get the library that it brings.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::catalog::{
    Sibling, is_on_search_path, library_defect, needed_libraries, unique_symbols,
};
use crate::error::{Code, Error};
use crate::file::{Stamp, is_same_content, open_regular};
use crate::modules::{Module, loaded_as};

/// A library in one of these folders is the system's, even if a plugin's run path leads there.
const SYSTEM_FOLDERS: [&str; 5] = [
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
];

/// The loader's list is the process's, so all of its hosts share this one too.
static BROUGHT: Mutex<Vec<Arc<Brought>>> = Mutex::new(Vec::new());

/// A library that had no rival in the process when a plugin brought it, or had the system load it.
struct Brought {
    id: String,
    sibling: Sibling,
    real_path: PathBuf,
    stamp: Stamp,
    /// It keeps the bytes at hand once the library has been replaced or removed.
    file: Option<Mutex<File>>,
    /// The names of its C++ statics that any later library would share.
    statics: Vec<String>,
}

/// A build does not run on the library that it was meant to.
#[derive(Clone, PartialEq)]
pub(crate) struct Conflict {
    /// Its code is `restart-required` if an earlier build of the same backend brought the other one.
    pub(crate) error: Error,
    /// Where that other library was, if some plugin brought it.
    pub(crate) foreign: Option<PathBuf>,
}

/// The backend `id` is about to be loaded with these `siblings`. Returns those whose names are free.
pub(super) fn note<'a>(id: &str, siblings: &'a [Sibling]) -> Vec<&'a Sibling> {
    let free: Vec<_> = siblings.iter().filter(|it| loaded_as(&it.name).is_none()).collect();
    // The loader is never asked under the lock, since a constructor that hangs blocks the loader.
    let mut unused = BROUGHT.lock().clone();
    unused.retain(|it| {
        (!it.real_path.exists() || free.iter().any(|new| new.bytes == it.sibling.bytes))
            && loaded_as(&it.sibling.name).is_none()
    });
    let new: Vec<_> = free.iter().filter_map(|sibling| Brought::new(id, sibling)).collect();
    let mut all = BROUGHT.lock();
    all.retain(|it| !unused.iter().any(|other| Arc::ptr_eq(it, other)));
    all.extend(new);
    free
}

/// The plugin in `file` has been loaded, with some libraries from the system that were not there
/// `before`. A later build that brings its own of those names cannot have them either.
pub(super) fn note_the_systems(id: &str, file: &Path, siblings: &[Sibling], before: &[Module]) {
    let (mut seen, mut pending) = (BTreeSet::new(), needed_libraries(file));
    while let Some(name) = pending.pop() {
        let is_new = |path: &PathBuf| before.iter().all(|module| module.path != *path);
        if seen.insert(name.clone())
            && let Some(path) = loaded_as(&name).filter(is_new)
        {
            pending.extend(needed_libraries(&path));
            if siblings.iter().all(|own| own.name != name) && bringer_of(&name, &path).is_none() {
                let library = Sibling::new(&name, path.clone(), path);
                let library = library.and_then(|library| Brought::new(id, &library));
                BROUGHT.lock().extend(library);
            }
        }
    }
}

/// Whether there can be any [`conflicts`]. Unlike that function, it never waits for the loader.
pub(crate) fn may_conflict(siblings: &[Sibling]) -> bool {
    !siblings.is_empty() || !BROUGHT.lock().is_empty()
}

/// What the plugin in `file`, a build of `id`, gets or would get in place of its own libraries.
pub(crate) fn conflicts(id: &str, file: &Path, siblings: &[Sibling]) -> Vec<Conflict> {
    let linked = siblings.iter().filter(|it| it.is_linked).map(|it| it.bytes.as_path());
    let names = linked.chain([file]).flat_map(needed_libraries);
    let names: BTreeSet<_> = names.chain(siblings.iter().map(|it| it.name.clone())).collect();
    let of_name = |name: &String| {
        let is_usable = |it: &&Sibling| it.name == *name && library_defect(&it.bytes).is_none();
        let own: Vec<_> = siblings.iter().filter(is_usable).collect();
        let loaded = loaded_as(name)?;
        match bringer_of(name, &loaded) {
            Some(brought) => brought.conflict_with(id, &own),
            None => {
                let (first, held) = (own.first()?, open_regular(&loaded).ok());
                let is_held = |it: &&Sibling| {
                    it.bytes == loaded
                        || held.as_ref().is_some_and(|held| is_same_content(held, &it.bytes))
                };
                (!own.iter().any(is_held)).then(|| with_the_programs(first, &loaded))
            }
        }
    };
    names.iter().filter_map(of_name).chain(shared_statics(id, siblings)).collect()
}

/// A new soname does not keep a C++ library from the statics of the one that it replaces.
fn shared_statics(id: &str, siblings: &[Sibling]) -> Option<Conflict> {
    let all = BROUGHT.lock().clone();
    let is_own = |it: &&Arc<Brought>| siblings.iter().any(|own| own.name == it.sibling.name);
    let (own, others): (Vec<_>, Vec<_>) = all.iter().filter(|it| it.id == id).partition(is_own);
    let earlier = others.iter().filter(|it| !it.statics.is_empty() && !it.is_the_systems());
    let (earlier, own, symbol) = earlier
        .flat_map(|it| own.iter().map(move |own| (it, own)))
        .find_map(|(earlier, own)| {
            Some((earlier, own, own.statics.iter().find(|it| earlier.statics.contains(it))?))
        })?;
    let [own, earlier] = [own, earlier].map(|it| it.sibling.path.display());
    let message = format!("{own} shares C++ statics, such as {symbol}, with {earlier}");
    let help = "build the library with -fno-gnu-unique, or set `isolation` to \"process\"";
    Some(Conflict { error: Error::new(Code::SHARED_STATICS, message, help), foreign: None })
}

fn bringer_of(name: &str, loaded: &Path) -> Option<Arc<Brought>> {
    let real_path = loaded.canonicalize().ok();
    let is_it = |it: &&Arc<Brought>| {
        it.sibling.name == name
            && (it.sibling.bytes == loaded || real_path.as_ref() == Some(&it.real_path))
    };
    BROUGHT.lock().iter().find(is_it).cloned()
}

fn with_the_programs(own: &Sibling, loaded: &Path) -> Conflict {
    let (own, loaded) = (own.path.display(), loaded.display());
    let message = format!("it runs on {loaded}, which the process had loaded, and not on {own}");
    let help = "give its library another soname, or leave that library out if the other will do";
    Conflict { error: Error::new(Code::LIBRARY_CONFLICT, message, help), foreign: None }
}

impl Brought {
    fn new(id: &str, sibling: &Sibling) -> Option<Arc<Self>> {
        let path = &sibling.bytes;
        let mut statics = if sibling.is_linked { unique_symbols(path) } else { Vec::new() };
        // Those of the standard library's templates are meant to be one for the process.
        statics.retain(|name| !name.contains("NSt") && !name.contains("ZSt"));
        Some(Arc::new(Self {
            id: id.to_owned(),
            real_path: path.canonicalize().ok()?,
            stamp: Stamp::of(path, &path.metadata().ok()?),
            file: open_regular(path).ok().filter(|_| sibling.is_linked).map(Mutex::new),
            statics,
            sibling: sibling.clone(),
        }))
    }

    fn has_bytes_of(&self, other: &Path) -> bool {
        let Ok(stamp) = other.metadata().map(|it| Stamp::of(other, &it)) else { return false };
        match &self.file {
            _ if stamp.identity.is_some() && stamp.identity == self.stamp.identity => {
                (stamp.len, stamp.modified) == (self.stamp.len, self.stamp.modified)
            }
            Some(file) => is_same_content(&file.lock(), other),
            None => open_regular(&self.real_path).is_ok_and(|file| is_same_content(&file, other)),
        }
    }

    /// Whether its upgrades are the system's business.
    fn is_the_systems(&self) -> bool {
        SYSTEM_FOLDERS.iter().any(|it| self.real_path.parent() == Some(Path::new(it)))
    }

    /// `own` are the libraries of this one's name that a build of `id` brings.
    fn conflict_with(&self, id: &str, own: &[&Sibling]) -> Option<Conflict> {
        let Sibling { name, path, place, surroundings, .. } = &self.sibling;
        let is_this = |it: &&Sibling| {
            self.is_the_systems() && it.path == *path || self.has_bytes_of(&it.bytes)
        };
        let is_moved = |it: &Sibling| it.surroundings.is_some() && it.surroundings != *surroundings;
        let (loaded, is_same) = (path.display(), own.iter().any(is_this));
        let message = match own.first() {
            Some(own) if is_same && self.id == id && is_moved(own) => format!(
                "its {name} is loaded already, and would go on using the files beside {loaded}"
            ),
            Some(_) if is_same => return None,
            None if self.is_the_systems() || place.is_absolute() || is_on_search_path(name) => {
                return None;
            }
            None => format!("it brings no {name}, and the process has loaded {loaded}"),
            Some(own) if own.path == *path => {
                format!("{loaded} has changed, and the process keeps the one that it has loaded")
            }
            Some(own) => {
                format!("it brings {}, and the process has loaded {loaded}", own.path.display())
            }
        };
        let ways_out = match cfg!(windows) {
            true => "give the library another name",
            false => "set `isolation` to \"process\", or give the library another soname",
        };
        let error = if self.id == id {
            Error::new(Code::RESTART_REQUIRED, message, format!("restart the program, {ways_out}"))
        } else {
            Error::new(Code::LIBRARY_CONFLICT, format!("{message} for \"{}\"", self.id), ways_out)
        };
        // A library that is not linked may be opened by its path, and then has no rival.
        let is_certain = self.id == id || own.iter().all(|it| it.is_needed());
        Some(Conflict { error, foreign: is_certain.then(|| path.clone()) })
    }
}
