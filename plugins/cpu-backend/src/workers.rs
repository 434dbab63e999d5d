//! The backend's own threads. They run the streams' queues, and share large operations.
//!
//! Streams come first, and share the workers by time: the one that has had the least goes next. Only a worker
//! that no stream needs helps with another's operation, and it leaves between two pieces when one does.

mod sharing;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use hotbay_plugin_api::{Error, Result};

use crate::lock;
use crate::scratch::{Scratch, Shelf};

/// How many nanoseconds of the workers' time a stream has had, on a clock that all streams share.
pub(crate) type Served = u64;

/// A stream gives way only once it is this far ahead, since each change of stream empties the caches.
const SLACK: Served = 500_000;
/// A stream that was idle has no credit, and at most this much debt.
const MOST_DEBT: Served = 1_000_000_000;
/// In the line of tasks, these stand for a helper and for nobody.
const HELPER: Served = NOBODY - 1;
const NOBODY: Served = Served::MAX;

/// How long to look for more work before sleeping: about what being woken costs.
const PATIENCE: Duration = Duration::from_micros(100);

/// Looks at `ready` for up to [`PATIENCE`], giving way to other threads between looks.
fn linger(ready: impl Fn() -> bool) -> bool {
    let mut since = None;
    while !ready() {
        if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return false;
        }
        thread::yield_now();
    }
    true
}

pub(crate) trait Task: Send + Sync {
    fn run(self: Arc<Self>, workers: &Workers, served: Served);
}

pub(crate) struct Workers {
    count: usize,
    state: Mutex<State>,
    /// That of the first in `State::tasks`, to be read without the lock.
    first: AtomicU64,
    /// That of the stream that last had a step.
    clock: AtomicU64,
    /// The tasks that wait or run, and the guests.
    demand: AtomicUsize,
    /// The workers that are awake and have no task.
    looking: AtomicUsize,
    wake: Condvar,
    shelf: Shelf,
}

#[derive(Default)]
struct State {
    /// The least served comes first.
    tasks: VecDeque<(Served, Arc<dyn Task>)>,
    sleepers: usize,
    stopping: bool,
}

impl Workers {
    pub(crate) fn new(count: usize) -> Self {
        let (state, clock, demand, looking, wake, shelf) = Default::default();
        Self { count, state, first: AtomicU64::new(NOBODY), clock, demand, looking, wake, shelf }
    }

    pub(crate) fn scratch(&self) -> Scratch<'_> {
        self.shelf.take()
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    /// Puts a stream in line that has been idle, or has waited for an event.
    pub(crate) fn resume(&self, served: Served, task: Arc<dyn Task>) {
        let now = self.clock.load(Ordering::Relaxed).min(self.first.load(Ordering::Relaxed));
        self.spawn(served.clamp(now, now + MOST_DEBT), task);
    }

    /// Takes note of a stream's step, and returns whether that stream should now give way to another.
    pub(crate) fn is_ahead(&self, served: Served) -> bool {
        self.clock.store(served, Ordering::Relaxed);
        served.saturating_sub(SLACK) > self.first.load(Ordering::Relaxed)
    }

    pub(crate) fn spawn(&self, served: Served, task: Arc<dyn Task>) {
        self.demand.fetch_add(1, Ordering::Relaxed);
        let mut state = lock(&self.state);
        let place = state.tasks.partition_point(|(other, _)| *other <= served);
        state.tasks.insert(place, (served, task));
        self.first.store(state.tasks[0].0, Ordering::Relaxed);
        // A worker stops looking only under the lock, and takes a task then if there is one.
        let wake = state.sleepers > 0 && state.tasks.len() > self.looking.load(Ordering::Relaxed);
        drop(state);
        if wake {
            self.wake.notify_one();
        }
    }

    /// Runs tasks until the crew is stopping and none is left.
    fn serve(&self) {
        self.looking.fetch_add(1, Ordering::Relaxed);
        loop {
            let seen = linger(|| self.first.load(Ordering::Relaxed) != NOBODY);
            let mut state = lock(&self.state);
            if seen && state.tasks.is_empty() && !state.stopping {
                continue;
            }
            self.looking.fetch_sub(1, Ordering::Relaxed);
            state.sleepers += 1;
            state =
                (self.wake.wait_while(state, |state| state.tasks.is_empty() && !state.stopping))
                    .unwrap_or_else(PoisonError::into_inner);
            state.sleepers -= 1;
            let Some((served, task)) = state.tasks.pop_front() else { return };
            self.first.store(state.tasks.front().map_or(NOBODY, |next| next.0), Ordering::Relaxed);
            drop(state);
            task.run(self, served);
            self.looking.fetch_add(1, Ordering::Relaxed);
            self.demand.fetch_sub(1, Ordering::Relaxed);
        }
    }

    /// Runs `work` on a thread of the program's, which takes the place of a worker meanwhile.
    pub(crate) fn as_guest<R>(&self, work: impl FnOnce() -> R) -> R {
        struct Seat<'a>(&'a AtomicUsize);
        impl Drop for Seat<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Ordering::Relaxed);
            }
        }
        self.demand.fetch_add(1, Ordering::Relaxed);
        let _seat = Seat(&self.demand);
        work()
    }
}

/// The running threads. Dropping it lets them finish what is queued, and joins them.
pub(crate) struct Crew {
    workers: Arc<Workers>,
    threads: Vec<JoinHandle<()>>,
}

impl Crew {
    pub(crate) fn start(workers: &Arc<Workers>) -> Result<Self> {
        lock(&workers.state).stopping = false;
        let mut crew = Self { workers: workers.clone(), threads: Vec::new() };
        for index in 0..workers.count {
            let workers = workers.clone();
            let thread = thread::Builder::new()
                .name(format!("hotbay-cpu-{index}"))
                .spawn(move || workers.serve());
            crew.threads.push(thread.map_err(|error| {
                Error::unavailable(format!("a worker thread could not start: {error}"))
                    .with_help("lower `threads`, or raise the limit on processes")
            })?);
        }
        Ok(crew)
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        lock(&self.workers.state).stopping = true;
        self.workers.wake.notify_all();
        for thread in self.threads.drain(..) {
            // Tasks catch their own panics.
            let _ = thread.join();
        }
    }
}

/// Threads for the named ops that no backend lends any to. They start at their first use.
#[derive(Default)]
pub struct SpareThreads(OnceLock<Option<Crew>>);

impl SpareThreads {
    /// As [`Threads::share`](hotbay_plugin_api::Threads::share). With no thread to be had, the
    /// caller does all the work.
    pub fn share(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        let start = || Crew::start(&Arc::new(Workers::new(crate::device::usable_threads()))).ok();
        match self.0.get_or_init(start) {
            Some(crew) => crew.workers.lend(count, work),
            None => (0..count).for_each(work),
        }
    }
}
