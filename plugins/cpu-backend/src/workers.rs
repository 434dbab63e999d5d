//! The backend's own threads. They run the streams' queues, and share large operations.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use hotbay_plugin_api::{Error, Result, catch_panic};

use crate::lock;
use crate::scratch::{Scratch, Shelf};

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
    fn run(self: Arc<Self>, workers: &Workers);
}

pub(crate) struct Workers {
    count: usize,
    state: Mutex<State>,
    /// The length of `State::tasks`, to be read without the lock.
    waiting: AtomicUsize,
    wake: Condvar,
    shelf: Shelf,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Arc<dyn Task>>,
    sleepers: usize,
    stopping: bool,
}

impl Workers {
    pub(crate) fn new(count: usize) -> Self {
        let (state, waiting, wake, shelf) = Default::default();
        Self { count, state, waiting, wake, shelf }
    }

    pub(crate) fn scratch(&self) -> Scratch<'_> {
        self.shelf.take()
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn have_tasks_waiting(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn spawn(&self, task: Arc<dyn Task>) {
        let mut state = lock(&self.state);
        state.tasks.push_back(task);
        self.waiting.store(state.tasks.len(), Ordering::Relaxed);
        let wake = state.sleepers > 0;
        drop(state);
        if wake {
            self.wake.notify_one();
        }
    }

    /// The next task, or `None` once the crew is stopping and nothing is left.
    fn next(&self) -> Option<Arc<dyn Task>> {
        loop {
            let seen = linger(|| self.have_tasks_waiting());
            let mut state = lock(&self.state);
            if !seen {
                state.sleepers += 1;
                state = (self
                    .wake
                    .wait_while(state, |state| state.tasks.is_empty() && !state.stopping))
                .unwrap_or_else(PoisonError::into_inner);
                state.sleepers -= 1;
            }
            let task = state.tasks.pop_front();
            self.waiting.store(state.tasks.len(), Ordering::Relaxed);
            if task.is_some() || state.stopping {
                return task;
            }
        }
    }

    /// Runs `work` on `0..len` in ranges of `piece`, on this thread and on any idle worker.
    #[inline]
    pub(crate) fn split(
        &self,
        len: usize,
        piece: usize,
        work: impl Fn(Range<usize>) + Sync,
    ) -> Result<()> {
        if len <= piece {
            work(0..len);
            return Ok(());
        }
        self.share(len.div_ceil(piece), &|index| work(index * piece..len.min((index + 1) * piece)))
    }

    /// [`split`](Self::split), into pieces of one index, for `work` that does not panic.
    pub(crate) fn lend(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        let _ = self.split(count, 1, |indices| indices.for_each(work));
    }

    fn share(&self, pieces: usize, work: &(dyn Fn(usize) + Sync)) -> Result<()> {
        let shared = Arc::new(Shared {
            // SAFETY: only the lifetime changes. `work` is called just for a claimed piece, and
            // this function returns only when every piece has ended.
            work: unsafe { std::mem::transmute::<&(dyn Fn(usize) + Sync), *const Work>(work) },
            pieces,
            next: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(pieces),
            failure: Mutex::new(None),
            finished: Condvar::new(),
        });
        for _ in 1..pieces.min(self.count) {
            self.spawn(shared.clone());
        }
        shared.clone().run(self);
        let finished = || shared.unfinished.load(Ordering::Acquire) == 0;
        linger(finished);
        let failure = shared.finished.wait_while(lock(&shared.failure), |_| !finished());
        failure.unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }
}

type Work = dyn Fn(usize) + Sync;

/// One operation whose pieces any thread may claim.
struct Shared {
    work: *const Work,
    pieces: usize,
    next: AtomicUsize,
    unfinished: AtomicUsize,
    failure: Mutex<Option<Error>>,
    finished: Condvar,
}

// SAFETY: `work` points to a `Sync` closure, and the other fields are `Send` and `Sync`.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

impl Task for Shared {
    fn run(self: Arc<Self>, _: &Workers) {
        loop {
            let piece = self.next.fetch_add(1, Ordering::Relaxed);
            if piece >= self.pieces {
                return;
            }
            let outcome = catch_panic(|| {
                // SAFETY: this piece is unfinished, so `share` has not returned.
                unsafe { (*self.work)(piece) };
                Ok(())
            });
            if let Err(error) = outcome {
                *lock(&self.failure) = Some(error);
            }
            if self.unfinished.fetch_sub(1, Ordering::AcqRel) == 1 {
                let _sharer_is_asleep_or_has_not_looked = lock(&self.failure);
                self.finished.notify_one();
            }
        }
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
            let thread =
                thread::Builder::new().name(format!("hotbay-cpu-{index}")).spawn(move || {
                    while let Some(task) = workers.next() {
                        task.run(&workers);
                    }
                });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_one_piece_is_an_error_and_the_others_still_run() {
        let workers = Arc::new(Workers::new(3));
        let _crew = Crew::start(&workers).unwrap();
        let covered = AtomicUsize::new(0);
        let outcome = workers.split(1001, 10, |range| {
            assert!(range.start != 500, "bad piece");
            covered.fetch_add(range.len(), Ordering::Relaxed);
        });
        assert!(outcome.unwrap_err().message().contains("bad piece"));
        assert_eq!(covered.into_inner(), 991);
    }
}
