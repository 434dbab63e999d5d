//! A *track* is the host's end of one lane. It checks what the worker writes there, and any thread
//! can ask it how far the work has come.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::wire::lane::{Lane, NEVER};

pub(super) struct Track {
    /// The stream's number in the worker.
    pub(super) number: u64,
    pub(super) lane: Lane,
    /// The number of the last entry. It is stored before that entry is written.
    pub(super) last: AtomicU64,
    /// The same number, stored after the entry is written.
    pub(super) written: AtomicU64,
    /// The number of the last entry that runs a kernel of the program's.
    pub(super) last_launch: AtomicU64,
    /// A value that the lane's `done` has had, and so must never fall below.
    seen: AtomicU64,
    /// The lane has held garbage, so nothing in it is believed any more.
    is_spoiled: AtomicBool,
    /// The entries of other tracks that this one has been told to wait for.
    awaited: Mutex<Vec<(Weak<Track>, u64)>>,
}

/// What a lane says, having been checked.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub(super) done: u64,
    pub(super) failed_from: u64,
}

impl Track {
    pub(super) fn new(lane: Lane) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let (last, written, last_launch, seen, is_spoiled, awaited) = Default::default();
        let number = NEXT.fetch_add(1, Relaxed);
        Arc::new(Self { number, lane, last, written, last_launch, seen, is_spoiled, awaited })
    }

    /// `None` means that the lane holds garbage.
    #[inline]
    pub(super) fn read(&self) -> Option<Reading> {
        // Each value is loaded before those that must be at least as new.
        let (seen, progress) = (self.seen.load(Acquire), &self.lane.progress.0);
        let (done, failed_from) = (progress.done.load(SeqCst), progress.failed_from.load(Acquire));
        let last = self.last.load(Acquire);
        // A wait for an idle stream can fail, which counts from the entry that is yet to come.
        let is_sound = (seen..=last).contains(&done)
            && (failed_from == NEVER || (1..=last + 1).contains(&failed_from));
        if !is_sound || self.is_spoiled.load(Relaxed) {
            self.spoil();
            return None;
        }
        if done > seen {
            self.seen.store(done, Release);
        }
        Some(Reading { done, failed_from })
    }

    pub(super) fn spoil(&self) {
        self.is_spoiled.store(true, Relaxed);
    }

    pub(super) fn done(&self) -> u64 {
        self.read().map_or_else(|| self.seen.load(Acquire), |reading| reading.done)
    }

    /// Whether a kernel of the program's may be running.
    pub(super) fn has_launch_in_flight(&self) -> bool {
        self.last_launch.load(Acquire) > self.done()
    }

    pub(super) fn note_wait_for(&self, other: &Arc<Self>, number: u64) {
        let mut awaited = self.awaited.lock();
        awaited.retain(|(known, at)| known.as_ptr() != Arc::as_ptr(other) || *at > number);
        awaited.retain(|(known, _)| known.strong_count() > 0);
        awaited.push((Arc::downgrade(other), number));
    }

    /// If it has unfinished work, a number that changes whenever that work comes nearer to its end.
    /// The work may be waiting for other streams, so their progress counts too.
    pub(super) fn progress(self: &Arc<Self>) -> Option<u64> {
        if self.done() >= self.last.load(Acquire) {
            return None;
        }
        let (mut involved, mut next) = (vec![self.clone()], 0);
        while let Some(track) = involved.get(next).cloned() {
            for (other, at) in track.awaited.lock().iter() {
                let is_new = |it: &Arc<Self>| !involved.iter().any(|known| Arc::ptr_eq(known, it));
                involved.extend(other.upgrade().filter(|it| it.done() < *at && is_new(it)));
            }
            next += 1;
        }
        Some(involved.iter().map(|track| track.done()).sum())
    }
}
