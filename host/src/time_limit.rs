//! Time limits and cancellation, and running a plugin's code under them.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use crate::error::{Code, Error, Result};
use crate::sync::{self, AtomicBool, AtomicU64, Condvar, Instant, Mutex};

/// How often a thread that waits for watched work looks at the clock and the cancellations.
const TICK: Duration = Duration::from_millis(10);

/// A flag that asks work to give up.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cancel(Arc<AtomicBool>);

impl Cancel {
    pub(crate) fn raise(&self) {
        self.0.store(true, SeqCst);
    }

    pub(crate) fn is_raised(&self) -> bool {
        self.0.load(SeqCst)
    }
}

fn any(cancels: &[Cancel]) -> bool {
    cancels.iter().any(Cancel::is_raised)
}

/// How long one step may take, and who may call it off. Each use starts the clock anew.
#[derive(Clone, Debug)]
pub(crate) struct TimeLimit {
    pub(crate) length: Duration,
    /// Any of these ends a wait, and has [`run`](Self::run) abandon its thread.
    pub(crate) abandon_on: Vec<Cancel>,
    /// Any of these ends a wait too, but `run` only asks its work to give up, and waits for it.
    pub(crate) ask_on: Vec<Cancel>,
}

impl TimeLimit {
    pub(crate) fn new(length: Duration) -> Self {
        Self { length, abandon_on: Vec::new(), ask_on: Vec::new() }
    }

    pub(crate) fn endless() -> Self {
        Self::new(Duration::MAX)
    }

    /// A limit that only `cancel` ends.
    pub(crate) fn until(cancel: &Cancel) -> Self {
        Self { abandon_on: vec![cancel.clone()], ..Self::endless() }
    }

    /// Fails if `what` has been called off.
    pub(crate) fn check_cancels(&self, what: &str) -> Result<()> {
        if any(&self.abandon_on) || any(&self.ask_on) { Err(cancelled(what)) } else { Ok(()) }
    }

    /// Fails if `what`, begun at `since`, has been called off or has run out of time.
    pub(crate) fn check(&self, since: Instant, what: &str) -> Result<()> {
        self.check_cancels(what)?;
        if since.elapsed() >= self.length { Err(self.timed_out(what)) } else { Ok(()) }
    }

    fn timed_out(&self, what: &str) -> Error {
        let message = format!("{what} did not finish within {:?}", self.length);
        let help = "if it is only slow, allow more time (`timeout_seconds`, `drain_seconds`)";
        Error::new(Code::TIMEOUT, message, help)
    }

    /// Calls `done` until it answers true, often at first and then less often.
    pub(crate) fn poll(&self, what: &str, mut done: impl FnMut() -> bool) -> Result<()> {
        let since = Instant::now();
        while !done() {
            self.check(since, what)?;
            sync::sleep((since.elapsed() / 16).clamp(Duration::from_micros(50), TICK));
        }
        Ok(())
    }

    /// Runs code that calls a plugin on a thread of its own, and waits for the result.
    ///
    /// The clock restarts at each [`Watch::proceed`]. When the time runs out, the thread is
    /// abandoned: `work` is told to give up, and its result is dropped on that thread. If `work`
    /// was only asked to give up, its failure is reported as the cancellation, and its success
    /// stays a success.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        what: &str,
        work: impl FnOnce(&Watch) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if any(&self.abandon_on) {
            return Err(cancelled(what));
        }
        let (watch, result) = (Arc::<Watch>::default(), Arc::new(Mutex::new(None)));
        let (returning, out) = (Returning(watch.clone()), result.clone());
        let thread = sync::spawn("hotbay-step", move || {
            let outcome = work(&returning.0);
            *out.lock() = Some(outcome);
            drop(returning);
        })?;
        self.supervise(&watch, what)?;
        // Joining lets the plugin's thread-local destructors run while the plugin is mapped.
        let _ = thread.join();
        let outcome = result.lock().take().unwrap_or_else(|| Err(gone()));
        outcome.map_err(|error| if watch.give_up.is_raised() { cancelled(what) } else { error })
    }

    /// Waits until the work has returned. An error means that the work was abandoned.
    fn supervise(&self, watch: &Watch, what: &str) -> Result<()> {
        let (mut steps, mut since) = (0, Instant::now());
        let mut fate = watch.fate.lock();
        loop {
            match *fate {
                Fate::Returned => return Ok(()),
                Fate::Watched => {
                    let now = watch.steps.load(Relaxed);
                    if std::mem::replace(&mut steps, now) != now {
                        since = Instant::now();
                    }
                    if any(&self.ask_on) {
                        watch.give_up.raise();
                    }
                    if any(&self.abandon_on) || since.elapsed() >= self.length {
                        watch.give_up.raise();
                        *fate = Fate::Abandoned;
                        return self.check_cancels(what).and_then(|()| Err(self.timed_out(what)));
                    }
                }
                Fate::Finishing | Fate::Abandoned => {}
            }
            watch.returned.wait_for(&mut fate, TICK);
        }
    }
}

/// The link between work under [`TimeLimit::run`] and the thread that waits for it.
#[derive(Default)]
pub(crate) struct Watch {
    give_up: Cancel,
    steps: AtomicU64,
    fate: Mutex<Fate>,
    returned: Condvar,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Fate {
    #[default]
    Watched,
    /// The work will call no plugin again, so it is waited for however long it takes.
    Finishing,
    Abandoned,
    Returned,
}

impl Watch {
    /// The flag to pass to a plugin, which is raised when the work should give up.
    pub(crate) fn flag(&self) -> &Cancel {
        &self.give_up
    }

    /// Restarts the clock for the next call into a plugin, or fails if the work should give up.
    #[inline]
    pub(crate) fn proceed(&self) -> Result<()> {
        self.restart_clock();
        if self.give_up.is_raised() { Err(cancelled("the work")) } else { Ok(()) }
    }

    /// Restarts the clock for work that a cancellation can no longer stop.
    #[inline]
    pub(crate) fn restart_clock(&self) {
        self.steps.store(self.steps.load(Relaxed) + 1, Relaxed);
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        *self.fate.lock() == Fate::Abandoned
    }

    /// Passes the point after which the work cannot be abandoned, or fails if it already was. The
    /// work must call no plugin afterwards.
    pub(crate) fn finish(&self) -> Result<()> {
        let mut fate = self.fate.lock();
        if *fate == Fate::Abandoned {
            return Err(cancelled("the work"));
        }
        *fate = Fate::Finishing;
        Ok(())
    }
}

/// Wakes the waiting thread when the work returns or panics.
struct Returning(Arc<Watch>);

impl Drop for Returning {
    fn drop(&mut self) {
        *self.0.fate.lock() = Fate::Returned;
        self.0.returned.notify_all();
    }
}

#[cold]
pub(crate) fn cancelled(what: &str) -> Error {
    Error::new(Code::CANCELLED, format!("{what} was cancelled"), "ask again")
}

pub(crate) fn gone() -> Error {
    Error::new(Code::UNAVAILABLE, "the host ended before the work did", "keep the `Host` alive")
}
