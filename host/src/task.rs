//! The future of work that takes long.

mod pool;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

pub(crate) use pool::Pool;

use crate::error::{Code, Error, Result};
use crate::process::Process;
use crate::time_limit::{Cancel, cancelled, gone};

struct Slot<T> {
    process: Process,
    state: Mutex<State<T>>,
    filled: Condvar,
    cancel: Cancel,
}

struct State<T> {
    stage: Stage,
    result: Option<Result<T>>,
    /// Runs when the program takes the result, and never if it drops the task first.
    on_delivery: Option<Box<dyn FnOnce() + Send>>,
    waker: Option<Waker>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The work has changed nothing yet, so a cancellation can end the task at once.
    Waiting,
    Begun,
    Ended,
}

impl<T> Slot<T> {
    /// Gives the task its result, unless it has ended already.
    fn fill(&self, mut state: MutexGuard<'_, State<T>>, result: Result<T>) {
        if std::mem::replace(&mut state.stage, Stage::Ended) == Stage::Ended {
            return drop(state);
        }
        state.result = Some(result);
        let waker = state.waker.take();
        drop(state);
        self.filled.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

/// Hands the result to the program, if there is one.
fn deliver<T>(mut state: MutexGuard<'_, State<T>>) -> Option<Result<T>> {
    let (result, on_delivery) = (state.result.take()?, state.on_delivery.take());
    drop(state);
    if let Some(on_delivery) = on_delivery {
        on_delivery();
    }
    Some(result)
}

/// Work in progress. Await it on any runtime, or [`wait`](Self::wait) for it.
///
/// The work goes on whether or not the task is polled. Dropping the task cancels it.
#[must_use = "dropping a task cancels it"]
pub struct Task<T>(Arc<Slot<T>>);

/// The working end of a [`Task`]. Dropping it unanswered fails the task.
pub(crate) struct Reply<T>(Arc<Slot<T>>);

impl<T> Reply<T> {
    pub(crate) fn cancel(&self) -> &Cancel {
        &self.0.cancel
    }

    /// Says that the work is about to change something, so that from now on only the work decides
    /// how the task ends. Returns false if the task was cancelled first.
    #[must_use]
    pub(crate) fn begin(&self) -> bool {
        let mut state = self.0.state.lock();
        if state.stage == Stage::Waiting {
            state.stage = Stage::Begun;
        }
        state.stage == Stage::Begun
    }

    pub(crate) fn send(&self, result: Result<T>) {
        self.0.fill(self.0.state.lock(), result);
    }

    /// [`send`](Self::send)s, and has `on_delivery` run if the program ever takes that result.
    pub(crate) fn send_then(&self, result: Result<T>, on_delivery: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        if state.stage != Stage::Ended {
            state.on_delivery = Some(Box::new(on_delivery));
        }
        self.0.fill(state, result);
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        let state = self.0.state.lock();
        if state.stage != Stage::Ended {
            self.0.fill(state, Err(gone()));
        }
    }
}

impl<T> Task<T> {
    pub(crate) fn pair() -> (Self, Reply<T>) {
        let state = State { stage: Stage::Waiting, result: None, on_delivery: None, waker: None };
        let slot = Arc::new(Slot {
            process: Process::current(),
            state: Mutex::new(state),
            filled: Condvar::new(),
            cancel: Cancel::default(),
        });
        (Self(slot.clone()), Reply(slot))
    }

    pub(crate) fn ready(result: Result<T>) -> Self {
        let (task, reply) = Self::pair();
        reply.send(result);
        task
    }

    /// Blocks until the work ends.
    pub fn wait(self) -> Result<T> {
        self.wait_timeout(Duration::MAX)
    }

    /// Blocks until the work ends, or cancels it after `timeout` and fails with
    /// [`Code::TIMEOUT`].
    pub fn wait_timeout(self, timeout: Duration) -> Result<T> {
        self.0.process.check()?;
        let mut state = self.0.state.lock();
        self.0.filled.wait_while_for(&mut state, |state| state.result.is_none(), timeout);
        deliver(state).unwrap_or_else(|| {
            let message = format!("the request did not finish within {timeout:?}");
            Err(Error::new(Code::TIMEOUT, message, "ask again, with more time"))
        })
    }

    /// Asks the work to give up. The task then ends with [`Code::CANCELLED`], unless the work
    /// was past the point of stopping. Either way, every handle stays valid.
    pub fn cancel(&self) {
        if self.0.process.is_current() {
            self.0.cancel.raise();
            let state = self.0.state.lock();
            if state.stage == Stage::Waiting {
                self.0.fill(state, Err(cancelled("the request")));
            }
        }
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.0.process.check()?;
        let mut state = self.0.state.lock();
        if state.result.is_none() {
            state.waker = Some(context.waker().clone());
        }
        deliver(state).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if self.0.process.is_current() {
            // Nobody is left to wake.
            let waker = self.0.state.lock().waker.take();
            drop(waker);
            self.cancel();
        }
    }
}

impl<T> std::fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Task").finish_non_exhaustive()
    }
}
