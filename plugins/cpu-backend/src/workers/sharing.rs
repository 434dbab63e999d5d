//! Shares the pieces of one operation among the threads that have nothing else to do.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use hotbay_plugin_api::{Error, Result, catch_panic};

use super::{HELPER, Served, Task, Workers, linger};
use crate::lock;

impl Workers {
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

    /// [`split`](Self::split) as a guest, into pieces of one index, for `work` that does not panic.
    pub(crate) fn lend(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        let _ = self.as_guest(|| self.split(count, 1, |indices| indices.for_each(work)));
    }

    fn share(&self, pieces: usize, work: &(dyn Fn(usize) + Sync)) -> Result<()> {
        let shared = Arc::new(Shared {
            // SAFETY: only the lifetime changes. `work` is called just for a claimed piece, and
            // this function returns only when every piece has ended.
            work: unsafe { std::mem::transmute::<&(dyn Fn(usize) + Sync), *const Work>(work) },
            pieces,
            next: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(pieces),
            helpers: AtomicUsize::new(0),
            failure: Mutex::new(None),
            finished: Condvar::new(),
        });
        while let Some(piece) = shared.claim() {
            // It asks again before each piece, since a helper that has left may be free again.
            let wanted = (pieces - piece).min(self.count) - 1;
            while shared.helpers.load(Ordering::Relaxed) < wanted
                && self.demand.load(Ordering::Relaxed) < self.count
            {
                shared.helpers.fetch_add(1, Ordering::Relaxed);
                self.spawn(HELPER, shared.clone());
            }
            shared.work_on(piece);
        }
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
    /// Those that were asked, and have not left.
    helpers: AtomicUsize,
    failure: Mutex<Option<Error>>,
    finished: Condvar,
}

// SAFETY: `work` points to a `Sync` closure, and the other fields are `Send` and `Sync`.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

impl Shared {
    fn claim(&self) -> Option<usize> {
        Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|&piece| piece < self.pieces)
    }

    fn work_on(&self, claimed: usize) {
        let outcome = catch_panic(|| {
            // SAFETY: this piece is unfinished, so `share` has not returned.
            unsafe { (*self.work)(claimed) };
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

impl Task for Shared {
    fn run(self: Arc<Self>, workers: &Workers, _: Served) {
        while workers.demand.load(Ordering::Relaxed) <= workers.count
            && let Some(piece) = self.claim()
        {
            self.work_on(piece);
        }
        self.helpers.fetch_sub(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::super::Crew;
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
