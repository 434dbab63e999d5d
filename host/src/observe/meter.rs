//! Counts one device's calls, across all generations, with nothing shared on a stream's path.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slab::Slab;

use crate::error::{Code, Error};

/// The clock is read for one call in this many. A prime, so that no loop's period matches it.
pub(crate) const TIMED_EVERY: u64 = 61;
/// Backends invent codes, and each becomes a label. Past this many, a kind's default stands in.
const MOST_CODES: usize = 32;

/// Calls counted by one writer at a time, on a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Tally {
    calls: AtomicU64,
    timed: AtomicU64,
    timed_nanoseconds: AtomicU64,
    /// Its place among its meter's open tallies.
    index: usize,
}

/// Adds without a locked instruction, which is right for a single writer.
#[inline]
fn add(counter: &AtomicU64, amount: u64) -> u64 {
    let before = counter.load(Relaxed);
    counter.store(before.wrapping_add(amount), Relaxed);
    before
}

impl Tally {
    /// Counts `call`, and times it now and then. The caller excludes other writers.
    #[inline(always)]
    pub(crate) fn count<T>(&self, call: impl FnOnce() -> T) -> T {
        self.sample(call, |_, _| ())
    }

    /// [`count`](Self::count), which also shows `on_timed` each timed call's result and length.
    #[inline(always)]
    pub(crate) fn sample<T>(
        &self,
        call: impl FnOnce() -> T,
        on_timed: impl FnOnce(&T, Duration),
    ) -> T {
        let start = add(&self.calls, 1).is_multiple_of(TIMED_EVERY).then(Instant::now);
        let result = call();
        if let Some(start) = start {
            let took = start.elapsed();
            add(&self.timed_nanoseconds, took.as_nanos() as u64);
            add(&self.timed, 1);
            on_timed(&result, took);
        }
        result
    }
}

#[derive(Default)]
pub(crate) struct Meter {
    /// Calls made outside any stream.
    other_calls: AtomicU64,
    bytes: AtomicU64,
    deferred_frees: AtomicU64,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    streams: Slab<Arc<Tally>>,
    /// What dropped streams had counted, and all errors.
    closed: Reading,
}

#[derive(Clone, Default)]
pub(crate) struct Reading {
    pub(crate) calls: u64,
    pub(crate) timed: u64,
    pub(crate) timed_total: Duration,
    pub(crate) errors: BTreeMap<Code, u64>,
    /// Errors that were the backend's fault, and the latest.
    pub(crate) faults: u64,
    pub(crate) last_fault: Option<Error>,
    pub(crate) bytes: u64,
    pub(crate) deferred_frees: u64,
}

impl Reading {
    fn include(&mut self, tally: &Tally) {
        self.calls += tally.calls.load(Relaxed);
        self.timed += tally.timed.load(Relaxed);
        self.timed_total += Duration::from_nanos(tally.timed_nanoseconds.load(Relaxed));
    }
}

impl Meter {
    pub(crate) fn open_tally(&self) -> Arc<Tally> {
        let mut counts = self.counts.lock();
        let slot = counts.streams.vacant_entry();
        let tally = Arc::new(Tally { index: slot.key(), ..Tally::default() });
        slot.insert(tally).clone()
    }

    pub(crate) fn close_tally(&self, tally: &Tally) {
        let mut counts = self.counts.lock();
        counts.streams.remove(tally.index);
        counts.closed.include(tally);
    }

    pub(crate) fn count_call(&self) {
        self.other_calls.fetch_add(1, Relaxed);
    }

    /// Counts the calls of another meter here too.
    pub(crate) fn include_calls(&self, other: &Reading) {
        let closed = &mut self.counts.lock().closed;
        closed.calls += other.calls;
        closed.timed += other.timed;
        closed.timed_total += other.timed_total;
    }

    pub(crate) fn count_error(&self, error: &Error) {
        let closed = &mut self.counts.lock().closed;
        let has_room = closed.errors.len() < MOST_CODES || closed.errors.contains_key(error.code());
        let code =
            if has_room { error.code().clone() } else { Code::from_backend("", error.kind()) };
        *closed.errors.entry(code).or_default() += 1;
        if error.is_fault_of_call() {
            closed.faults += 1;
            closed.last_fault = Some(error.clone());
        }
    }

    pub(crate) fn allocated(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn freed(&self, bytes: u64) {
        self.bytes.fetch_sub(bytes, Relaxed);
    }

    pub(crate) fn count_deferred_free(&self) {
        self.deferred_frees.fetch_add(1, Relaxed);
    }

    pub(crate) fn read(&self) -> Reading {
        let counts = self.counts.lock();
        let mut reading = counts.closed.clone();
        counts.streams.iter().for_each(|(_, tally)| reading.include(tally));
        reading.calls += self.other_calls.load(Relaxed);
        reading.bytes = self.bytes.load(Relaxed);
        reading.deferred_frees = self.deferred_frees.load(Relaxed);
        reading
    }
}

/// Counts the calls that one plugin takes of one named op, across its generations.
pub(crate) struct OpMeter {
    meter: Meter,
    /// Streams share these, so that threads seldom write to one cache line.
    tallies: [Arc<Tally>; 8],
}

impl OpMeter {
    /// Its calls also count in `whole`, if there is one.
    pub(crate) fn new(whole: Option<&Meter>) -> Self {
        let meter = Meter::default();
        let tallies = std::array::from_fn(|_| meter.open_tally());
        if let Some(whole) = whole {
            let mut counts = whole.counts.lock();
            for tally in &tallies {
                counts.streams.insert(Arc::clone(tally));
            }
        }
        Self { meter, tallies }
    }

    /// Counts a call on the stream with this index, and how long it `took` if it was timed.
    #[inline(always)]
    pub(crate) fn count(&self, stream: usize, took: Option<Duration>) {
        let tally = &self.tallies[stream % self.tallies.len()];
        tally.calls.fetch_add(1, Relaxed);
        if let Some(took) = took {
            tally.timed.fetch_add(1, Relaxed);
            tally.timed_nanoseconds.fetch_add(took.as_nanos() as u64, Relaxed);
        }
    }

    pub(crate) fn count_error(&self, error: &Error) {
        self.meter.count_error(error);
    }

    pub(super) fn read(&self) -> Reading {
        self.meter.read()
    }
}

#[cfg(test)]
mod tests {
    use hotbay_plugin_api::ErrorKind;

    use super::*;

    #[test]
    fn a_backend_that_invents_codes_cannot_grow_the_labels() {
        let meter = Meter::default();
        for n in 0..1000 {
            let code = Code::from_backend(&format!("code-{n}"), ErrorKind::Fault);
            meter.count_error(&Error::new(code, "", "").of_kind(ErrorKind::Fault));
        }
        let errors = meter.read().errors;
        assert_eq!(errors.len(), MOST_CODES + 1);
        assert_eq!(errors[&Code::BACKEND_FAULT], 1000 - MOST_CODES as u64);
    }
}
