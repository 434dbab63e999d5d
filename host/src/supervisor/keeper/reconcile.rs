//! Carries out the plan: reconfigures the running generation, or has it replaced.

use std::sync::Arc;
use std::time::Instant;

use super::Keeper;
use crate::bay::Bay;
use crate::catalog::Candidate;
use crate::error::{Code, Error, Result};
use crate::observe::{EventKind, Source, Swap};
use crate::quarantine::Listing;
use crate::state::{IllegalTransition, State, Step};
use crate::supervisor::generation::{runs_isolated, usable_devices};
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
        if let Some(current) = &self.current {
            current.set_limits(self.settings());
        }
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
    pub(super) fn objection(&self, plan: &Plan) -> Option<Error> {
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
    pub(super) fn note_quarantined(&mut self, plan: &Plan, quarantine: &Listing) {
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
        // A new worker loads the libraries anew. This process keeps those that it has.
        let has_other_libraries = !current.candidate.has_libraries_of(candidate);
        if current.is_isolated() != runs_isolated(candidate)
            || current.is_isolated() && has_other_libraries
        {
            return false;
        }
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
        if has_other_libraries {
            self.review_libraries(&limit);
        }
        true
    }

    /// Shows what follows from a change to the libraries beside the current generation's file.
    fn review_libraries(&mut self, limit: &TimeLimit) {
        let Some(current) = &mut self.current else { return };
        let warnings = current.review_libraries(limit).unwrap_or_else(|error| vec![error]);
        self.publish();
        for error in warnings {
            self.emit(EventKind::Warning { error });
        }
    }

    /// Emits an event about the current generation.
    pub(super) fn emit(&self, kind: EventKind) {
        if let Some(current) = &self.current {
            current.emit(kind);
        }
    }
}
