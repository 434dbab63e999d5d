//! Compares what should run with what runs, and acts on the difference.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hotbay_plugin_api::SwapMode;

use super::Keeper;
use crate::budget::Budget;
use crate::catalog::{Candidate, Refusal, admit};
use crate::compute::{Moved, Prepared};
use crate::error::{Code, Error, Result};
use crate::observe::{EventKind, Swap};
use crate::state::{IllegalTransition, State, Step};
use crate::supervisor::generation::{Generation, is_worth_retrying, usable_devices};

/// The wait before a retry doubles at most this often.
const MOST_DOUBLINGS: u32 = 7;

/// A candidate that did not work. It is passed over until it changes or its retry is due.
pub(super) struct Failure {
    pub(super) candidate: Arc<Candidate>,
    pub(super) error: Error,
    attempts: u32,
    retry: Option<Instant>,
}

/// What could run, best first.
#[derive(Default)]
struct Lineup {
    candidates: Vec<Arc<Candidate>>,
    /// Why the file that serves, or the best file if none is admitted, was refused.
    refusal: Option<Error>,
}

impl Keeper {
    fn lineup(&self) -> Lineup {
        let mut candidates = self.catalog.candidates(&self.id);
        let mut refusal = None;
        // A file that is half copied or broken must not bring its predecessor down. So the serving
        // generation stays a candidate while something else stands at its path.
        if let Some(Generation { candidate: serving, staged: Some(copy), .. }) = &self.current
            && let Some(entry) = serving.plugin.path().and_then(|path| self.catalog.at(path))
            && entry.id().is_none_or(|id| id == self.id)
        {
            refusal = entry.error();
            match admit(&serving.plugin.kept_at(copy.path()), &self.catalog.settings) {
                Ok(kept) if !candidates.iter().any(|other| other.has_code_of(&kept)) => {
                    let is_ahead = |other: &Arc<Candidate>| {
                        other.plugin.path() == kept.plugin.path()
                            || other.plugin.rank() > kept.plugin.rank()
                    };
                    candidates.insert(
                        candidates.iter().rposition(is_ahead).map_or(0, |last| last + 1),
                        kept,
                    );
                }
                // Nor may a config that it cannot take bring in a lesser build that can.
                Err(bad @ Refusal::Config(_)) => {
                    candidates.retain(|other| {
                        other.plugin.path() == serving.plugin.path()
                            || other.plugin.rank() > serving.plugin.rank()
                    });
                    refusal = bad.error(Some(&serving.plugin)).filter(|_| candidates.is_empty());
                }
                _ => {}
            }
        }
        if candidates.is_empty() {
            refusal = refusal.or_else(|| {
                self.catalog.entries_of(&self.id).into_iter().find_map(|entry| entry.error())
            });
        }
        Lineup { candidates, refusal }
    }

    /// The best candidate that is not known to be broken.
    pub(super) fn best(&self) -> Result<Arc<Candidate>> {
        let Lineup { candidates, refusal } = self.lineup();
        let is_broken = |candidate: &Candidate| {
            self.failure_of(candidate).is_some_and(|failure| failure.retry.is_none())
        };
        let best = candidates.iter().find(|candidate| !is_broken(candidate)).or(candidates.first());
        best.cloned().ok_or_else(|| refusal.unwrap_or_else(|| self.unwanted()))
    }

    fn unwanted(&self) -> Error {
        let message = format!("the plugin \"{}\" has no file, or is disabled", self.id);
        Error::new(Code::UNAVAILABLE, message, "`hotbay list` shows each file's state")
    }

    fn failure_of(&self, candidate: &Candidate) -> Option<&Failure> {
        self.failures.iter().find(|failure| failure.candidate.is_same_as(candidate))
    }

    pub(super) fn next_retry(&self) -> Option<Instant> {
        let is_active = !self.is_held && !self.shared.shutdown.is_raised();
        self.failures.iter().filter_map(|failure| failure.retry).min().filter(|_| is_active)
    }

    pub(super) fn retry_now(&mut self) {
        self.failures
            .iter_mut()
            .for_each(|failure| failure.retry = failure.retry.map(|_| Instant::now()));
        let _ = self.reconcile(false);
    }

    pub(super) fn reload(&mut self) -> Result<Swap> {
        if let Some(current) =
            self.current.as_ref().filter(|current| current.state != State::Running)
        {
            return Err(IllegalTransition { state: current.state, step: Step::Load }.into());
        }
        self.is_held = false;
        self.failures.clear();
        self.reconcile(true)?.ok_or_else(|| self.unwanted())
    }

    /// With `force`, the best candidate gets a new generation even if it is what runs. Returns the
    /// takeover, if there was one; or why what is wanted does not run.
    pub(super) fn reconcile(&mut self, force: bool) -> Result<Option<Swap>> {
        let Lineup { candidates, refusal } = self.lineup();
        self.failures.retain(|failure| {
            candidates.iter().any(|candidate| candidate.is_same_as(&failure.candidate))
        });
        self.wanted = candidates.first().map(|best| best.plugin.build());
        self.is_orphan = candidates.is_empty() && refusal.is_none();
        if let (Some(error), Some(current), true) =
            (&refusal, self.running(), candidates.is_empty())
            && self.error.as_ref() != Some(error)
        {
            current.emit(EventKind::Error { error: error.clone() });
        }
        let (mut error, mut swap) = (refusal, None);
        for (index, candidate) in candidates.iter().enumerate() {
            if self.is_held || self.shared.shutdown.is_raised() {
                break;
            }
            let is_serving =
                self.running().is_some_and(|current| current.candidate.has_code_of(candidate));
            match self.try_candidate(candidate, is_serving, force && error.is_none()) {
                Ok(taken) => swap = taken,
                Err(failure) => {
                    let is_cancelled = *failure.code() == Code::CANCELLED;
                    error.get_or_insert(failure);
                    if !is_serving && !is_cancelled {
                        continue;
                    }
                }
            }
            // Those that come after it would never be retried, and so would be due for ever.
            self.failures.retain(|failure| {
                !candidates[index + 1..].iter().any(|later| later.is_same_as(&failure.candidate))
            });
            break;
        }
        self.error.clone_from(&error);
        self.idle_state = match (&error, candidates.is_empty()) {
            (Some(_), true) => State::Rejected,
            (Some(_), false) => State::Failed,
            (None, true) if !self.catalog.entries_of(&self.id).is_empty() => State::Disabled,
            (None, _) if self.generations == 0 => State::Discovered,
            (None, _) => State::Unloaded,
        };
        self.publish();
        error.map_or(Ok(swap), Err)
    }

    fn try_candidate(
        &mut self,
        candidate: &Arc<Candidate>,
        is_serving: bool,
        force: bool,
    ) -> Result<Option<Swap>> {
        if let Some(failure) = self
            .failure_of(candidate)
            .filter(|failure| failure.retry.is_none_or(|due| due > Instant::now()))
        {
            return Err(failure.error.clone());
        }
        if is_serving && !force && self.reconfigure(candidate) {
            self.note_siblings(candidate);
            return Ok(None);
        }
        let mut next = self.new_generation(candidate);
        let outcome =
            if self.current.is_some() { self.swap(&mut next) } else { self.bring_up(&mut next) };
        match outcome {
            Ok(moved) => {
                self.failures.retain(|failure| !failure.candidate.is_same_as(candidate));
                Ok(Some(self.install(next, moved)))
            }
            Err(error) => {
                self.note_failure(&next, &error);
                if next.state == State::Running {
                    self.retire(&mut next, "it was refused", None);
                }
                if next.state != State::Discovered {
                    next.unload("", self.settings().timeout_seconds.get());
                }
                Err(error)
            }
        }
    }

    fn note_failure(&mut self, failed: &Generation, error: &Error) {
        let Generation { candidate, source, is_stale, .. } = failed;
        let earlier =
            self.failures.iter().position(|failure| failure.candidate.is_same_as(candidate));
        let earlier = earlier.map(|index| self.failures.remove(index));
        if *error.code() == Code::CANCELLED {
            return;
        }
        let attempts = earlier.as_ref().map_or(0, |earlier| earlier.attempts + 1);
        let wait = self.settings().retry_seconds.get() * (1 << attempts.min(MOST_DOUBLINGS));
        let retry = is_worth_retrying(error).then(|| Instant::now() + wait);
        self.failures.push(Failure {
            candidate: candidate.clone(),
            error: error.clone(),
            attempts,
            retry,
        });
        if *is_stale && attempts == 0 {
            return;
        }
        self.error = Some(error.clone());
        self.publish();
        let error = error.clone();
        if self.current.is_some() {
            self.shared.board.post(&self.id, |post| post.status.failed_swaps += 1);
            let path = candidate.plugin.path().map(Into::into);
            self.shared.bus.emit(Some(source), EventKind::SwapFailed { path, error });
        } else if earlier.is_none_or(|earlier| earlier.error.code() != error.code()) {
            self.shared.bus.emit(Some(source), EventKind::Error { error });
        }
    }

    /// Has the serving generation become `candidate`, which has its code. Returns whether it did.
    fn reconfigure(&mut self, candidate: &Arc<Candidate>) -> bool {
        let budget = self.budget();
        let (Some(current), Ok(serving)) = (&mut self.current, self.bay.serving()) else {
            return false;
        };
        let earlier = current.candidate.clone();
        if (&earlier.config, &earlier.requires) == (&candidate.config, &candidate.requires) {
            current.candidate = candidate.clone();
            return true;
        }
        if serving
            .devices()
            .iter()
            .any(|(device, _)| candidate.check_requirements(&device.facts().capabilities).is_err())
        {
            return false;
        }
        let (held, wanted) = (serving.clone(), candidate.clone());
        let applied = budget.run("reconfiguring", move |_| {
            if wanted.config != earlier.config {
                held.instance.reconfigure(&wanted.config)?;
            }
            Ok(usable_devices(&held.instance, &wanted))
        });
        let Ok(listed) =
            applied.inspect_err(|error| tracing::debug!("the new config needs a swap: {error}"))
        else {
            return false;
        };
        current.candidate = candidate.clone();
        listed.into_iter().for_each(|listed| self.bay.relist(&serving, listed));
        self.error = None;
        self.publish();
        self.current.iter().for_each(|current| current.emit(EventKind::Reconfigured {}));
        true
    }

    /// Proves the next generation beside the serving one, and then moves everything over.
    fn swap(&mut self, next: &mut Generation) -> Result<Option<Moved>> {
        let subject = next.candidate.plugin.subject();
        let is_exclusive = |generation: &Generation| {
            generation.candidate.plugin.manifest.swap != SwapMode::Overlap
        };
        if is_exclusive(next) || self.current.as_ref().is_some_and(is_exclusive) {
            let message =
                format!("{subject}: two generations of this backend cannot run side by side");
            return Err(Error::new(
                Code::RESTART_REQUIRED,
                message,
                "restart the program to apply the change",
            ));
        }
        let (settings, budget) = (self.settings(), self.budget());
        next.load(&subject, &settings, &budget)?;
        next.initialize(&budget)?;
        let in_use = self.bay.all_devices().into_iter().filter(|device| device.is_in_use());
        let in_use = in_use.map(|device| device.facts().stable_id.clone()).collect();
        let listed = next.step(Step::Start, "", |next| next.start_and_check(in_use, &budget))?;

        let (bay, mut prepared) = (self.bay.clone(), Prepared::new(&next.instance(), listed));
        let prepared = budget.run("rebuilding kernels and streams", move |_| {
            bay.reap(true);
            prepared.catch_up(&bay).map(|()| prepared)
        });
        let (bay, drain) =
            (self.bay.clone(), Budget { limit: settings.drain_seconds.get(), ..budget });
        // It keeps its own deadline. A thread that ends leaks none of the plugins' thread-locals.
        let take_over = move |_: &_| prepared?.take_over(&bay, &drain);
        Budget::new(Duration::MAX)
            .run("swapping", take_over)
            .map(Some)
            .map_err(|error| error.about(subject))
    }

    /// Makes `next`, which already serves, the current generation, and ends the one before.
    fn install(&mut self, mut next: Generation, moved: Option<Moved>) -> Swap {
        let (sha256, candidate) =
            (next.candidate.plugin.sha256().map(str::to_owned), next.candidate.clone());
        next.is_shown = true;
        let old = self.current.replace(next);
        self.note_siblings(&candidate);
        let (Some(mut old), Some(moved)) = (old, moved) else {
            return Swap { sha256, ..Swap::default() };
        };
        let swap = Swap { sha256, ..moved.swap };
        old.is_shown = false;
        self.error = self.failures.first().map(|failure| failure.error.clone());
        self.begin_checks();
        self.publish();
        self.shared.board.post(&self.id, |post| {
            post.status.swaps += 1;
            post.status.pause += swap.pause;
        });
        self.current.iter().for_each(|current| current.emit(EventKind::Swapped(swap.clone())));
        self.retire(&mut old, "it was replaced", Some((moved.old, moved.leftovers)));
        old.unload("", self.settings().timeout_seconds.get());
        swap
    }

    /// Warns when a library that is already in the process has changed on disk.
    fn note_siblings(&mut self, candidate: &Candidate) {
        for sibling in candidate.plugin.siblings() {
            let earlier = self.siblings.insert(sibling.name.clone(), sibling.clone());
            if let (Some(current), true) =
                (&self.current, earlier.is_some_and(|earlier| earlier.stamp != sibling.stamp))
            {
                let message = format!(
                    "{} has changed, but the process keeps the one that it loaded",
                    sibling.path.display()
                );
                current.emit(EventKind::Warning {
                    error: Error::new(
                        Code::RESTART_REQUIRED,
                        message,
                        "restart the program to use it",
                    ),
                });
            }
        }
    }
}
