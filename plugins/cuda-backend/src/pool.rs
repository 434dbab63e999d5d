//! One device's memory limit, and the freed blocks that it keeps: `cuMemFree` waits for all of the
//! device's work. Each block stays a whole allocation, so that the next generation can free it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use hotbay_plugin_api::driver::lock;
use hotbay_plugin_api::{Error, ErrorKind, MemoryKind, Result};

use crate::driver::{Block, Context, Origin, RawBlock};
use crate::shared::Shared;

/// Unless `pool_bytes` is set, the pool keeps this much of the memory that the host shares. That
/// never runs short for the driver, but the rest of the machine would miss it.
const KEPT_IN_HOST: u64 = 1 << 30;

pub(crate) struct Pool {
    context: Arc<Context>,
    shared: Arc<Shared>,
    all_unified: bool,
    /// Never held during a driver call.
    state: Mutex<State>,
    /// Held while spares go back to the driver, so that whoever needs their room can wait for it.
    releasing: Mutex<()>,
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
    /// In spare blocks that the host shares.
    pooled_in_host: u64,
}

#[derive(Default)]
struct State {
    usage: Usage,
    /// By serial number, so oldest first.
    spares: BTreeMap<u64, Block>,
    /// The kind, size and serial number of each spare.
    by_size: BTreeSet<(u32, usize, u64)>,
    serial: u64,
    /// Even the device's ordinary buffers are in memory that the host shares.
    is_all_in_host: bool,
}

/// The part of a block that the limit counts.
fn on_device(kind: MemoryKind, size: usize) -> u64 {
    if kind == MemoryKind::Pinned { 0 } else { size as u64 }
}

impl State {
    fn in_use(&mut self, kind: MemoryKind) -> &mut u64 {
        if kind == MemoryKind::Pinned { &mut self.usage.pinned } else { &mut self.usage.used }
    }

    fn in_host(&self, block: &Block) -> u64 {
        if self.is_all_in_host || block.kind != MemoryKind::Device { block.size as u64 } else { 0 }
    }

    fn add_spare(&mut self, block: Block) {
        self.serial += 1;
        self.usage.pooled += block.size as u64;
        self.usage.pooled_on_device += on_device(block.kind, block.size);
        self.usage.pooled_in_host += self.in_host(&block);
        self.by_size.insert((block.kind.code(), block.size, self.serial));
        self.spares.insert(self.serial, block);
    }

    fn take_spare(&mut self, serial: u64) -> Option<Block> {
        let block = self.spares.remove(&serial)?;
        self.by_size.remove(&(block.kind.code(), block.size, serial));
        self.usage.pooled -= block.size as u64;
        self.usage.pooled_on_device -= on_device(block.kind, block.size);
        self.usage.pooled_in_host -= self.in_host(&block);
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
    pub(crate) fn new(
        context: &Arc<Context>,
        shared: &Arc<Shared>,
        all_unified: bool,
        is_integrated: bool,
    ) -> Self {
        let (context, shared) = (Arc::clone(context), Arc::clone(shared));
        let state = State { is_all_in_host: all_unified || is_integrated, ..State::default() };
        Self { context, shared, all_unified, state: Mutex::new(state), releasing: Mutex::default() }
    }

    fn limit(&self) -> u64 {
        match self.shared.memory_limit_bytes.load(Relaxed) {
            0 => u64::MAX,
            limit => limit,
        }
    }

    fn check_room(&self, state: &State, kind: MemoryKind, size: usize) -> Result<()> {
        let (used, limit) = (state.usage.used, self.limit());
        if on_device(kind, size) > limit.saturating_sub(used) && limit != u64::MAX {
            return Err(Error::out_of_memory(format!(
                "{size} more bytes would pass the limit of {limit}, with {used} in use"
            ))
            .with_help("drop some buffers, or raise `memory_limit_bytes`"));
        }
        Ok(())
    }

    /// At least `size` bytes, which count as used until [`forget`](Self::forget).
    pub(crate) fn take(&self, kind: MemoryKind, size: usize) -> Result<Block> {
        let mut state = lock(&self.state);
        self.check_room(&state, kind, size)?;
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

    /// A new block that is not counted.
    pub(crate) fn allocate(&self, kind: MemoryKind, size: usize) -> Result<Block> {
        self.with_room(|| RawBlock::allocate(&self.context, kind, size, self.all_unified))
    }

    /// Makes an `attempt` for which the driver may need memory, as it may for a module, a stream or
    /// even a launch. If it finds none, the spares make way for a second attempt.
    #[inline]
    pub(crate) fn with_room<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.release_spares();
                attempt()
            }
            result => result,
        }
    }

    /// Counts an adopted block as used, even past the limit: it exists already.
    pub(crate) fn count(&self, block: &Block) {
        *lock(&self.state).in_use(block.kind) += block.size as u64;
    }

    /// Counts a new block of the host's as used, if it is within the limit.
    pub(crate) fn admit(&self, block: &Block) -> Result<()> {
        let mut state = lock(&self.state);
        self.check_room(&state, block.kind, block.size)?;
        *state.in_use(block.kind) += block.size as u64;
        Ok(())
    }

    pub(crate) fn forget(&self, kind: MemoryKind, size: usize) {
        *lock(&self.state).in_use(kind) -= size as u64;
    }

    /// Keeps a block that is no longer counted, or releases it.
    pub(crate) fn give_back(&self, block: Block) {
        let mut state = lock(&self.state);
        let fits = match self.shared.pool_bytes() {
            Some(most) => block.size as u64 <= most,
            None => state.in_host(&block) <= KEPT_IN_HOST,
        };
        if block.is_owned() && block.origin == Origin::Driver && fits {
            state.add_spare(block);
        }
        drop(state);
        self.trim();
    }

    /// Releases the oldest spares until the pool and the device are within their limits.
    pub(crate) fn trim(&self) {
        let (most, limit) = (self.shared.pool_bytes(), self.limit());
        let excess = |state: &State| {
            let Usage { used, pooled, pooled_on_device, pooled_in_host, .. } = state.usage;
            let is_full = most.is_some_and(|most| pooled > most);
            if is_full || pooled_on_device > limit.saturating_sub(used) {
                return state.spares.keys().next().copied();
            }
            (most.is_none() && pooled_in_host > KEPT_IN_HOST).then_some(())?;
            let oldest = state.spares.iter().find(|(_, block)| state.in_host(block) > 0);
            oldest.map(|(&serial, _)| serial)
        };
        let is_over = excess(&lock(&self.state)).is_some();
        if is_over {
            self.release_each(excess);
        }
    }

    /// When it returns, the spares that another thread was releasing have gone too.
    pub(crate) fn release_spares(&self) {
        self.release_each(|state| state.spares.keys().next().copied());
    }

    /// Releases the spares whose serial numbers `next` gives, until it gives none.
    fn release_each(&self, next: impl Fn(&State) -> Option<u64>) {
        let _releasing = lock(&self.releasing);
        let mut state = lock(&self.state);
        let mut released = Vec::new();
        while let Some(serial) = next(&state) {
            released.extend(state.take_spare(serial));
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
