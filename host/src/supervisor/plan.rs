//! What should run for one id. This is a pure function: it starts no thread, reads no file and
//! looks at no clock.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::failures::Failures;
use crate::catalog::{Candidate, Catalog, Refusal, admit};
use crate::error::{Code, Error, Result};
use crate::state::State;

/// All that a plan depends on.
#[derive(Clone, Copy)]
pub(super) struct Situation<'a> {
    pub(super) id: &'a str,
    pub(super) catalog: &'a Catalog,
    pub(super) current: Option<Current<'a>>,
    pub(super) failures: &'a Failures,
    pub(super) mode: Mode,
    pub(super) now: Instant,
}

/// The generation that is loaded.
#[derive(Clone, Copy)]
pub(super) struct Current<'a> {
    pub(super) candidate: &'a Candidate,
    /// Where its bytes can still be had. A built-in backend has none.
    pub(super) private_copy: Option<&'a Path>,
    pub(super) is_running: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    /// Run the best candidate that works.
    Follow,
    /// As `Follow`, but give the best candidate a new generation even if it is what runs.
    Reload,
    /// Change nothing, because the program drives the steps itself or the host is ending.
    Hold,
}

pub(super) struct Plan {
    /// All that could run, best first.
    pub(super) candidates: Vec<Arc<Candidate>>,
    /// How many of them were considered. The others come after a build that works.
    pub(super) considered: usize,
    pub(super) action: Action,
    /// Why the best file, with the present config, will not be what runs.
    pub(super) error: Option<Error>,
    /// Some file has this id, whether or not it was admitted.
    has_files: bool,
}

#[derive(Debug)]
pub(super) enum Action {
    /// Leave things as they are.
    Keep,
    /// The running generation has this candidate's code. Give it the candidate's config if that
    /// differs, and load a new generation only if it cannot take the config.
    Update(Arc<Candidate>),
    /// Load this candidate, in place of the running generation if there is one.
    Load(Arc<Candidate>),
}

impl Situation<'_> {
    pub(super) fn plan(self) -> Plan {
        let (candidates, refusal) = self.candidates();
        let has_files = !self.catalog.entries_of(self.id).is_empty();
        let (mut considered, mut action, mut error) = (candidates.len(), Action::Keep, refusal);
        for (index, candidate) in candidates.iter().enumerate().filter(|_| self.mode != Mode::Hold)
        {
            let is_serving =
                self.current.is_some_and(|it| it.is_running && it.candidate.has_code_of(candidate));
            let failure = self.failures.of(candidate);
            if let Some(failure) = failure.filter(|it| it.retry.is_none_or(|due| due > self.now)) {
                error.get_or_insert_with(|| failure.error.clone());
                // If the serving build failed with a new config, it runs on with the old config. An
                // older build that would accept the new one does not replace it.
                if !is_serving {
                    continue;
                }
            } else if is_serving && !(self.mode == Mode::Reload && error.is_none()) {
                action = Action::Update(candidate.clone());
            } else {
                action = Action::Load(candidate.clone());
            }
            considered = index + 1;
            break;
        }
        Plan { candidates, considered, action, error, has_files }
    }

    /// What a `Load` step loads: the best candidate that is not known to be broken.
    pub(super) fn best(self) -> Result<Arc<Candidate>> {
        let (candidates, refusal) = self.candidates();
        let is_broken = |it: &Candidate| self.failures.of(it).is_some_and(|it| it.retry.is_none());
        let best = candidates.iter().find(|candidate| !is_broken(candidate)).or(candidates.first());
        best.cloned().ok_or_else(|| refusal.unwrap_or_else(|| unwanted(self.id)))
    }

    /// All that could run, best first. Beside them is the reason why the serving build's file was
    /// refused, or why the best file was if none is admitted.
    fn candidates(self) -> (Vec<Arc<Candidate>>, Option<Error>) {
        let (mut candidates, mut refusal) = (self.catalog.candidates(self.id), None);
        // A file that is half copied or broken must not bring down the build that it overwrote. So
        // the loaded build stays a candidate, through its private copy, while some file has its path.
        if let Some(Current { candidate: loaded, private_copy: Some(copy), .. }) = self.current
            && let Some(entry) = loaded.plugin.path().and_then(|path| self.catalog.at(path))
            && entry.id().is_none_or(|id| id == self.id)
        {
            refusal = entry.error();
            let outranks_loaded = |other: &Arc<Candidate>| {
                other.plugin.path() == loaded.plugin.path()
                    || other.plugin.rank() > loaded.plugin.rank()
            };
            match admit(&loaded.plugin.kept_at(copy), &self.catalog.settings) {
                Ok(kept) if !candidates.iter().any(|other| other.has_code_of(&kept)) => {
                    let place = candidates.iter().rposition(outranks_loaded).map_or(0, |it| it + 1);
                    candidates.insert(place, kept);
                }
                // If the loaded build's schema rejects the new config, keep that build running. Do
                // not fall back to an older build that accepts the config.
                Err(bad @ Refusal::Config(_)) => {
                    candidates.retain(outranks_loaded);
                    refusal = bad.error(Some(&loaded.plugin)).filter(|_| candidates.is_empty());
                }
                _ => {}
            }
        }
        if candidates.is_empty() && refusal.is_none() {
            refusal = self.catalog.entries_of(self.id).into_iter().find_map(|entry| entry.error());
        }
        (candidates, refusal)
    }
}

impl Plan {
    /// Whether the id has no file or is disabled. A backend then serves only the handles that exist.
    pub(super) fn is_unwanted(&self) -> bool {
        self.candidates.is_empty() && self.error.is_none()
    }

    /// The state to show while no generation is loaded.
    pub(super) fn idle_state(&self, was_ever_loaded: bool) -> State {
        match (&self.error, self.candidates.is_empty()) {
            (Some(_), true) => State::Rejected,
            (Some(_), false) => State::Failed,
            (None, true) if self.has_files => State::Disabled,
            (None, _) if was_ever_loaded => State::Unloaded,
            (None, _) => State::Discovered,
        }
    }
}

pub(super) fn unwanted(id: &str) -> Error {
    let message = format!("the plugin \"{id}\" has no file, or is disabled");
    Error::new(Code::UNAVAILABLE, message, "`hotbay list` shows each file's state")
}

#[cfg(test)]
mod tests;
