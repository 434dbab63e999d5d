//! A worker's streams and events.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use crate::backend::handles::{DeviceHandle, EventHandle, Handle, StreamHandle};
use crate::backend::isolation::wire::lane::{Lane, NEVER};
use crate::backend::isolation::wire::message::Point;
use crate::backend::local::Local;
use crate::error::Result;

#[derive(Default)]
pub(super) struct Streams {
    /// By the host's number.
    all: RwLock<HashMap<u64, Arc<Stream>>>,
    /// `None` stands for an event that the host has forgotten before it was recorded.
    timed: Mutex<HashMap<Point, Option<Result<Arc<Event>>>>>,
    /// Idle streams of the worker's own, for transfers.
    spare: Mutex<Vec<(DeviceHandle, StreamHandle)>>,
}

pub(super) struct Stream {
    pub(super) number: u64,
    pub(super) handle: StreamHandle,
    pub(super) lane: Lane,
    /// What the lane says too, in memory that is the worker's own.
    pub(super) done: AtomicU64,
    /// The events that are not known to have happened, by the numbers of their entries.
    pub(super) pending: Mutex<VecDeque<(u64, Arc<Event>)>>,
    /// Held by the thread that attends to the lane.
    pub(super) cursor: Mutex<Cursor>,
}

/// How far a lane has been read.
pub(super) struct Cursor {
    pub(super) position: u64,
    /// The number of the last entry that the backend has been given.
    pub(super) number: u64,
    pub(super) failed_from: u64,
}

/// One of the backend's events, which is destroyed when this is dropped.
pub(super) struct Event {
    pub(super) local: &'static Local,
    pub(super) handle: EventHandle,
}

impl Drop for Event {
    fn drop(&mut self) {
        // Nobody waits to hear of this.
        let _ = self.local.destroy(Handle::Event(self.handle));
    }
}

impl Streams {
    pub(super) fn get(&self, number: u64) -> Option<Arc<Stream>> {
        self.all.read().get(&number).cloned()
    }

    pub(super) fn add(&self, number: u64, handle: StreamHandle, lane: Lane) {
        let cursor = Mutex::new(Cursor { position: 0, number: 0, failed_from: NEVER });
        let (done, pending) = Default::default();
        let stream = Stream { number, handle, lane, done, pending, cursor };
        self.all.write().insert(number, Arc::new(stream));
    }

    /// The stream is idle, so a thread that still attends to its lane does not use it.
    pub(super) fn destroy(&self, local: &Local, number: u64) -> Result<()> {
        let stream = self.all.write().remove(&number);
        stream.map_or(Ok(()), |stream| local.destroy(Handle::Stream(stream.handle)))
    }

    pub(super) fn destroy_all(&self, local: &Local) -> Result<()> {
        self.timed.lock().clear();
        let numbers: Vec<_> = self.all.read().keys().copied().collect();
        numbers.into_iter().try_for_each(|number| self.destroy(local, number))?;
        self.destroy_spares(local)
    }

    pub(super) fn destroy_spares(&self, local: &Local) -> Result<()> {
        let spare = std::mem::take(&mut *self.spare.lock());
        spare.into_iter().try_for_each(|(_, stream)| local.destroy(Handle::Stream(stream)))
    }

    /// Lends `work` an idle stream, and waits for what it has queued there.
    pub(super) fn on_spare(
        &self,
        local: &Local,
        device: DeviceHandle,
        work: impl FnOnce(StreamHandle) -> Result<()>,
    ) -> Result<()> {
        let spare = self.spare.lock().extract_if(.., |(owner, _)| *owner == device).next();
        let stream = spare.map_or_else(|| local.create_stream(device), |(_, stream)| Ok(stream))?;
        let queued = work(stream);
        let mut waits =
            std::iter::repeat_with(|| local.wait_stream(stream, Duration::from_secs(1)));
        let ended = waits.find(|is_idle| *is_idle != Ok(false)).expect("the waits do not end");
        self.spare.lock().push((device, stream));
        queued.and(ended.map(drop))
    }

    pub(super) fn keep_timed(&self, point: Point, event: Result<Arc<Event>>) {
        match self.timed.lock().entry(point) {
            Entry::Occupied(forgotten) => drop(forgotten.remove()),
            Entry::Vacant(place) => drop(place.insert(Some(event))),
        }
    }

    pub(super) fn timed(&self, point: Point) -> Result<Arc<Event>> {
        self.timed.lock()[&point]
            .clone()
            .expect("the host asks about no event that it has forgotten")
    }

    pub(super) fn forget(&self, points: &[Point]) {
        for &point in points {
            // The event is destroyed outside the lock.
            let _event = match self.timed.lock().entry(point) {
                Entry::Occupied(recorded) => recorded.remove(),
                Entry::Vacant(place) => place.insert(None).clone(),
            };
        }
    }
}
