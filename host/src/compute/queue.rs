//! What is behind a stream's gate.

use std::sync::Arc;
use std::time::Duration;

use hotbay_plugin_api::abi;

use super::bay::{Bay, not_running};
use super::device::Device;
use super::event::{EventEntry, Moment};
use super::gate::Drain;
use crate::backend::Instance;
use crate::error::{Error, Result};
use crate::observe::Tally;

pub(super) struct Queue {
    pub(super) instance: Arc<Instance>,
    pub(super) raw: abi::Stream,
    pub(super) device: Arc<Device>,
    pub(super) tally: Arc<Tally>,
    /// False while the backend is stopped, and once the stream is destroyed.
    pub(super) running: bool,
    /// Work was queued since the stream was last seen idle.
    pub(super) dirty: bool,
    /// A failure of queued work that the program has not been told of.
    pub(super) failure: Option<Error>,
}

impl Drain for Queue {
    #[inline]
    fn drain(&mut self, timeout: Duration) -> bool {
        if self.dirty {
            let waited = self.instance.wait_stream(self.raw, timeout);
            self.dirty = matches!(waited, Ok(false));
            if let Err(error) = waited {
                self.device.failed(&error);
                self.failure.get_or_insert(error);
            }
        }
        !self.dirty
    }
}

impl Queue {
    #[inline]
    pub(super) fn check_running(&self) -> Result<()> {
        if self.running { Ok(()) } else { Err(not_running()) }
    }

    /// Records an event and registers it. Returns its key.
    pub(super) fn record(&mut self, bay: &Bay) -> Result<usize> {
        let moment = Moment::Live(self.instance.record(self.raw)?);
        self.dirty = true;
        let entry =
            EventEntry { device: self.device.clone(), moment, failure: self.failure.clone() };
        Ok(bay.control.lock().events.insert(entry))
    }

    /// An event after all the work queued so far, unless that has ended already.
    pub(super) fn fence(&mut self, bay: &Bay) -> Result<Option<usize>> {
        if self.drain(Duration::ZERO) { Ok(None) } else { self.record(bay).map(Some) }
    }

    /// Holds back later work until a registered event of the same device has happened.
    pub(super) fn order_after(&mut self, bay: &Bay, event: usize) -> Result<()> {
        let Moment::Live(raw) = bay.control.lock().events[event].moment else { return Ok(()) };
        self.dirty = true;
        self.instance.order_after(self.raw, raw)
    }
}
