//! Deadlines and cancellation, and running a plugin's code under them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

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

pub(crate) fn gone() -> Error {
    Error::new(Code::UNAVAILABLE, "the host ended before the work did", "keep the `Host` alive")
}
