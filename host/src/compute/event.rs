//! Points in a stream, which can be polled, waited for, awaited and timed.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::context::Context;
use crate::error::Result;
use crate::task::Task;

/// A point in a stream. Its outcome and its time survive a swap. Clones are the same event.
#[derive(Clone)]
pub struct StreamEvent(Arc<Inner>);

struct Inner {
    context: Context,
    /// Its place in the bay's register.
    index: usize,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.context.bay().release_event(self.index);
    }
}

impl StreamEvent {
    pub(super) fn new(context: &Context, index: usize) -> Self {
        Self(Arc::new(Inner { context: context.clone(), index }))
    }

    pub(super) fn context(&self) -> &Context {
        &self.0.context
    }

    pub(super) fn index(&self) -> usize {
        self.0.index
    }

    /// Whether it has happened. If the work before it failed, that is the error.
    pub fn is_done(&self) -> Result<bool> {
        self.context().bay().poll_event(self.index(), Duration::ZERO)
    }

    /// Waits until it has happened.
    pub fn wait(&self) -> Result<()> {
        self.wait_timeout(Duration::MAX)
    }

    /// [`wait`](Self::wait), failing with [`Code::TIMEOUT`](crate::Code) after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.context().bay().wait_event(self.index(), timeout)
    }

    /// [`wait`](Self::wait), as a future. An event can also be awaited itself.
    pub fn wait_async(&self) -> Task<()> {
        self.context().bay().wait_event_async(self.index(), self.clone())
    }

    /// Waits for both events, which are of one device, and returns the time from `earlier` to
    /// this one; zero if it was not earlier. The device must claim `profiling`.
    pub fn elapsed_since(&self, earlier: &Self) -> Result<Duration> {
        let device = self.context().device();
        device.check_owns(earlier.context().device(), "event")?;
        earlier.wait()?;
        self.wait()?;
        self.context().bay().time_between(device, [earlier.index(), self.index()])
    }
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
