//! Gives a candidate a new generation, and tells what came of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hotbay_plugin_api::SwapMode;

use super::Keeper;
use crate::backend::ListedDevice;
use crate::bay::{Held, WAIT_FOR_TRIM};
use crate::catalog::Candidate;
use crate::error::{Code, Error, Result};
use crate::observe::{EventKind, Swap};
use crate::state::Step;
use crate::supervisor::failures::Circumstances;
use crate::supervisor::generation::Generation;
use crate::supervisor::plan::Plan;
use crate::supervisor::retirement::Retirement;
use crate::time_limit::TimeLimit;

fn can_overlap(old: &Generation, next: &Generation) -> bool {
    [old, next].iter().all(|it| it.candidate.plugin.manifest.swap == SwapMode::Overlap)
}

impl Keeper {
    /// Gives `candidate` a new generation, in place of the current one if there is one.
    pub(super) fn replace(
        &mut self,
        candidate: &Arc<Candidate>,
        limit: &TimeLimit,
        plan: &Plan,
    ) -> Result<Swap> {
        let (mut next, mut pause) = (self.new_generation(candidate, plan), Duration::ZERO);
        let is_accused = self.suspicion.accusation.is_some();
        // At a start, a build is watched if there is a file to fall back on. An op plugin can also fall
        // back on another provider, or on the program.
        let mut lesser = plan.candidates.iter().skip(plan.considered);
        if self.current.is_none()
            && (next.is_op_plugin() || lesser.any(|it| it.plugin.path().is_some()))
        {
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
                self.note_failure(&next, &error, pause, plan, !is_accused || is_convicted);
                match &self.current {
                    // The serving generation may be waiting to have the device back.
                    Some(current) if !can_overlap(current, &next) && current.is_isolated() => {
                        Retirement::end_now(next, "it was refused", step_limit);
                        current.instance().resume();
                    }
                    _ => self.retirement.add(next, "it was refused", step_limit),
                }
                return Err(error);
            }
        };
        self.failures.remove(candidate);
        let old = self.current.replace(next.shown());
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
        if swap.bytes_detached > 0 {
            let message = format!(
                "it cannot use the program's own memory, so {} bytes of that were copied",
                swap.bytes_detached
            );
            let help =
                "use a build that has `hotbay.import/1`; an isolated one can use only mapped files";
            current
                .emit(EventKind::Warning { error: Error::new(Code::UNSUPPORTED, message, help) });
        }
        if let Some(error) = current.last_resort_warning() {
            current.emit(EventKind::Warning { error });
        }
    }

    /// Starts and checks `next`, and then has it take over. That happens beside the serving
    /// generation, unless the two cannot overlap. An isolated one is then stopped while calls wait.
    fn swap(
        &mut self,
        next: &mut Generation,
        limit: &TimeLimit,
        pause: &mut Duration,
    ) -> Result<Swap> {
        let subject = next.candidate.plugin.subject();
        if self.is_op_plugin() != next.is_op_plugin() {
            let message =
                format!("{subject}: a backend and an op plugin cannot replace each other");
            return Err(Error::new(Code::RESTART_REQUIRED, message, "give it an id of its own"));
        }
        let in_the_way = self.current.as_ref().filter(|current| !can_overlap(current, next));
        let in_the_way = in_the_way.map(|current| current.instance().clone());
        if in_the_way.as_ref().is_some_and(|instance| !instance.is_isolated()) {
            self.convict_untried();
            let message =
                format!("{subject}: two generations of this backend cannot run side by side");
            let help = "restart the program to apply the change. A backend that starts with \
                        `isolation` set to \"process\" needs no restart";
            return Err(Error::new(Code::RESTART_REQUIRED, message, help));
        }
        // The trial needs room, and then the new generation does. The pools refill in between.
        self.make_room(limit);
        let loaded = next.load(&subject, self.settings(), limit);
        if loaded.as_ref().is_err_and(|error| *error.code() == Code::RESTART_REQUIRED) {
            self.convict_untried();
        }
        loaded?;
        if next.is_op_plugin() {
            return self.swap_ops(next, limit);
        }
        self.make_room(limit);
        let drain = self.drain_limit(limit);
        let held = in_the_way.as_ref().map(|_| self.bay.hold(&drain, pause)).transpose();
        let held = held.map_err(|error| error.about(&subject))?;
        let paused = in_the_way.map_or(Ok(()), |instance| instance.pause());
        let started = paused.and_then(|()| self.start_next(next, limit));
        let started = started.and_then(|listing| {
            Ok((listing, self.enlist(next, limit).map_err(|it| it.about(&subject))?))
        });
        *pause = held.as_ref().map(Held::pause).unwrap_or_default();
        let (listing, provider) = started?;
        let swapped;
        (swapped, *pause) = self.bay.swap(next.instance(), listing, held, limit, &drain);
        if swapped.is_ok() {
            self.serve(provider);
        } else {
            self.shared.ops.withdraw(&self.id, false);
            next.instance().withdraw();
        }
        swapped.map_err(|error| error.about(subject))
    }

    /// An op plugin has no residents, so its swap closes no gate. Calls in progress end on the old
    /// generation, which stops when the last of its plans has gone.
    fn swap_ops(&mut self, next: &mut Generation, limit: &TimeLimit) -> Result<Swap> {
        let listing = self.start_next(next, limit)?;
        let provider = self
            .enlist(next, limit)
            .map_err(|error| error.about(next.candidate.plugin.subject()))?;
        next.instance().begin_serving();
        self.bay.dock(next.instance().clone(), listing);
        self.serve(provider);
        Ok(Swap::default())
    }

    /// Returns the devices on which `next` is fit to take over.
    fn start_next(
        &mut self,
        next: &mut Generation,
        limit: &TimeLimit,
    ) -> Result<Vec<ListedDevice>> {
        next.initialize(limit)?;
        let in_use = self.bay.all_devices().into_iter().filter(|device| device.is_in_use());
        let in_use = in_use.map(|device| device.facts().stable_id.clone()).collect();
        let listing = next.step(Step::Start, "", |next| next.start_and_check(in_use, limit))?;
        self.try_accusation(next, &listing, limit)?;
        next.check_support(&listing, limit).map(|()| listing)
    }

    /// Has the serving generation give back the freed memory that it keeps. A generation that is
    /// broken, or whose device is busy for long, must not hold up the swap that may cure it.
    fn make_room(&self, limit: &TimeLimit) {
        let (bay, length) = (self.bay.clone(), limit.length.min(WAIT_FOR_TRIM));
        let _ = TimeLimit { length, ..limit.clone() }.run("freeing", move |_| bay.trim_pools(None));
    }

    /// Records a failure. It is told of in the status and in an event only if `is_told`.
    fn note_failure(
        &mut self,
        failed: &Generation,
        error: &Error,
        pause: Duration,
        plan: &Plan,
        is_told: bool,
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
}
