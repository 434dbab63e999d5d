//! The *attendant* is the thread that gives a lane's entries to the backend, and writes in the lane
//! how their work has ended. It leaves soon after the stream is idle.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use super::Worker;
use super::link::unless_lost;
use super::quiet::Working;
use super::streams::{Cursor, Event, Stream};
use crate::backend::handles::Place;
use crate::backend::isolation::wire::entry::{Decoder, Entry};
use crate::backend::isolation::wire::lane::{ATTENDED, NEVER, UNATTENDED, linger};
use crate::backend::isolation::wire::message::Point;
use crate::backend::{Argument, Command, KernelHandle};
use crate::error::Error;

/// How long an attendant stays with an idle stream. Calling it back takes about a tenth of this.
const LINGER: Duration = Duration::from_micros(300);
/// While it waits for the backend, it looks for new entries and events at intervals that grow from the first of
/// these to the second.
const SLICES: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(2));

struct Attendant<'a> {
    worker: &'static Worker,
    stream: &'a Stream,
    cursor: &'a mut Cursor,
    /// Held while the backend may have work of this stream's.
    working: Option<Working<'static>>,
    /// The entry that has been read last is a wait for this point, and cannot be queued yet.
    blocked_on: Option<Point>,
}

/// Only a stray write of the plugin's can spoil a lane.
fn garbled() -> ! {
    eprintln!("the backend has written over the memory that brings its commands");
    std::process::abort()
}

impl Worker {
    /// The host has written the entry at `point`.
    pub(super) fn attend(&'static self, point: Point) {
        let Some(stream) = self.streams.get(point.stream) else { return };
        let cursor = &mut *stream.cursor.lock();
        if cursor.number < point.number && !stream.lane.has_entry(cursor.position) {
            garbled();
        }
        // A stray write may have turned the lane's progress back.
        stream.lane.progress.0.done.store(stream.done.load(Relaxed), SeqCst);
        Attendant { worker: self, stream: &stream, cursor, working: None, blocked_on: None }.run();
    }
}

impl Attendant<'_> {
    fn run(&mut self) {
        let (mut words, mut arguments) = (Vec::new(), Vec::new());
        let mut waiting_since: Option<Instant> = None;
        loop {
            if self.take_entry(&mut words, &mut arguments) {
                waiting_since = None;
                continue;
            }
            if self.working.is_some() {
                self.follow_work(Duration::ZERO);
            }
            if self.working.is_none() && self.blocked_on.is_none() {
                if linger(LINGER, || self.has_entry()) || self.stays() {
                    continue;
                }
                return;
            }
            if waiting_since.is_none() {
                // The host may be waiting for room in the ring.
                self.stream.lane.wake_unless_waiting_for_more(0);
            }
            let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
            let slice = (waited / 4).clamp(SLICES.0, SLICES.1);
            if self.working.is_some() {
                self.follow_work(slice);
            } else if waited < SLICES.0 {
                std::thread::yield_now();
            } else {
                std::thread::sleep(slice);
            }
        }
    }

    #[inline(always)]
    fn has_entry(&self) -> bool {
        self.stream.lane.has_entry(self.cursor.position)
    }

    /// Says that the lane is unattended. If an entry has come just then, and the host has not called
    /// for another attendant, this one stays.
    fn stays(&self) -> bool {
        let attendance = &self.stream.lane.attendance.0;
        attendance.store(UNATTENDED, SeqCst);
        self.has_entry()
            && attendance.compare_exchange(UNATTENDED, ATTENDED, SeqCst, SeqCst).is_ok()
    }

    /// Returns whether an entry has been given to the backend.
    #[inline(always)]
    fn take_entry(&mut self, words: &mut Vec<u64>, arguments: &mut Vec<Argument<Place>>) -> bool {
        let (worker, lane, number) = (self.worker, &self.stream.lane, self.cursor.number + 1);
        if self.working.is_some() && worker.quiet.is_wanted() {
            return false;
        }
        if let Some(point) = self.blocked_on {
            return self.order_after(point);
        }
        if !self.has_entry() {
            return false;
        }
        let next = lane.read(self.cursor.position, number, words);
        self.cursor.position = next.unwrap_or_else(|| garbled());
        self.working.get_or_insert_with(|| worker.quiet.work());
        let buffers = worker.memory.buffers.read();
        let decoder = Decoder {
            words,
            buffer: |number| Some(buffers.get(number as usize)?.as_ref()?.handle),
            kernel: |number| worker.kernels.read().get(&number).copied(),
        };
        let entry = decoder.entry(arguments).unwrap_or_else(|| garbled());
        drop(buffers);
        match entry {
            Entry::Command { command, is_awaited } => self.submit(&command, is_awaited),
            Entry::Record { is_timed } => self.record(is_timed),
            Entry::After(point) => return self.order_after(point),
            Entry::Forgive => {
                (self.cursor.number, self.cursor.failed_from) = (number, NEVER);
                lane.progress.0.failed_from.store(NEVER, Release);
            }
        }
        true
    }

    #[inline(always)]
    fn submit(&mut self, command: &Command<'_, Place, KernelHandle>, is_awaited: bool) {
        self.cursor.number += 1;
        let (lane, number) = (&self.stream.lane, self.cursor.number);
        match self.worker.local.submit(self.stream.handle, command) {
            Ok(()) => {}
            Err(error) if is_awaited => {
                lane.refusal.write(&unless_lost(error));
                lane.progress.0.refused.store(number, Release);
            }
            Err(error) => self.fail(number, error),
        }
        if is_awaited {
            lane.progress.0.answered.store(number, SeqCst);
            lane.wake();
        }
    }

    /// With no event to be had, a later one or the end of the work tells instead.
    fn record(&mut self, is_timed: bool) {
        self.cursor.number += 1;
        let (local, stream, number) = (&self.worker.local, self.stream, self.cursor.number);
        let handle =
            if is_timed { local.record(stream.handle) } else { local.record_fence(stream.handle) };
        let event = handle.map(|handle| Arc::new(Event { local, handle })).map_err(unless_lost);
        stream.pending.lock().extend(event.clone().map(|event| (number, event)));
        if is_timed {
            self.worker.streams.keep_timed(Point { stream: stream.number, number }, event);
        }
        // A stream that is never out of entries must tell of its progress too.
        self.follow_events();
    }

    /// Returns false if the other stream's attendant has yet to come to that point.
    fn order_after(&mut self, point: Point) -> bool {
        let (worker, number) = (self.worker, self.cursor.number + 1);
        let other = worker.streams.get(point.stream);
        if let Some(other) = other.filter(|other| other.done.load(Acquire) < point.number) {
            let pending = other.pending.lock();
            let index = pending.binary_search_by_key(&point.number, |(number, _)| *number);
            let event = index.map(|index| pending[index].1.clone());
            drop(pending);
            let Ok(event) = event else {
                self.blocked_on = Some(point);
                return false;
            };
            self.working.get_or_insert_with(|| worker.quiet.work());
            // If the backend cannot hold the work back, the attendant does.
            let ordered = worker.local.order_after(self.stream.handle, event.handle);
            if ordered.map_err(unless_lost).is_err() {
                self.blocked_on = Some(point);
                return false;
            }
        }
        self.working.get_or_insert_with(|| worker.quiet.work());
        (self.cursor.number, self.blocked_on) = (number, None);
        true
    }

    /// Waits up to `timeout` for the end of the work, and tells the host how far the work has come.
    ///
    /// It waits for no event on the way. Waking at each would take a processor from the backend after
    /// nearly every command.
    #[inline(always)]
    fn follow_work(&mut self, timeout: Duration) {
        let has_events = !self.stream.pending.lock().is_empty();
        match self.worker.local.wait_stream(self.stream.handle, timeout) {
            Ok(false) if has_events => return self.follow_events(),
            Ok(false) => return,
            Ok(true) => {}
            Err(error) => {
                // The events tell how much of the work went well.
                self.follow_events();
                self.fail(self.stream.done.load(Relaxed) + 1, error);
            }
        }
        // Once the host hears that the stream is idle, it may have the backend stopped. So the last
        // event is destroyed first.
        if has_events {
            drop(std::mem::take(&mut *self.stream.pending.lock()));
        }
        self.working = None;
        self.publish(self.cursor.number);
        self.stream.lane.wake();
    }

    /// Tells the host of the events that have happened. An event that is the last entry is left to the
    /// wait for the stream.
    fn follow_events(&mut self) {
        let (stream, mut has_news) = (self.stream, false);
        loop {
            let first = stream.pending.lock().front().cloned();
            let Some((number, event)) = first.filter(|(number, _)| *number < self.cursor.number)
            else {
                break;
            };
            match self.worker.local.wait_event(event.handle, Duration::ZERO) {
                Ok(false) => break,
                Ok(true) => {}
                Err(error) => self.fail(stream.done.load(Relaxed) + 1, error),
            }
            self.publish(number);
            stream.pending.lock().pop_front();
            has_news = true;
        }
        if has_news {
            stream.lane.wake_unless_waiting_for_more(stream.done.load(Relaxed));
        }
    }

    /// The first error stands until the host has forgiven it.
    #[cold]
    fn fail(&mut self, from: u64, error: Error) {
        let (lane, error) = (&self.stream.lane, unless_lost(error));
        if self.cursor.failed_from == NEVER {
            lane.failure.write(&error);
        }
        self.cursor.failed_from = self.cursor.failed_from.min(from);
        lane.progress.0.failed_from.store(self.cursor.failed_from, Release);
    }

    #[inline(always)]
    fn publish(&self, done: u64) {
        self.stream.lane.progress.0.done.store(done, SeqCst);
        self.stream.done.store(done, Release);
    }
}
