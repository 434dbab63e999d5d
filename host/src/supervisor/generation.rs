//! One loaded build with one config, and the work of each step on it.

use std::sync::Arc;
use std::time::Duration;

use hotbay_plugin_api::ErrorKind;

use super::{Message, Shared};
use crate::backend::{Image, Instance, ListedDevice, Probe, Staged};
use crate::budget::Budget;
use crate::catalog::{Candidate, Origin};
use crate::compute::check_known_answers;
use crate::config::Settings;
use crate::error::{Code, Error, Result};
use crate::observe::{EventKind, Source};
use crate::state::{State, Step};

/// How long unloading waits for a call that was given up on.
const LAST_CALL: Duration = Duration::from_millis(200);

pub(super) struct Generation {
    shared: Arc<Shared>,
    pub(super) source: Source,
    pub(super) candidate: Arc<Candidate>,
    pub(super) state: State,
    /// Its state is the plugin's on the board: no other generation serves.
    pub(super) is_shown: bool,
    instance: Option<Arc<Instance>>,
    pub(super) staged: Option<Arc<Staged>>,
    /// A child process has checked the known answers on every device.
    probed: bool,
    /// Its file was replaced between the scan and the copy. The next scan will tell by what.
    pub(super) is_stale: bool,
}

fn no_probe() -> Error {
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
            probed: false,
            is_stale: false,
        }
    }

    pub(super) fn emit(&self, kind: EventKind) {
        self.shared.bus.emit(Some(&self.source), kind);
    }

    fn enter(&mut self, to: State, reason: &str) {
        let from = std::mem::replace(&mut self.state, to);
        if self.is_shown {
            self.shared.board.post(&self.source.plugin, |post| {
                (post.status.state, post.status.generation) = (to, self.source.generation);
                post.fates.retain(|(other, ..)| !Arc::ptr_eq(other, &self.candidate));
                post.fates.insert(0, (self.candidate.clone(), to, None));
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

    pub(super) fn instance(&self) -> Arc<Instance> {
        self.instance.clone().expect("the table allows this step only once it is loaded")
    }

    pub(super) fn load(
        &mut self,
        reason: &str,
        settings: &Settings,
        budget: &Budget,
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
                    this.probed =
                        command.probe(&staged, &this.candidate, settings, budget)? == Probe::Passed;
                } else {
                    shared
                        .untried
                        .call_once(|| this.emit(EventKind::Warning { error: no_probe() }));
                }
                this.staged = Some(Arc::new(staged));
            }
            let staged = this.staged.clone();
            let instance = budget.run("loading", move |_| {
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

    pub(super) fn initialize(&mut self, budget: &Budget) -> Result<()> {
        self.step(Step::Initialize, "", |this| {
            let (instance, candidate) = (this.instance(), this.candidate.clone());
            let warnings = budget
                .run("initializing", move |flag| instance.initialize(&candidate.config, flag))?;
            warnings.into_iter().for_each(|error| this.emit(EventKind::Warning { error }));
            Ok(())
        })
    }

    /// The work of the first start. Returns the devices that are fit to serve.
    ///
    /// Checking a GPU makes a context, so a device that the probe has checked is checked again
    /// only if its stable id is among those `in_use`.
    pub(super) fn start_and_check(
        &self,
        in_use: Vec<String>,
        budget: &Budget,
    ) -> Result<Vec<ListedDevice>> {
        let (instance, candidate, probed) = (self.instance(), self.candidate.clone(), self.probed);
        let (fit, mut sick, metrics) = budget.run("starting", move |flag| {
            instance.start(flag)?;
            let (mut fit, mut sick) = (Vec::new(), Vec::new());
            for device in usable_devices(&instance, &candidate)? {
                let is_needed = in_use.contains(&device.facts.stable_id);
                let checked = (is_needed || !probed).then(|| {
                    check_known_answers(&candidate.plugin.manifest.id, &instance, device.clone())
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
        sick.into_iter().for_each(|error| self.emit(EventKind::Warning { error }));
        if let (true, Ok(metrics)) = (self.is_shown, metrics) {
            self.shared.board.post(&self.source.plugin, |post| post.backend_metrics = metrics);
        }
        Ok(fit)
    }

    /// Destroys and unmaps it. Nothing that a program holds may live on it.
    pub(super) fn unload(mut self, reason: &str, limit: Duration) {
        let _ = self.step(Step::Unload, reason, |this| {
            this.staged = None;
            let Some(instance) = this.instance.take() else { return Ok(()) };
            let _ = Budget::new(LAST_CALL).poll("", || Arc::strong_count(&instance) == 1);
            let ending = match Arc::try_unwrap(instance) {
                Ok(instance) => Budget::new(limit).run("unloading", |_| Ok(instance.unload())),
                Err(_) => Err(Error::new(Code::TIMEOUT, "a call into it has not returned", "")),
            };
            let (retained, failure) = ending.map_or_else(
                |error| (Some(error.to_string()), None),
                |ending| (ending.retained, ending.error),
            );
            if retained.is_some() {
                this.shared.board.post(&this.source.plugin, |post| post.status.retained += 1);
            }
            failure.into_iter().for_each(|error| this.emit(EventKind::Error { error }));
            retained.into_iter().for_each(|reason| this.emit(EventKind::Retained { reason }));
            Ok(())
        });
    }
}

/// Whether trying the same file and config again could end differently.
pub(super) fn is_worth_retrying(error: &Error) -> bool {
    let is_the_files_fault = [Code::PROBE_CRASHED, Code::WRONG_ANSWER].contains(error.code());
    !is_the_files_fault
        && matches!(
            error.kind(),
            ErrorKind::Unavailable | ErrorKind::OutOfMemory | ErrorKind::Fault
        )
}
