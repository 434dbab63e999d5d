//! Judging a file that is in no plugin directory, and putting it into one.

mod placing;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use semver::Version;
use serde_json::Value;

use super::Builder;
use crate::backend::Staging;
use crate::catalog::{
    Candidate, Catalog, Origin, Plugin, Sibling, admit, config_of, inspect, is_library,
};
use crate::config::{Problem, Settings};
use crate::error::{Code, Error, Result};
use crate::file::{check_not_world_writable, is_same_content, open_regular};
use crate::quarantine::Quarantine;
use crate::time_limit::TimeLimit;
use crate::trial::{Declined, Trial};
use placing::Incoming;

/// The folder, within a plugin directory, for the build that each install replaced.
const PREVIOUS: &str = ".previous";

/// What [`Builder::install`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Installed {
    /// Where the plugin is now.
    pub path: PathBuf,
    /// Its id.
    pub id: String,
    /// Its version.
    pub version: Version,
    /// Its hash.
    pub sha256: String,
    /// Where the build that it replaced is kept. Installing that file undoes this.
    pub previous: Option<PathBuf>,
    /// Why it may not be the one that runs.
    pub warnings: Vec<Error>,
}

impl Builder {
    pub(super) fn settings(&self) -> Result<Arc<Settings>> {
        let sources = self.sources.clone().resolved();
        let draft = sources.parse(sources.read()?.as_deref())?;
        if draft.problems.is_empty() {
            Ok(draft.settings)
        } else {
            Err(sources.refusal(&draft.problems))
        }
    }

    /// The settings that the plugin in `file` would be given: its section of the config, checked
    /// against its schema, with the defaults filled in. It runs none of the file's code.
    #[doc(hidden)]
    pub fn plugin_config(&self, file: impl AsRef<Path>) -> Result<Value> {
        let (plugin, settings) = (Plugin::read(file.as_ref())?, self.settings()?);
        config_of(&plugin, &settings)
            .map_err(|problems| Problem::refusal(&problems).about(plugin.subject()))
    }

    /// Admits and tries `file`, which may be a bundle, then renames a copy of it into the first plugin
    /// directory that was named, or else the user's own. A watching host swaps it in.
    ///
    /// It replaces only a build of the same backend, and keeps that build in `.previous` until the
    /// next one is replaced. A backend that is only unavailable here, as for want of a driver, is
    /// installed with a warning. So is one whose trial could not be run, unless the config has
    /// `require_trial`. A quarantined build is refused, and so is a single file that would run on
    /// other libraries there than those beside it now.
    pub fn install(&self, file: impl AsRef<Path>) -> Result<Installed> {
        let file = file.as_ref();
        let (plugin, settings) = (Arc::new(Plugin::read(file)?), self.settings()?);
        let candidate = admit(&plugin, &settings).map_err(|refusal| {
            refusal.error(Some(&plugin)).unwrap_or_else(|| {
                let help = "set its `enabled` in the config, or use a policy that allows it";
                Error::new(Code::BAD_CONFIG, "the config disables it", help).about(file.display())
            })
        })?;
        let quarantine = Quarantine::of(&settings).and_then(|it| it.list()).unwrap_or_default();
        if let Some(reason) = quarantine.reason(&candidate) {
            return Err(reason);
        }
        if !plugin.ops.definitions.is_empty() {
            let catalog = Catalog::new(&mut Default::default(), &[], &settings);
            catalog.check_signatures(&plugin, |_| true).map_err(|it| it.about(file.display()))?;
        }
        let id = &plugin.manifest.id;
        let dir = destination(&settings)?;
        let name = file.file_name().filter(|_| plugin.is_bundle() || is_library(file));
        let name = name.map_or_else(|| library_name(id).into(), ToOwned::to_owned);
        let path = dir.join(&name);
        let is_occupied = is_occupied(&path, id)?;

        // The trial runs these very bytes, with the libraries that they will have in their new place.
        let incoming = Incoming::new(file, &path).map_err(|error| unwritable(&dir, &error))?;
        let there = as_if_at(&plugin, &path).kept_at(incoming.path());
        let left_behind = left_behind(&plugin, &there).map_err(|it| it.about(file.display()))?;
        let candidate = Candidate { plugin: there, ..Candidate::clone(&candidate) };
        let mut warnings = self.try_out(&candidate, &settings).map_err(|error| {
            let is_missing = *error.code() == Code::MISSING_DEPENDENCY;
            left_behind.clone().filter(|_| is_missing).unwrap_or(error).about(file.display())
        })?;
        warnings.extend(left_behind);

        let is_new =
            is_occupied && !Plugin::read(&path).is_ok_and(|old| old.sha256() == plugin.sha256());
        let previous = is_new.then(|| dir.join(PREVIOUS).join(&name));
        if let Some(previous) = &previous {
            let kept = Incoming::new(&path, previous).and_then(Incoming::place);
            kept.map_err(|error| unwritable(previous, &error))?;
        }
        incoming.place().map_err(|error| unwritable(&path, &error))?;
        Ok(Installed {
            warnings: warnings.into_iter().chain(outranked(&plugin, &settings)).collect(),
            id: id.clone(),
            version: plugin.manifest.version.clone(),
            sha256: plugin.sha256().unwrap_or_default().to_owned(),
            path,
            previous,
        })
    }

    /// Fails if the file is at fault. Returns warnings, such as why it cannot run here.
    fn try_out(&self, candidate: &Candidate, settings: &Settings) -> Result<Vec<Error>> {
        let command = self.options.probe.as_ref().ok_or_else(|| {
            let help = "call `hotbay::probe_hook()` first in `main`, or set `probe_command`";
            Error::new(Code::UNAVAILABLE, "there is no probe to try it in", help)
        })?;
        let plugin = candidate.plugin.clone();
        let staged = Staging::default().stage(&plugin, settings)?.ok_or_else(|| {
            Error::new(Code::UNREADABLE, "it changed while it was read", "let its build finish")
        })?;
        let limit = TimeLimit::new(settings.timeout_seconds.get());
        let trial = Trial {
            candidate,
            staged: &staged,
            settings,
            budget: candidate.rollout.trial,
            is_last_resort: false,
            is_alone: true,
            serving: None,
            named: Default::default(),
        };
        let outcome = trial.run(command, &limit).map_err(|refusal| refusal.error)?;
        let unavailable = match (outcome.declined, outcome.untried) {
            (Some(Declined { error, is_unavailable: false }), _) => return Err(error),
            (_, Some(untried)) if candidate.rollout.require_trial => {
                return Err(untried.followed_by("`require_trial` is set"));
            }
            (declined, untried) => declined.map(|declined| declined.error).or(untried),
        };
        let faults = outcome.faulty.into_iter().map(|(_, fault)| fault);
        Ok(unavailable.into_iter().chain(faults).chain(outcome.warnings).collect())
    }
}

fn destination(settings: &Settings) -> Result<PathBuf> {
    let dirs = settings.own_plugin_dirs();
    let dir = if settings.names_plugin_dirs() { dirs.first() } else { dirs.last() };
    let dir = dir.ok_or_else(|| {
        Error::new(Code::BAD_CONFIG, "there is no plugin directory", "name one in `plugin_dirs`")
    })?;
    if !settings.allow_world_writable {
        check_not_world_writable(dir, dir.display())?;
    }
    Ok(dir.clone())
}

fn library_name(id: &str) -> String {
    use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
    format!("{DLL_PREFIX}{}{DLL_SUFFIX}", id.replace('-', "_"))
}

/// Whether a build of `id` is at `path`, whole or not. Anything else there is not ours to replace.
fn is_occupied(path: &Path, id: &str) -> Result<bool> {
    if path.symlink_metadata().is_err() {
        return Ok(false);
    }
    match inspect(path) {
        Ok(manifest) if manifest["id"] == id => Ok(true),
        _ => Err(Error::invalid(
            format!("{} exists, and is not a build of \"{id}\"", path.display()),
            "remove it, or give the new file another name",
        )),
    }
}

/// `plugin`, with the libraries that it would find at `place`. A bundle takes its own along.
fn as_if_at(plugin: &Plugin, place: &Path) -> Arc<Plugin> {
    let mut plugin = plugin.clone();
    if let Origin::File { path, in_bundle: None, .. } = &mut plugin.origin {
        place.clone_into(path);
    }
    Arc::new(plugin).with_siblings()
}

/// Fails if the plugin would find other bytes `there` for a library that is beside it `here`. Returns
/// a warning if it would find no such library, since the system may have one.
fn left_behind(here: &Arc<Plugin>, there: &Plugin) -> Result<Option<Error>> {
    let help = format!(
        "make a bundle: put the plugin and its libraries, as they lie now, in a folder named \
         {}.hotbay, and install that folder",
        here.manifest.id
    );
    let (here, mut warning) = (here.with_siblings(), None);
    for own in here.siblings().iter().filter(|it| !here.is_bundle() && it.place.is_relative()) {
        let is_own = |it: &&Sibling| {
            open_regular(&own.path).is_ok_and(|file| is_same_content(&file, &it.path))
        };
        let rivals: Vec<_> = there.siblings().iter().filter(|it| it.name == own.name).collect();
        let stays =
            format!("it needs {}, and {} would not come along", own.name, own.path.display());
        match rivals.first() {
            Some(_) if rivals.iter().any(is_own) => {}
            Some(rival) => {
                let message = format!("{stays}, so it would run on {}", rival.path.display());
                return Err(Error::new(Code::LIBRARY_CONFLICT, message, help));
            }
            None => warning = Some(Error::new(Code::MISSING_DEPENDENCY, stays, &help)),
        }
    }
    Ok(warning)
}

fn outranked(plugin: &Plugin, settings: &Arc<Settings>) -> Option<Error> {
    let catalog = Catalog::new(&mut Default::default(), &[], settings);
    let best = catalog.candidates(&plugin.manifest.id).first()?.plugin.clone();
    (best.sha256() != plugin.sha256()).then(|| {
        let message = format!("{}, version {}, outranks it", best.subject(), best.manifest.version);
        Error::new(Code::UNAVAILABLE, message, "remove that file, or pin a `version` in the config")
    })
}

fn unwritable(path: &Path, cause: &io::Error) -> Error {
    let message = format!("{} cannot be written: {cause}", path.display());
    Error::new(
        Code::UNAVAILABLE,
        message,
        "check its permissions, or name another plugin directory",
    )
}
