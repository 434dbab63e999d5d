//! Starting and stopping the generation that the bay holds, by itself or on request.

use std::sync::Arc;

use super::Keeper;
use crate::backend::Instance;
use crate::budget::{Budget, Cancel};
use crate::compute::{Leftovers, Moved, Serving};
use crate::error::{Code, Error, Result};
use crate::observe::EventKind;
use crate::state::{State, Step};
use crate::supervisor::generation::Generation;

const ASKED: &str = "the program asked";

impl Keeper {
    /// Starts the first generation in an empty bay, so nothing is moved.
    pub(super) fn bring_up(&mut self, next: &mut Generation) -> Result<Option<Moved>> {
        let budget = self.budget();
        next.load(&next.candidate.plugin.subject(), &self.settings(), &budget)?;
        next.initialize(&budget)?;
        self.start(next, "").map(|()| None)
    }

    fn start(&mut self, generation: &mut Generation, reason: &str) -> Result<()> {
        let (budget, is_first) = (self.budget(), generation.state == State::Initialized);
        generation.step(Step::Start, reason, |generation| {
            let serving = if is_first {
                self.bay
                    .dock(generation.instance(), generation.start_and_check(Vec::new(), &budget)?)
            } else {
                let serving = self.bay.unpark().expect("a stopped generation is parked");
                self.alone_with(serving, "starting", &budget, Instance::start)?
            };
            self.bay.open(serving);
            self.error = None;
            self.begin_checks();
            self.publish_with(Some(generation), true);
            Ok(())
        })?;
        self.announce_health(generation);
        Ok(())
    }

    /// Runs a lifecycle call on a generation that the bay has handed out. If that fails, the bay
    /// gets the generation back stopped, unless the call is still running.
    fn alone_with(
        &self,
        serving: Arc<Serving>,
        what: &str,
        budget: &Budget,
        call: fn(&Instance, &Cancel) -> Result<()>,
    ) -> Result<Arc<Serving>> {
        let instance = serving.instance.clone();
        let outcome = serving
            .quiet(budget)
            .and_then(|()| budget.run(what, move |flag| Ok(call(&instance, flag))));
        match outcome {
            Ok(Ok(())) => Ok(serving),
            Ok(Err(error)) => {
                self.bay.park(serving);
                Err(error)
            }
            Err(abandoned) => {
                if self.bay.objects() > 0 {
                    // They can no longer be destroyed, and a view may still point into them.
                    std::mem::forget(serving);
                }
                self.bay.vacate();
                Err(abandoned)
            }
        }
    }

    /// If queued work does not end in time, the generation goes on running.
    fn stop(&mut self, generation: &mut Generation, reason: &str, budget: &Budget) -> Result<()> {
        generation.state.begin(Step::Stop)?;
        self.last_metrics(generation, budget);
        let serving = self
            .bay
            .shut(&Budget { limit: self.settings().drain_seconds.get(), ..budget.clone() })?;
        self.publish_with(Some(generation), false);
        let stopped = generation.step(Step::Stop, reason, |_| {
            self.alone_with(serving, "stopping", budget, Instance::stop)
                .map(|serving| self.bay.park(serving))
        });
        self.end_checks(generation);
        stopped
    }

    /// Stops a generation that the bay does not hold, first destroying the handles it has left.
    pub(super) fn retire(
        &self,
        generation: &mut Generation,
        reason: &str,
        left: Option<(Arc<Serving>, Leftovers)>,
    ) {
        let budget = Budget::new(self.settings().timeout_seconds.get());
        let stopped = generation.step(Step::Stop, reason, |generation| {
            let (serving, leftovers) = left.unzip();
            if let Some(Err(stuck)) = serving.map(|serving| serving.quiet(&budget)) {
                // The call that has not returned may be using one of them.
                std::mem::forget(leftovers);
                return Err(stuck);
            }
            let instance = generation.instance();
            budget.run("stopping", move |flag| {
                drop(leftovers);
                instance.stop(flag)
            })
        });
        stopped.unwrap_or_else(|error| generation.emit(EventKind::Error { error }));
    }

    fn unload(&mut self, generation: Generation, reason: &str) {
        let limit = self.settings().timeout_seconds.get();
        if let Some(serving) = self.bay.unpark() {
            // If this runs out, unloading finds the call and leaves the code mapped.
            let _ = serving.quiet(&Budget::new(limit));
        }
        self.bay.vacate();
        generation.unload(reason, limit);
        self.idle_state = State::Unloaded;
    }

    /// Stops the current generation, and unloads it unless the program still holds something on
    /// it. Then the last handle's drop does.
    pub(super) fn wind_up(&mut self, reason: &str) {
        let Some(mut current) = self.current.take() else { return };
        let budget = Budget::new(self.settings().timeout_seconds.get());
        let was_running = current.state == State::Running;
        if was_running && let Err(error) = self.stop(&mut current, reason, &budget) {
            current.emit(EventKind::Error { error });
        }
        if current.state == State::Running || self.bay.objects() > 0 {
            self.current = Some(current);
        } else {
            self.unload(current, if was_running { "" } else { reason });
        }
        self.publish();
    }

    pub(super) fn take_step(&mut self, step: Step) -> Result<State> {
        let at_rest = if self.generations == 0 { State::Discovered } else { State::Unloaded };
        self.current.as_ref().map_or(at_rest, |current| current.state).begin(step)?;
        let mut generation = match self.current.take() {
            Some(generation) => generation,
            None => self.new_generation(&self.best()?),
        };
        let budget = self.budget();
        let outcome = match step {
            Step::Load => generation.load(ASKED, &self.settings(), &budget),
            Step::Initialize => generation.initialize(&budget),
            Step::Start => self.start(&mut generation, ASKED),
            Step::Stop => self.stop(&mut generation, ASKED, &budget),
            Step::Unload => self.wait_for_handles(&budget),
        };
        self.is_held = generation.state != State::Running;
        if let (Err(error), State::Failed) = (&outcome, generation.state) {
            self.error = Some(error.clone());
            generation.emit(EventKind::Error { error: error.clone() });
        }
        if step == Step::Unload && outcome.is_ok() {
            self.unload(generation, ASKED);
        } else {
            self.current = Some(generation);
        }
        self.publish();
        if !self.is_held {
            // The files or the config may have changed meanwhile.
            let _ = self.reconcile(false);
        }
        outcome.map(|()| step.ends_in(true))
    }

    fn wait_for_handles(&self, budget: &Budget) -> Result<()> {
        budget.poll("unloading", || self.bay.objects() == 0).map_err(|error| {
            if *error.code() != Code::TIMEOUT {
                return error;
            }
            let message =
                format!("the program still holds {} handles on {}", self.bay.objects(), self.id);
            Error::new(
                Code::TIMEOUT,
                message,
                "drop its buffers, streams, events and kernels, and ask again",
            )
        })
    }
}
