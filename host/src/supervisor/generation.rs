//! One loaded build with one config, and the work of each step on it.

mod linkage;
mod named;
mod vetting;
mod workers;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hotbay_plugin_api::OpMemory;

pub(super) use vetting::{LARGEST_SHAPE, Terms};
pub(super) use workers::{Tell, runs_isolated};

use super::grounds::no_ground;
use super::probation::Earlier;
use super::shared::{Message, Shared};
use crate::backend::{
    CallGuard, Conflict, CrashWatch, Ending, Image, Instance, ListedDevice, Staged,
};
use crate::bay::stand_in;
use crate::catalog::{Candidate, Origin};
use crate::config::Settings;
use crate::error::{Code, Error, Result};
use crate::observe::{EventKind, Source};
use crate::state::{State, Step};
use crate::time_limit::TimeLimit;
use crate::trial::Outcome;

const STILL_CALLED: &str = "a call into it has not returned";

pub(super) struct Generation {
    shared: Arc<Shared>,
    tell: Tell,
    pub(super) source: Source,
    pub(super) candidate: Arc<Candidate>,
    pub(super) state: State,
    /// The board shows its state as the plugin's, because no other generation serves.
    is_shown: bool,
    instance: Option<Arc<Instance>>,
    pub(super) staged: Option<Arc<Staged>>,
    crashes: Option<Arc<CrashWatch>>,
    terms: Terms,
    /// What its trial showed.
    pub(super) outcome: Outcome,
    /// What deserves a look for as long as it serves.
    pub(super) warnings: Vec<Error>,
    /// The libraries that it runs on in place of its own.
    pub(super) conflicts: Vec<Conflict>,
    /// Why it would not serve if any other build could.
    pub(super) doubt: Option<Error>,
    /// What its trial failed on, if it serves as a last resort for all that.
    pub(super) flaw: Option<Error>,
    /// What it did in this process that had it quarantined.
    pub(super) conviction: Option<Error>,
    /// The operator has removed its file, so the host never goes back to it.
    pub(super) was_removed: bool,
    /// It gave its trial the known answers, and was refused for the other cases.
    pub(super) failed_on_flaw: bool,
    /// Its file was replaced between the scan and the copy. The next scan will tell by what.
    pub(super) is_stale: bool,
}

/// The devices that have all that the config requires, or an op plugin's stand-in for one.
pub(super) fn usable_devices(
    instance: &Instance,
    candidate: &Candidate,
) -> Result<Vec<ListedDevice>> {
    candidate.plugin.ops.check_table(instance.has_named_ops())?;
    if candidate.plugin.ops.is_op_plugin() {
        return Ok(vec![stand_in()]);
    }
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
        (shared, tell): (&Arc<Shared>, &Tell),
        candidate: &Arc<Candidate>,
        terms: Terms,
        number: u64,
        is_shown: bool,
    ) -> Self {
        let manifest = &candidate.plugin.manifest;
        Self {
            shared: shared.clone(),
            tell: tell.clone(),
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
            crashes: None,
            terms,
            outcome: Outcome::default(),
            warnings: Vec::new(),
            conflicts: Vec::new(),
            doubt: None,
            flaw: None,
            conviction: None,
            was_removed: false,
            failed_on_flaw: false,
            is_stale: false,
        }
    }

    pub(super) fn emit(&self, kind: EventKind) {
        self.shared.bus.emit(Some(&self.source), kind);
    }

    pub(super) fn is_op_plugin(&self) -> bool {
        self.candidate.plugin.ops.is_op_plugin()
    }

    /// Emits a warning, and keeps it for the status.
    pub(super) fn warn(&mut self, error: Error) {
        self.warnings.push(error.clone());
        self.emit(EventKind::Warning { error });
    }

    /// The warning that it serves only because no other build can, if that is so.
    pub(super) fn last_resort_warning(&self) -> Option<Error> {
        let standing = match self.is_op_plugin() {
            true => "it gets only the calls that no other provider takes",
            false => "it serves only because no other build can",
        };
        self.doubt.clone().map(|doubt| doubt.followed_by(standing))
    }

    /// Whether health checks run the cases on it, besides the known answers.
    pub(super) fn takes_cases(&self) -> bool {
        self.doubt.is_none() && !self.candidate.rollout.trial.is_zero()
    }

    /// What it takes to go back to it, if the host ever should.
    pub(super) fn as_earlier(&self) -> Option<Earlier> {
        (self.doubt.is_none() && !self.was_removed).then(|| Earlier {
            candidate: self.candidate.clone(),
            copy: self.staged.clone().map(|staged| staged as _),
            passed: self.outcome.passed.clone(),
        })
    }

    /// Becomes `candidate`, which has its code.
    pub(super) fn become_candidate(&mut self, candidate: &Arc<Candidate>) {
        if let Some(crashes) =
            self.crashes.as_ref().filter(|_| candidate.config != self.candidate.config)
        {
            crashes.follow(candidate);
        }
        (self.candidate, self.was_removed) = (candidate.clone(), false);
    }

    pub(super) fn forget_survived_crash(&self) {
        if let Some(crashes) = &self.crashes {
            crashes.forget_survived();
        }
    }

    /// Has a crash of the process that is this build's doing quarantine it.
    fn remember_crashes(&mut self, settings: &Settings) {
        match CrashWatch::new(&self.candidate, settings) {
            Ok(watch) => self.crashes = watch.map(Arc::new),
            Err(error) => self.warn(error.followed_by("a crash will not be remembered")),
        }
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
        self.staged.as_deref().map(Staged::as_ref)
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
            let (shared, plugin) = (this.shared.clone(), this.candidate.plugin.clone());
            if let memory @ Some(_) = plugin.ops.memory.filter(|&memory| memory != OpMemory::Host) {
                shared.board.wait_for_backends(limit)?;
                this.terms.named.ground = shared.board.ground(memory).ok_or_else(no_ground)?.1;
            }
            if plugin.path().is_some() {
                let Some(staged) = shared.staging.stage(&plugin, settings)? else {
                    shared.send(Message::Stale);
                    this.is_stale = true;
                    let message = "it changed while it was being copied";
                    return Err(Error::new(Code::UNREADABLE, message, "let the copy finish"));
                };
                let staged = Arc::new(staged);
                this.check_libraries(&staged, limit)?;
                this.try_out(&staged, settings, limit)?;
                this.staged = Some(staged);
                if settings.remember_crashes == Some(true) && !this.is_isolated() {
                    this.remember_crashes(settings);
                }
            }
            let (staged, crashes) = (this.staged.clone(), this.crashes.clone());
            let worker_terms = this.worker_terms(settings)?;
            let instance = limit.run("loading", move |watch| {
                if let Some(terms) = worker_terms {
                    return Instance::isolated(terms, watch.flag());
                }
                let id = &plugin.manifest.id;
                if let Origin::BuiltIn(query) = plugin.origin {
                    return Instance::create(Image::built_in(id, query)?);
                }
                let staged = staged.expect("a file was staged above");
                let open = || Image::staged(id, staged.clone());
                Instance::create(match crashes {
                    Some(crashes) => crashes.while_loading(staged.path(), open)?,
                    None => open()?,
                })
            })?;
            this.instance = Some(Arc::new(instance));
            for error in this.review_libraries(limit)? {
                this.emit(EventKind::Warning { error });
            }
            if let Some(error) = this.shared_statics() {
                this.warn(error);
            }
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
                this.warn(error);
            }
            Ok(())
        })
    }

    /// Destroys and unmaps it. Nothing that a program holds may live on it. If a call is still in
    /// progress, the code is retained until that call returns.
    pub(super) fn unload(mut self, reason: &str, limit: Duration) {
        let _ = self.step(Step::Unload, reason, |this| {
            if let Some(staged) = this.staged.take().filter(|_| !this.is_isolated()) {
                this.shared.staging.release(staged);
            }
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
