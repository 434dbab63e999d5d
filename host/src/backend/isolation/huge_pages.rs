//! Moves large buffers to huge pages, over which a backend streams about a tenth faster.
//!
//! Linux gives a file in memory none by default, and moves only pages that have been touched. So a
//! thread tries each new buffer several times, at growing intervals. It ends when none is left.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::heap::BlockRange;
use super::pages::HUGE_PAGE;

const FIRST_WAIT: Duration = Duration::from_millis(10);
/// Each wait is three times the last, and none is longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct HugePages {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By the time when each is due.
    jobs: BTreeMap<Instant, Vec<Job>>,
    has_thread: bool,
    is_closed: bool,
}

struct Job {
    range: Weak<BlockRange>,
    /// The offsets of the pages that have yet to be moved.
    left: Vec<usize>,
    wait: Duration,
}

impl Job {
    /// Returns whether it is worth another try. It never keeps a freed buffer for longer than a page
    /// takes.
    fn run(&mut self) -> bool {
        self.left.retain(|&offset| {
            let Some(range) = self.range.upgrade() else { return false };
            // SAFETY: the range keeps the page mapped, and this advice changes none of its bytes.
            let collapse = |page: *mut u8| unsafe {
                libc::madvise(page.cast(), HUGE_PAGE, libc::MADV_COLLAPSE)
            };
            range.at(offset, HUGE_PAGE).is_some_and(|page| collapse(page) != 0)
        });
        self.wait *= 3;
        !self.left.is_empty() && self.wait <= LONGEST_WAIT
    }
}

impl State {
    fn add(&mut self, job: Job) {
        self.jobs.entry(Instant::now() + job.wait).or_default().push(job);
    }
}

impl HugePages {
    pub(super) fn want(self: &Arc<Self>, range: &Arc<BlockRange>) {
        let left: Vec<_> = range.huge_pages().collect();
        if left.is_empty() || range.block.device().is_some() {
            return;
        }
        let (own, mut state) = (self.clone(), self.state.lock());
        if !state.has_thread {
            let thread = std::thread::Builder::new().name("hotbay-pages".to_owned());
            state.has_thread = thread.spawn(move || own.serve()).is_ok();
        }
        // With no thread to be had, the buffer is only slower.
        if state.has_thread {
            state.add(Job { range: Arc::downgrade(range), left, wait: FIRST_WAIT });
            self.changed.notify_all();
        }
    }

    /// Ends the thread.
    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_all();
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        while let (Some(&due), false) = (state.jobs.keys().next(), state.is_closed) {
            if due > Instant::now() {
                self.changed.wait_until(&mut state, due);
                continue;
            }
            let mut jobs = state.jobs.remove(&due).unwrap_or_default();
            drop(state);
            jobs.retain_mut(Job::run);
            state = self.state.lock();
            for job in jobs {
                state.add(job);
            }
        }
        state.has_thread = false;
    }
}
