//! What is known of how one stream's commands have ended.
//!
//! A stream numbers its commands from 1. It cuts them into *segments*, each of which ends at a
//! *checkpoint*: an event that the host recorded, or a moment when the stream was idle. A segment
//! is *settled* once its checkpoint has happened and its log has been replayed on the marks.
//!
//! The history has a lock of its own, under which no plugin is called. So other threads can follow
//! a stream's progress while a call is inside its gate.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use smallvec::{SmallVec, smallvec};

use super::bin::Bin;
use super::device::Device;
use super::dropped::{Dropped, Hold};
use super::key::Key;
use super::marks::{Entry, Marks};
use crate::backend::{CallGuard, EventHandle, Handle};
use crate::error::{Error, Result};
use crate::sync::{AtomicBool, AtomicU64, Mutex};

/// A stream that has caught up keeps room for this many log entries and segments, and no more.
const KEPT_ROOM: usize = 1024;

/// The end of a segment.
pub(super) struct Checkpoint {
    /// The number of the last command before it.
    pub(super) number: u64,
    /// The guard keeps the backend from stopping before the event is destroyed.
    event: Option<(CallGuard, EventHandle)>,
    outcome: OnceLock<Result<()>>,
}

impl Checkpoint {
    pub(super) fn at_event(number: u64, guard: CallGuard, event: EventHandle) -> Arc<Self> {
        Arc::new(Self { number, event: Some((guard, event)), outcome: OnceLock::new() })
    }

    /// Its event, unless it is known to have happened.
    pub(super) fn pending_event(&self) -> Option<EventHandle> {
        self.event.as_ref().filter(|_| self.outcome.get().is_none()).map(|(_, event)| *event)
    }

    /// Returns whether it has happened within `timeout`.
    pub(super) fn wait(&self, timeout: Duration) -> bool {
        if let (Some((instance, event)), None) = (&self.event, self.outcome.get()) {
            match instance.wait_event(*event, timeout) {
                Ok(false) => return false,
                happened => self.decide(happened.map(drop)),
            }
        }
        true
    }

    /// The first word on its outcome stands.
    fn decide(&self, outcome: Result<()>) {
        let _ = self.outcome.set(outcome);
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        if let Some((instance, event)) = &self.event
            && let Err(error) = instance.destroy(Handle::Event(*event))
        {
            tracing::warn!("a checkpoint was not destroyed: {error}");
        }
    }
}

/// The commands that a stream has queued since its last checkpoint. It lives behind the gate.
#[derive(Default)]
pub(super) struct OpenSegment {
    pub(super) log: Vec<Entry>,
    /// The checkpoints of other streams that these commands had to wait for, by number.
    pub(super) after: Vec<(Arc<History>, u64)>,
}

struct Segment {
    checkpoint: Arc<Checkpoint>,
    /// How many entries of the history's log are this segment's.
    entries: usize,
    after: Vec<(Arc<History>, u64)>,
}

pub(super) struct History {
    /// Every command up to this number is settled.
    settled: AtomicU64,
    /// The number of the latest command that runs code of the program's: a kernel, or a lease.
    program_code: AtomicU64,
    /// A checkpoint has reported a failure that no wait for the stream has taken from the backend
    /// yet. Until one does, the backend reports all later work as failed too.
    is_failing: AtomicBool,
    /// Whether the state has a failure, and whether it has dropped residents. They spare a wait the
    /// lock.
    has_failure: AtomicBool,
    has_dropped: AtomicBool,
    state: Mutex<State>,
    device: Arc<Device>,
    marks: Arc<Marks>,
    bin: Arc<Bin>,
}

#[derive(Default)]
struct State {
    segments: VecDeque<Segment>,
    log: VecDeque<Entry>,
    dropped: Dropped,
    /// The first failure that the program has not been told of.
    failure: Option<Error>,
    /// How many failures the program has been told of.
    failures_told: u64,
    /// How many failures there have been.
    failures: u64,
    /// The last command before the stream was last found idle. That wait took any failure from the
    /// backend. Such a command may be settled later, if it waited for another stream, and it
    /// must not set `is_failing` then, since no wait would clear that again.
    taken_up_to: u64,
}

/// What came of trying to settle a stream's first segment.
enum Turn {
    Settled,
    Pending,
    /// The segment waited for another stream's, which must be settled first.
    Behind(Arc<History>, u64),
}

impl History {
    pub(super) fn new(device: Arc<Device>, marks: Arc<Marks>, bin: Arc<Bin>) -> Arc<Self> {
        let (settled, program_code, is_failing, has_failure, has_dropped, state) =
            Default::default();
        Arc::new(Self {
            settled,
            program_code,
            is_failing,
            has_failure,
            has_dropped,
            state,
            device,
            marks,
            bin,
        })
    }

    #[inline]
    pub(super) fn settled(&self) -> u64 {
        self.settled.load(Acquire)
    }

    #[inline(always)]
    pub(super) fn is_failing(&self) -> bool {
        self.is_failing.load(Acquire)
    }

    /// Notes that command `number` runs code of the program's. The caller is inside the gate.
    #[inline]
    pub(super) fn note_program_code(&self, number: u64) {
        self.program_code.store(number, Release);
    }

    /// Counts a failure on this stream. It may be the program's doing while its code is in flight.
    #[cold]
    pub(super) fn count_failure(&self, error: &Error) {
        if self.program_code.load(Acquire) > self.settled() {
            self.device.count_provoked_failure(error);
        } else {
            self.device.count_failure(error);
        }
    }

    /// Ends the open segment at `checkpoint`. The caller is inside the gate.
    pub(super) fn seal(&self, open: &mut OpenSegment, checkpoint: Arc<Checkpoint>) {
        let (entries, after) = (open.log.len(), std::mem::take(&mut open.after));
        let mut state = self.state.lock();
        state.log.extend(open.log.drain(..));
        state.segments.push_back(Segment { checkpoint, entries, after });
    }

    /// The first checkpoint at or after a command, if that command is sealed and not yet settled.
    pub(super) fn checkpoint_after(&self, number: u64) -> Option<Arc<Checkpoint>> {
        let state = self.state.lock();
        let index = state.segments.partition_point(|segment| segment.checkpoint.number < number);
        let segment = state.segments.get(index).filter(|_| self.settled() < number)?;
        Some(segment.checkpoint.clone())
    }

    /// Takes the news that the stream is idle and well after command `last`, if that is all there is
    /// to know: nothing after `sealed` waited for another stream, all before it is settled, and no
    /// failure is about. Returns whether it did. The caller is inside the gate.
    #[inline]
    pub(super) fn skip_to(&self, open: &mut OpenSegment, sealed: u64, last: u64) -> bool {
        let is_plain = self.settled() == sealed && open.after.is_empty();
        if !(is_plain && self.marks.are_none() && !self.is_failing()) {
            return false;
        }
        open.log.clear();
        // A drop that this look misses is followed by the release poller.
        if self.has_dropped.load(Acquire) {
            self.advance(&mut self.state.lock(), last);
        } else {
            self.settled.store(last, Release);
        }
        true
    }

    /// Takes the news that the stream is idle after command `last`, with the outcome that the
    /// backend gave for all work since its previous idle wait. The caller is inside the gate.
    pub(super) fn found_idle(
        self: &Arc<Self>,
        open: &mut OpenSegment,
        last: u64,
        outcome: Result<()>,
    ) {
        let state = self.state.lock();
        let sealed: Vec<_> = state.segments.iter().map(|it| it.checkpoint.clone()).collect();
        drop(state);

        // Work after a failure counts as failed, so the outcome is certainly that of the last
        // segment. After a failure, the earlier segments' events tell how far all went well.
        let has_open = last > sealed.last().map_or_else(|| self.settled(), |last| last.number);
        for (index, checkpoint) in sealed.iter().enumerate() {
            if outcome.is_err() && (has_open || index + 1 < sealed.len()) {
                checkpoint.wait(Duration::ZERO);
            }
            checkpoint.decide(outcome.clone());
        }
        if has_open {
            let outcome = OnceLock::from(outcome.clone());
            self.seal(open, Arc::new(Checkpoint { number: last, event: None, outcome }));
        }
        self.settle();
        let mut state = self.state.lock();
        if let (Err(error), false) = (&outcome, self.is_failing()) {
            self.note_failure(&mut state, error);
        }
        state.taken_up_to = last;
        self.is_failing.store(false, Release);
    }

    /// Settles every segment that has ended, without waiting for any.
    pub(super) fn settle(self: &Arc<Self>) {
        // A segment waits only for segments that were sealed before it, so this search ends.
        let mut wanted: SmallVec<[_; 4]> = smallvec![(self.clone(), u64::MAX)];
        while let Some((history, number)) = wanted.last() {
            if history.settled() >= *number {
                wanted.pop();
                continue;
            }
            match history.settle_first() {
                Turn::Settled => {}
                Turn::Pending => return,
                Turn::Behind(other, number) => wanted.push((other, number)),
            }
        }
    }

    fn settle_first(&self) -> Turn {
        let first = self.state.lock().segments.front().map(|first| first.checkpoint.clone());
        let Some(checkpoint) = first else {
            return Turn::Pending;
        };
        if !checkpoint.wait(Duration::ZERO) {
            return Turn::Pending;
        }
        // Declared after `checkpoint`, so that the event is destroyed outside the lock.
        let mut state = self.state.lock();
        let Some(first) = state.segments.front().filter(|_| self.settled() < checkpoint.number)
        else {
            return Turn::Settled;
        };
        if let Some((other, number)) = first.after.iter().find(|(it, at)| it.settled() < *at) {
            return Turn::Behind(other.clone(), *number);
        }
        let entries = first.entries;
        state.segments.pop_front();
        let failure = checkpoint.outcome.get().and_then(|outcome| outcome.as_ref().err());
        if failure.is_some() || !self.marks.are_none() {
            self.marks.replay(&state.log.drain(..entries).collect::<Vec<_>>(), failure);
        } else {
            state.log.drain(..entries);
        }
        if let Some(failure) = failure.filter(|_| checkpoint.number > state.taken_up_to) {
            self.note_failure(&mut state, failure);
        }
        if state.segments.is_empty() {
            state.log.shrink_to(KEPT_ROOM);
            state.segments.shrink_to(KEPT_ROOM);
        }
        self.advance(&mut state, checkpoint.number);
        Turn::Settled
    }

    /// One failure is reported by many checkpoints, and is counted once.
    fn note_failure(&self, state: &mut State, error: &Error) {
        if !self.is_failing() {
            self.count_failure(error);
            state.failure.get_or_insert_with(|| error.clone());
            state.failures += 1;
            self.has_failure.store(true, Release);
            self.is_failing.store(true, Release);
        }
    }

    /// Lets go of what the commands up to `number` used, and then publishes that they are settled.
    fn advance(&self, state: &mut State, number: u64) {
        self.let_go_up_to(state, number);
        self.settled.store(number, Release);
    }

    fn let_go_up_to(&self, state: &mut State, number: u64) {
        state.dropped.let_go_up_to(number, &self.bin);
        self.has_dropped.store(state.dropped.last_awaited().is_some(), Release);
    }

    /// Keeps a dropped resident until command `number` is settled.
    pub(super) fn keep_until(&self, number: u64, key: Key, hold: Hold) {
        let mut state = self.state.lock();
        state.dropped.add(number, key, hold);
        self.let_go_up_to(&mut state, self.settled());
    }

    /// The number of the last command that a dropped resident still waits for.
    pub(super) fn last_awaited(&self) -> Option<u64> {
        let mut state = self.state.lock();
        self.let_go_up_to(&mut state, self.settled());
        state.dropped.last_awaited()
    }

    /// Takes back a dropped buffer that this stream may reuse for `size` bytes, and returns its
    /// place in the register.
    pub(super) fn take_reusable(&self, size: usize) -> Option<usize> {
        self.has_dropped.load(Acquire).then(|| self.state.lock().dropped.take_fitting(size))?
    }

    #[inline(always)]
    pub(super) fn has_failure(&self) -> bool {
        self.has_failure.load(Acquire)
    }

    /// The failure that the program has not been told of, and a ticket for [`told`](Self::told).
    pub(super) fn failure(&self) -> Option<(Error, u64)> {
        let state = self.has_failure().then(|| self.state.lock())?;
        Some((state.failure.clone()?, state.failures_told))
    }

    pub(super) fn failures(&self) -> u64 {
        self.state.lock().failures
    }

    /// Whether the program has been told of a failure that the backend still holds against all new
    /// work. That happens if the stream has not been idle since.
    pub(super) fn is_failing_unseen(&self) -> bool {
        self.is_failing() && !self.has_failure()
    }

    /// The program has received the failure that came with `ticket`.
    pub(super) fn told(&self, ticket: u64) {
        let mut state = self.state.lock();
        if state.failures_told == ticket {
            (state.failure, state.failures_told) = (None, ticket + 1);
            self.has_failure.store(false, Release);
        }
    }
}
