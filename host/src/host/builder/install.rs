//! Judging a file that is in no plugin directory, and putting it into one.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use semver::Version;
use serde_json::Value;

use super::Builder;
use crate::backend::Staging;
use crate::catalog::{Candidate, Catalog, Origin, Plugin, admit, config_of, is_library};
use crate::config::{Problem, Settings};
use crate::error::{Code, Error, Result, is_busy};
use crate::file::{check_not_world_writable, open_regular};
use crate::quarantine::Quarantine;
use crate::time_limit::TimeLimit;
use crate::trial::{Declined, Trial};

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

    /// Admits and tries `file`, then renames a copy of it into the first plugin directory that
    /// was named, or else the user's own. A watching host swaps it in.
    ///
    /// It replaces only a build of the same backend, and keeps that build in `.previous` until the
    /// next one is replaced. A backend that is only unavailable here, as for want of a driver, is
    /// installed with a warning. So is one whose trial could not be run, unless the config has
    /// `require_trial`. A quarantined build is refused.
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
        let id = &plugin.manifest.id;
        let dir = destination(&settings)?;
        let name = file.file_name().and_then(|name| name.to_str()).filter(|_| is_library(file));
        let name = name.map_or_else(|| library_name(id), str::to_owned);
        let path = dir.join(&name);
        let replaced = occupant(&path, id)?;

        // Hidden, so that no scan takes it. The probe tries these very bytes, in their new place.
        let incoming = copy_into(&dir, file).map_err(|error| unwritable(&dir, &error))?;
        let candidate =
            Candidate { plugin: as_if_at(&plugin, &incoming), ..Candidate::clone(&candidate) };
        let warnings =
            self.try_out(&candidate, &settings).map_err(|error| error.about(file.display()))?;

        let is_new = replaced.is_some_and(|old| old.sha256() != plugin.sha256());
        let previous = is_new.then(|| dir.join(PREVIOUS).join(&name));
        if let Some(previous) = &previous {
            let keep = || Ok(copy_into(&dir.join(PREVIOUS), &path)?.persist(previous)?);
            keep().map_err(|error| unwritable(previous, &error))?;
        }
        rename_over(incoming, &path).map_err(|error| unwritable(&path, &error))?;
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
    let dirs = settings.plugin_dirs();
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

/// The build of `id` that is at `path`. Anything else there is not ours to replace.
fn occupant(path: &Path, id: &str) -> Result<Option<Plugin>> {
    if path.symlink_metadata().is_err() {
        return Ok(None);
    }
    match Plugin::read(path) {
        Ok(plugin) if plugin.manifest.id == id => Ok(Some(plugin)),
        _ => Err(Error::invalid(
            format!("{} exists, and is not a build of \"{id}\"", path.display()),
            "remove it, or give the new file another name",
        )),
    }
}

/// A whole copy of `file` under a hidden name, which is removed unless it is persisted.
fn copy_into(dir: &Path, file: &Path) -> io::Result<tempfile::TempPath> {
    let (mut folders, mut files) = (fs::DirBuilder::new(), tempfile::Builder::new());
    #[cfg(unix)]
    {
        use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
        folders.mode(0o755);
        files.permissions(fs::Permissions::from_mode(0o755));
    }
    folders.recursive(true).create(dir)?;
    let mut copy = files.prefix(".incoming-").tempfile_in(dir)?;
    io::copy(&mut open_regular(file)?, copy.as_file_mut())?;
    File::sync_all(copy.as_file())?;
    Ok(copy.into_temp_path())
}

/// Windows replaces no file that is open, as it is for a moment when a host scans it.
fn rename_over(mut copy: tempfile::TempPath, path: &Path) -> io::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        let Err(failure) = copy.persist(path) else { return Ok(()) };
        let is_denied = cfg!(windows) && failure.error.kind() == io::ErrorKind::PermissionDenied;
        if !(is_denied || is_busy(&failure.error)) || Instant::now() > deadline {
            return Err(failure.error);
        }
        copy = failure.path;
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// `plugin`, with its bytes and its sibling libraries taken from `place`.
fn as_if_at(plugin: &Plugin, place: &Path) -> Arc<Plugin> {
    let named = |plugin: &Plugin, name: &Path| {
        let mut plugin = plugin.clone();
        if let Origin::File { path, .. } = &mut plugin.origin {
            name.clone_into(path);
        }
        Arc::new(plugin)
    };
    let there = named(plugin, place).with_siblings();
    named(&there, plugin.path().unwrap_or(place)).kept_at(place)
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
