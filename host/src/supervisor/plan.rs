//! What should run for one id. This is a pure function: it starts no thread, reads no file and
//! looks at no clock.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::failures::{Failure, Failures};
use super::probation::Earlier;
use crate::catalog::{Candidate, Catalog, Entry, Plugin, Refusal, admit};
use crate::error::{Code, Error, Result};
use crate::quarantine::Listing;
use crate::state::State;

/// All that a plan depends on.
#[derive(Clone, Copy)]
pub(super) struct Situation<'a> {
    pub(super) id: &'a str,
    pub(super) catalog: &'a Catalog,
    pub(super) current: Option<Current<'a>>,
    /// The builds that served before it and are kept, the latest first.
    pub(super) earlier: &'a [Earlier],
    pub(super) failures: &'a Failures,
    pub(super) quarantine: &'a Listing,
    /// What the loaded build is accused of. It is passed over as if it were quarantined.
    pub(super) accusation: Option<&'a Error>,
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
    /// It serves as a last resort, though its trial failed on this.
    pub(super) flaw: Option<&'a Error>,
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
    /// Why the chosen candidate would not run if any other could.
    pub(super) last_resort: Option<Error>,
    /// The loaded build is accused, quarantined or flawed.
    pub(super) is_serving_doubted: bool,
    /// The action leaves such a build for an earlier one.
    pub(super) is_going_back: bool,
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
        let (mut considered, mut chosen) = (candidates.len(), None);
        // Why each candidate was passed over, by its index.
        let mut objections: Vec<(usize, Error)> = Vec::new();
        let mut last_resorts = Vec::new();
        for (index, candidate) in candidates.iter().enumerate().filter(|_| self.mode != Mode::Hold)
        {
            if let Some(doubt) = self.doubt(candidate) {
                objections.push((index, doubt.clone()));
                last_resorts.push((index, doubt));
                continue;
            }
            if let Some(failure) = self.standing_failure(candidate) {
                objections.push((index, failure.error.clone()));
                // If the serving build failed with a new config, it runs on with the old config. An
                // older build that would accept the new one does not replace it.
                if !self.is_serving(candidate) {
                    continue;
                }
            } else {
                chosen = Some(candidate);
            }
            (considered, last_resorts) = (index + 1, Vec::new());
            break;
        }

        // An id is never left with nothing to run. But one doubtful build does not replace another.
        let is_running = self.current.is_some_and(|current| current.is_running);
        let mut last_resort = None;
        for (index, doubt) in last_resorts.iter().cloned() {
            let candidate = &candidates[index];
            if let Some(failure) = self.standing_failure(candidate).filter(|it| !it.is_flaw) {
                objections.retain(|(other, _)| *other != index);
                objections.push((index, failure.error.clone()));
            } else if !is_running || self.is_serving(candidate) {
                // What is doubtful about it and about lesser builds is no reason why it does not run.
                let is_doubted = |other| last_resorts.iter().any(|(it, _)| *it == other);
                objections.retain(|&(other, _)| other < index || !is_doubted(other));
                (chosen, last_resort) = (Some(candidate), Some(doubt));
                break;
            }
        }

        let error =
            refusal.or_else(|| Some(objections.into_iter().min_by_key(|(index, _)| *index)?.1));
        let action = match chosen {
            None => Action::Keep,
            Some(it) if self.is_serving(it) && !(self.mode == Mode::Reload && error.is_none()) => {
                Action::Update(it.clone())
            }
            Some(it) => Action::Load(it.clone()),
        };
        let doubted = self.current.filter(|current| self.doubt(current.candidate).is_some());
        let is_going_back = matches!((&action, doubted), (Action::Load(next), Some(current))
            if self.is_earlier(next, current.candidate));
        let is_serving_doubted = doubted.is_some();
        Plan {
            candidates,
            considered,
            action,
            error,
            last_resort,
            is_serving_doubted,
            is_going_back,
            has_files,
        }
    }

    fn is_serving(self, candidate: &Candidate) -> bool {
        self.current.is_some_and(|it| it.is_running && it.candidate.has_code_of(candidate))
    }

    /// Whether `candidate` served before `loaded`, or has been waiting behind it.
    fn is_earlier(self, candidate: &Candidate, loaded: &Candidate) -> bool {
        let (plugin, loaded) = (&candidate.plugin, &loaded.plugin);
        self.earlier.iter().any(|earlier| earlier.candidate.has_code_of(candidate))
            || plugin.path() != loaded.path() && plugin.rank() <= loaded.rank()
    }

    /// The candidate's failure, unless it is due to be tried again.
    fn standing_failure(&self, candidate: &Candidate) -> Option<&Failure> {
        self.failures.of(candidate).filter(|it| it.retry.is_none_or(|due| due > self.now))
    }

    /// Why a candidate should run only if no other can.
    fn doubt(self, candidate: &Candidate) -> Option<Error> {
        let loaded = self.current.filter(|current| current.candidate.has_code_of(candidate));
        let failed = self.standing_failure(candidate).filter(|it| it.is_flaw).map(|it| &it.error);
        let flaw = match loaded {
            None => failed,
            // A reload or a new config gives a flawed build another trial.
            Some(it) if self.mode == Mode::Reload || it.candidate.config != candidate.config => {
                it.flaw.and(failed)
            }
            Some(it) => it.flaw,
        };
        let accusation = self.accusation.filter(|_| loaded.is_some());
        self.quarantine.reason(candidate).or_else(|| accusation.or(flaw).cloned())
    }

    /// The plan of a `Load` step, which takes the best candidate that is not known to be broken.
    pub(super) fn best(self) -> Result<(Arc<Candidate>, Plan)> {
        let mut plan = self.plan();
        let is_broken = |it: &Candidate| self.failures.of(it).is_some_and(|it| it.retry.is_none());
        let best =
            plan.candidates.iter().min_by_key(|it| self.doubt(it).is_some() || is_broken(it));
        let best =
            best.cloned().ok_or_else(|| plan.error.take().unwrap_or_else(|| unwanted(self.id)))?;
        plan.last_resort = self.doubt(&best);
        Ok((best, plan))
    }

    /// All that could run, best first. Beside them is the reason why the serving build's file was
    /// refused, or why the best file was if none is admitted.
    fn candidates(self) -> (Vec<Arc<Candidate>>, Option<Error>) {
        let (mut candidates, mut refusal) = (self.catalog.candidates(self.id), None);
        // A file that is half copied or broken must not bring down the build that it overwrote. So
        // the loaded build stays a candidate, through its private copy, while some file has its path.
        if let Some(Current { candidate: loaded, private_copy: Some(copy), .. }) = self.current
            && let Some(entry) = self.entry_in_place_of(loaded)
        {
            refusal = entry.error();
            match admit(&loaded.plugin.kept_at(copy), &self.catalog.settings) {
                Ok(kept) => insert(&mut candidates, kept),
                // If the loaded build's schema rejects the new config, keep that build running. Do
                // not fall back to an older build that accepts the config.
                Err(bad @ Refusal::Config(_)) => {
                    candidates.retain(|other| outranks(other, &loaded.plugin));
                    refusal = bad.error(Some(&loaded.plugin)).filter(|_| candidates.is_empty());
                }
                Err(_) => {}
            }
        }
        // A build that must go gives way to the ones before it, even if it has overwritten them. One
        // that a quarantined file overwrote stays a candidate while some lesser build stands in.
        let must_go = self.current.is_some_and(|current| self.doubt(current.candidate).is_some());
        for Earlier { candidate, copy, .. } in self.earlier {
            if let Some(copy) = copy
                && let Some(entry) = self.entry_in_place_of(candidate)
                && (must_go || entry.verdict.is_ok_and(|it| self.quarantine.reason(&it).is_some()))
                && let Ok(kept) =
                    admit(&candidate.plugin.kept_at((**copy).as_ref()), &self.catalog.settings)
            {
                insert(&mut candidates, kept);
            }
        }
        if candidates.is_empty() && refusal.is_none() {
            refusal = self.catalog.entries_of(self.id).into_iter().find_map(|entry| entry.error());
        }
        (candidates, refusal)
    }

    /// What stands where a build's file was, unless that is nothing or another backend.
    fn entry_in_place_of(self, build: &Candidate) -> Option<Entry> {
        let entry = self.catalog.at(build.plugin.path()?)?;
        entry.id().is_none_or(|id| id == self.id).then_some(entry)
    }
}

/// A file outranks the build that it overwrote, whatever their versions.
fn outranks(other: &Candidate, kept: &Plugin) -> bool {
    other.plugin.path() == kept.path() || other.plugin.rank() > kept.rank()
}

/// Gives a build that is only a private copy its place among the candidates.
fn insert(candidates: &mut Vec<Arc<Candidate>>, kept: Arc<Candidate>) {
    if !candidates.iter().any(|other| other.has_code_of(&kept)) {
        let before = candidates.iter().rposition(|other| outranks(other, &kept.plugin));
        candidates.insert(before.map_or(0, |index| index + 1), kept);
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
