//! One loaded build with one config, and the work of each step on it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::shared::{Message, Shared};
use crate::backend::{CallGuard, Ending, Image, Instance, ListedDevice, Probe, Staged};
use crate::catalog::{Candidate, Origin};
use crate::compute::check_known_answers;
use crate::config::Settings;
use crate::error::{Code, Error, Result};
use crate::observe::{EventKind, Source};
use crate::state::{State, Step};
use crate::time_limit::TimeLimit;

const STILL_CALLED: &str = "a call into it has not returned";

pub(super) struct Generation {
    shared: Arc<Shared>,
    pub(super) source: Source,
    pub(super) candidate: Arc<Candidate>,
    pub(super) state: State,
    /// The board shows its state as the plugin's, because no other generation serves.
    is_shown: bool,
    instance: Option<Arc<Instance>>,
    staged: Option<Arc<Staged>>,
    /// Its trial has checked the known answers on every device.
    passed_trial: bool,
    /// Its file was replaced between the scan and the copy. The next scan will tell by what.
    pub(super) is_stale: bool,
}

fn no_trial() -> Error {
    let message =
        "files are loaded with no trial in a child process, so a bad one can crash this program";
    let help = "call `hotbay::probe_hook()` first in `main`, or set `Builder::probe_command`";
    Error::new(Code::UNSUPPORTED, message, help)
}

/// The devices that have all that the config requires.
pub(super) fn usable_devices(
    instance: &Instance,
    candidate: &Candidate,
) -> Result<Vec<ListedDevice>> {
    let mut refusal =
        Error::new(Code::NO_DEVICE, "it found no device", "check the hardware and its driver");
    let mut listed = instance.devices()?;
    listed.retain(|device| {
        candidate
            .check_requirements(&device.facts.capabilities)
            .map_err(|error| refusal = error)
            .is_ok()
    });
    if listed.is_empty() { Err(refusal) } else { Ok(listed) }
}

impl Generation {
    pub(super) fn new(
        shared: &Arc<Shared>,
        candidate: &Arc<Candidate>,
        number: u64,
        is_shown: bool,
    ) -> Self {
        let manifest = &candidate.plugin.manifest;
        Self {
            shared: shared.clone(),
            source: Source {
                plugin: manifest.id.clone(),
                version: manifest.version.clone(),
                generation: number,
            },
            candidate: candidate.clone(),
            state: State::Discovered,
            is_shown,
            instance: None,
            staged: None,
            passed_trial: false,
            is_stale: false,
        }
    }

    pub(super) fn emit(&self, kind: EventKind) {
        self.shared.bus.emit(Some(&self.source), kind);
    }

    pub(super) fn shown(self) -> Self {
        Self { is_shown: true, ..self }
    }

    pub(super) fn hidden(self) -> Self {
        Self { is_shown: false, ..self }
    }

    /// Puts the backend's own figures on the board.
    pub(super) fn show_metrics(&self, metrics: BTreeMap<String, f64>) {
        self.shared.board.row(&self.source.plugin, |row| row.backend_metrics = metrics);
    }

    pub(super) fn emit_metrics(&self) {
        let metrics = self.shared.board.row(&self.source.plugin, |row| row.status().metrics);
        self.emit(EventKind::Metrics { metrics });
    }

    fn enter(&mut self, to: State, reason: &str) {
        let from = std::mem::replace(&mut self.state, to);
        if self.is_shown {
            self.shared.board.row(&self.source.plugin, |row| {
                (row.status.state, row.status.generation) = (to, self.source.generation);
                row.fates.retain(|(other, ..)| !Arc::ptr_eq(other, &self.candidate));
                row.fates.insert(0, (self.candidate.clone(), to, None));
            });
        }
        self.emit(EventKind::State { from, to, reason: reason.to_owned() });
    }

    /// Takes one step of the table, with its two events.
    pub(super) fn step<T>(
        &mut self,
        step: Step,
        reason: &str,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.enter(self.state.begin(step)?, reason);
        let outcome = work(self).map_err(|error| error.about(self.candidate.plugin.subject()));
        self.enter(
            step.ends_in(outcome.is_ok()),
            outcome.as_ref().err().map_or("", Error::message),
        );
        outcome
    }

    pub(super) fn instance(&self) -> &Arc<Instance> {
        self.instance.as_ref().expect("the table allows this step only once it is loaded")
    }

    pub(super) fn guard(&self) -> CallGuard {
        self.instance().guard()
    }

    pub(super) fn private_copy(&self) -> Option<&Path> {
        self.staged.as_ref().map(|staged| staged.path())
    }

    /// Whether no call outside a stream is in progress.
    pub(super) fn is_quiet(&self) -> bool {
        self.instance.as_ref().is_none_or(|instance| instance.is_quiet())
    }

    pub(super) fn check_quiet(&self) -> Result<()> {
        let help = "tell the backend's author that it hangs";
        if self.is_quiet() { Ok(()) } else { Err(Error::new(Code::TIMEOUT, STILL_CALLED, help)) }
    }

    /// Gives the calls in progress up to `limit` to return.
    pub(super) fn wait_until_quiet(&self, limit: Duration) {
        if let Some(instance) = &self.instance {
            let _ = instance.wait_until_quiet(&TimeLimit::new(limit));
        }
    }

    pub(super) fn load(
        &mut self,
        reason: &str,
        settings: &Settings,
        limit: &TimeLimit,
    ) -> Result<()> {
        self.step(Step::Load, reason, |this| {
            let (shared, plugin) = (&this.shared, this.candidate.plugin.clone());
            if plugin.path().is_some() {
                let Some(staged) = shared.staging.stage(&plugin, settings)? else {
                    shared.send(Message::Stale);
                    this.is_stale = true;
                    let message = "it changed while it was being copied";
                    return Err(Error::new(Code::UNREADABLE, message, "let the copy finish"));
                };
                if let Some(command) = &shared.options.probe {
                    this.passed_trial =
                        command.probe(&staged, &this.candidate, settings, limit)? == Probe::Passed;
                } else {
                    shared
                        .untried
                        .call_once(|| this.emit(EventKind::Warning { error: no_trial() }));
                }
                this.staged = Some(Arc::new(staged));
            }
            let staged = this.staged.clone();
            let instance = limit.run("loading", move |_| {
                let id = &plugin.manifest.id;
                Instance::create(match (&plugin.origin, staged) {
                    (Origin::BuiltIn(query), _) => Image::built_in(id, *query)?,
                    (_, staged) => Image::staged(
                        id,
                        staged.expect("a file was staged above"),
                        plugin.siblings(),
                    )?,
                })
            })?;
            this.instance = Some(Arc::new(instance));
            Ok(())
        })
    }

    pub(super) fn initialize(&mut self, limit: &TimeLimit) -> Result<()> {
        self.step(Step::Initialize, "", |this| {
            let (instance, candidate) = (this.guard(), this.candidate.clone());
            let warnings = limit.run("initializing", move |watch| {
                instance.initialize(&candidate.config, watch.flag())
            })?;
            for error in warnings {
                this.emit(EventKind::Warning { error });
            }
            Ok(())
        })
    }

    /// The work of the first start. Returns the devices that are fit to serve.
    ///
    /// Checking a GPU makes a context, so a device that the trial has checked is checked again
    /// only if its stable id is among those `in_use`.
    pub(super) fn start_and_check(
        &self,
        in_use: Vec<String>,
        limit: &TimeLimit,
    ) -> Result<Vec<ListedDevice>> {
        let (instance, candidate, passed_trial) =
            (self.guard(), self.candidate.clone(), self.passed_trial);
        let (fit, mut sick, metrics) = limit.run("starting", move |watch| {
            instance.start(watch.flag())?;
            let (mut fit, mut sick) = (Vec::new(), Vec::new());
            for device in usable_devices(&instance, &candidate)? {
                let is_needed = in_use.contains(&device.facts.stable_id);
                let checked = (is_needed || !passed_trial).then(|| {
                    check_known_answers(
                        &candidate.plugin.manifest.id,
                        instance.instance(),
                        device.clone(),
                    )
                });
                match checked {
                    Some(Err(error)) if is_needed || *error.code() == Code::WRONG_ANSWER => {
                        return Err(error);
                    }
                    Some(Err(error)) => {
                        sick.push(error.about(format_args!("device {}", device.facts.ordinal)))
                    }
                    _ => fit.push(device),
                }
            }
            Ok((fit, sick, instance.metrics()))
        })?;
        if fit.is_empty() {
            return Err(sick.remove(0));
        }
        for error in sick {
            self.emit(EventKind::Warning { error });
        }
        if let (true, Ok(metrics)) = (self.is_shown, metrics) {
            self.show_metrics(metrics);
        }
        Ok(fit)
    }

    /// Destroys and unmaps it. Nothing that a program holds may live on it. If a call is still in
    /// progress, the code is retained until that call returns.
    pub(super) fn unload(mut self, reason: &str, limit: Duration) {
        let _ = self.step(Step::Unload, reason, |this| {
            this.staged = None;
            let Some(instance) = this.instance.take() else { return Ok(()) };
            let retained = |reason: String| Ending { error: None, retained: Some(reason) };
            let ending =
                match TimeLimit::new(limit).run("unloading", move |_| Ok(instance.unload())) {
                    Ok(Some(ending)) => ending,
                    Ok(None) => retained(STILL_CALLED.to_owned()),
                    Err(error) => retained(error.to_string()),
                };
            if let Some(error) = ending.error {
                this.emit(EventKind::Error { error });
            }
            if let Some(reason) = ending.retained {
                this.shared.board.row(&this.source.plugin, |row| row.status.retained += 1);
                this.emit(EventKind::Retained { reason });
            }
            Ok(())
        });
    }
}
