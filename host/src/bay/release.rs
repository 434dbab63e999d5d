//! Destroys what the program has dropped, once no queued work uses it. No drop waits for work.
//!
//! A dropped buffer or kernel waits in the history of each stream that still uses it, and goes to
//! the bin when the last of them lets go. The program's own waits and allocations empty the bin,
//! and the release poller does if the program makes no call.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::time::Duration;

use hotbay_plugin_api::MemoryKind;

use super::Bay;
use super::cells::{BufferCell, KernelCell};
use super::device::Device;
use super::dropped::Hold;
use super::key::Key;
use super::queue::Queue;
use super::register::Phase;
use super::serving::{Serving, ServingGuard};
use super::usage::Usage;
use crate::error::Result;
use crate::sync::AtomicUsize;
use crate::time_limit::TimeLimit;

/// How long a swap waits for a generation to trim its pools.
pub(crate) const WAIT_FOR_TRIM: Duration = Duration::from_secs(2);

/// Memory is being given back. Until this is dropped, an allocation that finds no room waits.
pub(super) struct Freeing(Arc<Bay>);

impl Drop for Freeing {
    fn drop(&mut self) {
        self.0.destroyed.fetch_add(1, SeqCst);
        self.0.destroying.fetch_sub(1, SeqCst);
    }
}

impl Bay {
    pub(crate) fn release_buffer(self: &Arc<Self>, cell: &BufferCell) {
        let is_plain = cell.kind == MemoryKind::Device && cell.foreign.is_none();
        let reusable = (is_plain && !cell.is_frozen.load(Acquire)).then_some(cell.size);
        if self.process.is_current()
            && self.release_used(Key::Buffer(cell.index as usize), &cell.usage, reusable)
        {
            cell.device.meter.count_deferred_free();
        }
    }

    pub(crate) fn release_kernel(self: &Arc<Self>, cell: &KernelCell) {
        if self.process.is_current() {
            self.release_used(Key::Kernel(cell.index), &cell.usage, None);
        }
    }

    pub(crate) fn release_stream(self: &Arc<Self>, queue: &Arc<Queue>) {
        if self.process.is_current() {
            queue.is_dropped.store(true, Release);
            if !self.advance(queue) {
                self.poll_queue(queue);
            }
            self.empty_bin();
        }
    }

    /// Returns whether queued work still uses the resident. `reusable` is its size, if it is memory
    /// that [`reuse_buffer`](Self::reuse_buffer) may hand out again.
    fn release_used(self: &Arc<Self>, key: Key, usage: &Usage, reusable: Option<usize>) -> bool {
        let mut users = usage.conflicts(true);
        users.retain(|(queue, number)| {
            queue.is_idle_within(Duration::ZERO);
            queue.history.settled() < *number
        });
        // A stream that wrote and has read since is listed twice. Only its later use counts.
        users.sort_by_key(|(queue, number)| (queue.index, Reverse(*number)));
        users.dedup_by_key(|(queue, _)| queue.index);
        if users.is_empty() {
            self.bin.put(key);
        } else {
            let hold = match reusable {
                Some(size) if users.len() == 1 => Hold::Reusable(size),
                _ => Hold::Shared(Arc::new(AtomicUsize::new(users.len()))),
            };
            for (queue, number) in &users {
                queue.history.keep_until(*number, key, hold.clone());
                self.poll_queue(queue);
            }
        }
        self.empty_bin();
        !users.is_empty()
    }

    /// Learns what has ended on a stream, without waiting. Returns whether nothing that was dropped
    /// waits for the stream any more, the stream itself included.
    fn advance(&self, queue: &Queue) -> bool {
        if !queue.is_dropped.load(Acquire) {
            if let Some(number) = queue.history.last_awaited() {
                queue.progress(number, Duration::ZERO);
            }
            return queue.history.last_awaited().is_none();
        }
        queue.history.settle();
        let Some(mut inside) = queue.gate.bypass_within(Duration::ZERO) else { return false };
        let is_idle = queue.poll_idle(&mut inside, Duration::ZERO);
        if is_idle && inside.end() {
            self.bin.put(Key::Stream(queue.index));
        }
        queue.history.last_awaited().is_none() && is_idle
    }

    /// Has the release poller follow a stream until nothing that was dropped waits for it.
    fn poll_queue(self: &Arc<Self>, queue: &Arc<Queue>) {
        if queue.is_polled.swap(true, SeqCst) {
            return;
        }
        let (bay, polled) = (self.clone(), queue.clone());
        let added = self.releases.add(move || {
            // From here on, a new drop either starts a job of its own or is seen below.
            polled.is_polled.store(false, SeqCst);
            // If the backend hangs here, this thread keeps the stream's callers out.
            let stall = bay.stalls.watch(Duration::ZERO);
            let is_done = bay.advance(&polled) || polled.is_polled.swap(true, SeqCst);
            drop(stall);
            bay.empty_bin();
            is_done
        });
        if added.is_err() {
            // With no thread to be had, a later drop, wait or sweep does the work.
            queue.is_polled.store(false, SeqCst);
        }
    }

    /// Destroys what is in the bin. What cannot be destroyed yet is left to the release poller.
    #[inline]
    pub(super) fn empty_bin(self: &Arc<Self>) {
        if !self.bin.is_empty() {
            self.empty_full_bin();
        }
    }

    fn empty_full_bin(self: &Arc<Self>) {
        while self.destroy_one() {}
        if !self.bin.is_empty() && !self.is_bin_polled.swap(true, SeqCst) {
            let bay = self.clone();
            let added = self.releases.add(move || {
                bay.is_bin_polled.store(false, SeqCst);
                bay.empty_bin();
                true
            });
            if added.is_err() {
                self.is_bin_polled.store(false, SeqCst);
            }
        }
    }

    /// Returns false if nothing can be destroyed now.
    fn destroy_one(self: &Arc<Self>) -> bool {
        let mut register = self.register.bypass();
        if self.register.door.is_closed() {
            return false;
        }
        let Some(key) = self.bin.take(|key| !register.is_in_abandoned_call(key)) else {
            return false;
        };
        // Dropping the program's own memory runs its code, which must not happen under the lock.
        let _cell = if let Key::Buffer(index) = key {
            Some(register.buffers[index].cell.clone())
        } else {
            None
        };
        let (device, handle) = register.remove(key);
        if let Key::Buffer(index) = key {
            self.marks.clear(index as u32);
        }
        let freeing = self.begin_freeing();
        let (serving, phase) = (register.serving.clone(), register.phase);
        let guard = match (serving, handle) {
            (Some(serving), Some(handle)) if phase == Phase::Changing => {
                serving.instance.destroy_later([handle]);
                None
            }
            (Some(serving), Some(handle)) => Some((serving.instance.guard(), handle)),
            _ => None,
        };
        let ownerless = register.take_ownerless();
        drop(register);
        if let Some((instance, handle)) = guard
            && let Err(error) = device.counted(instance.destroy(handle))
        {
            tracing::warn!(device = device.id(), "something dropped was not destroyed: {error}");
        }
        drop(freeing);
        if let Some((serving, limit)) = ownerless {
            unload(serving, limit);
        }
        true
    }

    /// Destroys what waited for this stream, as far as its work has ended.
    pub(crate) fn sweep_stream(self: &Arc<Self>, queue: &Queue) {
        if self.process.is_current() && queue.is_polled.load(Acquire) {
            self.advance(queue);
            self.empty_bin();
        }
    }

    /// Destroys everything dropped whose work has ended. Returns whether nothing is left waiting.
    pub(crate) fn sweep(self: &Arc<Self>) -> bool {
        let queues: Vec<_> = self.register.bypass().queues().cloned().collect();
        let waiting = queues.iter().filter(|queue| !self.advance(queue)).count();
        self.empty_bin();
        let register = self.register.bypass();
        let serving = register.serving.as_ref().filter(|_| register.phase != Phase::Changing);
        // Taken under the lock, they cannot include the old handles of a swap that is yet to come.
        let leftovers = serving.map(|it| (it.instance.guard(), it.instance.take_leftovers()));
        let is_done = waiting == 0 && self.bin.is_empty() && self.destroying.load(SeqCst) == 0;
        drop(register);
        if let Some((instance, handles)) = leftovers {
            instance.destroy_all(handles);
        }
        is_done
    }

    /// Has the running generation give back the freed memory that it keeps for reuse, on one device
    /// or on all. What the program has dropped is freed first, as far as its work has ended.
    pub(crate) fn trim_pools(self: &Arc<Self>, only: Option<&Device>) -> Result<()> {
        let serving = self.serving()?;
        self.sweep();
        let _freeing = self.begin_freeing();
        match only {
            Some(device) => serving.trim_pool(serving.handle_of(device)?),
            None => serving.trim_pools(),
        }
    }

    pub(super) fn begin_freeing(self: &Arc<Self>) -> Freeing {
        self.destroying.fetch_add(1, SeqCst);
        Freeing(self.clone())
    }

    /// Trims the pools of a generation that has just been replaced, since its successor cannot use
    /// that memory. That may wait for the device, so it happens on a thread of its own.
    pub(super) fn trim_replaced(old: &Arc<Serving>, freeing: Freeing) {
        let (trimmed, kept_loaded) = (ServingGuard::new(old), ServingGuard::new(old));
        // With no thread to be had, or after a failure, the memory goes when the generation stops.
        let _ = crate::sync::spawn("hotbay-trim", move || {
            let _ = TimeLimit::new(WAIT_FOR_TRIM).run("freeing", move |_| trimmed.trim_pools());
            drop((freeing, kept_loaded));
        });
    }

    /// Has the release poller [`sweep`](Self::sweep) once, so that the caller calls no plugin.
    pub(super) fn sweep_soon(self: &Arc<Self>) {
        let bay = self.clone();
        // With no thread to be had, the next health check sweeps.
        let _ = self.releases.add(move || {
            bay.sweep();
            true
        });
    }
}

/// Unloads a backend that has outlived its host.
pub(super) fn unload(serving: Arc<Serving>, limit: Duration) {
    let unloaded = TimeLimit::new(limit).run("unloading", move |_| Ok(serving.instance.unload()));
    match unloaded {
        Ok(ending) => ending.unwrap_or_default().warn(),
        Err(error) => tracing::warn!("a backend did not unload cleanly: {error}"),
    }
}
