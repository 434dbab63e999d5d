//! Lets go of buffers and kernels. None of this waits for a worker that is being replaced.

use std::sync::atomic::Ordering::Release;

use hotbay_plugin_api::{ErrorKind, MemoryKind};
use parking_lot::MutexGuard;

use super::{Proxy, Role, State, Using};
use crate::backend::handles::{BufferHandle, DeviceHandle, KernelHandle};
use crate::backend::isolation::ledger::Record;
use crate::backend::isolation::wire::message::{BufferShape, Request};
use crate::error::Result;

/// What the ledger no longer has, and a worker may. A buffer keeps its number and its memory until
/// that worker has let go.
#[derive(Default)]
pub(super) struct Orphans {
    buffers: Vec<(u64, Option<Record>)>,
    kernels: Vec<u64>,
}

impl State {
    /// A worker that is starting or paused may have them, and cannot be told yet.
    pub(super) fn can_release_orphans(&self) -> bool {
        let is_out_of_reach =
            self.starting.is_some() || (self.role == Role::Paused && self.living().is_some());
        !(is_out_of_reach || (self.orphans.buffers.is_empty() && self.orphans.kernels.is_empty()))
    }

    pub(super) fn orphan(&mut self, buffers: impl IntoIterator<Item = u64>) {
        let taken = buffers.into_iter().map(|number| (number, self.ledger.set(number, None)));
        self.orphans.buffers.extend(taken);
    }
}

impl Using<'_> {
    /// A worker that has died has let go of everything.
    pub(super) fn unless_dead(&self, outcome: Result<()>) -> Result<()> {
        if self.is_dead() { Ok(()) } else { outcome }
    }
}

impl Proxy {
    /// Has the worker let go of the orphans. What cannot be released now, the minder releases.
    pub(super) fn release_orphans(&self, mut state: MutexGuard<State>) -> Result<()> {
        self.has_lost.store(!state.ledger.lost.is_empty(), Release);
        if !state.can_release_orphans() {
            return Ok(());
        }
        let Orphans { buffers, kernels } = std::mem::take(&mut state.orphans);
        let worker = self.present(&mut state);
        drop(state);
        let numbers: Vec<_> = buffers.iter().map(|(number, _)| *number).collect();
        let mut freed = Ok(());
        if let Some(worker) = &worker {
            let free = (!numbers.is_empty()).then(|| Request::Free(numbers.clone()));
            for request in kernels.into_iter().map(Request::DestroyKernel).chain(free) {
                freed = freed.and(worker.call(request, worker.work));
            }
        }
        drop(buffers);
        let mut state = self.state.lock();
        for number in numbers {
            state.ledger.unreserve(number);
        }
        drop(state);
        worker.map_or(Ok(()), |worker| {
            worker.unless_dead(freed.and(worker.unmap_unused(worker.work)))
        })
    }

    pub(super) fn free(&self, buffer: BufferHandle) -> Result<()> {
        let mut state = self.state.lock();
        let BufferShape { device, kind, .. } = state.ledger.get(buffer.0).shape;
        // A GPU's limit is meant for its own memory, and may be none. Pinned memory is the machine's.
        let is_kept = (kind == MemoryKind::Device || !state.device(device).is_gpu)
            && matches!(state.role, Role::Candidate | Role::Serving)
            && state.living().is_some();
        let limit = state.device(device).pool_limit.filter(|_| is_kept).unwrap_or(0);
        let evicted = state.ledger.add_spare(buffer.0, limit);
        if evicted.is_empty() {
            return Ok(());
        }
        state.orphan(evicted);
        self.release_orphans(state)
    }

    pub(super) fn destroy_kernel(&self, kernel: KernelHandle) -> Result<()> {
        let mut state = self.state.lock();
        state.ledger.kernels.remove(&kernel.0);
        state.orphans.kernels.push(kernel.0);
        self.release_orphans(state)
    }

    /// Frees the spares of one device, or of all.
    pub(super) fn release_spares(&self, only: Option<DeviceHandle>) -> Result<()> {
        let mut state = self.state.lock();
        let spares = state.ledger.take_spares(only);
        state.orphan(spares);
        self.release_orphans(state)
    }

    /// [`ask`](Self::ask), for an attempt that needs memory. If it finds none, the spares make way.
    pub(super) fn ask_with_room<T>(&self, attempt: impl Fn(&Using) -> Result<T>) -> Result<T> {
        match self.ask(&attempt) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.release_spares(None)?;
                self.ask(|worker| worker.unmap_unused(worker.work).and_then(|()| attempt(worker)))
            }
            outcome => outcome,
        }
    }

    pub(crate) fn trim_pool(&self, device: DeviceHandle) -> Result<()> {
        self.release_spares(Some(device))?;
        let Some(worker) = self.present(&mut self.state.lock()) else { return Ok(()) };
        let trim = |()| worker.call(Request::TrimPool(worker.device(device)?), worker.work);
        worker.unless_dead(worker.unmap_unused(worker.work).and_then(trim))
    }
}
