//! A *run* is one stream in one life: it writes the stream's entries, and finds out how they ended.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::death::Cause;
use super::life::{Call, Life, checked};
use super::pages::no_memory;
use super::track::{Reading, Track};
use super::wire::entry::{FORGIVE_WORDS, after_words, record_words};
use super::wire::lane::{ATTENDED, Lane, RING_WORDS, UNATTENDED, linger};
use super::wire::message::{Point, Request, ToWorker};
use crate::backend::handles::DeviceHandle;
use crate::error::{Error, Result};

/// The most words in one entry.
pub(super) const LONGEST_ENTRY: usize = RING_WORDS as usize / 2;
/// Every other entry leaves this many words free, so that a fence never waits for room.
const ROOM_FOR_FENCE: u64 = 4;
/// How long a wait keeps its processor before it sleeps.
const LINGER: Duration = Duration::from_micros(30);
/// A worker that has spoiled its lane may wake nobody, so no sleep is longer than this.
const LONGEST_SLEEP: Duration = Duration::from_millis(5);

/// The entries of a run from one failure that a wait took to the next. Their events share it.
struct Stretch {
    life: Arc<Life>,
    track: Arc<Track>,
    first: u64,
    /// The first entry that failed, and why. It is copied here before the worker is told to forget it.
    failure: OnceLock<(u64, Error)>,
}

impl Stretch {
    /// How the work up to entry `number` has ended, if it has.
    #[inline]
    fn outcome(&self, number: u64) -> Option<Result<()>> {
        // The death is looked at first, so that a dead worker's last word is not missed.
        let death = self.life.death();
        let Some(Reading { done, failed_from }) = self.track.read() else {
            self.life.kill(Cause::garbage("progress that cannot be"));
            return death.map(|death| Err(death.error.clone()));
        };
        if done < number {
            return death.map(|death| Err(death.error.clone()));
        }
        if (self.first..=number).contains(&failed_from) {
            self.failure.get_or_init(|| {
                let error = self.track.lane.failure.read().map(checked);
                (failed_from, error.unwrap_or_else(|| self.garbage("an unreadable failure")))
            });
        }
        Some(match self.failure.get() {
            Some((from, error)) if *from <= number => Err(error.clone()),
            _ => Ok(()),
        })
    }

    #[cold]
    fn garbage(&self, what: &str) -> Error {
        self.track.spoil();
        self.life.garbage(what)
    }

    /// [`outcome`](Self::outcome), after waiting up to `timeout` for it.
    #[inline]
    fn wait(&self, number: u64, timeout: Duration) -> Option<Result<()>> {
        self.outcome(number).or_else(|| {
            let done = &self.track.lane.progress.0.done;
            self.wait_until(timeout, number, || done.load(SeqCst) >= number);
            self.outcome(number)
        })
    }

    /// Returns when the lane `is_ready`, the worker has died, or the time is up. `wanted` is the entry
    /// whose end makes it ready, or 0 for anything else.
    #[inline]
    fn wait_until(&self, timeout: Duration, wanted: u64, is_ready: impl Fn() -> bool) {
        let is_over = || is_ready() || self.life.is_dead();
        if !timeout.is_zero() && linger(LINGER.min(timeout), is_over) {
            return;
        }
        let since = Instant::now();
        while !is_over() {
            // These find a worker that has written over its lane, and then left it.
            self.call_attendant();
            if self.track.read().is_none() {
                self.life.kill(Cause::garbage("progress that cannot be"));
            }
            let left = timeout.saturating_sub(since.elapsed());
            if left.is_zero() {
                return;
            }
            self.track.lane.sleep(left.min(LONGEST_SLEEP), wanted, is_over);
        }
    }

    /// Sees to it that a thread of the worker reads the lane.
    #[inline(always)]
    fn call_attendant(&self) {
        if self.track.lane.attendance.0.load(SeqCst) != ATTENDED {
            self.send_for_attendant();
        }
    }

    #[inline(never)]
    fn send_for_attendant(&self) {
        match self.track.lane.attendance.0.compare_exchange(UNATTENDED, ATTENDED, SeqCst, SeqCst) {
            Ok(_) => {
                let point = self.point(self.track.written.load(Acquire));
                self.life.send(&ToWorker::Attend(point), Call::default());
            }
            Err(ATTENDED) => {}
            Err(_) => {
                self.track.spoil();
                self.life.kill(Cause::garbage("over its lane"));
            }
        }
    }

    fn point(&self, number: u64) -> Point {
        Point { stream: self.track.number, number }
    }
}

pub(super) struct Run {
    stretch: Arc<Stretch>,
    /// Where the next entry goes, and how far the worker is known to have read, in words.
    position: u64,
    taken: u64,
    /// The number of the last entry, and of the last that is not an event.
    number: u64,
    last_work: u64,
    /// The last entry before a wait found the stream idle.
    idle_at: u64,
    /// A wait has taken a failure, and the worker has yet to be told.
    must_forgive: bool,
}

impl Run {
    /// Makes a stream on `device`, which is the worker's handle.
    pub(super) fn begin(life: &Arc<Life>, device: DeviceHandle, how: Call) -> Result<Self> {
        let (lane, file) =
            Lane::create().map_err(|error| no_memory("a stream cannot be made", &error))?;
        let track = Track::new(lane);
        let how = Call { descriptor: Some(file.as_fd()), ..how };
        life.call::<()>(Request::CreateStream(track.number, device), how)?;
        life.tracks.lock().insert(track.number, track.clone());
        let stretch = Stretch { life: life.clone(), track, first: 1, failure: OnceLock::new() };
        let (position, taken, number, last_work, idle_at, must_forgive) = Default::default();
        Ok(Self {
            stretch: stretch.into(),
            position,
            taken,
            number,
            last_work,
            idle_at,
            must_forgive,
        })
    }

    pub(super) fn life(&self) -> &Arc<Life> {
        &self.stretch.life
    }

    /// Returns the request that destroys the stream, which is idle.
    pub(super) fn end(&self) -> Request {
        let number = self.stretch.track.number;
        self.life().tracks.lock().remove(&number);
        Request::DestroyStream(number)
    }

    /// Whether its worker has died, and no failure is left for a wait to take. Until then, whatever
    /// is queued on it fails too, as all work after a failure does.
    #[inline(always)]
    pub(super) fn is_spent(&self) -> bool {
        self.life().is_dead()
            && (self.last_work <= self.idle_at
                || self.stretch.outcome(self.last_work) == Some(Ok(())))
    }

    /// Writes an entry, leaving `spare` words free after it.
    #[inline(always)]
    fn write(&mut self, words: &[u64], spare: u64) {
        if self.must_forgive {
            self.forgive();
        }
        let end = self.position + words.len() as u64 + 2 + spare;
        let has_room = end - self.taken <= RING_WORDS || self.wait_for_room(end - RING_WORDS);
        self.number += 1;
        if has_room {
            let track = &self.stretch.track;
            track.last.store(self.number, Release);
            self.position = track.lane.write(self.position, self.number, words);
            track.written.store(self.number, Release);
            self.stretch.call_attendant();
        }
    }

    #[cold]
    fn forgive(&mut self) {
        self.must_forgive = false;
        self.write(&FORGIVE_WORDS, ROOM_FOR_FENCE);
    }

    /// Waits until the worker has read up to `position`. Returns false if it has died instead.
    #[inline(never)]
    fn wait_for_room(&mut self, position: u64) -> bool {
        let (stretch, known) = (&self.stretch, self.taken);
        let taken = || stretch.track.lane.taken.0.load(Acquire);
        loop {
            stretch.wait_until(Duration::MAX, 0, || !(known..position).contains(&taken()));
            if stretch.life.is_dead() {
                return false;
            }
            match taken() {
                now if (position..=self.position).contains(&now) => {
                    self.taken = now;
                    return true;
                }
                _ => drop(stretch.garbage("a place beyond its lane")),
            }
        }
    }

    /// Queues a command. `is_launch` says that it runs a kernel of the program's.
    #[inline(always)]
    pub(super) fn submit(&mut self, words: &[u64], is_launch: bool) {
        if is_launch {
            let number = self.number + 1 + u64::from(self.must_forgive);
            self.stretch.track.last_launch.store(number, Release);
        }
        self.write(words, ROOM_FOR_FENCE);
        self.last_work = self.number;
    }

    /// Waits to hear whether the backend took the last command, which was an awaited one. `None`
    /// means that the worker died first, which the next wait reports.
    pub(super) fn answer(&self) -> Option<Result<()>> {
        let (stretch, lane) = (&self.stretch, &self.stretch.track.lane);
        let answered = || lane.progress.0.answered.load(SeqCst);
        stretch.wait_until(Duration::MAX, 0, || answered() >= self.number);
        // The death is looked at first, so that a dead worker's last word is not missed.
        let (is_dead, answered) = (stretch.life.is_dead(), answered());
        let is_refused = lane.progress.0.refused.load(Acquire) == self.number;
        match is_refused.then(|| lane.refusal.read()) {
            Some(Some(error)) if answered <= self.number => Some(Err(checked(error))),
            None if answered == self.number => Some(Ok(())),
            None if is_dead && answered < self.number => None,
            _ => {
                stretch.garbage("an answer that cannot be");
                None
            }
        }
    }

    pub(super) fn record(&mut self, is_timed: bool) -> Event {
        // A fence needs no entry if the last is an event already, or if all work has ended.
        if is_timed {
            self.write(&record_words(true), ROOM_FOR_FENCE);
        } else if self.last_work == self.number && self.number > self.idle_at {
            self.write(&record_words(false), 0);
        }
        let last_work = Some(self.last_work).filter(|last| *last > self.idle_at);
        let (stretch, number) = (self.stretch.clone(), self.number);
        Event { stretch, number, last_work, is_timed, outcome: OnceLock::new() }
    }

    pub(super) fn order_after(&mut self, event: &Event) {
        // An event of an earlier life has happened, one way or another.
        let other = &event.stretch;
        if Arc::ptr_eq(&other.life, self.life()) && event.wait(Duration::ZERO).is_none() {
            self.stretch.track.note_wait_for(&other.track, event.number);
            self.submit(&after_words(other.point(event.number)), false);
        }
    }

    /// Returns when all its work has ended, and leaves any failure for the next wait.
    pub(super) fn drain(&self) {
        while self.last_work > self.idle_at
            && self.stretch.wait(self.number, Duration::MAX).is_none()
        {}
    }

    /// Returns whether the stream is idle. An error also means that it is, and is given only once.
    #[inline]
    pub(super) fn wait(&mut self, timeout: Duration) -> Result<bool> {
        if self.idle_at == self.number {
            return Ok(true);
        }
        let Some(mut outcome) = self.stretch.wait(self.number, timeout) else { return Ok(false) };
        if outcome.is_err() {
            if self.is_spent() {
                // Only events were left when the worker died.
                outcome = Ok(());
            }
            let (life, track) = (self.life().clone(), self.stretch.track.clone());
            let (first, failure) = (self.number + 1, OnceLock::new());
            (self.stretch, self.must_forgive) =
                (Stretch { life, track, first, failure }.into(), true);
        }
        self.idle_at = self.number;
        outcome.map(|()| true)
    }
}

pub(super) struct Event {
    stretch: Arc<Stretch>,
    /// The entry that tells when it has happened.
    number: u64,
    /// The last work before it, unless a wait had already seen that work end.
    last_work: Option<u64>,
    is_timed: bool,
    outcome: OnceLock<Result<()>>,
}

impl Event {
    /// Its outcome, if it has happened within `timeout`.
    pub(super) fn wait(&self, timeout: Duration) -> Option<Result<()>> {
        if let Some(outcome) = self.outcome.get() {
            return Some(outcome.clone());
        }
        // Only a timed event has to reach the worker. Any other has happened once its work has ended.
        if self.is_timed {
            let _ = self.stretch.wait(self.number, timeout)?;
        }
        let outcome =
            self.last_work.map_or(Some(Ok(())), |last| self.stretch.wait(last, timeout))?;
        Some(self.outcome.get_or_init(|| outcome).clone())
    }

    pub(super) fn life(&self) -> &Arc<Life> {
        &self.stretch.life
    }

    /// How its worker knows it, if it is timed.
    pub(super) fn point(&self) -> Option<Point> {
        self.is_timed.then(|| self.stretch.point(self.number))
    }
}
