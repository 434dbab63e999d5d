//! The program's events: recording them, waiting for them and timing them, across generations.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Bay;
use super::device::Device;
use super::key::Key;
use super::needs::Feature;
use super::queue::Queue;
use super::register::{EventEntry, Moment, Origin};
use super::serving::ServingGuard;
use super::submit::{CHECKPOINT_SLICE, OtherWork, UNBOUNDED};
use crate::backend::{DeviceHandle, EventHandle, Handle, Instance};
use crate::error::{Code, Error, Result};
use crate::sync;
use crate::task::Task;
use crate::time_limit::TimeLimit;

/// Ties a device's clock to the host's, by an event that has just happened. Whoever reads the clock
/// destroys that event.
pub(super) struct Clock {
    pub(super) event: EventHandle,
    time: Instant,
}

impl Clock {
    pub(super) fn read(instance: &Instance, device: DeviceHandle) -> Result<Self> {
        let stream = instance.create_stream(device)?;
        let event = instance.record(stream);
        while instance.wait_stream(stream, CHECKPOINT_SLICE) == Ok(false) {}
        let time = Instant::now();
        // The time is right even if the stream cannot be destroyed.
        let _ = instance.destroy(Handle::Stream(stream));
        Ok(Self { event: event?, time })
    }

    pub(super) fn time_of(&self, instance: &Instance, event: EventHandle) -> Option<Instant> {
        self.time.checked_sub(instance.elapsed(event, self.event).ok()?)
    }
}

/// Keeps an event alive for a future. Dropping the event may free buffers, which can block, so that
/// is left to the release poller and not done on the thread that all futures share.
struct Kept {
    bay: Arc<Bay>,
    owner: Option<Box<dyn Send>>,
}

impl Kept {
    fn bay(&self) -> &Bay {
        &self.bay
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let mut owner = self.owner.take();
        // With no thread to be had, the owner is dropped here after all.
        let _ = self.bay.releases.add(move || owner.take().is_some());
    }
}

impl Bay {
    /// Makes an event that happens when the stream's work so far has ended. Returns its place in
    /// the register.
    pub(crate) fn record(&self, queue: &Arc<Queue>) -> Result<usize> {
        let inside = self.admit(queue, &OtherWork { touches: &[], weight: 0 })?;
        let event = queue.tally.count(|| inside.instance.record(inside.handle));
        let event = event.inspect_err(|error| queue.history.count_failure(error))?;
        let (history, number) = (queue.history.clone(), inside.submitted);
        let origin = Origin { failures: history.failures(), history, number };
        let failure = queue.history.failure().map(|(failure, _)| failure);
        let (device, moment) = (queue.device.clone(), Moment::Live(event));
        let entry = EventEntry { device, moment, origin, failure };
        Ok(self.register.bypass().events.insert(entry))
    }

    /// Holds back the stream's later work until an event of the same device has happened.
    pub(crate) fn order_after_event(&self, queue: &Arc<Queue>, event: usize) -> Result<()> {
        let inside = self.admit(queue, &OtherWork { touches: &[], weight: UNBOUNDED })?;
        let moment = self.register.bypass().events[event].moment;
        queue.device.counted(queue.tally.count(|| match moment {
            Moment::Live(event) => inside.instance.order_after(inside.handle, event),
            Moment::Past(_) => Ok(()),
        }))
    }

    /// Returns whether the event has happened within `timeout`. If the work before it failed, that
    /// is the error.
    pub(crate) fn poll_event(&self, event: usize, timeout: Duration) -> Result<bool> {
        self.process.check()?;
        let register = self.register.bypass();
        let (serving, entry) = (register.guard()?, &register.events[event]);
        let (moment, failure, device) = (entry.moment, entry.failure.clone(), entry.device.clone());
        drop(register);
        let happened = match moment {
            Moment::Live(event) => serving.wait_event(event, timeout),
            Moment::Past(_) => Ok(true),
        };
        match (happened, failure) {
            (Ok(true), Some(failure)) => Err(failure),
            // The stream counts the failure when it learns of it. A lost device cannot wait for that.
            (Err(error), _) if *error.code() == Code::DEVICE_LOST => device.counted(Err(error)),
            (happened, _) => happened,
        }
    }

    /// [`poll_event`](Self::poll_event), for a wait that began while the backend was running. A
    /// stop lets queued work end, so such a wait still succeeds if its stream has not failed since.
    fn poll_event_again(&self, event: usize, timeout: Duration) -> Result<bool> {
        self.poll_event(event, timeout).or_else(|error| {
            let register = self.register.bypass();
            let EventEntry { origin: Origin { history, number, failures }, failure, .. } =
                &register.events[event];
            let went_well = history.settled() >= *number && history.failures() == *failures;
            match failure {
                None if went_well && register.running().is_err() => Ok(true),
                _ => Err(error),
            }
        })
    }

    pub(crate) fn wait_event(self: &Arc<Self>, event: usize, timeout: Duration) -> Result<()> {
        let (limit, since) = (TimeLimit::new(timeout), sync::Instant::now());
        let slice = || timeout.saturating_sub(since.elapsed()).min(CHECKPOINT_SLICE);
        let mut has_happened = self.poll_event(event, slice())?;
        while !has_happened {
            limit.check(since, "the work before the event")?;
            has_happened = self.poll_event_again(event, slice())?;
        }
        self.empty_bin();
        Ok(())
    }

    /// `owner` must keep the event in the register. It is dropped when the task has ended.
    pub(crate) fn wait_event_async(
        self: &Arc<Self>,
        event: usize,
        owner: impl Send + 'static,
    ) -> Task<()> {
        match self.poll_event(event, Duration::ZERO) {
            Ok(false) => {}
            ended => return Task::ready(ended.map(drop)),
        }
        let kept = Kept { bay: self.clone(), owner: Some(Box::new(owner)) };
        self.poll_for_task(move |reply| {
            match kept.bay().poll_event_again(event, Duration::ZERO) {
                Ok(false) => return false,
                ended => reply.send(ended.map(drop)),
            }
            true
        })
    }

    /// The time from one event of `device` to another. Both have happened.
    pub(crate) fn time_between(&self, device: &Device, events: [usize; 2]) -> Result<Duration> {
        // Reading the device's clock queues an event, which no handover may overlap.
        let (_inside, serving) = (self.queries.enter()?, self.serving()?);
        let register = self.register.bypass();
        let moments = events.map(|event| register.events[event].moment);
        drop(register);
        let span = if let [Moment::Live(from), Moment::Live(to)] = moments {
            serving.elapsed(from, to)?
        } else {
            let [from, to] = moments.map(|moment| time_of(&serving, device, moment));
            to?.saturating_duration_since(from?)
        };
        device.needs.note(Feature::Timing);
        Ok(span)
    }

    pub(crate) fn release_event(self: &Arc<Self>, event: usize) {
        if self.process.is_current() {
            self.bin.put(Key::Event(event));
            self.empty_bin();
        }
    }
}

fn time_of(serving: &ServingGuard, device: &Device, moment: Moment) -> Result<Instant> {
    let time = match moment {
        Moment::Live(event) => {
            let clock = Clock::read(serving, serving.handle_of(device)?)?;
            let time = clock.time_of(serving, event);
            serving.destroy(Handle::Event(clock.event))?;
            time
        }
        Moment::Past(time) => time,
    };
    let help = "use a device that claims `profiling`";
    time.ok_or_else(|| Error::new(Code::UNSUPPORTED, "this device does not time events", help))
}
