//! From files to ranked candidates, without running any plugin's code.

mod admit;
mod binary;
mod bundle;
mod elf;
mod pe;
mod plugin;
mod scan;
mod siblings;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use admit::{Candidate, Refusal, admit, config_of};
#[cfg(feature = "fuzzing")]
pub use binary::fuzz_windows_library;
pub(crate) use binary::{is_library, library_defect, unique_symbols};
pub(crate) use bundle::{Bundle, is_bundle};
pub use plugin::inspect;
pub(crate) use plugin::{Origin, Plugin};
pub(crate) use scan::Scanner;
pub(crate) use siblings::{Sibling, is_on_search_path, needed_libraries};

use crate::config::{Problem, Settings, nearest};
use crate::error::{Code, Error, Result};
use crate::file::Stamp;
use scan::Found;

/// One file or built-in backend, and the verdict on it.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) path: Option<PathBuf>,
    pub(crate) stamp: Option<Stamp>,
    /// Absent if the file could not be read as a plugin.
    pub(crate) plugin: Option<Arc<Plugin>>,
    pub(crate) verdict: Result<Arc<Candidate>, Refusal>,
}

impl Entry {
    /// Why it was rejected, if it was.
    pub(crate) fn error(&self) -> Option<Error> {
        self.verdict.as_ref().err()?.error(self.plugin.as_deref())
    }

    pub(crate) fn id(&self) -> Option<&str> {
        self.plugin.as_ref().map(|plugin| plugin.manifest.id.as_str())
    }
}

/// All that one scan found, judged by one version of the settings.
#[derive(Default)]
pub(crate) struct Catalog {
    pub(crate) settings: Arc<Settings>,
    /// Files in the order of their folders and names, then the built-in backends.
    pub(crate) entries: Vec<Entry>,
    /// Folders that could not be listed.
    unreadable: Vec<(PathBuf, Error)>,
    /// Every folder of every bundle.
    pub(crate) bundle_folders: Vec<PathBuf>,
    /// Indices of each id's entries.
    by_id: BTreeMap<String, Vec<usize>>,
}

impl Catalog {
    pub(crate) fn new(
        scanner: &mut Scanner,
        built_in: &[Arc<Plugin>],
        settings: &Arc<Settings>,
    ) -> Self {
        let scan = scanner.scan(&settings.plugin_dirs(), settings.allow_world_writable);
        let files =
            scan.files.into_iter().map(|Found { path, stamp, plugin }| (Some(path), stamp, plugin));
        let found = files.chain(built_in.iter().map(|plugin| (None, None, Ok(plugin.clone()))));
        let (unreadable, bundle_folders) = (scan.unreadable, scan.bundle_folders);
        let mut catalog = Self { unreadable, bundle_folders, ..Self::judge(found, settings) };
        catalog.excuse_libraries();
        catalog
    }

    /// A library that lies beside a plugin for the plugin's sake is no fault.
    fn excuse_libraries(&mut self) {
        let plugins = self.entries.iter().filter_map(|entry| entry.plugin.as_deref());
        let siblings = plugins.filter(|plugin| !plugin.is_bundle()).flat_map(Plugin::siblings);
        let linked: BTreeSet<_> = siblings.filter_map(|it| it.path.canonicalize().ok()).collect();
        for entry in &mut self.entries {
            if entry.error().is_some_and(|error| *error.code() == Code::NOT_A_PLUGIN)
                && let Some(Ok(path)) = entry.path.as_deref().map(Path::canonicalize)
                && linked.contains(&path)
            {
                entry.verdict = Err(Refusal::Library);
            }
        }
    }

    /// A catalog of files that do not exist, for tests of what should run.
    #[cfg(test)]
    pub(crate) fn imagined<'a>(
        files: impl Iterator<Item = (&'a str, Result<Arc<Plugin>>)>,
        settings: &Arc<Settings>,
    ) -> Self {
        Self::judge(files.map(|(path, plugin)| (Some(path.into()), None, plugin)), settings)
    }

    fn judge(
        found: impl Iterator<Item = (Option<PathBuf>, Option<Stamp>, Result<Arc<Plugin>>)>,
        settings: &Arc<Settings>,
    ) -> Self {
        let entries: Vec<_> = found
            .map(|(path, stamp, plugin)| match plugin {
                Ok(plugin) => {
                    Entry { path, stamp, verdict: admit(&plugin, settings), plugin: Some(plugin) }
                }
                Err(error) => {
                    Entry { path, stamp, plugin: None, verdict: Err(Refusal::Rejected(error)) }
                }
            })
            .collect();
        let mut by_id = BTreeMap::<_, Vec<_>>::new();
        for (index, id) in
            entries.iter().enumerate().filter_map(|(n, entry)| Some((n, entry.id()?)))
        {
            by_id.entry(id.to_owned()).or_default().push(index);
        }
        Self { settings: settings.clone(), entries, by_id, ..Self::default() }
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = &str> {
        self.by_id.keys().map(String::as_str)
    }

    /// An id's entries, best first: any file before a built-in backend, then the highest version,
    /// then the earlier folder and name.
    pub(crate) fn entries_of(&self, id: &str) -> Vec<&Entry> {
        let mut entries: Vec<_> =
            self.by_id.get(id).into_iter().flatten().map(|&n| &self.entries[n]).collect();
        entries.sort_by_key(|entry| Reverse(entry.plugin.as_ref().map(|plugin| plugin.rank())));
        entries
    }

    /// The admitted ones among [`entries_of`](Self::entries_of).
    pub(crate) fn candidates(&self, id: &str) -> Vec<Arc<Candidate>> {
        self.entries_of(id).into_iter().filter_map(|entry| entry.verdict.clone().ok()).collect()
    }

    /// Fails if `plugin` defines an op otherwise than the best build of another id that `counts`.
    pub(crate) fn check_signatures(
        &self,
        plugin: &Plugin,
        counts: impl Fn(&Plugin) -> bool,
    ) -> crate::Result<()> {
        let others =
            self.ids().filter(|id| *id != plugin.manifest.id && !plugin.ops.definitions.is_empty());
        for other in others.filter_map(|id| Some(self.candidates(id).first()?.plugin.clone())) {
            for definition in other.ops.definitions.iter().filter(|_| counts(&other)) {
                plugin.ops.check_agreement(definition, other.subject())?;
            }
        }
        Ok(())
    }

    /// What stands at `path` now, if anything does or its folder cannot be listed.
    pub(crate) fn at(&self, path: &Path) -> Option<Entry> {
        let entry = self.entries.iter().find(|entry| entry.path.as_deref() == Some(path)).cloned();
        entry.or_else(|| {
            let (_, error) =
                self.unreadable.iter().find(|(dir, _)| Some(&**dir) == path.parent())?;
            Some(Entry {
                path: Some(path.to_owned()),
                stamp: None,
                plugin: None,
                verdict: Err(Refusal::Rejected(error.clone())),
            })
        })
    }

    /// The problems of every section that no file of its id accepts.
    pub(crate) fn config_problems(&self) -> Vec<Problem> {
        let of = |id: &str| {
            self.entries_of(id).into_iter().find_map(|entry| match &entry.verdict {
                Err(Refusal::Config(problems)) => Some(problems.clone()),
                _ => None,
            })
        };
        self.ids().filter(|id| self.candidates(id).is_empty()).filter_map(of).flatten().collect()
    }

    pub(crate) fn warnings(&self) -> Vec<Error> {
        let expected = |dir: &Path| self.settings.names_plugin_dirs() || dir.exists();
        let folders =
            self.unreadable.iter().filter(|(dir, _)| expected(dir)).map(|(_, error)| error.clone());
        let known: BTreeSet<_> = self.ids().collect();
        let absent =
            self.settings.plugins.keys().filter(|id| !known.contains(id.as_str())).map(|id| {
                let help = match nearest(id, known.iter().copied()) {
                    Some(known) => format!("did you mean \"{known}\"?"),
                    None => "put its file in a plugin directory, or remove the section".to_owned(),
                };
                let message =
                    format!("the config has a section for \"{id}\", but no such plugin was found");
                Error::new(Code::UNKNOWN_PLUGIN, message, help)
            });
        folders.chain(absent).collect()
    }
}
