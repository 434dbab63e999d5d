//! Which commands, on which streams, use a buffer or a kernel.
//!
//! An *era* runs from one write to the next. Its *home* is the stream that wrote, or else the first
//! that read. While the home is the only user, its calls just store their numbers here. Once other
//! streams read, each keeps the number of its latest read in a [`LastRead`] of its own.
//!
//! Rust's borrows keep a write, a mutable view and a drop apart from every other use. So only reads
//! can race, and only with each other.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use smallvec::SmallVec;

use super::queue::{Inside, Queue, unique_number};
use super::reads::{LastRead, Read, ReadKey};
use crate::sync::{AtomicU64, Mutex};

/// A stream, and the number of a command on it that is not known to be settled.
pub(super) type Conflict = (Arc<Queue>, u64);

/// No stream has this id.
const NOBODY: u64 = 0;

pub(super) struct Usage {
    /// The id of the home stream for as long as no other has read in this era.
    sole_user: AtomicU64,
    /// The numbers of the home stream's last write, or 0, and of its last use as the sole user.
    last_write: AtomicU64,
    last_use: AtomicU64,
    era: AtomicU64,
    key: ReadKey,
    users: Mutex<Users>,
}

#[derive(Default)]
struct Users {
    home: Option<Arc<Queue>>,
    readers: Vec<(Arc<Queue>, Arc<LastRead>)>,
}

impl Usage {
    /// No other live resident of the bay may have the same `place`.
    pub(super) fn new(place: usize) -> Self {
        Self {
            sole_user: AtomicU64::new(NOBODY),
            last_write: AtomicU64::new(0),
            last_use: AtomicU64::new(0),
            era: AtomicU64::new(NOBODY),
            key: ReadKey::new(place),
            users: Mutex::default(),
        }
    }

    /// Records a use as command `number`, if the stream is already ordered after every use that
    /// conflicts. That also proves that the resident is of the stream's device. Returns whether it
    /// did.
    #[inline(always)]
    pub(super) fn try_claim(&self, inside: &Inside, writes: bool, number: u64) -> bool {
        if self.sole_user.load(Relaxed) == inside.id {
            self.last_use.store(number, Relaxed);
            if writes {
                self.last_write.store(number, Relaxed);
            }
            return true;
        }
        if !writes && let Some(last) = inside.reads.get(self.key, self.era.load(Acquire)) {
            last.0.store(number, Relaxed);
            return true;
        }
        false
    }

    /// Adds the commands that a write, or a read, must come after.
    pub(super) fn add_conflicts(&self, writes: bool, conflicts: &mut SmallVec<[Conflict; 2]>) {
        let users = self.users.lock();
        let at_home = if writes { &self.last_use } else { &self.last_write };
        let readers = if writes { &users.readers[..] } else { &[] };
        let uses = (users.home.iter().map(|home| (home, at_home)))
            .chain(readers.iter().map(|(reader, last_read)| (reader, &last_read.0)));
        for (queue, number) in uses.map(|(queue, number)| (queue, number.load(Relaxed))) {
            if queue.history.settled() < number {
                conflicts.push((queue.clone(), number));
            }
        }
    }

    pub(super) fn conflicts(&self, writes: bool) -> SmallVec<[Conflict; 2]> {
        let mut conflicts = SmallVec::new();
        self.add_conflicts(writes, &mut conflicts);
        conflicts
    }

    /// Records a use as command `number`, which has been ordered after its conflicts.
    pub(super) fn claim(&self, queue: &Arc<Queue>, inside: &mut Inside, writes: bool, number: u64) {
        if self.try_claim(inside, writes, number) {
            return;
        }
        let mut users = self.users.lock();
        if writes || users.home.is_none() {
            users.readers.clear();
            users.home = Some(queue.clone());
            self.era.store(NOBODY, Release);
            self.last_write.store(if writes { number } else { 0 }, Relaxed);
            self.last_use.store(number, Relaxed);
            return self.sole_user.store(inside.id, Relaxed);
        }
        if self.sole_user.swap(NOBODY, Relaxed) != NOBODY {
            self.era.store(unique_number(), Release);
        }
        if users.readers.len() == users.readers.capacity() {
            // Weights outlive many streams. Doubling keeps the cost of this search constant.
            users.readers.retain(|(reader, last_read)| {
                !reader.is_dropped.load(Acquire)
                    || reader.history.settled() < last_read.0.load(Relaxed)
            });
            let live = users.readers.len();
            users.readers.reserve(live);
        }
        let last_read = Arc::new(LastRead(AtomicU64::new(number)));
        users.readers.push((queue.clone(), last_read.clone()));
        inside.reads.insert(Read { key: self.key, era: self.era.load(Acquire), last: last_read });
    }
}
