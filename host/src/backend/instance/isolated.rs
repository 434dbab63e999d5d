//! The calls that matter only to an [`Instance`] in a worker. One in this process has nothing to do.

#![cfg_attr(windows, expect(unused_variables, reason = "Windows has no workers"))]

use std::ops::Range;

use super::{Home, Instance, if_isolated};
use crate::backend::handles::{BufferHandle, Place, StreamHandle};
use crate::backend::reports::ListedDevice;
use crate::backend::worker_terms::{Limits, WorkerTerms};
use crate::error::{Error, Result};
use crate::time_limit::Cancel;

impl Instance {
    /// An instance in a worker. None of the plugin's code is mapped in this process.
    pub(crate) fn isolated(terms: WorkerTerms, flag: &Cancel) -> Result<Self> {
        #[cfg(unix)]
        return super::Proxy::load(terms, flag).map(|proxy| Self::at(Home::Worker(proxy)));
        #[cfg(windows)]
        unreachable!("the settings allow no isolation on Windows")
    }

    /// The id of the worker's process, unless it is being replaced.
    pub(crate) fn worker_pid(&self) -> Option<u32> {
        if_isolated!(self, proxy => proxy.pid(), else None)
    }

    pub(crate) fn set_limits(&self, limits: Limits) {
        if_isolated!(self, proxy => proxy.set_limits(limits), else ())
    }

    /// From now on a worker that crashes is replaced. A swap's commit has the same effect.
    pub(crate) fn begin_serving(&self) {
        if_isolated!(self, proxy => proxy.serve(), else ())
    }

    /// What isolation cannot do for these devices, if there is such a thing.
    pub(crate) fn isolation_warning(&self, devices: &[ListedDevice]) -> Option<Error> {
        if_isolated!(self, proxy => proxy.warning(devices), else None)
    }

    /// The kernels on this stream are the host's own, so a crash in one is the build's doing.
    pub(crate) fn trust(&self, stream: StreamHandle) {
        if_isolated!(self, proxy => proxy.trust(stream), else ())
    }

    /// Takes away the worker's right to write to a buffer that no queued work uses.
    pub(crate) fn freeze(&self, buffer: BufferHandle) -> Result<()> {
        if_isolated!(self, proxy => proxy.freeze(buffer), else Ok(()))
    }

    /// Takes on the buffers that `old` has now, ahead of a swap, so that the pause has little to do.
    pub(crate) fn follow(&self, old: &Self) -> Result<()> {
        if_isolated!(old, old => if_isolated!(self, next => next.follow(old), else Ok(())), else Ok(()))
    }

    /// Reads a buffer for a swap, even bytes that are [`lost`](Self::lost). It returns `None` in
    /// this process, where an ordinary download does that.
    pub(crate) fn salvage(&self, from: Place, to: &mut [u8]) -> Option<Result<()>> {
        if_isolated!(self, proxy => Some(proxy.salvage(from, to)), else None)
    }

    /// The bytes of a buffer that ended with a worker and have not been written since, and the error
    /// that a read of them gives.
    pub(crate) fn lost(&self, buffer: BufferHandle) -> Option<(Vec<Range<usize>>, Error)> {
        if_isolated!(self, proxy => proxy.lost(buffer), else None)
    }

    /// Takes away the right to write from a generation that was refused. It may have mapped the
    /// serving generation's buffers, and has yet to be stopped.
    pub(crate) fn withdraw(&self) {
        if_isolated!(self, proxy => proxy.commit(&[], false), else ())
    }

    /// Stops the backend and ends its worker, so that another build can have the device. No work may
    /// be queued. Calls wait until [`resume`](Self::resume), or fail once a swap has been committed.
    pub(crate) fn pause(&self) -> Result<()> {
        if_isolated!(self, proxy => proxy.pause(), else Ok(()))
    }

    /// Whether a call would have to wait for a worker.
    pub(crate) fn is_down(&self) -> bool {
        if_isolated!(self, proxy => proxy.is_down(), else false)
    }

    /// Has a new worker take over from the one that was paused.
    pub(crate) fn resume(&self) {
        if_isolated!(self, proxy => proxy.serve(), else ())
    }
}
