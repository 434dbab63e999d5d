//! A queue of work, and waiting for it. The methods that queue work are beside that work's types.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hotbay_plugin_api::{DeviceKind, Element, Scalar};
use parking_lot::{Mutex, MutexGuard};

use super::buffer::{Buffer, Slice};
use super::context::Context;
use super::event::StreamEvent;
use crate::bay::{Bay, Command, Queue};
use crate::error::{Error, Result};
use crate::task::Task;

/// A queue of work on one device, run in order.
///
/// Most calls return while their work is still queued. If that work then fails, the next call that
/// waits for the stream returns the error, and so does every read of the bytes that it wrote. A
/// stream takes at least 65,536 commands that have not ended; past that, a call waits for room.
///
/// Clones are the same stream. Threads that each have their own queue work with no shared lock.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    /// The context's, kept here to spare each call two steps.
    bay: Arc<Bay>,
    queue: Arc<Queue>,
    context: Context,
    workspace: Mutex<Workspace>,
}

/// The scratch memory of the named ops that run on one stream.
#[derive(Default)]
pub(super) struct Workspace {
    pub(super) buffer: Option<Buffer<u8>>,
    /// How many of its bytes the latest call that needed any was given.
    pub(super) used: usize,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.bay.release_stream(&self.queue);
    }
}

impl Context {
    /// Makes a queue of work.
    pub fn create_stream(&self) -> Result<Stream> {
        let queue = self.bay().make_stream(self.device())?;
        let (bay, workspace) = (self.bay().clone(), Mutex::default());
        Ok(Stream(Arc::new(Inner { bay, queue, context: self.clone(), workspace })))
    }
}

impl Stream {
    /// The context that it came from.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    #[inline(always)]
    pub(super) fn bay(&self) -> &Arc<Bay> {
        &self.0.bay
    }

    #[inline(always)]
    pub(super) fn queue(&self) -> &Arc<Queue> {
        &self.0.queue
    }

    pub(super) fn workspace(&self) -> MutexGuard<'_, Workspace> {
        self.0.workspace.lock()
    }

    #[inline(always)]
    pub(super) fn submit(&self, command: &Command<'_>) -> Result<()> {
        self.bay().submit(self.queue(), command)
    }

    /// Counts a call that the host refuses.
    #[cold]
    pub(super) fn refuse(&self, error: Error) -> Error {
        self.bay().refuse(self.context().device(), error)
    }

    /// Fails unless two named operands are equally long.
    #[inline(always)]
    pub(super) fn same_len(&self, first: (&str, usize), second: (&str, usize)) -> Result<()> {
        if first.1 == second.1 {
            return Ok(());
        }
        Err(self.unequal(first.0, first.1, second.0, second.1))
    }

    /// It takes no tuples, which the caller would build in memory even when the lengths agree.
    #[cold]
    fn unequal(&self, first: &str, len: usize, second: &str, other: usize) -> Error {
        let message = format!("{first} has {len} elements, and {second} has {other}");
        self.refuse(Error::invalid(message, "pass equal lengths, using a slice if need be"))
    }

    /// Allocates `len` elements of device memory, with arbitrary values.
    ///
    /// It may be the memory of a dropped buffer that only this stream's queued work still uses, so
    /// a loop that runs ahead of the device needs no more memory than one turn does. Any stream may
    /// use the buffer, but another may first have to wait for the work queued here so far.
    /// [`Context::alloc`] avoids that.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        match self.reuse(len)? {
            Some(buffer) => Ok(buffer),
            None => self.context().alloc(len),
        }
    }

    /// [`alloc`](Self::alloc), with zeros. It may queue the zeroing on this stream.
    pub fn alloc_zeroed<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = match self.reuse(len)? {
            Some(buffer) => buffer,
            // A backend's own zeroing is done when it returns, so on a GPU it would wait.
            None if self.context().accelerator().kind() == DeviceKind::Gpu => {
                self.context().alloc(len)?
            }
            None => return self.context().alloc_zeroed(len),
        };
        let to = Slice::from(&buffer).region;
        self.submit(&Command::Fill { to, value: Scalar::new(0_u8), count: len * size_of::<T>() })?;
        Ok(buffer)
    }

    /// If nothing can be reused, it frees what it can, which the backend may then reuse.
    fn reuse<T: Element>(&self, len: usize) -> Result<Option<Buffer<T>>> {
        let reused = Buffer::reuse(self.context(), self.queue(), len)?;
        if reused.is_none() {
            self.bay().sweep_stream(self.queue());
        }
        Ok(reused)
    }

    /// Waits for all queued work, and returns its first failure since the last wait.
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_timeout(Duration::MAX)
    }

    /// [`synchronize`](Self::synchronize), failing with [`Code::TIMEOUT`](crate::Code) if the work
    /// takes longer than `timeout`. The work goes on.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.bay().synchronize(self.queue(), timeout)
    }

    /// [`synchronize`](Self::synchronize), as a future. A download after it does not wait. If the
    /// future is dropped, a failure is kept for the next wait.
    ///
    /// It also waits out a swap that needs this stream to stay idle. So in a task that awaits it
    /// before it queues work, the thread is held for a few milliseconds at most.
    pub fn synchronize_async(&self) -> Task<()> {
        self.bay().synchronize_async(self.queue())
    }

    /// Whether all queued work has ended. A failure is kept for the next wait.
    pub fn is_idle(&self) -> Result<bool> {
        self.bay().is_idle(self.queue())
    }

    /// Makes an event that happens when the work queued so far has ended.
    pub fn record(&self) -> Result<StreamEvent> {
        Ok(StreamEvent::new(self.context(), self.bay().record(self.queue())?))
    }

    /// Holds back this stream's later work until `event` has happened. For an event of another
    /// device, the calling thread waits.
    pub fn wait_for(&self, event: &StreamEvent) -> Result<()> {
        if event.context().accelerator() != self.context().accelerator() {
            return event.wait();
        }
        self.bay().order_after_event(self.queue(), event.index())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.context().device().id()).finish()
    }
}
