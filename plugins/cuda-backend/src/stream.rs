//! The program's streams, and the one path by which work enters them.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cust::sys::CUstream;
use hotbay_plugin_api::driver::lock;
use hotbay_plugin_api::{Error, Result};

use crate::driver::{Function, Queue, Shape};
use crate::gpu::{Gpu, Workspace};

/// A stream of the program's.
pub struct Stream {
    pub(crate) queue: Queue,
    pub(crate) workspace: Workspace,
    pub(crate) gpu: Arc<Gpu>,
}

impl Stream {
    pub(crate) fn new(gpu: Arc<Gpu>, priority: u8) -> Result<Self> {
        let queue = gpu.pool.with_room(|| Queue::new(&gpu.context, priority))?;
        let workspace = lock(&gpu.workspaces).pop().unwrap_or_default();
        Ok(Self { queue, workspace, gpu })
    }

    /// Has `work` queue something with the context current, as the debugging switches say. If it
    /// fails for lack of memory, it must have queued nothing, and may be called again.
    #[inline]
    pub(crate) fn submit<T>(
        &self,
        what: fmt::Arguments<'_>,
        work: impl Fn(CUstream) -> Result<T>,
    ) -> Result<T> {
        let Gpu { shared, context, info, pool, .. } = &*self.gpu;
        if shared.log_launches.load(Relaxed) {
            tracing::info!("cuda:{} stream {:p}: {what}", info.ordinal, self.queue.raw());
        }
        let queued = pool.with_room(|| context.enqueue(|| work(self.queue.raw())))?;
        if shared.synchronous.load(Relaxed) {
            self.queue.finish().map_err(|error| {
                Error::new(error.kind(), format!("{what}: {error}"))
                    .with_code(error.code())
                    .with_help(error.help())
            })?;
        }
        Ok(queued)
    }

    /// Queues a run of a kernel. Each parameter is the first bytes of its slot.
    ///
    /// # Safety
    ///
    /// There must be a slot for each parameter, and the kernel, so launched, must touch only
    /// memory that is its to touch until it ends.
    #[inline]
    pub(crate) unsafe fn launch(
        &self,
        kernel: &Function,
        shape: Shape,
        slots: &[u64],
    ) -> Result<()> {
        let Shape { grid, block, shared_bytes } = shape;
        let what = format_args!(
            "kernel {} on grid {grid:?}, block {block:?}, {shared_bytes} shared bytes",
            kernel.name
        );
        // SAFETY: the caller's promise, and `submit` makes the context current.
        self.submit(what, |raw| unsafe { kernel.launch(raw, shape, slots) })?;
        self.gpu.shared.launches.fetch_add(1, Relaxed);
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let workspace = std::mem::take(&mut self.workspace);
        if let Some(handle) = &workspace.blas {
            handle.leave_stream();
        }
        if workspace.partials.is_some() || workspace.blas.is_some() {
            lock(&self.gpu.workspaces).push(workspace);
        }
    }
}
