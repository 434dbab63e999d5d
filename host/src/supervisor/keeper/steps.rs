//! Starts, stops and unloads the generation that the bay holds, by itself or on request.

use std::time::{Duration, Instant};

use super::Keeper;
use crate::backend::Instance;
use crate::error::{Code, Error, Result};
use crate::observe::EventKind;
use crate::state::{State, Step};
use crate::supervisor::generation::Generation;
use crate::supervisor::plan::Mode;
use crate::time_limit::{Cancel, TimeLimit};

const ASKED: &str = "the program asked";
/// How long unloading waits for a step that has failed to return after it was told to give up.
const LAST_CALL: Duration = Duration::from_secs(1);

impl Keeper {
    /// Starts the first generation in an empty bay.
    pub(super) fn bring_up(&mut self, next: &mut Generation, limit: &TimeLimit) -> Result<()> {
        next.load(&next.candidate.plugin.subject(), self.settings(), limit)?;
        next.initialize(limit)?;
        self.start(next, "", limit)
    }

    fn start(
        &mut self,
        generation: &mut Generation,
        reason: &str,
        limit: &TimeLimit,
    ) -> Result<()> {
        let is_first = generation.state == State::Initialized;
        if !is_first {
            self.bay.prepare_restart();
            generation.instance().wait_until_quiet(limit).inspect_err(|_| self.bay.rest())?;
        }
        generation.step(Step::Start, reason, |generation| {
            if is_first {
                let listing = generation.start_and_check(Vec::new(), limit)?;
                let provider = self.enlist(generation, limit)?;
                generation.instance().begin_serving();
                self.bay.dock(generation.instance().clone(), listing);
                self.serve(provider);
            } else {
                self.call_alone(generation, "starting", limit, Instance::start)?;
                self.bay.resume();
                self.offer_again(generation, limit);
            }
            if let Some(error) = generation.last_resort_warning().filter(|_| is_first) {
                generation.emit(EventKind::Warning { error });
            }
            self.standing.error = None;
            self.monitor.began_serving(generation);
            self.publish_with(Some(generation));
            Ok(())
        })?;
        self.monitor.announce(generation);
        Ok(())
    }

    /// Makes a lifecycle call while the bay keeps every other call out. After a failure the bay
    /// rests, unless the call was abandoned and may still be running.
    fn call_alone(
        &self,
        generation: &Generation,
        what: &str,
        limit: &TimeLimit,
        call: fn(&Instance, &Cancel) -> Result<()>,
    ) -> Result<()> {
        // A backend that gives up half way has failed, and its buffers are lost. So while the
        // program has a handle on it, the step cannot be cancelled any more.
        let mut limit = limit.clone();
        if self.bay.is_in_use() {
            limit.ask_on.clear();
        }
        let instance = generation.guard();
        let outcome = limit.run(what, move |watch| call(&instance, watch.flag()));
        if outcome.is_err() && generation.is_quiet() {
            self.bay.rest();
        }
        outcome
    }

    /// If queued work or a call does not end in time, the generation goes on running.
    fn stop(&mut self, generation: &mut Generation, reason: &str, limit: &TimeLimit) -> Result<()> {
        let instance = generation.guard();
        if let Ok(metrics) = limit.run("reading metrics", move |_| instance.metrics()) {
            generation.show_metrics(metrics);
        }
        generation.emit_metrics();
        self.bay.suspend(&self.drain_limit(limit))?;
        self.shared.ops.withdraw(&self.id, true);
        generation.instance().wait_until_quiet(limit).inspect_err(|_| {
            self.bay.resume();
            self.offer_again(generation, &self.limit(None));
        })?;
        self.publish_with(Some(generation));
        let stopped = generation.step(Step::Stop, reason, |generation| {
            self.call_alone(generation, "stopping", limit, Instance::stop).map(|()| self.bay.rest())
        });
        self.monitor.stopped(generation);
        stopped
    }

    /// The bay must have no residents.
    fn unload(&mut self, generation: Generation, reason: &str) {
        let limit = self.settings().timeout_seconds.get();
        self.bay.vacate();
        generation.wait_until_quiet(if generation.state == State::Failed {
            LAST_CALL
        } else {
            limit
        });
        generation.unload(reason, limit);
        self.standing.idle_state = State::Unloaded;
        (self.probation, self.suspicion) = Default::default();
    }

    /// Stops the current generation, and unloads it unless something still lives on it.
    pub(super) fn wind_up(&mut self, reason: &str) {
        let Some(mut current) = self.current.take() else { return };
        let limit = TimeLimit::new(self.settings().timeout_seconds.get());
        let was_running = self.bay.is_running();
        if was_running && let Err(error) = self.stop(&mut current, reason, &limit) {
            current.emit(EventKind::Error { error });
        }
        let bay = self.bay.clone();
        // If this fails, what was dropped counts as still living.
        let _ = limit.run("freeing", move |_| Ok(bay.sweep()));
        if self.bay.is_running() || self.bay.residents() > 0 {
            self.current = Some(current);
        } else {
            self.unload(current, if was_running { "" } else { reason });
        }
        self.publish();
    }

    /// For the host's end. Handles that outlive it fail, and the last of them unloads the backend.
    pub(super) fn shut_down(&mut self) {
        self.wind_up("the host is shutting down");
        self.shared.ops.withdraw(&self.id, true);
        self.retirement.finish();
        (self.current, self.probation) = Default::default();
        self.bay.disown(self.settings().timeout_seconds.get());
    }

    pub(super) fn take_step(&mut self, step: Step, request: &Cancel) -> Result<State> {
        let at_rest = if self.generations == 0 { State::Discovered } else { State::Unloaded };
        self.current.as_ref().map_or(at_rest, |current| current.state).begin(step)?;
        let mut generation = match self.current.take() {
            Some(generation) => generation,
            None => {
                let quarantine = self.shared.quarantine.listing();
                let (best, plan) =
                    self.situation(Mode::Hold, Instant::now(), &quarantine).best()?;
                self.new_generation(&best, &plan)
            }
        };
        // A cancellation is passed on to the plugin, but its answer is waited for and stands.
        let limit = TimeLimit { ask_on: vec![request.clone()], ..self.limit(None) };
        let outcome = match step {
            Step::Load => generation.load(ASKED, self.settings(), &limit),
            Step::Initialize => generation.initialize(&limit),
            Step::Start => self.start(&mut generation, ASKED, &limit),
            Step::Stop => self.stop(&mut generation, ASKED, &limit),
            Step::Unload => self.wait_for_handles(&limit),
        };
        self.is_held = generation.state != State::Running;
        match (step, &outcome) {
            (Step::Unload, Ok(())) => self.unload(generation, ASKED),
            (Step::Load, Err(error)) if *error.code() == Code::CANCELLED => {
                self.unload(generation, "the request was cancelled");
            }
            (_, outcome) => {
                if let (Err(error), State::Failed) = (outcome, generation.state) {
                    self.standing.error = Some(error.clone());
                    generation.emit(EventKind::Error { error: error.clone() });
                }
                self.current = Some(generation);
            }
        }
        self.publish();
        if !self.is_held {
            // The files or the config may have changed meanwhile.
            self.follow();
        }
        outcome.map(|()| step.ends_in(true))
    }

    fn wait_for_handles(&self, limit: &TimeLimit) -> Result<()> {
        limit.poll("unloading", || self.bay.residents() == 0).map_err(|error| {
            if *error.code() != Code::TIMEOUT {
                return error;
            }
            let message =
                format!("the program still holds {} handles on {}", self.bay.residents(), self.id);
            let help = "drop its buffers, streams, events and kernels, and ask again";
            Error::new(Code::TIMEOUT, message, help)
        })
    }
}
