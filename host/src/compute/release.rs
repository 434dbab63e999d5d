//! Destroys what the program has dropped, once no queued work uses it.
//!
//! Only the drop of a backend's last handle, after the host has gone, waits for that work.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::bay::{Access, Bay, Registry};
use super::event::Moment;
use super::gate::{Drain, Gate};
use super::queue::Queue;
use super::usage::Usage;
use crate::backend::Instance;
use crate::budget::Budget;
use crate::error::Result;

/// How long a bay that is being dropped, or an allocation that failed, waits for queued work.
const LAST_WAIT: Duration = Duration::from_secs(10);

/// Something in the register.
#[derive(Clone, Copy)]
pub(super) enum Key {
    Buffer(usize),
    Kernel(usize),
    Event(usize),
    Stream(usize),
}

pub(super) struct Doomed {
    key: Key,
    waits: Vec<Wait>,
}

enum Wait {
    /// For the work that is queued on a stream when its gate is next free.
    Queued(Arc<Gate<Queue>>),
    Fence(usize),
    /// For a stream that takes no more work to drain.
    Idle(Arc<Gate<Queue>>),
}

impl Bay {
    /// The streams whose queued work may conflict with a read, or a write, by someone else.
    pub(super) fn users(&self, usage: &Usage, writes: bool) -> Vec<(usize, Arc<Gate<Queue>>)> {
        if usage.is_untouched() {
            return Vec::new();
        }
        let registry = self.control.lock();
        let users = registry.streams.iter().filter(|(slot, _)| usage.conflicts(*slot, writes));
        users.map(|(slot, gate)| (slot, gate.clone())).collect()
    }

    pub(super) fn release_used(&self, key: Key, usage: &Usage) {
        if self.process.is_current() {
            let waits = self.users(usage, true).into_iter().map(|(_, gate)| Wait::Queued(gate));
            self.release(Doomed { key, waits: waits.collect() });
        }
    }

    pub(super) fn release_stream(&self, slot: usize, gate: &Arc<Gate<Queue>>) {
        if self.process.is_current() {
            self.release(Doomed { key: Key::Stream(slot), waits: vec![Wait::Idle(gate.clone())] });
        }
    }

    pub(super) fn release_event(&self, key: usize) {
        if self.process.is_current() {
            self.settle_or_keep(Doomed { key: Key::Event(key), waits: Vec::new() });
        }
    }

    fn release(&self, doomed: Doomed) {
        self.reap(false);
        self.settle_or_keep(doomed);
    }

    fn settle_or_keep(&self, mut doomed: Doomed) {
        if !self.settle(&mut doomed) {
            let mut registry = self.control.lock();
            registry.doomed.push_back(doomed);
            self.has_doomed.store(true, Relaxed);
        }
    }

    /// Destroys what has become free: all of it, or only up to the first thing that has not.
    pub(crate) fn reap(&self, thorough: bool) {
        if !self.has_doomed.load(Relaxed) {
            return;
        }
        let count = self.control.lock().doomed.len();
        for _ in 0..count {
            let Some(mut doomed) = self.control.lock().doomed.pop_front() else { break };
            if self.settle(&mut doomed) {
                continue;
            }
            let mut registry = self.control.lock();
            if !thorough {
                registry.doomed.push_front(doomed);
                break;
            }
            registry.doomed.push_back(doomed);
        }
        let registry = self.control.lock();
        self.has_doomed.store(!registry.doomed.is_empty(), Relaxed);
    }

    /// Waits a while for everything that was dropped to be destroyed. Returns whether it was.
    pub(super) fn wait_for_doomed(&self) -> bool {
        let reaped = Budget::new(LAST_WAIT).poll("", || {
            self.reap(true);
            !self.has_doomed.load(Relaxed)
        });
        reaped.is_ok()
    }

    /// Returns whether the thing is gone.
    fn settle(&self, doomed: &mut Doomed) -> bool {
        doomed.waits.retain_mut(|wait| !self.is_over(wait));
        doomed.waits.is_empty() && self.destroy(doomed.key)
    }

    fn is_over(&self, wait: &mut Wait) -> bool {
        match wait {
            Wait::Idle(gate) => {
                gate.try_lock().is_some_and(|mut queue| queue.drain(Duration::ZERO))
            }
            Wait::Queued(gate) => {
                let fence = gate.try_lock().map(|mut queue| queue.fence(self));
                if let Some(Ok(Some(event))) = fence {
                    *wait = Wait::Fence(event);
                }
                matches!(fence, Some(Ok(None)))
            }
            Wait::Fence(event) => {
                // An error means that it has happened, or that the backend stopped after it had.
                let over = self.wait_event(*event, Duration::ZERO) != Ok(false);
                if over {
                    self.release_event(*event);
                }
                over
            }
        }
    }

    /// Returns false, having done nothing, while a lifecycle step has the instance.
    fn destroy(&self, key: Key) -> bool {
        let mut registry = self.control.lock();
        let serving = match &registry.access {
            Access::Open(serving) | Access::Stopped(serving) => Some(serving.clone()),
            Access::Away => return false,
            Access::Empty => None,
        };
        type Destroy = fn(&Instance, u64) -> Result<()>;
        let (device, raw, destroy): (_, _, Destroy) = match key {
            Key::Buffer(key) => {
                let cell = registry.buffers.remove(key);
                drop(registry);
                cell.device.meter.freed(cell.size);
                (cell.device.clone(), cell.raw.load(Relaxed), Instance::free)
            }
            Key::Kernel(key) => {
                let cell = registry.kernels.remove(key);
                drop(registry);
                (cell.device.clone(), cell.raw.load(Relaxed), Instance::destroy_kernel)
            }
            Key::Event(key) => {
                let entry = registry.events.remove(key);
                drop(registry);
                let Moment::Live(raw) = entry.moment else { return true };
                (entry.device, raw, Instance::destroy_event)
            }
            Key::Stream(slot) => {
                let gate = registry.streams.remove(slot);
                drop(registry);
                let mut queue = gate.lock();
                queue.running = false;
                queue.device.meter.close_tally(&queue.tally);
                (queue.device.clone(), queue.raw, Instance::destroy_stream)
            }
        };
        if let Some(Err(error)) =
            serving.map(|serving| device.outcome(destroy(&serving.instance, raw)))
        {
            tracing::warn!(device = device.id(), "something dropped was not destroyed: {error}");
        }
        true
    }
}

impl Drop for Bay {
    fn drop(&mut self) {
        let is_away = matches!(self.control.get_mut().access, Access::Away);
        if !self.process.is_current() || is_away || !self.wait_for_doomed() {
            // Work that never ends may still use the instance and its memory.
            std::mem::forget(std::mem::take::<Registry>(self.control.get_mut()));
        }
    }
}
