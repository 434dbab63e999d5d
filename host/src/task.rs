//! Work that takes long: its future, its deadline and its cancellation.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::error::{Code, Error, Result};

/// A flag that asks work to give up.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cancel(Arc<AtomicBool>);

impl Cancel {
    pub(crate) fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// How long one step may take, and who may call it off.
#[derive(Clone, Debug)]
pub(crate) struct Budget {
    pub(crate) limit: Duration,
    pub(crate) cancels: Vec<Cancel>,
}

impl Budget {
    pub(crate) fn new(limit: Duration) -> Self {
        Self { limit, cancels: Vec::new() }
    }

    /// No deadline; only `cancel` ends it.
    pub(crate) fn until(cancel: &Cancel) -> Self {
        Self { limit: Duration::MAX, cancels: vec![cancel.clone()] }
    }

    /// Fails if `what`, begun at `since`, should give up.
    pub(crate) fn check(&self, since: Instant, what: &str) -> Result<()> {
        if self.cancels.iter().any(Cancel::is_raised) {
            return Err(Error::new(Code::CANCELLED, format!("{what} was cancelled"), "ask again"));
        }
        if since.elapsed() >= self.limit {
            let message = format!("{what} did not finish within {:?}", self.limit);
            let help = "if it is only slow, allow more time (`timeout_seconds`, `drain_seconds`)";
            return Err(Error::new(Code::TIMEOUT, message, help));
        }
        Ok(())
    }

    /// Looks at `done` until it is true, often at first and then less so.
    pub(crate) fn poll(&self, what: &str, mut done: impl FnMut() -> bool) -> Result<()> {
        let since = Instant::now();
        while !done() {
            self.check(since, what)?;
            let nap = since.elapsed() / 16;
            thread::sleep(nap.clamp(Duration::from_micros(50), Duration::from_millis(10)));
        }
        Ok(())
    }

    /// Runs a plugin's code on a thread of its own, and abandons the thread if the budget runs
    /// out. `work` is then told through its flag, and its result is dropped on that thread.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        what: &str,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let since = Instant::now();
        self.check(since, what)?;
        let (abandoned, (sender, receiver)) = (Cancel::default(), mpsc::sync_channel(0));
        let flag = abandoned.clone();
        let thread = spawn("hotbay-step", move || drop(sender.send(work(&flag))))?;
        loop {
            match receiver.recv_timeout(Duration::from_millis(10)) {
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    self.check(since, what).inspect_err(|_| abandoned.raise())?;
                }
                ended => {
                    // Joining lets the plugin's thread-local destructors run while it is mapped.
                    let _ = thread.join();
                    return ended.unwrap_or_else(|_| Err(gone()));
                }
            }
        }
    }
}

pub(crate) fn spawn(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<thread::JoinHandle<()>> {
    thread::Builder::new().name(name.to_owned()).spawn(work).map_err(|error| {
        let message = format!("a thread could not start: {error}");
        Error::new(Code::UNAVAILABLE, message, "raise the limit on processes or memory")
    })
}

fn gone() -> Error {
    Error::new(Code::UNAVAILABLE, "the host ended before the work did", "keep the `Host` alive")
}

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
