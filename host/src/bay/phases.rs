//! Docks a generation, stops and restarts its traffic, and lets it go.

use std::sync::Arc;
use std::time::Duration;

use super::closing::Closing;
use super::gate::Gated;
use super::register::{Phase, Register};
use super::{Bay, release};
use crate::backend::{Instance, ListedDevice};
use crate::error::{Code, Error, Result};
use crate::time_limit::{TimeLimit, Watch};

/// A call into a plugin gets at least this long while gates are closed, however short the drain.
const LEAST_CALL_LIMIT: Duration = Duration::from_secs(1);

impl Bay {
    /// The limit for each call into a plugin while gates are closed, given the limit of the drain.
    pub(crate) fn closed_call_limit(drain: Duration) -> Duration {
        drain.max(LEAST_CALL_LIMIT)
    }

    /// Every gate but the register's.
    fn gates(&self, register: &Register) -> Vec<Arc<dyn Gated>> {
        let streams = register.queues().map(|queue| queue.clone() as Arc<dyn Gated>);
        streams.chain([self.queries.clone() as _, self.checks.clone() as _]).collect()
    }

    fn set_phase(&self, register: &mut Register, phase: Phase) {
        register.phase = phase;
        let gates = self.gates(register);
        let doors = gates.iter().map(|gate| gate.door());
        for door in doors.chain([&self.register.door, &self.new_kernels.door]) {
            door.set_refusing(phase != Phase::Running);
        }
    }

    /// Lets calls in to a started instance. The bay must have no residents.
    pub(crate) fn dock(&self, instance: Arc<Instance>, listing: Vec<ListedDevice>) {
        let serving = self.devices.serving(instance, &[]);
        self.devices.take_listing(&serving, listing);
        let mut register = self.register.bypass();
        register.serving = Some(serving);
        self.set_phase(&mut register, Phase::Running);
    }

    /// Lets queued work end, and then refuses calls. Nothing is destroyed until the caller has made
    /// its lifecycle call and has said how it ended, with [`resume`](Self::resume) or
    /// [`rest`](Self::rest). After an error, the backend runs on.
    pub(crate) fn suspend(self: &Arc<Self>, drain: &TimeLimit) -> Result<()> {
        drain.check_cancels("stopping")?;
        let closing = self.begin_closing()?;
        let (bay, own, length) = (self.clone(), closing.clone(), drain.length);
        let suspended = Self::closed_limit(drain).run("a call into the backend", move |watch| {
            bay.close(&own, length, watch)?;
            watch.finish()?;
            bay.set_phase(&mut bay.register.bypass(), Phase::Changing);
            Ok(())
        });
        closing.reopen();
        suspended
    }

    /// Keeps dropped residents from being destroyed while a stopped backend is started again.
    pub(crate) fn prepare_restart(&self) {
        self.set_phase(&mut self.register.bypass(), Phase::Changing);
    }

    /// Lets calls in again.
    pub(crate) fn resume(self: &Arc<Self>) {
        self.set_phase(&mut self.register.bypass(), Phase::Running);
        self.sweep_soon();
    }

    /// Goes on refusing calls, but lets dropped residents be destroyed.
    pub(crate) fn rest(self: &Arc<Self>) {
        self.set_phase(&mut self.register.bypass(), Phase::Stopped);
        self.sweep_soon();
    }

    /// Refuses every call from now on, without waiting for queued work. Returns the number of
    /// residents, which can no longer grow.
    pub(crate) fn refuse_calls(&self) -> usize {
        let mut register = self.register.bypass();
        self.set_phase(&mut register, Phase::Stopped);
        register.residents()
    }

    /// Forgets the generation, so that the caller can unload it. The bay must have no residents.
    pub(crate) fn vacate(&self) {
        let mut register = self.register.bypass();
        self.set_phase(&mut register, Phase::Stopped);
        (register.serving, register.abandoned_calls) = Default::default();
    }

    /// For the host's end. It refuses every call from now on, even if work is still queued, and has
    /// the generation unloaded within `limit` once its last resident has been destroyed.
    pub(crate) fn disown(&self, limit: Duration) {
        let mut register = self.register.bypass();
        if register.phase == Phase::Running {
            self.set_phase(&mut register, Phase::Stopped);
        }
        register.last_unloads = Some(limit);
        let ownerless = register.take_ownerless();
        drop(register);
        if let Some((serving, limit)) = ownerless {
            release::unload(serving, limit);
        }
    }

    /// Takes the right to move the doors, which lasts until the result is reopened.
    pub(super) fn begin_closing(&self) -> Result<Arc<Closing>> {
        let mut latest = self.closing.lock();
        if latest.as_ref().is_some_and(|earlier| !earlier.is_over()) {
            let message = "an earlier swap is stuck in a call into the backend";
            return Err(Error::new(Code::UNAVAILABLE, message, "restart the process"));
        }
        Ok(latest.insert(Arc::default()).clone())
    }

    /// The limit for work that closes the gates. A cancellation waits for the call in progress, so
    /// that the gates do not reopen beside it.
    pub(super) fn closed_limit(drain: &TimeLimit) -> TimeLimit {
        let ask_on = [&drain.abandon_on[..], &drain.ask_on].concat();
        TimeLimit { ask_on, ..TimeLimit::new(Self::closed_call_limit(drain.length)) }
    }

    /// Closes every gate and lets queued work end. Returns how many streams had some.
    pub(super) fn close(&self, closing: &Closing, drain: Duration, watch: &Watch) -> Result<usize> {
        let list = || self.gates(&self.register.bypass());
        closing.close(&(self.register.clone() as _), list, &TimeLimit::new(drain), watch)
    }
}
