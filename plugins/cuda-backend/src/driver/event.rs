//! The driver's events: timed ones for the program, and pooled untimed ones for the host's fences.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cust::sys::{self, CUevent, CUevent_flags};
use hotbay_plugin_api::driver::lock;
use hotbay_plugin_api::{Progress, Result};

use super::context::Context;
use super::queue::Queue;
use super::status::{Checked, progress};

/// The most spare fences that a device keeps.
const SPARE_FENCES: usize = 4096;

struct RawEvent {
    raw: CUevent,
    context: Arc<Context>,
}

// SAFETY: the driver's handles may be used from any thread, and from several at once.
unsafe impl Send for RawEvent {}
// SAFETY: as above.
unsafe impl Sync for RawEvent {}

impl RawEvent {
    fn new(context: &Arc<Context>, flags: CUevent_flags) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local.
        context.call(|| unsafe { sys::cuEventCreate(&mut raw, flags as u32) })?;
        Ok(Self { raw, context: Arc::clone(context) })
    }
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        // SAFETY: this is the event's last use. The driver lets it go before it has happened.
        self.context.release(|| unsafe { sys::cuEventDestroy_v2(self.raw) });
    }
}

/// One device's spare untimed events. Recording one again does not affect a stream that was told to
/// wait for it earlier.
#[derive(Default)]
pub(crate) struct Fences(Mutex<Vec<RawEvent>>);

/// A point in a stream.
pub struct Event {
    own: ManuallyDrop<RawEvent>,
    /// Where a fence goes when it is dropped.
    pool: Option<Arc<Fences>>,
}

impl Event {
    /// Marks the present end of `queue`, which is of `context`. The event is untimed if it comes
    /// from a `pool`.
    pub(crate) fn record(
        context: &Arc<Context>,
        queue: &Queue,
        pool: Option<&Arc<Fences>>,
    ) -> Result<Self> {
        let own = match pool.map(|pool| lock(&pool.0).pop()) {
            Some(Some(spare)) => spare,
            Some(None) => RawEvent::new(context, CUevent_flags::CU_EVENT_DISABLE_TIMING)?,
            None => RawEvent::new(context, CUevent_flags::CU_EVENT_DEFAULT)?,
        };
        // SAFETY: both live, in this context.
        context.enqueue(|| Ok(unsafe { sys::cuEventRecord(own.raw, queue.raw()) }.checked()?))?;
        Ok(Self { own: ManuallyDrop::new(own), pool: pool.cloned() })
    }

    /// Makes the later work of `queue` wait for the event.
    pub(crate) fn hold_back(&self, queue: &Queue) -> Result<()> {
        let RawEvent { raw, context } = &*self.own;
        // SAFETY: both live.
        context.enqueue(|| Ok(unsafe { sys::cuStreamWaitEvent(queue.raw(), *raw, 0) }.checked()?))
    }

    pub(crate) fn wait(&self, timeout: Duration) -> Result<Progress> {
        let RawEvent { raw, context } = &*self.own;
        // SAFETY: the event lives.
        let poll = || progress(unsafe { sys::cuEventQuery(*raw) });
        // SAFETY: the event lives.
        context.wait(timeout, poll, || unsafe { sys::cuEventSynchronize(*raw) })
    }

    pub(crate) fn nanoseconds_until(&self, later: &Self) -> Result<i64> {
        let (mut millis, from, to) = (0.0, self.own.raw, later.own.raw);
        // SAFETY: both events live, and the pointer is to a local.
        self.own.context.call(|| unsafe { sys::cuEventElapsedTime(&mut millis, from, to) })?;
        Ok((f64::from(millis) * 1e6).round() as i64)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the field's last use.
        let own = unsafe { ManuallyDrop::take(&mut self.own) };
        if let Some(pool) = &self.pool {
            let mut spares = lock(&pool.0);
            if spares.len() < SPARE_FENCES {
                spares.push(own);
            }
        }
    }
}
