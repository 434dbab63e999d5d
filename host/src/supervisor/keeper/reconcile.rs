//! Carries out the plan: reconfigures the running generation, or replaces it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hotbay_plugin_api::SwapMode;

use super::Keeper;
use crate::bay::Bay;
use crate::catalog::Candidate;
use crate::error::{Code, Error, Result};
use crate::observe::{EventKind, Swap};
use crate::state::{IllegalTransition, State, Step};
use crate::supervisor::generation::{Generation, usable_devices};
use crate::supervisor::plan::{Action, Mode, unwanted};
use crate::time_limit::{Cancel, TimeLimit};

impl Keeper {
    /// Runs what the catalog asks for. A failure shows on the board and in the events.
    pub(super) fn follow(&mut self) {
        let _ = self.reconcile(Mode::Follow, &self.limit(None));
    }

    pub(super) fn reload(&mut self, request: &Cancel) -> Result<Swap> {
        if let Some(current) = self.current.as_ref().filter(|it| it.state != State::Running) {
            return Err(IllegalTransition { state: current.state, step: Step::Load }.into());
        }
        self.is_held = false;
        self.failures.keep_only(&[]);
        self.reconcile(Mode::Reload, &self.limit(Some(request)))?.ok_or_else(|| unwanted(&self.id))
    }

    /// Plans and acts until something works or nothing is left to try. Returns how a new generation
    /// took over, if one did; or why what is wanted does not run.
    fn reconcile(&mut self, mode: Mode, limit: &TimeLimit) -> Result<Option<Swap>> {
        self.bay.set_stall_limit(Bay::closed_call_limit(self.settings().drain_seconds.get()));
        // With one time for all rounds, no candidate's retry falls due before the last round.
        let now = Instant::now();
        let (plan, outcome) = loop {
            let is_held = self.is_held || self.shared.shutdown.is_raised();
            let plan = self.situation(if is_held { Mode::Hold } else { mode }, now).plan();
            self.failures.keep_only(&plan.candidates);
            self.standing.wanted = plan.candidates.first().map(|best| best.plugin.build());
            self.standing.is_unwanted = plan.is_unwanted();
            let outcome = match &plan.action {
                Action::Keep => Ok(None),
                Action::Update(candidate) if self.reconfigure(candidate) => Ok(None),
                Action::Update(candidate) | Action::Load(candidate) => {
                    self.replace(candidate, limit, &plan.error).map(Some)
                }
            };
            // Any other failure has been recorded, so the next plan passes that candidate over.
            if outcome.as_ref().err().is_none_or(|error| *error.code() == Code::CANCELLED) {
                break (plan, outcome);
            }
        };
        // A candidate that comes after one that works is not retried, so it must not fall due.
        self.failures.keep_only(&plan.candidates[..plan.considered]);
        if let (Some(error), Some(running), []) =
            (&plan.error, self.running(), &plan.candidates[..])
            && self.standing.error.as_ref() != Some(error)
        {
            running.emit(EventKind::Error { error: error.clone() });
        }
        self.standing.idle_state = plan.idle_state(self.generations > 0);
        self.standing.error = plan.error.or_else(|| outcome.as_ref().err().cloned());
        self.publish();
        match &self.standing.error {
            Some(error) => Err(error.clone()),
            None => outcome,
        }
    }

    /// Has the running generation become `candidate`, which has its code. Returns whether it did.
    fn reconfigure(&mut self, candidate: &Arc<Candidate>) -> bool {
        // A cancelled request must not leave the plugin and the host with different configs.
        let limit = self.limit(None);
        let (Some(current), Ok(serving)) = (&mut self.current, self.bay.serving()) else {
            return false;
        };
        let is_new_config = current.candidate.config != candidate.config;
        let has_changed = is_new_config || current.candidate.requires != candidate.requires;
        if has_changed {
            let mut facts = serving.listed().into_iter().map(|(device, _)| device.facts());
            if facts.any(|facts| candidate.check_requirements(&facts.capabilities).is_err()) {
                return false;
            }
            let wanted = candidate.clone();
            let applied = limit.run("reconfiguring", move |_| {
                if is_new_config {
                    serving.reconfigure(&wanted.config)?;
                }
                Ok(usable_devices(&serving, &wanted).ok())
            });
            match applied {
                Ok(Some(listing)) => self.bay.relist(listing),
                Ok(None) => {}
                Err(error) => {
                    tracing::debug!("the new config needs a swap: {error}");
                    return false;
                }
            }
        }
        current.candidate = candidate.clone();
        self.failures.remove(candidate);
        if has_changed {
            self.standing.error = None;
            self.publish();
            self.emit(EventKind::Reconfigured {});
        }
        self.note_siblings(candidate);
        true
    }

    /// Gives `candidate` a new generation, in place of the current one if there is one.
    /// `passed_over` is why no better candidate runs.
    fn replace(
        &mut self,
        candidate: &Arc<Candidate>,
        limit: &TimeLimit,
        passed_over: &Option<Error>,
    ) -> Result<Swap> {
        let (mut next, mut pause) = (self.new_generation(candidate), Duration::ZERO);
        let outcome = match self.current {
            Some(_) => self.swap(&mut next, limit, &mut pause),
            None => self.bring_up(&mut next, limit).map(|()| Swap::default()),
        };
        if !pause.is_zero() {
            self.shared.board.row(&self.id, |row| {
                row.status.pause += pause;
                row.status.pauses += 1;
            });
        }
        let step_limit = self.settings().timeout_seconds.get();
        let swap = match outcome {
            Ok(swap) => Swap { sha256: candidate.plugin.sha256().map(str::to_owned), ..swap },
            Err(error) => {
                self.note_failure(&next, &error, pause);
                self.retirement.add(next, "it was refused", step_limit);
                return Err(error);
            }
        };
        self.failures.remove(candidate);
        let old = self.current.replace(next.shown());
        self.note_siblings(candidate);
        if let Some(old) = old {
            self.standing.error.clone_from(passed_over);
            self.monitor.began_serving();
            self.publish();
            self.shared.board.row(&self.id, |row| row.status.swaps += 1);
            self.emit(EventKind::Swapped(swap.clone()));
            self.retirement.add(old.hidden(), "it was replaced", step_limit);
        }
        Ok(swap)
    }

    /// Starts and checks `next` beside the serving generation, and then has it take over.
    fn swap(&self, next: &mut Generation, limit: &TimeLimit, pause: &mut Duration) -> Result<Swap> {
        let subject = next.candidate.plugin.subject();
        let overlaps = |it: &Generation| it.candidate.plugin.manifest.swap == SwapMode::Overlap;
        if !(overlaps(next) && self.current.iter().all(overlaps)) {
            let message =
                format!("{subject}: two generations of this backend cannot run side by side");
            let help = "restart the program to apply the change";
            return Err(Error::new(Code::RESTART_REQUIRED, message, help));
        }
        next.load(&subject, self.settings(), limit)?;
        next.initialize(limit)?;
        let in_use = self.bay.all_devices().into_iter().filter(|device| device.is_in_use());
        let in_use = in_use.map(|device| device.facts().stable_id.clone()).collect();
        let listing = next.step(Step::Start, "", |next| next.start_and_check(in_use, limit))?;
        let swapped;
        (swapped, *pause) =
            self.bay.swap(next.instance(), listing, limit, &self.drain_limit(limit));
        swapped.map_err(|error| error.about(subject))
    }

    fn note_failure(&mut self, failed: &Generation, error: &Error, pause: Duration) {
        let Generation { candidate, is_stale, .. } = failed;
        if *error.code() == Code::CANCELLED {
            self.failures.remove(candidate);
            return;
        }
        let wait = self.settings().retry_seconds.get();
        let earlier = self.failures.add(candidate, error, Instant::now(), wait);
        if *is_stale && earlier.is_none() {
            return;
        }
        self.standing.error = Some(error.clone());
        self.publish();
        let error = error.clone();
        if self.current.is_some() {
            self.shared.board.row(&self.id, |row| row.status.failed_swaps += 1);
            let path = candidate.plugin.path().map(Into::into);
            failed.emit(EventKind::SwapFailed { path, error, pause });
        } else if earlier.is_none_or(|earlier| earlier.code() != error.code()) {
            failed.emit(EventKind::Error { error });
        }
    }

    /// Warns when a library that is already in the process has changed on disk.
    fn note_siblings(&mut self, candidate: &Candidate) {
        for sibling in candidate.plugin.siblings() {
            let earlier = self.siblings.insert(sibling.name.clone(), sibling.clone());
            if earlier.is_some_and(|earlier| earlier.stamp != sibling.stamp) {
                let path = sibling.path.display();
                let message =
                    format!("{path} has changed, but the process keeps the one that it loaded");
                let error =
                    Error::new(Code::RESTART_REQUIRED, message, "restart the program to use it");
                self.emit(EventKind::Warning { error });
            }
        }
    }

    /// Emits an event about the current generation.
    fn emit(&self, kind: EventKind) {
        if let Some(current) = &self.current {
            current.emit(kind);
        }
    }
}
