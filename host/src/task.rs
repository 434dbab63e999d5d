//! The future of work that takes long.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::budget::{Cancel, gone, spawn};
use crate::error::{Code, Error, Result};

struct Slot<T> {
    state: Mutex<(Option<Result<T>>, Option<Waker>)>,
    filled: Condvar,
    cancel: Cancel,
}

/// Work in progress. Await it on any runtime, or [`wait`](Self::wait) for it.
///
/// The work has begun whether or not the task is polled. Dropping the task cancels it.
#[must_use = "dropping a task cancels it"]
pub struct Task<T>(Arc<Slot<T>>);

/// The working end of a [`Task`]. Dropping it unanswered fails the task.
pub(crate) struct Reply<T>(Option<Arc<Slot<T>>>, Cancel);

impl<T> Reply<T> {
    pub(crate) fn cancel(&self) -> &Cancel {
        &self.1
    }

    pub(crate) fn send(mut self, result: Result<T>) {
        self.fill(result);
    }

    fn fill(&mut self, result: Result<T>) {
        let Some(slot) = self.0.take() else { return };
        let (_, waker) = std::mem::replace(&mut *slot.state.lock(), (Some(result), None));
        slot.filled.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.fill(Err(gone()));
        }
    }
}

impl<T> Task<T> {
    pub(crate) fn pair() -> (Self, Reply<T>) {
        let cancel = Cancel::default();
        let slot = Arc::new(Slot {
            state: Mutex::default(),
            filled: Condvar::new(),
            cancel: cancel.clone(),
        });
        (Self(slot.clone()), Reply(Some(slot), cancel))
    }

    pub(crate) fn ready(result: Result<T>) -> Self {
        let (task, reply) = Self::pair();
        reply.send(result);
        task
    }

    pub(crate) fn spawn(work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static) -> Self
    where
        T: Send + 'static,
    {
        let (task, reply) = Self::pair();
        let spawned = spawn("hotbay-task", move || {
            let result = work(reply.cancel());
            reply.send(result);
        });
        spawned.map_or_else(|error| Self::ready(Err(error)), |_| task)
    }

    /// Blocks until the work ends.
    pub fn wait(self) -> Result<T> {
        let mut state = self.0.state.lock();
        loop {
            match state.0.take() {
                Some(result) => return result,
                None => self.0.filled.wait(&mut state),
            }
        }
    }

    /// Blocks until the work ends, or cancels it after `timeout` and fails with
    /// [`Code::TIMEOUT`].
    pub fn wait_timeout(self, timeout: Duration) -> Result<T> {
        let mut state = self.0.state.lock();
        self.0.filled.wait_while_for(&mut state, |state| state.0.is_none(), timeout);
        state.0.take().unwrap_or_else(|| {
            let message = format!("the request did not finish within {timeout:?}");
            Err(Error::new(Code::TIMEOUT, message, "ask again, with more time"))
        })
    }

    /// Asks the work to give up. The task then ends with [`Code::CANCELLED`], unless the work
    /// was past the point of stopping.
    pub fn cancel(&self) {
        self.0.cancel.raise();
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let mut state = self.0.state.lock();
        state.0.take().map(Poll::Ready).unwrap_or_else(|| {
            state.1 = Some(context.waker().clone());
            Poll::Pending
        })
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl<T> std::fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Task").finish_non_exhaustive()
    }
}
