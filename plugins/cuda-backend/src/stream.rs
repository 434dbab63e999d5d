//! Streams and events. cust's own types would make every stream wait for the default one.

use std::fmt;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cust::sys::{self, CUevent, CUresult, CUstream};
use hotbay_plugin_api::{Error, ErrorKind, Native, Progress, Result, Streams, driver};

use crate::context::Context;
use crate::device::Gpu;
use crate::driver::Checked;
use crate::memory::{Block, Buffer};
use crate::ops::BlasHandle;
use crate::{Cuda, lock};

/// The driver's stream.
pub(crate) struct Queue {
    raw: CUstream,
    context: Arc<Context>,
}

// SAFETY: the driver's handles may be used from any thread, and from several at once.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Queue {
    pub(crate) fn new(context: &Arc<Context>, priority: u8) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // The driver's numbers fall as priority rises, and it clamps them.
        let priority = -i32::from(priority);
        // SAFETY: the pointer is to a local.
        context.call(|| unsafe { sys::cuStreamCreateWithPriority(&mut raw, flags, priority) })?;
        Ok(Self { raw, context: Arc::clone(context) })
    }

    pub(crate) fn raw(&self) -> CUstream {
        self.raw
    }

    /// The context must be current.
    pub(crate) fn poll(&self) -> Result<Progress> {
        // SAFETY: the stream lives.
        progress(unsafe { sys::cuStreamQuery(self.raw) })
    }

    /// Waits for the queued work, however long it takes. The context must be current.
    pub(crate) fn finish(&self) -> Result<()> {
        // SAFETY: the stream lives.
        Ok(unsafe { sys::cuStreamSynchronize(self.raw) }.checked()?)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: this is the stream's last use.
        self.context.release(|| unsafe { sys::cuStreamDestroy_v2(self.raw) });
    }
}

/// What one stream's work needs for itself. Each part is made when it is first needed.
#[derive(Default)]
pub(crate) struct Workspace {
    /// For the partial results of a reduction.
    pub(crate) partials: Option<Block>,
    pub(crate) blas: Option<BlasHandle>,
}

/// A stream of the program's.
pub struct Stream {
    pub(crate) queue: Queue,
    pub(crate) workspace: Workspace,
    pub(crate) gpu: Arc<Gpu>,
}

impl Stream {
    /// Has `work` queue something with the context current, as the debugging switches say.
    #[inline]
    pub(crate) fn submit<T>(
        &self,
        what: fmt::Arguments<'_>,
        work: impl FnOnce(CUstream) -> Result<T>,
    ) -> Result<T> {
        let Gpu { shared, context, info, .. } = &*self.gpu;
        if shared.log_launches.load(Relaxed) {
            tracing::info!("cuda:{} stream {:p}: {what}", info.ordinal, self.queue.raw);
        }
        context.run(|| {
            let queued = work(self.queue.raw)?;
            if shared.synchronous.load(Relaxed) {
                self.queue.finish().map_err(|error| {
                    Error::new(error.kind(), format!("{what}: {error}"))
                        .with_code(error.code())
                        .with_help(error.help())
                })?;
            }
            Ok(queued)
        })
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

/// A point in a stream.
pub struct Event {
    raw: CUevent,
    context: Arc<Context>,
}

// SAFETY: the driver's handles may be used from any thread, and from several at once.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the event's last use. The driver lets it go before it has happened.
        self.context.release(|| unsafe { sys::cuEventDestroy_v2(self.raw) });
    }
}

fn progress(result: CUresult) -> Result<Progress> {
    if result == CUresult::CUDA_ERROR_NOT_READY {
        return Ok(Progress::Pending);
    }
    result.checked()?;
    Ok(Progress::Done)
}

/// A lost context runs nothing more. After any other failed poll the work may still run, and the
/// host would take an error for its end, so `finish` waits for it first.
fn wait(
    timeout: Duration,
    poll: impl Fn() -> Result<Progress>,
    finish: impl FnOnce() -> Result<()>,
) -> Result<Progress> {
    match driver::poll(timeout, poll) {
        Err(error) if error.kind() != ErrorKind::DeviceLost => finish().and(Err(error)),
        ended => ended,
    }
}

impl Streams for Cuda {
    type Stream = Stream;
    type Event = Event;

    fn create_stream(&self, device: u32) -> Result<Stream> {
        let gpu = Arc::clone(self.gpu(device)?);
        let queue = Queue::new(&gpu.context, self.config.stream_priority)?;
        let workspace = lock(&gpu.workspaces).pop().unwrap_or_default();
        Ok(Stream { queue, workspace, gpu })
    }

    fn wait_stream(&self, stream: &mut Stream, timeout: Duration) -> Result<Progress> {
        let queue = &stream.queue;
        queue.context.run(|| wait(timeout, || queue.poll(), || queue.finish()))
    }

    fn record(&self, stream: &mut Stream) -> Result<Event> {
        let context = &stream.gpu.context;
        context.run(|| {
            let mut raw = null_mut();
            // SAFETY: the pointer is to a local. With no flag, the event is timed.
            unsafe { sys::cuEventCreate(&mut raw, 0) }.checked()?;
            let event = Event { raw, context: Arc::clone(context) };
            // SAFETY: both live, in this context.
            unsafe { sys::cuEventRecord(event.raw, stream.queue.raw) }.checked()?;
            Ok(event)
        })
    }

    fn order_after(&self, stream: &mut Stream, event: &Event) -> Result<()> {
        // SAFETY: both live.
        event.context.call(|| unsafe { sys::cuStreamWaitEvent(stream.queue.raw, event.raw, 0) })
    }

    fn wait_event(&self, event: &Event, timeout: Duration) -> Result<Progress> {
        // SAFETY: the event lives.
        let poll = || progress(unsafe { sys::cuEventQuery(event.raw) });
        // SAFETY: the event lives.
        let finish = || Ok(unsafe { sys::cuEventSynchronize(event.raw) }.checked()?);
        event.context.run(|| wait(timeout, poll, finish))
    }

    fn elapsed(&self, from: &Event, to: &Event) -> Result<i64> {
        let mut millis = 0.0;
        // SAFETY: both events live, and the pointer is to a local.
        from.context.call(|| unsafe { sys::cuEventElapsedTime(&mut millis, from.raw, to.raw) })?;
        Ok((f64::from(millis) * 1e6).round() as i64)
    }
}

impl Native for Cuda {
    fn enter(&self, stream: &mut Stream) -> Result<u64> {
        stream.gpu.context.enter()?;
        Ok(stream.queue.raw.expose_provenance() as u64)
    }

    fn address(&self, buffer: &Buffer) -> Result<u64> {
        Ok(buffer.address())
    }

    fn leave(&self, stream: &mut Stream) -> Result<()> {
        stream.gpu.context.leave()
    }
}
