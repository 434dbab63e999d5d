//! A generation that is isolated: how its workers are started, and what is made of their deaths.

use std::sync::Arc;

use hotbay_cpu_backend::Cpu;
use hotbay_plugin_api::{Backend, ErrorKind};

use super::Generation;
use crate::backend::{Limits, Notice, WorkerTerms};
use crate::catalog::Candidate;
use crate::config::{Isolation, Settings};
use crate::error::{Code, Error, Result};
use crate::observe::EventKind;

/// Tells the keeper of a notice about the generation with this number.
pub(in crate::supervisor) type Tell = Arc<dyn Fn(u64, Notice) + Send + Sync>;

/// Whether a candidate's generations run in workers. Of the backends that are compiled into a
/// program, a worker is sure to have only the CPU's.
pub(in crate::supervisor) fn runs_isolated(candidate: &Candidate) -> bool {
    let plugin = &candidate.plugin;
    candidate.rollout.isolation == Isolation::Process
        && (plugin.path().is_some() || plugin.is_built_from(Cpu::MANIFEST))
}

impl Generation {
    pub(in crate::supervisor) fn is_isolated(&self) -> bool {
        runs_isolated(&self.candidate)
    }

    fn limits(&self, settings: &Settings) -> Limits {
        Limits {
            step: settings.timeout_seconds.get(),
            work: settings.rollout(&self.source.plugin).work_timeout,
            retry: settings.retry_seconds.get(),
        }
    }

    /// Has its workers follow the limits in `settings`.
    pub(in crate::supervisor) fn set_limits(&self, settings: &Settings) {
        if let Some(instance) = &self.instance {
            instance.set_limits(self.limits(settings));
        }
    }

    /// What its workers are started with, if it is to have any. Its file must have been staged.
    pub(super) fn worker_terms(&mut self, settings: &Settings) -> Result<Option<WorkerTerms>> {
        if !self.is_isolated() {
            if self.candidate.rollout.isolation == Isolation::Process {
                let message = "it is compiled into the program, and so it is not isolated";
                self.warn(Error::new(Code::UNSUPPORTED, message, "build it as a plugin file"));
            }
            return Ok(None);
        }
        let probe = self.shared.options.probe.clone().ok_or_else(|| {
            let message = "`isolation` is set, and the program has no way to start a worker";
            let help =
                "call `hotbay::probe_hook()` first in `main`, or set `Builder::probe_command`";
            Error::new(Code::UNAVAILABLE, message, help).of_kind(ErrorKind::Invalid)
        })?;
        // The events are emitted at once, since the keeper may be busy with a trial.
        let (shared, source, tell) =
            (Arc::downgrade(&self.shared), self.source.clone(), self.tell.clone());
        let notify = move |notice: Notice| {
            let Some(shared) = shared.upgrade() else { return };
            let kind = match notice.clone() {
                Notice::Crashed(error) => {
                    shared.board.count_crash(&source.plugin);
                    EventKind::Crashed { error }
                }
                Notice::RestartFailed(error) => {
                    EventKind::Error { error: error.about("no new worker could be started") }
                }
                Notice::Recovered { took, buffers_kept, buffers_lost } => {
                    EventKind::Recovered { took, buffers_kept, buffers_lost }
                }
            };
            shared.bus.emit(Some(&source), kind);
            tell(source.generation, notice);
        };
        Ok(Some(WorkerTerms {
            probe,
            id: self.source.plugin.clone(),
            staged: self.staged.clone(),
            limits: self.limits(settings),
            notify: Box::new(notify),
        }))
    }
}
