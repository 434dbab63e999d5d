//! The config and the files as last read, and what has been reported about them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::catalog::{Catalog, Plugin, Scanner};
use crate::config::{Problem, Sources};
use crate::error::{Code, Error, Result};
use crate::file::Stamp;
use crate::observe::{Bus, EventKind, Source};

/// An edit counts only if the file reads the same after this long, since saving often empties it
/// first. An empty config is valid and lifts every restriction, so it must last longer.
const STEADY: Duration = Duration::from_millis(20);
const STEADY_IF_EMPTY: Duration = Duration::from_millis(500);

pub(crate) struct Survey {
    sources: Sources,
    built_in: Vec<Arc<Plugin>>,
    scanner: Scanner,
    catalog: Arc<Catalog>,
    /// The config file as it was last accepted, and as it was last seen.
    accepted: Option<Vec<u8>>,
    seen: Result<Option<Vec<u8>>>,
    config_error: Option<Error>,
    reported: Reported,
}

/// What has been reported and still holds, so that it is not reported again.
#[derive(Default)]
struct Reported {
    /// By the file's path, or the built-in backend's id.
    rejected: HashMap<PathBuf, (Option<Stamp>, Error)>,
    warnings: Vec<Error>,
    config_error: Option<Error>,
}

impl Survey {
    /// Reads the config and scans. A config that parses but has problems gives a survey all the
    /// same, and the error beside it.
    pub(crate) fn new(
        sources: Sources,
        built_in: Vec<Arc<Plugin>>,
    ) -> Result<(Self, Option<Error>)> {
        let bytes = sources.read()?;
        let mut survey = Self {
            sources,
            built_in: Vec::new(),
            scanner: Scanner::default(),
            catalog: Arc::default(),
            accepted: bytes.clone(),
            seen: Ok(bytes.clone()),
            config_error: None,
            reported: Reported::default(),
        };
        built_in.into_iter().try_for_each(|plugin| survey.register(plugin))?;
        let (catalog, problems) = survey.try_config(bytes.as_deref())?;
        survey.catalog = Arc::new(catalog);
        let refusal = (!problems.is_empty()).then(|| survey.sources.refusal(&problems));
        Ok((survey, refusal))
    }

    fn try_config(&mut self, bytes: Option<&[u8]>) -> Result<(Catalog, Vec<Problem>)> {
        let draft = self.sources.parse(bytes)?;
        let catalog = Catalog::new(&mut self.scanner, &self.built_in, &draft.settings);
        let problems = [draft.problems, catalog.config_problems()].concat();
        Ok((catalog, problems))
    }

    pub(crate) fn catalog(&self) -> &Arc<Catalog> {
        &self.catalog
    }

    pub(super) fn config_file(&self) -> Option<&Path> {
        self.sources.file()
    }

    pub(super) fn config_error(&self) -> Option<&Error> {
        self.config_error.as_ref()
    }

    pub(super) fn register(&mut self, plugin: Arc<Plugin>) -> Result<()> {
        let id = &plugin.manifest.id;
        if self.built_in.iter().any(|other| other.manifest.id == *id) {
            let message = format!("a built-in backend already has the id \"{id}\"");
            return Err(Error::new(Code::BAD_MANIFEST, message, "give the backend another id"));
        }
        self.built_in.push(plugin);
        Ok(())
    }

    pub(super) fn forget_files(&mut self) {
        self.scanner = Scanner::default();
    }

    /// Reads the config and the files again. A bad edit leaves the old settings in force.
    pub(super) fn update(&mut self) {
        let now = self.sources.read();
        if now != self.seen {
            let is_empty = !now
                .as_ref()
                .is_ok_and(|bytes| bytes.as_ref().is_some_and(|bytes| !bytes.is_empty()));
            std::thread::sleep(if is_empty { STEADY_IF_EMPTY } else { STEADY });
            let again = self.sources.read();
            // A file that was empty for a moment has now been written.
            if again == now || is_empty {
                self.seen = again;
            }
        }
        self.config_error = None;
        if self.seen.as_ref() != Ok(&self.accepted) {
            match self
                .seen
                .clone()
                .and_then(|bytes| Ok((self.try_config(bytes.as_deref())?, bytes)))
            {
                Ok(((catalog, problems), bytes)) if problems.is_empty() => {
                    (self.catalog, self.accepted) = (Arc::new(catalog), bytes);
                    return;
                }
                Ok(((_, problems), _)) => self.config_error = Some(self.sources.refusal(&problems)),
                Err(error) => self.config_error = Some(error),
            }
        }
        self.catalog =
            Arc::new(Catalog::new(&mut self.scanner, &self.built_in, &self.catalog.settings));
    }

    /// Emits what is new since the last report, among the catalog's problems and other `warnings`.
    pub(super) fn report(&mut self, bus: &Bus, warnings: Vec<Error>) {
        let earlier = std::mem::take(&mut self.reported);
        self.reported.config_error.clone_from(&self.config_error);
        if let Some(error) =
            self.config_error.clone().filter(|error| Some(error) != earlier.config_error.as_ref())
        {
            bus.emit(None, EventKind::Error { error });
        }
        for entry in &self.catalog.entries {
            let Some(error) = entry.error() else { continue };
            let rejection = (entry.stamp, error.clone());
            let name = entry.path.clone().unwrap_or_else(|| entry.id().unwrap_or_default().into());
            if earlier.rejected.get(&name) != Some(&rejection) {
                let source = entry.plugin.as_ref().map(|plugin| Source {
                    plugin: plugin.manifest.id.clone(),
                    version: plugin.manifest.version.clone(),
                    generation: 0,
                });
                bus.emit(source.as_ref(), EventKind::Rejected { path: entry.path.clone(), error });
            }
            self.reported.rejected.insert(name, rejection);
        }
        self.reported.warnings = [self.catalog.warnings(), warnings].concat();
        for error in
            self.reported.warnings.iter().filter(|warning| !earlier.warnings.contains(warning))
        {
            bus.emit(None, EventKind::Warning { error: error.clone() });
        }
    }
}
