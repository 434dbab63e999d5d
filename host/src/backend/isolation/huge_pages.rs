//! Moves large buffers to huge pages, over which a backend streams about a tenth faster.
//!
//! Linux gives a file in memory none by default, and moves only pages that have been touched. A buffer
//! that is about to be written is touched and moved at once. A thread tries each other one several
//! times, at growing intervals, and ends when none is left.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::heap::BlockRange;
use super::pages::HUGE_PAGE;

/// A buffer with more huge pages than this may never be touched whole, so it takes no memory in advance.
const MOST_AT_ONCE: usize = 32;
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

/// Returns whether the huge page at `offset` has been made. The range is in the host's memory.
fn collapse(range: &BlockRange, offset: usize) -> bool {
    let page = range.at(offset, HUGE_PAGE).expect("it is in the host's memory");
    // SAFETY: the range keeps the page mapped, and this advice changes none of its bytes.
    unsafe { libc::madvise(page.cast(), HUGE_PAGE, libc::MADV_COLLAPSE) == 0 }
}

impl Job {
    /// Returns whether it is worth another try. It never keeps a freed buffer for longer than a page
    /// takes.
    fn run(&mut self) -> bool {
        self.left.retain(|&offset| {
            let Some(range) = self.range.upgrade() else { return false };
            !collapse(&range, offset)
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
    /// `range` is a new buffer's. It `is_blank` if its bytes are arbitrary, and so about to be written.
    pub(super) fn want(self: &Arc<Self>, range: &Arc<BlockRange>, is_blank: bool) {
        let mut left: Vec<_> =
            range.huge_pages().filter(|_| range.block.device().is_none()).collect();
        if is_blank && left.len() <= MOST_AT_ONCE {
            // That costs less than the faults of the small pages would.
            left.retain(|&offset| {
                // SAFETY: the byte is in the range, which nothing else uses yet.
                range.at(offset, 1).inspect(|byte| unsafe { byte.write_volatile(0) });
                !collapse(range, offset)
            });
        }
        if left.is_empty() {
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
