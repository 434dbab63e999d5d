//! One device's memory limit, and the freed blocks that it keeps: `cuMemFree` waits for all of the
//! device's work. Each block stays a whole allocation, so that the next generation can free it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use hotbay_plugin_api::{Error, ErrorKind, MemoryKind, Result};

use super::block::{Block, RawBlock};
use crate::context::Context;
use crate::{Shared, lock};

pub(crate) struct Pool {
    context: Arc<Context>,
    shared: Arc<Shared>,
    all_unified: bool,
    /// Never held during a driver call.
    state: Mutex<State>,
}

/// In bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// In device and unified buffers: what the limit counts.
    pub(crate) used: u64,
    /// In pinned buffers.
    pub(crate) pinned: u64,
    /// In spare blocks.
    pub(crate) pooled: u64,
    /// In spare blocks that are not pinned.
    pooled_on_device: u64,
}

#[derive(Default)]
struct State {
    usage: Usage,
    /// By serial number, so oldest first.
    spares: BTreeMap<u64, Block>,
    /// The kind, size and serial number of each spare.
    by_size: BTreeSet<(u32, usize, u64)>,
    serial: u64,
}

/// The part of a block that the limit counts.
fn on_device(kind: MemoryKind, size: usize) -> u64 {
    if kind == MemoryKind::Pinned { 0 } else { size as u64 }
}

impl State {
    fn in_use(&mut self, kind: MemoryKind) -> &mut u64 {
        if kind == MemoryKind::Pinned { &mut self.usage.pinned } else { &mut self.usage.used }
    }

    fn add_spare(&mut self, block: Block) {
        self.serial += 1;
        self.usage.pooled += block.size as u64;
        self.usage.pooled_on_device += on_device(block.kind, block.size);
        self.by_size.insert((block.kind.code(), block.size, self.serial));
        self.spares.insert(self.serial, block);
    }

    fn take_spare(&mut self, serial: u64) -> Option<Block> {
        let block = self.spares.remove(&serial)?;
        self.by_size.remove(&(block.kind.code(), block.size, serial));
        self.usage.pooled -= block.size as u64;
        self.usage.pooled_on_device -= on_device(block.kind, block.size);
        Some(block)
    }

    /// The smallest spare that holds `size` bytes and wastes little.
    fn take_fitting(&mut self, kind: MemoryKind, size: usize) -> Option<Block> {
        let largest = size.saturating_add((size / 8).max(256));
        let fitting = (kind.code(), size, 0)..=(kind.code(), largest, u64::MAX);
        let &(_, _, serial) = self.by_size.range(fitting).next()?;
        self.take_spare(serial)
    }
}

impl Pool {
    pub(crate) fn new(context: &Arc<Context>, shared: &Arc<Shared>, all_unified: bool) -> Self {
        let (context, shared) = (Arc::clone(context), Arc::clone(shared));
        Self { context, shared, all_unified, state: Mutex::default() }
    }

    fn limit(&self) -> u64 {
        match self.shared.memory_limit_bytes.load(Relaxed) {
            0 => u64::MAX,
            limit => limit,
        }
    }

    /// At least `size` bytes, which count as used until [`forget`](Self::forget).
    pub(super) fn take(&self, kind: MemoryKind, size: usize) -> Result<Block> {
        let mut state = lock(&self.state);
        let (used, limit) = (state.usage.used, self.limit());
        if on_device(kind, size) > limit.saturating_sub(used) && limit != u64::MAX {
            return Err(Error::out_of_memory(format!(
                "{size} more bytes would pass the limit of {limit}, with {used} in use"
            ))
            .with_help("drop some buffers, or raise `memory_limit_bytes`"));
        }
        if let Some(block) = state.take_fitting(kind, size) {
            *state.in_use(kind) += block.size as u64;
            return Ok(block);
        }
        // Counted first, so that threads cannot pass the limit together.
        let counted = state.in_use(kind).checked_add(size as u64);
        *state.in_use(kind) =
            counted.ok_or_else(|| Error::out_of_memory("the size exceeds the address space"))?;
        drop(state);
        self.trim();
        self.allocate(kind, size).inspect_err(|_| self.forget(kind, size))
    }

    /// A new block that is not counted. The spares make way if the driver has no room.
    pub(crate) fn allocate(&self, kind: MemoryKind, size: usize) -> Result<Block> {
        let allocate = || RawBlock::allocate(&self.context, kind, size, self.all_unified);
        match allocate() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && self.usage().pooled > 0 => {
                self.release_spares();
                allocate()
            }
            result => result,
        }
    }

    /// Counts an adopted block as used, even past the limit: it exists already.
    pub(super) fn count(&self, block: &Block) {
        *lock(&self.state).in_use(block.kind) += block.size as u64;
    }

    pub(super) fn forget(&self, kind: MemoryKind, size: usize) {
        *lock(&self.state).in_use(kind) -= size as u64;
    }

    /// Keeps a block that is no longer counted, or releases it.
    pub(super) fn give_back(&self, block: Block) {
        if block.is_owned() && block.size as u64 <= self.shared.pool_bytes.load(Relaxed) {
            lock(&self.state).add_spare(block);
            self.trim();
        }
    }

    /// Releases the oldest spares until the pool and the device are within their limits.
    pub(crate) fn trim(&self) {
        let (most, limit) = (self.shared.pool_bytes.load(Relaxed), self.limit());
        self.release_while(|usage| {
            usage.pooled > most || usage.pooled_on_device > limit.saturating_sub(usage.used)
        });
    }

    pub(crate) fn release_spares(&self) {
        self.release_while(|_| true);
    }

    fn release_while(&self, too_much: impl Fn(Usage) -> bool) {
        let mut state = lock(&self.state);
        let mut released = Vec::new();
        while let Some(&oldest) = state.spares.keys().next().filter(|_| too_much(state.usage)) {
            released.extend(state.take_spare(oldest));
        }
        drop(state);
    }

    pub(crate) fn usage(&self) -> Usage {
        lock(&self.state).usage
    }

    /// How many bytes of the device's memory could be allocated now.
    pub(crate) fn available(&self) -> Result<u64> {
        let (free, usage) = (self.context.free_memory()?, self.usage());
        Ok((free + usage.pooled_on_device).min(self.limit().saturating_sub(usage.used)))
    }
}
