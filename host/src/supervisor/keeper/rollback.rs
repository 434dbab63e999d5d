//! Decides whether the serving build is to blame for what has gone wrong, and quarantines it if so.
//!
//! A build is first only *accused*. The plan then passes it over, and so loads an earlier build
//! beside it. If that one works where the accused failed, the accused is *convicted*: it is
//! quarantined, and the swap goes on. Otherwise the trouble is the device's, and nothing changes.

use std::time::Instant;

use hotbay_plugin_api::ErrorKind;

use super::Keeper;
use crate::backend::ListedDevice;
use crate::compute::Examinee;
use crate::error::{Code, Error, Result};
use crate::observe::{EventKind, Swap};
use crate::quarantine::Record;
use crate::supervisor::evidence::{Evidence, examine};
use crate::supervisor::generation::{Generation, LARGEST_SHAPE};
use crate::supervisor::plan::{Action, Mode, Situation};
use crate::supervisor::probation::Probation;
use crate::time_limit::{Cancel, TimeLimit};

/// After an accusation has come to nothing, the next waits this many times `retry_seconds`. The wait
/// doubles each time, at most this often.
const FIRST_WAIT: u32 = 8;
const MOST_DOUBLINGS: u32 = 5;

pub(super) struct Accusation {
    pub(super) error: Error,
    /// None if the program has asked for the rollback.
    evidence: Option<Evidence>,
}

/// What is known against the serving generation.
#[derive(Default)]
pub(super) struct Suspicion {
    pub(super) accusation: Option<Accusation>,
    /// A health check has had a wrong answer from it.
    has_been_wrong: bool,
    /// The latest health check failed.
    is_ailing: bool,
    /// How many accusations have come to nothing, and when the next may be made.
    acquittals: u32,
    not_before: Option<Instant>,
}

impl Keeper {
    pub(super) fn probation_end(&self) -> Option<Instant> {
        self.probation.end(self.settings().rollout(&self.id).probation)
    }

    /// Ends a probation that is over. During one, faults bring the next health check forward.
    pub(super) fn tend_probation(&mut self) {
        let Some(end) = self.probation_end() else { return };
        if end <= Instant::now() {
            match &self.current {
                Some(current) if current.doubt.is_some() => self.probation.stop_watching(),
                _ => self.probation = Probation::default(),
            }
            self.publish();
        } else if self.may_accuse() && !self.suspicion.is_ailing && self.faults_of_calls().is_some()
        {
            self.monitor.check_now();
        }
    }

    fn may_accuse(&self) -> bool {
        let is_open = |it: &Generation| it.doubt.is_none() && it.candidate.plugin.path().is_some();
        self.running().is_some_and(is_open)
            && !self.is_held
            && !self.settings().rollout(&self.id).probation.is_zero()
            && self.suspicion.not_before.is_none_or(|time| time <= Instant::now())
    }

    fn faults_of_calls(&self) -> Option<Evidence> {
        self.bay.all_devices().iter().find_map(|device| {
            let (error, device) = (device.unprovoked_faults()?, device.facts().stable_id.clone());
            Some(Evidence::of_calls(device, error))
        })
    }

    fn forget_faults_of_calls(&self) {
        for device in self.bay.all_devices() {
            device.forget_unprovoked_faults();
        }
    }

    /// Weighs a health check, and rolls back if there is cause.
    pub(super) fn weigh(&mut self, evidence: Vec<Evidence>, has_failed: bool) {
        // While checks fail, calls fail for the same reason, and the checks can show whose it is.
        if std::mem::replace(&mut self.suspicion.is_ailing, has_failed) || has_failed {
            self.forget_faults_of_calls();
        }
        let (wrong, faults): (Vec<_>, Vec<_>) =
            evidence.into_iter().partition(Evidence::is_wrong_answer);
        let was_wrong_before = self.suspicion.has_been_wrong;
        self.suspicion.has_been_wrong |= !wrong.is_empty();
        let wrong = wrong.into_iter().find(|it| it.repeats || was_wrong_before);
        let fault = faults.into_iter().find(|it| it.repeats).or_else(|| self.faults_of_calls());
        let cause = wrong.or(fault.filter(|_| self.probation_end().is_some()));
        if let Some(evidence) = cause {
            self.act_on(evidence);
        }
    }

    /// Weighs the death of a worker. During a probation, one that is the build's own doing is enough.
    pub(super) fn weigh_crash(&mut self, error: Error) {
        let devices = self.bay.listed_devices();
        let device = devices.iter().find(|device| device.is_in_use()).or(devices.first());
        if let Some(device) = device.map(|device| device.facts().stable_id.clone())
            && error.kind() == ErrorKind::Fault
            && self.probation_end().is_some()
        {
            self.act_on(Evidence::of_calls(device, error));
        }
    }

    fn act_on(&mut self, evidence: Evidence) {
        if self.may_accuse() {
            let accusation = Accusation { error: evidence.error.clone(), evidence: Some(evidence) };
            if self.has_way_back(&accusation) {
                let _ = self.accuse(accusation, None);
            } else if self.is_op_plugin() {
                self.stand_down(accusation);
            } else {
                self.suspicion.not_before =
                    Some(Instant::now() + self.settings().retry_seconds.get());
            }
            self.forget_faults_of_calls();
        }
    }

    pub(super) fn roll_back(&mut self, request: &Cancel) -> Result<Swap> {
        let error =
            Error::new(Code::QUARANTINED, "the program rolled it back", "use another build");
        let accusation = Accusation { error, evidence: None };
        if self.running().is_some_and(|it| it.doubt.is_some()) {
            // An earlier rollback was held up, and is now tried again at once.
            self.failures.make_due(Instant::now());
        }
        let is_file = self.running().is_some_and(|it| it.candidate.plugin.path().is_some());
        let message = format!("\"{}\" is not running a file that has an earlier build", self.id);
        let none =
            Error::new(Code::UNAVAILABLE, message, "put the earlier build in a plugin directory");
        if !(is_file && self.has_way_back(&accusation)) {
            if !self.is_op_plugin()
                || self.running().is_none()
                || self.shared.ops.is_needed(&self.id)
            {
                return Err(none);
            }
            self.stand_down(accusation);
            return Ok(Swap::default());
        }
        self.accuse(accusation, Some(request))?.ok_or(none)
    }

    /// Quarantines an op plugin that has no earlier build. It stays loaded, but every other provider now
    /// comes before it, as does the program's own fallback.
    fn stand_down(&mut self, accusation: Accusation) {
        self.suspicion.accusation = Some(accusation);
        self.convict();
        self.follow();
        let Some(current) = self.current.as_ref().filter(|_| !self.shared.ops.is_needed(&self.id))
        else {
            return;
        };
        if let (Some(error), Some(from)) =
            (current.conviction.clone(), current.candidate.plugin.sha256())
        {
            self.shared.board.row(&self.id, |row| row.status.rollbacks += 1);
            current.emit(EventKind::RolledBack {
                sha256: None,
                from_sha256: from.to_owned(),
                error,
            });
        }
    }

    fn has_way_back(&self, accusation: &Accusation) -> bool {
        let (quarantine, accusation) = (self.shared.quarantine.listing(), Some(&accusation.error));
        let usual = self.situation(Mode::Follow, Instant::now(), &quarantine);
        let plan = Situation { accusation, ..usual }.plan();
        matches!(plan.action, Action::Load(_)) && plan.last_resort.is_none()
    }

    fn accuse(&mut self, accusation: Accusation, request: Option<&Cancel>) -> Result<Option<Swap>> {
        self.suspicion.accusation = Some(accusation);
        let outcome = self.reconcile(Mode::Follow, &self.limit(request));
        // A cancellation withdraws an accusation that is still open, but undoes no conviction.
        if outcome.as_ref().is_err_and(|error| *error.code() == Code::CANCELLED) {
            self.suspicion.accusation = None;
            self.follow();
        }
        outcome
    }

    /// Settles the accusation, if there is one, now that the earlier build `next` has started.
    pub(super) fn try_accusation(
        &mut self,
        next: &Generation,
        listing: &[ListedDevice],
        limit: &TimeLimit,
    ) -> Result<()> {
        let Some(Accusation { evidence, .. }) = &self.suspicion.accusation else { return Ok(()) };
        // As for named ops, the earlier build has just given the answers of their examples.
        if let Some(evidence) =
            evidence.clone().filter(|it| !it.is_of_named_op && !next.is_op_plugin())
        {
            let (id, instance, case) = (self.id.clone(), next.guard(), evidence.case);
            let device = listing.iter().find(|it| it.facts.stable_id == evidence.device).cloned();
            let device = device.ok_or_else(|| {
                Error::new(
                    Code::NO_DEVICE,
                    "it does not offer the device",
                    "check the device and its driver",
                )
            })?;
            // Calls that faulted are repeated as nearly as can be, by the shapes in use.
            let served =
                self.bay.all_devices().into_iter().filter(|_| !evidence.repeats && case.is_none());
            let served = served.filter(|it| it.facts().stable_id == evidence.device);
            let shapes: Vec<_> = served.flat_map(|it| it.shapes.in_use()).collect();
            let examined = limit.run("checking the earlier build", move |watch| {
                let examinee = Examinee { id: &id, instance: instance.instance(), device: &device };
                examine(examinee, case)?;
                let shapes = shapes.iter().map(|(case, _)| case.shrunk_to(LARGEST_SHAPE));
                examinee.run_cases(shapes, &[], |_| watch.proceed().is_ok())
            });
            examined.map_err(|error| error.about(next.candidate.plugin.subject()))?;
            // An outage may have ended just before the earlier build was checked.
            if evidence.repeats
                && !evidence.is_wrong_answer()
                && !self.still_fails(&evidence, limit)
            {
                let message = "the serving build works again";
                self.acquit(Some(Error::new(Code::UNAVAILABLE, message, "")));
                return Err(Error::new(Code::UNAVAILABLE, message, "nothing needs doing"));
            }
        }
        self.convict();
        Ok(())
    }

    fn still_fails(&self, evidence: &Evidence, limit: &TimeLimit) -> bool {
        // A generation with no worker cannot be asked.
        if self.current.as_ref().is_some_and(|current| current.instance().is_down()) {
            return true;
        }
        let (bay, length, Evidence { device, case, .. }) =
            (self.bay.clone(), limit.length, evidence.clone());
        let fails = limit.run("checking the serving build", move |_| {
            let serving = bay.permit_own_check(length)?;
            let listed =
                serving.serving.listed().into_iter().find(|(it, _)| it.facts().stable_id == device);
            Ok(listed.is_some_and(|(device, handle)| {
                let listed = device.listed(handle);
                let instance = serving.serving.instance();
                examine(Examinee { id: device.plugin(), instance, device: &listed }, case).is_err()
            }))
        });
        fails.unwrap_or(false)
    }

    /// For a backend whose builds cannot run side by side, so that no earlier one can be tried. Only
    /// a fault needs that second opinion. The next start then passes the build over.
    pub(super) fn convict_untried(&mut self) {
        let accused = self.suspicion.accusation.as_ref();
        if accused.is_some_and(|it| it.evidence.as_ref().is_none_or(Evidence::is_wrong_answer)) {
            self.convict();
        }
    }

    fn convict(&mut self) {
        let (Some(Accusation { error, .. }), Some(current)) =
            (self.suspicion.accusation.take(), &mut self.current)
        else {
            return;
        };
        let record = Record::of(&current.candidate, error.message());
        current.conviction = Some(error.about(current.candidate.plugin.subject()));
        if let Err(unsaved) = self.shared.quarantine.add(record, &self.catalog.settings) {
            current.emit(EventKind::Warning { error: unsaved });
        }
    }

    /// Drops the accusation, if there is one. `finding` is what became of the earlier builds.
    pub(super) fn acquit(&mut self, finding: Option<Error>) {
        let Some(Accusation { error, evidence: Some(_) }) = self.suspicion.accusation.take() else {
            return;
        };
        let wait = FIRST_WAIT << self.suspicion.acquittals.min(MOST_DOUBLINGS);
        self.suspicion.not_before =
            Some(Instant::now() + self.settings().retry_seconds.get() * wait);
        self.suspicion.acquittals += 1;
        let finding = finding.map_or_else(String::new, |finding| format!(" ({finding})"));
        let error = error.followed_by(format_args!(
            "it is not rolled back, as no earlier build does better{finding}"
        ));
        self.emit(EventKind::Warning { error });
    }
}
