//! A queue of work: the path that every call takes, and waiting for it.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hotbay_plugin_api::{Element, abi};
use parking_lot::MutexGuard;

use super::buffer::Region;
use super::gate::{Drain, Gate, SLICE};
use super::queue::Queue;
use super::usage::Usage;
use super::{Buffer, Context, StreamEvent};
use crate::backend::Instance;
use crate::budget::Budget;
use crate::error::{Error, Result};
use crate::observe::Tally;
use crate::task::Task;

/// A queue of work on one device, run in order.
///
/// Most calls return while their work is still queued. If it then fails, the next call that waits
/// for the stream returns the error. Clones are the same stream; threads that each have their own
/// share nothing.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    context: Context,
    gate: Arc<Gate<Queue>>,
    /// Written only inside the gate.
    tally: Arc<Tally>,
    slot: usize,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.context.bay().release_stream(self.slot, &self.gate);
    }
}

impl Stream {
    pub(super) fn new(context: &Context) -> Result<Self> {
        let device = context.device();
        context.bay().make(
            device,
            Instance::create_stream,
            Instance::destroy_stream,
            |registry, serving, raw| {
                let tally = device.meter.open_tally();
                let gate = Arc::new(Gate::new(Queue {
                    instance: serving.instance.clone(),
                    raw,
                    device: device.clone(),
                    tally: tally.clone(),
                    running: true,
                    dirty: false,
                    failure: None,
                }));
                let slot = registry.streams.insert(gate.clone());
                Self(Arc::new(Inner { context: context.clone(), gate, tally, slot }))
            },
        )
    }

    /// The context that it came from.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// [`Context::alloc`].
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        self.context().alloc(len)
    }

    /// [`Context::alloc_zeroed`].
    pub fn alloc_zeroed<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        self.context().alloc_zeroed(len)
    }

    /// Counts a call that the host refuses.
    #[cold]
    pub(super) fn refuse(&self, error: Error) -> Error {
        if self.context().bay().process.is_current() {
            self.context().device().meter.count_call();
            self.context().device().failed(&error);
        }
        error
    }

    /// Checks that a buffer is this device's, and orders this stream after its other users.
    #[inline(always)]
    pub(super) fn acquire(&self, region: Region<'_>, writes: bool) -> Result<()> {
        let allocation = region.allocation;
        self.context()
            .check_owns(&allocation.context, "buffer")
            .map_err(|error| self.refuse(error))?;
        self.acquire_usage(&allocation.cell.usage, writes)
    }

    #[inline]
    pub(super) fn acquire_usage(&self, usage: &Usage, writes: bool) -> Result<()> {
        if usage.is_ready(self.0.slot, writes) {
            return Ok(());
        }
        self.order_after_users(usage, writes).map_err(|error| self.refuse(error))
    }

    #[cold]
    fn order_after_users(&self, usage: &Usage, writes: bool) -> Result<()> {
        let bay = self.context().bay();
        bay.process.check()?;
        for (slot, other) in bay.users(usage, writes) {
            let mut queue = other.lock();
            // A reused slot may now be another device's.
            if slot == self.0.slot || !Arc::ptr_eq(&queue.device, self.context().device()) {
                continue;
            }
            let Some(fence) = queue.fence(bay)? else { continue };
            drop(queue);
            let mut queue = self.0.gate.enter();
            let ordered = queue.check_running().and_then(|()| queue.order_after(bay, fence));
            drop(queue);
            bay.release_event(fence);
            ordered?;
        }
        usage.mark(self.0.slot, writes);
        Ok(())
    }

    #[inline(always)]
    fn enter(&self) -> Result<MutexGuard<'_, Queue>> {
        self.context().bay().process.check()?;
        let queue = self.0.gate.enter();
        queue.check_running().map_err(|error| self.refuse(error))?;
        Ok(queue)
    }

    /// Makes one call inside the gate.
    #[inline]
    pub(super) fn call<R>(&self, call: impl FnOnce(&mut Queue) -> Result<R>) -> Result<R> {
        let mut queue = self.enter()?;
        self.context().device().outcome(self.0.tally.count(|| call(&mut queue)))
    }

    /// Makes one call that queues work.
    #[inline]
    pub(super) fn submit(
        &self,
        call: impl FnOnce(&Instance, abi::Stream) -> Result<()>,
    ) -> Result<()> {
        self.call(|queue| {
            queue.dirty = true;
            call(&queue.instance, queue.raw)
        })
    }

    /// Waits, in slices, until the stream is idle, and makes one call before anything else is
    /// queued. A failure of earlier work is returned instead.
    pub(super) fn when_idle<R>(&self, call: impl FnOnce(&mut Queue) -> Result<R>) -> Result<R> {
        let (mut queue, mut slice) = (self.enter()?, SLICE);
        while !queue.drain(slice) {
            // Each waking takes a core from a CPU backend's work for a moment.
            slice = (slice + SLICE).min(4 * SLICE);
            MutexGuard::unlock_fair(queue);
            queue = self.enter()?;
        }
        self.call_idle(queue, call)
    }

    /// It brings no work, so it passes a flagged gate: a swap must not make it miss its deadline.
    fn synchronize_within(&self, budget: &Budget) -> Result<()> {
        self.context().bay().process.check()?;
        let (since, slice) = (Instant::now(), budget.limit.min(SLICE));
        loop {
            if let Some(mut queue) = self.0.gate.try_lock_for(slice) {
                queue.check_running().map_err(|error| self.refuse(error))?;
                if queue.drain(slice) {
                    return self.call_idle(queue, |_| Ok(()));
                }
                MutexGuard::unlock_fair(queue);
            }
            budget.check(since, "the stream's work")?;
        }
    }

    fn call_idle<R>(
        &self,
        mut queue: MutexGuard<'_, Queue>,
        call: impl FnOnce(&mut Queue) -> Result<R>,
    ) -> Result<R> {
        let outcome = self.0.tally.count(|| match queue.failure.take() {
            Some(counted_already) => Err(counted_already),
            None => self.context().device().outcome(call(&mut queue)),
        });
        drop(queue);
        self.context().bay().reap(false);
        outcome
    }

    /// Waits for all queued work, and returns its first failure since the last wait.
    pub fn synchronize(&self) -> Result<()> {
        self.when_idle(|_| Ok(()))
    }

    /// [`synchronize`](Self::synchronize), failing with [`Code::TIMEOUT`](crate::Code) if the work
    /// takes longer than `timeout`. The work goes on.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.synchronize_within(&Budget::new(timeout))
    }

    /// [`synchronize`](Self::synchronize), as a future. A download after it does not wait.
    ///
    /// It also waits out a swap that needs this stream to stay idle. So a task that awaits it
    /// before it queues work is not held back for longer than a swap's pause.
    pub fn synchronize_async(&self) -> Task<()> {
        if let Err(error) = self.context().bay().process.check() {
            return Task::ready(Err(error));
        }
        if self.0.gate.is_clear_within(Duration::ZERO)
            && let Some(mut queue) = self.0.gate.try_lock()
            && queue.running
            && queue.drain(Duration::ZERO)
        {
            return Task::ready(self.call_idle(queue, |_| Ok(())));
        }
        let stream = self.clone();
        Task::spawn(move |cancel| {
            let (budget, since) = (Budget::until(cancel), Instant::now());
            let outcome = stream.synchronize_within(&budget);
            while !stream.0.gate.is_clear_within(SLICE) && budget.check(since, "").is_ok() {}
            outcome
        })
    }

    /// Whether all queued work has ended. A failure is kept for the next wait.
    pub fn is_idle(&self) -> Result<bool> {
        self.call(|queue| Ok(queue.drain(Duration::ZERO)))
    }

    /// Makes an event that happens when the work queued so far has ended.
    pub fn record(&self) -> Result<StreamEvent> {
        let key = self.call(|queue| queue.record(self.context().bay()))?;
        Ok(StreamEvent::new(self.context(), key))
    }

    /// Holds back this stream's later work until `event` has happened. For an event of another
    /// device, the calling thread waits.
    pub fn wait_for(&self, event: &StreamEvent) -> Result<()> {
        if event.context().accelerator() != self.context().accelerator() {
            return event.wait();
        }
        self.call(|queue| queue.order_after(self.context().bay(), event.key()))
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.context().device().id()).finish()
    }
}
