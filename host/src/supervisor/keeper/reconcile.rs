//! Carries out the plan: reconfigures the running generation, or replaces it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hotbay_plugin_api::SwapMode;

use super::Keeper;
use crate::bay::Bay;
use crate::catalog::Candidate;
use crate::error::{Code, Error, Result};
use crate::observe::{EventKind, Source, Swap};
use crate::quarantine::Listing;
use crate::state::{IllegalTransition, State, Step};
use crate::supervisor::failures::Circumstances;
use crate::supervisor::generation::{Generation, usable_devices};
use crate::supervisor::plan::{Action, Mode, Plan, unwanted};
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
        let outcome = self.reconcile(Mode::Reload, &self.limit(Some(request)));
        match &self.standing.error {
            Some(error) => Err(error.clone()),
            None => outcome?.ok_or_else(|| unwanted(&self.id)),
        }
    }

    /// Plans and acts until something works or nothing is left to try. Returns how a new generation
    /// took over, if one did; or else the first failure, if there was one.
    pub(super) fn reconcile(&mut self, mode: Mode, limit: &TimeLimit) -> Result<Option<Swap>> {
        self.bay.set_stall_limit(Bay::closed_call_limit(self.settings().drain_seconds.get()));
        // With one time for all rounds, no candidate's retry falls due before the last round.
        let now = Instant::now();
        self.note_removals();
        let mut first_failure = None;
        let (plan, outcome) = loop {
            let is_held = self.is_held || self.shared.shutdown.is_raised();
            let (mode, quarantine) =
                (if is_held { Mode::Hold } else { mode }, self.shared.quarantine.listing());
            let plan = self.situation(mode, now, &quarantine).plan();
            if self.suspicion.accusation.is_some() && !matches!(plan.action, Action::Load(_)) {
                self.acquit(first_failure.clone());
                continue;
            }
            self.note_quarantined(&plan, &quarantine);
            self.failures.keep_only(&plan.candidates);
            self.standing.wanted = plan.candidates.first().map(|best| best.plugin.build());
            self.standing.is_unwanted = plan.is_unwanted();
            let outcome = match &plan.action {
                Action::Keep => Ok(None),
                Action::Update(candidate) if self.reconfigure(candidate, &plan) => Ok(None),
                Action::Update(candidate) | Action::Load(candidate) => {
                    self.replace(candidate, limit, &plan).map(Some)
                }
            };
            // Any other failure has been recorded, so the next plan passes that candidate over.
            match outcome {
                Err(error) if *error.code() != Code::CANCELLED => {
                    first_failure.get_or_insert(error);
                }
                outcome => break (plan, outcome),
            }
        };
        // A candidate that comes after one that works is not retried, so it must not fall due.
        self.failures.keep_only(&plan.candidates[..plan.considered]);
        if !self.is_held {
            // Nor is one that was passed over for the quarantine.
            self.failures.forget_due(now);
        }
        if let (Some(error), Some(running), []) =
            (&plan.error, self.running(), &plan.candidates[..])
            && self.standing.error.as_ref() != Some(error)
        {
            running.emit(EventKind::Error { error: error.clone() });
        }
        self.standing.idle_state = plan.idle_state(self.generations > 0);
        // A conviction may have come since the plan was made.
        let quarantine = self.shared.quarantine.listing();
        self.note_quarantined(&plan, &quarantine);
        self.standing.error = self.objection(&plan).or_else(|| outcome.as_ref().err().cloned());
        self.publish();
        match (outcome, first_failure) {
            (Ok(None), Some(failure)) => Err(failure),
            (outcome, _) => outcome,
        }
    }

    /// Why the best file will not be what runs.
    fn objection(&self, plan: &Plan) -> Option<Error> {
        let is_best = |(candidate, _): &&(Arc<Candidate>, Error)| {
            plan.candidates.first().is_some_and(|best| Arc::ptr_eq(best, candidate))
        };
        let quarantined =
            self.standing.quarantined.iter().find(is_best).filter(|_| plan.is_going_back);
        quarantined.map(|(_, reason)| reason).or(plan.error.as_ref()).cloned()
    }

    fn note_removals(&mut self) {
        self.probation.forget_removed(&self.catalog);
        if let Some(current) = &mut self.current {
            let path = current.candidate.plugin.path();
            current.was_removed |= path.is_some_and(|path| self.catalog.at(path).is_none());
        }
    }

    /// Lists the quarantined candidates, and emits an event for each that is new among them.
    fn note_quarantined(&mut self, plan: &Plan, quarantine: &Listing) {
        let with_reason = |it: &Arc<Candidate>| Some((it.clone(), quarantine.reason(it)?));
        let now: Vec<_> = plan.candidates.iter().filter_map(with_reason).collect();
        for (candidate, error) in &now {
            let plugin = &candidate.plugin;
            if !self.standing.quarantined.iter().any(|(known, _)| known.has_code_of(candidate)) {
                let source = Source {
                    plugin: self.id.clone(),
                    version: plugin.manifest.version.clone(),
                    generation: 0,
                };
                let (path, error) = (plugin.path().map(Into::into), error.clone());
                self.shared.bus.emit(Some(&source), EventKind::Rejected { path, error });
            }
        }
        self.standing.quarantined = now;
    }

    /// Has the running generation become `candidate`, which has its code. Returns whether it did.
    fn reconfigure(&mut self, candidate: &Arc<Candidate>, plan: &Plan) -> bool {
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
        current.become_candidate(candidate);
        let doubt = plan.last_resort.clone().or(current.flaw.clone());
        if std::mem::replace(&mut current.doubt, doubt).is_some() != current.doubt.is_some() {
            if let Some(error) = current.last_resort_warning() {
                current.emit(EventKind::Warning { error });
            }
            // The check sets the devices' health to match.
            self.monitor.check_now();
        }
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
    fn replace(
        &mut self,
        candidate: &Arc<Candidate>,
        limit: &TimeLimit,
        plan: &Plan,
    ) -> Result<Swap> {
        let (mut next, mut pause) = (self.new_generation(candidate, plan), Duration::ZERO);
        let is_accused = self.suspicion.accusation.is_some();
        // At a start, a build is watched if there is a file to fall back on.
        let mut lesser = plan.candidates.iter().skip(plan.considered);
        if self.current.is_none() && lesser.any(|it| it.plugin.path().is_some()) {
            self.probation.begin(None);
        }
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
                // Until a conviction, the earlier build was only giving a second opinion.
                let is_convicted = self.current.as_ref().is_some_and(|it| it.conviction.is_some());
                self.note_failure(&next, &error, pause, (plan, !is_accused || is_convicted));
                self.retirement.add(next, "it was refused", step_limit);
                return Err(error);
            }
        };
        self.failures.remove(candidate);
        let old = self.current.replace(next.shown());
        self.note_siblings(candidate);
        if let Some(old) = old {
            self.note_swap(&old, &swap, plan);
            self.retirement.add(old.hidden(), "it was replaced", step_limit);
        }
        Ok(swap)
    }

    /// The current generation has just taken over from `old`.
    fn note_swap(&mut self, old: &Generation, swap: &Swap, plan: &Plan) {
        let quarantine = self.shared.quarantine.listing();
        self.note_quarantined(plan, &quarantine);
        let Some(current) = &self.current else { return };
        if plan.is_going_back {
            self.probation.go_back_to(&current.candidate);
        } else if !old.candidate.has_code_of(&current.candidate) {
            self.probation.begin(old.as_earlier().filter(|_| !plan.is_serving_doubted));
        }
        self.suspicion = Default::default();
        self.monitor.began_serving(current);
        self.standing.error = self.objection(plan);
        self.publish();
        let cause = quarantine.reason(&old.candidate).filter(|_| plan.is_going_back);
        self.shared.board.row(&self.id, |row| {
            row.status.swaps += 1;
            row.status.rollbacks += u64::from(cause.is_some());
        });
        current.emit(EventKind::Swapped(swap.clone()));
        if let (Some(cause), Some(from)) = (cause, old.candidate.plugin.sha256()) {
            let error = old.conviction.clone().unwrap_or(cause);
            current.emit(EventKind::RolledBack {
                sha256: swap.sha256.clone(),
                from_sha256: from.to_owned(),
                error,
            });
        }
        if let Some(error) = current.last_resort_warning() {
            current.emit(EventKind::Warning { error });
        }
    }

    /// Starts and checks `next` beside the serving generation, and then has it take over.
    fn swap(
        &mut self,
        next: &mut Generation,
        limit: &TimeLimit,
        pause: &mut Duration,
    ) -> Result<Swap> {
        let subject = next.candidate.plugin.subject();
        let overlaps = |it: &Generation| it.candidate.plugin.manifest.swap == SwapMode::Overlap;
        if !(overlaps(next) && self.current.iter().all(overlaps)) {
            self.convict_untried();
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
        self.try_accusation(next, &listing, limit)?;
        next.check_support(&listing, limit)?;
        let swapped;
        (swapped, *pause) =
            self.bay.swap(next.instance(), listing, limit, &self.drain_limit(limit));
        swapped.map_err(|error| error.about(subject))
    }

    fn note_failure(
        &mut self,
        failed: &Generation,
        error: &Error,
        pause: Duration,
        (plan, is_told): (&Plan, bool),
    ) {
        let Generation { candidate, is_stale, .. } = failed;
        if *error.code() == Code::CANCELLED {
            self.failures.remove(candidate);
            return;
        }
        let wait = self.settings().retry_seconds.get();
        let circumstances =
            Circumstances { is_flaw: failed.failed_on_flaw, is_needed: plan.is_going_back };
        let earlier = self.failures.add(candidate, error, circumstances, Instant::now(), wait);
        if self.current.is_none() {
            self.probation = Default::default();
        }
        if !is_told || *is_stale && earlier.is_none() {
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
    pub(super) fn emit(&self, kind: EventKind) {
        if let Some(current) = &self.current {
            current.emit(kind);
        }
    }
}
