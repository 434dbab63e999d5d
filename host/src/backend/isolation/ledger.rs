//! The *ledger* has one generation's buffers, kernels and plans: all that a new worker must be given.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use hotbay_plugin_api::{KernelSource, MemoryKind};
use rangemap::RangeSet;
use slab::Slab;

use super::heap::BlockRange;
use super::wire::message::{BufferShape, Way};
use crate::backend::frame::PlanTerms;
use crate::backend::handles::DeviceHandle;
use crate::error::{Code, Error};

/// A spare below this size serves only a buffer of its own size. A larger one may have an eighth more
/// than is asked for.
const EXACT_BELOW: usize = 256 << 10;
const MOST_SPARES: usize = 4096;

/// One buffer. Its device is the host's handle.
#[derive(Clone)]
pub(super) struct Record {
    pub(super) shape: BufferShape,
    pub(super) home: Home,
}

#[derive(Clone)]
pub(super) enum Home {
    /// The host owns its memory.
    Block { range: Arc<BlockRange>, way: Way, is_frozen: bool },
    /// It is in the worker's own memory. Its bytes are `saved` from a pause until the next worker
    /// has them.
    Worker { saved: Option<Arc<Vec<u8>>> },
}

/// A buffer as one generation offers it to the next.
#[derive(Clone)]
pub(crate) struct Loan {
    pub(super) range: Arc<BlockRange>,
    pub(super) size: usize,
    pub(super) kind: MemoryKind,
    pub(super) is_frozen: bool,
}

impl Loan {
    /// No other range has this while the loan lives.
    pub(super) fn key(&self) -> usize {
        Arc::as_ptr(&self.range).addr()
    }
}

impl Record {
    pub(super) fn loan(&self) -> Option<Loan> {
        let Home::Block { range, is_frozen, .. } = &self.home else { return None };
        let BufferShape { size, kind, .. } = self.shape;
        Some(Loan { range: range.clone(), size, kind, is_frozen: *is_frozen })
    }
}

/// A spare's device, kind and size, and its place in the order of freeing.
type SpareKey = (u64, u32, usize, u64);

#[derive(Default)]
pub(super) struct Ledger {
    /// A buffer's number is its place here, plus one. An empty place is reserved for a buffer that a
    /// worker is being given, or is being told to free.
    buffers: Slab<Option<Record>>,
    pub(super) kernels: HashMap<u64, (DeviceHandle, Arc<KernelSource>)>,
    pub(super) last_kernel: u64,
    pub(super) plans: HashMap<u64, Arc<PlanTerms>>,
    pub(super) last_plan: u64,

    /// Freed buffers that the worker still has, so that a steady loop makes no round trip.
    spares: BTreeMap<SpareKey, u64>,
    spares_by_age: BTreeMap<u64, SpareKey>,
    spare_bytes: HashMap<u64, usize>,

    /// The buffers that were borrowed ahead of a swap and have no handle yet, by their loans' keys.
    pub(super) followed: HashMap<usize, u64>,

    /// The bytes that ended with a worker and have not been written since, and that worker's death.
    pub(super) lost: HashMap<u64, (RangeSet<usize>, Error)>,
}

impl Ledger {
    pub(super) fn reserve(&mut self) -> u64 {
        self.buffers.insert(None) as u64 + 1
    }

    /// Returns what the place had before, for the caller to drop outside its lock.
    pub(super) fn set(&mut self, number: u64, record: Option<Record>) -> Option<Record> {
        self.lost.remove(&number);
        std::mem::replace(&mut self.buffers[number as usize - 1], record)
    }

    /// Makes a reserved number available again.
    pub(super) fn unreserve(&mut self, number: u64) {
        self.buffers.remove(number as usize - 1);
    }

    pub(super) fn get(&self, number: u64) -> &Record {
        self.buffers[number as usize - 1].as_ref().expect("the caller has a live handle")
    }

    pub(super) fn records(&self) -> impl Iterator<Item = (u64, &Record)> {
        self.buffers.iter().filter_map(|(index, record)| Some((index as u64 + 1, record.as_ref()?)))
    }

    /// The number of buffers that are not spares.
    pub(super) fn buffers_in_use(&self) -> usize {
        self.records().count() - self.spares.len()
    }

    /// The buffers in the worker's own memory, with their sizes and whatever has been saved of them.
    pub(super) fn in_worker(
        &mut self,
    ) -> impl Iterator<Item = (u64, usize, &mut Option<Arc<Vec<u8>>>)> {
        self.buffers.iter_mut().filter_map(|(index, record)| match record {
            Some(Record { shape, home: Home::Worker { saved } }) => {
                Some((index as u64 + 1, shape.size, saved))
            }
            _ => None,
        })
    }

    /// A worker has ended with `death`, and its own memory with it.
    pub(super) fn lose_workers_memory(&mut self, death: &Error) {
        let message = format!("the buffer's contents were lost, as {death}");
        let error = Error::new(Code::BUFFER_LOST, message, "write the buffer again");
        let unsaved = self.in_worker().filter(|(.., saved)| saved.is_none());
        let lost: Vec<_> = unsaved.map(|(number, size, _)| (number, size)).collect();
        for (number, size) in lost {
            self.lost.insert(number, (std::iter::once(0..size).collect(), error.clone()));
        }
    }

    pub(super) fn take_spare(
        &mut self,
        BufferShape { device, size, kind }: BufferShape,
    ) -> Option<u64> {
        let most = if size < EXACT_BELOW { size } else { size.saturating_add(size / 8) };
        let (device, kind) = (device.0, kind.code());
        let fitting = (device, kind, size, 0)..=(device, kind, most, u64::MAX);
        let (&(.., size, _), _) = self.spares.range(fitting).next()?;
        // Of those that fit best, the one that was freed last is the likeliest to be in a cache.
        let (&key, _) = self.spares.range(..=(device, kind, size, u64::MAX)).next_back()?;
        self.remove_spare(key)
    }

    fn remove_spare(&mut self, key @ (device, _, size, age): SpareKey) -> Option<u64> {
        self.spares_by_age.remove(&age);
        *self.spare_bytes.entry(device).or_default() -= size;
        self.spares.remove(&key)
    }

    /// Keeps a freed buffer as a spare if it can, with at most `limit` bytes of spares on its device.
    /// Returns the buffers that the worker must free.
    pub(super) fn add_spare(&mut self, number: u64, limit: usize) -> Vec<u64> {
        let Record { shape: BufferShape { device, size, kind }, ref home } = *self.get(number);
        if size > limit || !matches!(home, Home::Block { is_frozen: false, .. }) {
            return vec![number];
        }
        let age = self.spares_by_age.last_key_value().map_or(0, |(last, _)| last + 1);
        let key = (device.0, kind.code(), size, age);
        self.spares.insert(key, number);
        self.spares_by_age.insert(age, key);
        *self.spare_bytes.entry(device.0).or_default() += size;
        let mut evicted = Vec::new();
        while self.spare_bytes[&device.0] > limit || self.spares.len() > MOST_SPARES {
            let oldest = self.spares_by_age.values().find(|key| key.0 == device.0).copied();
            evicted.extend(self.remove_spare(oldest.expect("this device has a spare")));
        }
        evicted
    }

    /// Stops keeping the spares of one device, or of all. The worker must free them.
    pub(super) fn take_spares(&mut self, only: Option<DeviceHandle>) -> Vec<u64> {
        let keys = self.spares.keys().filter(|key| only.is_none_or(|device| key.0 == device.0));
        let keys: Vec<_> = keys.copied().collect();
        keys.into_iter().filter_map(|key| self.remove_spare(key)).collect()
    }

    pub(super) fn spare_bytes(&self, only: Option<DeviceHandle>) -> usize {
        let counted = |(device, _): &(&u64, _)| only.is_none_or(|only| only.0 == **device);
        self.spare_bytes.iter().filter(counted).map(|(_, bytes)| bytes).sum()
    }
}
