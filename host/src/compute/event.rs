//! Points in a stream, which can be polled, waited for, awaited and timed.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hotbay_plugin_api::abi;

use super::Context;
use super::bay::{Bay, Serving};
use super::device::{Device, Use};
use crate::backend::Instance;
use crate::budget::{Budget, Cancel};
use crate::error::{Code, Error, Result};
use crate::task::Task;

/// A wait for an event holds no gate; its slices only bound how long a retiring generation or a
/// cancellation waits for it.
const SLICE: Duration = Duration::from_millis(10);

/// An event as the register has it.
pub(super) struct EventEntry {
    pub(super) device: Arc<Device>,
    pub(super) moment: Moment,
    /// A failure before the event that the backend would not report with it.
    pub(super) failure: Option<Error>,
}

#[derive(Clone, Copy)]
pub(super) enum Moment {
    Live(abi::Event),
    /// It happened in an earlier generation, at this time if the device could tell.
    Past(Option<Instant>),
}

/// Ties a device's clock to the host's, by an event that has just happened.
pub(super) struct Clock<'a> {
    instance: &'a Instance,
    event: abi::Event,
    time: Instant,
}

impl<'a> Clock<'a> {
    pub(super) fn read(instance: &'a Instance, device: abi::Device) -> Result<Self> {
        let stream = instance.create_stream(device)?;
        let event = instance.record(stream);
        while instance.wait_stream(stream, SLICE) == Ok(false) {}
        let time = Instant::now();
        let destroyed = instance.destroy_stream(stream);
        let clock = Self { instance, event: event?, time };
        destroyed.map(|()| clock)
    }

    pub(super) fn time_of(&self, event: abi::Event) -> Option<Instant> {
        let ago = self.instance.elapsed(event, self.event).ok()?;
        self.time.checked_sub(Duration::from_nanos(ago.max(0) as u64))
    }
}

impl Drop for Clock<'_> {
    fn drop(&mut self) {
        // Nothing depends on it, and nobody could act on the failure.
        let _ = self.instance.destroy_event(self.event);
    }
}

impl Bay {
    /// Whether a registered event has happened within `timeout`.
    pub(super) fn wait_event(&self, key: usize, timeout: Duration) -> Result<bool> {
        self.process.check()?;
        let registry = self.control.lock();
        let (serving, entry) = (registry.open()?.clone(), &registry.events[key]);
        let (moment, failure) = (entry.moment, entry.failure.clone());
        drop(registry);
        let happened = match moment {
            Moment::Live(raw) => serving.instance.wait_event(raw, timeout)?,
            Moment::Past(_) => true,
        };
        failure.filter(|_| happened).map_or(Ok(happened), Err)
    }
}

/// A point in a stream. Its outcome and its time survive a swap. Clones are the same event.
#[derive(Clone)]
pub struct StreamEvent(Arc<Inner>);

struct Inner {
    context: Context,
    key: usize,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.context.bay().release_event(self.key);
    }
}

impl StreamEvent {
    pub(super) fn new(context: &Context, key: usize) -> Self {
        Self(Arc::new(Inner { context: context.clone(), key }))
    }

    pub(super) fn context(&self) -> &Context {
        &self.0.context
    }

    pub(super) fn key(&self) -> usize {
        self.0.key
    }

    fn poll(&self, timeout: Duration) -> Result<bool> {
        let polled = self.context().bay().wait_event(self.key(), timeout);
        // The stream's own wait counts the failure. Only a lost device cannot wait for that.
        polled.inspect_err(|error| {
            if *error.code() == Code::DEVICE_LOST {
                self.context().device().failed(error);
            }
        })
    }

    fn wait_within(&self, budget: &Budget) -> Result<()> {
        let since = Instant::now();
        while !self.poll(budget.limit.saturating_sub(since.elapsed()).min(SLICE))? {
            budget.check(since, "the work before the event")?;
        }
        self.context().bay().reap(false);
        Ok(())
    }

    /// Whether it has happened. If the work before it failed, that is the error.
    pub fn is_done(&self) -> Result<bool> {
        self.poll(Duration::ZERO)
    }

    /// Waits until it has happened.
    pub fn wait(&self) -> Result<()> {
        self.wait_within(&Budget::until(&Cancel::default()))
    }

    /// [`wait`](Self::wait), failing with [`Code::TIMEOUT`] after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.wait_within(&Budget::new(timeout))
    }

    /// [`wait`](Self::wait), as a future. An event can also be awaited itself.
    pub fn wait_async(&self) -> Task<()> {
        match self.is_done() {
            Ok(false) => {
                let event = self.clone();
                Task::spawn(move |cancel| event.wait_within(&Budget::until(cancel)))
            }
            ended => Task::ready(ended.map(drop)),
        }
    }

    /// Waits for both events, which are of one device, and returns the time from `earlier` to
    /// this one; zero if it was not earlier. The device must claim `profiling`.
    pub fn elapsed_since(&self, earlier: &Self) -> Result<Duration> {
        let (bay, device) = (self.context().bay(), self.context().device());
        self.context().check_owns(earlier.context(), "event")?;
        earlier.wait()?;
        self.wait()?;
        let registry = bay.control.lock();
        let serving = registry.open()?.clone();
        let moments = [earlier, self].map(|event| registry.events[event.key()].moment);
        drop(registry);
        let span = between(&serving, device, moments)?;
        device.note(Use::TIMING);
        Ok(span)
    }
}

fn between(serving: &Serving, device: &Arc<Device>, moments: [Moment; 2]) -> Result<Duration> {
    if let [Moment::Live(from), Moment::Live(to)] = moments {
        return Ok(Duration::from_nanos(serving.instance.elapsed(from, to)?.max(0) as u64));
    }
    let time = |moment| -> Result<Instant> {
        let time = match moment {
            Moment::Live(raw) => {
                Clock::read(&serving.instance, serving.handle_of(device)?)?.time_of(raw)
            }
            Moment::Past(time) => time,
        };
        let help = "use a device that claims `profiling`";
        time.ok_or_else(|| Error::new(Code::UNSUPPORTED, "this device does not time events", help))
    };
    Ok(time(moments[1])?.saturating_duration_since(time(moments[0])?))
}

impl IntoFuture for StreamEvent {
    type Output = Result<()>;
    type IntoFuture = Task<()>;

    fn into_future(self) -> Task<()> {
        self.wait_async()
    }
}

impl fmt::Debug for StreamEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamEvent").field(&self.context().device().id()).finish()
    }
}
