//! One thread that looks again and again at any number of things that are not done yet.
//!
//! The ABI has no callback for the end of work, so the host must ask. A young job is asked often,
//! so that short work is seen promptly. An old one is asked rarely, and more rarely the more jobs
//! there are, so that waiting costs next to no processor time.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::process::Process;
use crate::sync::{self, Condvar, Instant, Mutex};

/// A job is seen to be done at most a sixteenth of its age late, within these bounds.
const SHORTEST_INTERVAL: Duration = Duration::from_micros(50);
const LONGEST_INTERVAL: Duration = Duration::from_millis(4);
/// With many jobs, an old one's interval is this much for each. A look takes about a hundredth of it.
const INTERVAL_FOR_EACH: Duration = Duration::from_micros(10);
/// The thread ends after this long with no job.
const LINGER: Duration = Duration::from_millis(500);

pub(super) struct Poller {
    process: Process,
    shared: Arc<Shared>,
}

struct Shared {
    name: &'static str,
    /// No job is looked at more often than this.
    least_interval: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By the time when each is due.
    jobs: BTreeMap<Instant, Vec<Job>>,
    count: usize,
    has_thread: bool,
    is_dropped: bool,
}

struct Job {
    since: Instant,
    /// Returns true when it is done. It must not block.
    look: Box<dyn FnMut() -> bool + Send>,
}

impl Poller {
    pub(super) fn new(name: &'static str, least_interval: Duration) -> Self {
        let (state, changed) = Default::default();
        let least_interval = least_interval.max(SHORTEST_INTERVAL);
        let shared = Arc::new(Shared { name, least_interval, state, changed });
        Self { process: Process::current(), shared }
    }

    /// Has `look` called until it returns true. It fails only if no thread can be started.
    pub(super) fn add(&self, look: impl FnMut() -> bool + Send + 'static) -> Result<()> {
        let job = Job { since: Instant::now(), look: Box::new(look) };
        let due = job.since + self.shared.least_interval;
        let mut state = self.shared.state.lock();
        if !state.has_thread {
            let shared = self.shared.clone();
            sync::spawn(shared.name, move || shared.serve())?;
            state.has_thread = true;
        }
        if state.jobs.first_key_value().is_none_or(|(first, _)| due < *first) {
            self.shared.changed.notify_all();
        }
        state.jobs.entry(due).or_default().push(job);
        state.count += 1;
        Ok(())
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.shared.state.lock().is_dropped = true;
            self.shared.changed.notify_all();
        }
    }
}

impl Shared {
    fn serve(&self) {
        while let Some(mut due) = self.next_due() {
            // A job wakes the program's tasks, and a waker that panics must not end the others.
            let before = due.len();
            due.retain_mut(|job| !catch_unwind(AssertUnwindSafe(&mut job.look)).unwrap_or(true));

            let (now, mut state) = (Instant::now(), self.state.lock());
            state.count -= before - due.len();
            let crowded = INTERVAL_FOR_EACH.saturating_mul(state.count as u32);
            for job in due {
                let age = now.saturating_duration_since(job.since);
                let interval = (age / 16).min(LONGEST_INTERVAL).max(crowded.min(age));
                state.jobs.entry(now + interval.max(self.least_interval)).or_default().push(job);
            }
            drop(state);
            // Many jobs are taken in batches, since waking costs more than looking.
            if crowded > LONGEST_INTERVAL {
                sync::sleep((crowded / 16).min(LONGEST_INTERVAL));
            }
        }
    }

    /// Waits until some jobs are due, and takes them. `None` ends the thread.
    fn next_due(&self) -> Option<Vec<Job>> {
        let idle_since = Instant::now();
        let mut state = self.state.lock();
        loop {
            let (now, mut due) = (Instant::now(), Vec::new());
            while let Some(first) = state.jobs.first_entry().filter(|first| *first.key() <= now) {
                due.append(&mut first.remove());
            }
            if !due.is_empty() {
                return Some(due);
            }
            let until = match state.jobs.first_key_value() {
                Some((first, _)) => *first,
                None if state.is_dropped || now >= idle_since + LINGER => {
                    state.has_thread = false;
                    return None;
                }
                None => idle_since + LINGER,
            };
            self.changed.wait_for(&mut state, until.saturating_duration_since(now));
        }
    }
}
