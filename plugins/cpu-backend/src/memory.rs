//! Buffers, the pool of freed ones, their handover and their import.

use std::sync::Mutex;

use hotbay_plugin_api::{
    AllocRequest, Allocation, Element, Error, Foreign, Handover, HostAddress, HostMemory, Import,
    Memory, Offer, Ownership, Result, Span,
};

use crate::stream::Stream;
use crate::{Config, Cpu, lock};

/// The size from which freed blocks are kept. Smaller blocks are cheap to allocate again.
const POOLED_FROM: usize = 256 << 10;
/// Bytes that one worker copies or fills at a time.
const PIECE: usize = 4 << 20;

/// Counts the memory in use, and keeps large freed blocks: touching fresh pages costs more than
/// most operations on them.
pub(crate) struct Pool {
    machine_memory: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The most bytes in buffers and spare blocks together, or 0 for no limit.
    limit: u64,
    spare_limit: u64,
    used: u64,
    /// Freed blocks that are kept for reuse, oldest first.
    spares: Vec<HostMemory>,
}

impl State {
    fn spare_bytes(&self) -> u64 {
        self.spares.iter().map(|block| block.size() as u64).sum()
    }

    fn check_room(&self, size: u64) -> Result<()> {
        let Self { used, limit, .. } = *self;
        if limit > 0 && used.saturating_add(size) > limit {
            let message = format!("{size} more bytes do not fit: {used} of {limit} are in use");
            return Err(Error::out_of_memory(message).with_help(
                "drop buffers, or raise `memory_limit_bytes` or the container's memory limit",
            ));
        }
        Ok(())
    }

    /// Returns the spares that no longer fit, to be released outside the lock.
    fn evict(&mut self) -> Vec<HostMemory> {
        let room = if self.limit == 0 { u64::MAX } else { self.limit.saturating_sub(self.used) };
        let mut excess = self.spare_bytes().saturating_sub(room.min(self.spare_limit));
        let evicted = self.spares.iter().take_while(|block| {
            let needed = excess > 0;
            excess = excess.saturating_sub(block.size() as u64);
            needed
        });
        let count = evicted.count();
        self.spares.drain(..count).collect()
    }
}

impl Pool {
    pub(crate) fn new(config: &Config, machine_memory: u64) -> Self {
        let pool = Self { machine_memory, state: Mutex::default() };
        pool.set_limits(config);
        pool
    }

    pub(crate) fn set_limits(&self, config: &Config) {
        let limits = [config.memory_limit_bytes, self.machine_memory];
        let mut state = lock(&self.state);
        state.limit = limits.into_iter().filter(|&limit| limit > 0).min().unwrap_or(0);
        state.spare_limit = config.pool_bytes;
        state.evict();
    }

    pub(crate) fn limit(&self) -> u64 {
        lock(&self.state).limit
    }

    /// Bytes in buffers, and bytes kept for reuse.
    pub(crate) fn usage(&self) -> (u64, u64) {
        let state = lock(&self.state);
        (state.used, state.spare_bytes())
    }

    pub(crate) fn release_spares(&self) {
        lock(&self.state).spares.clear();
    }

    fn take(&self, request: &AllocRequest) -> Result<HostMemory> {
        let size = request.size as u64;
        let mut state = lock(&self.state);
        state.check_room(size)?;
        let fits = |block: &HostMemory| {
            let slack = block.size().checked_sub(request.size);
            block.kind() == request.kind && slack.is_some_and(|slack| slack <= request.size / 8)
        };
        if let Some(index) = state.spares.iter().rposition(fits) {
            let mut block = state.spares.remove(index);
            state.used += block.size() as u64;
            drop(state);
            if request.zeroed {
                block.bytes_mut().fill(0);
            }
            return Ok(block);
        }
        state.used = state.used.saturating_add(size);
        let evicted = state.evict();
        drop(state);
        drop(evicted);
        HostMemory::new(request).inspect_err(|_| lock(&self.state).used -= size)
    }

    fn give_back(&self, block: HostMemory) {
        let mut state = lock(&self.state);
        state.used -= block.size() as u64;
        let keep =
            block.is_owned() && (POOLED_FROM..=state.spare_limit as usize).contains(&block.size());
        if keep {
            state.spares.push(block);
            let _evicted = state.evict();
            drop(state);
        }
    }
}

/// A place in a buffer, for work that runs later. The host keeps the buffer alive until then,
/// has checked the range, and lets nothing else write to it meanwhile.
#[derive(Clone, Copy)]
pub(crate) struct Place(*mut u8);

// SAFETY: it is only an address; each use says why it is sound.
unsafe impl Send for Place {}
// SAFETY: as above.
unsafe impl Sync for Place {}

impl Place {
    #[inline]
    pub(crate) fn of(span: Span<'_, HostMemory>) -> Self {
        Self(span.buffer.start().as_ptr().wrapping_add(span.offset))
    }

    pub(crate) fn of_pointer<T>(pointer: *mut T) -> Self {
        Self(pointer.cast())
    }

    pub(crate) fn of_slice<T>(slice: &mut [T]) -> Self {
        Self(slice.as_mut_ptr().cast())
    }

    /// The address of element `index`, taking the place for an array of `T`.
    #[inline]
    pub(crate) fn at<T>(self, index: usize) -> *mut T {
        self.0.cast::<T>().wrapping_add(index)
    }

    /// # Safety
    ///
    /// The range must lie in the buffer, and nothing may write to it during `'a`.
    #[inline]
    pub(crate) unsafe fn slice<'a, T>(self, range: std::ops::Range<usize>) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.at(range.start), range.len()) }
    }

    /// # Safety
    ///
    /// The range must lie in the buffer, and nothing else may use it during `'a`.
    #[inline]
    pub(crate) unsafe fn slice_mut<'a, T>(self, range: std::ops::Range<usize>) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.at(range.start), range.len()) }
    }
}

type At<'a> = Span<'a, HostMemory>;

impl Memory for Cpu {
    type Buffer = HostMemory;

    fn alloc(&self, request: AllocRequest) -> Result<HostMemory> {
        self.pool.take(&request)
    }

    fn free(&self, buffer: HostMemory) -> Result<()> {
        self.pool.give_back(buffer);
        Ok(())
    }

    fn trim_pool(&self, _: u32) -> Result<()> {
        self.pool.release_spares();
        Ok(())
    }

    fn pool_limit(&self, _: u32) -> Result<u64> {
        Ok(lock(&self.pool.state).spare_limit)
    }

    fn host_address(&self, buffer: &HostMemory) -> Result<HostAddress> {
        // SAFETY: the block is ordinary memory, and is touched only by the work given to a stream.
        Ok(unsafe { HostAddress::new(buffer.start()) })
    }

    fn upload(&self, _: &mut Stream, from: &[u8], to: At<'_>) -> Result<()> {
        // SAFETY: the host has checked the range and ordered every other use of it.
        unsafe { Place::of(to).slice_mut(0..from.len()) }.copy_from_slice(from);
        Ok(())
    }

    fn download(&self, _: &mut Stream, from: At<'_>, to: &mut [u8]) -> Result<()> {
        // SAFETY: the host has checked the range and ordered every write to it.
        to.copy_from_slice(unsafe { Place::of(from).slice(0..to.len()) });
        Ok(())
    }

    fn copy(&self, stream: &mut Stream, from: At<'_>, to: At<'_>, size: usize) -> Result<()> {
        let (from, to) = (Place::of(from), Place::of(to));
        stream.submit(size / 16, move |workers| {
            workers.split(size, PIECE, |range| {
                // SAFETY: see `Place`. The two buffers differ, and each piece has one worker.
                unsafe { to.slice_mut::<u8>(range.clone()).copy_from_slice(from.slice(range)) }
            })
        })
    }

    fn fill(&self, stream: &mut Stream, to: At<'_>, pattern: &[u8], count: usize) -> Result<()> {
        match pattern.len() {
            1 => fill::<u8>(stream, to, pattern, count),
            2 => fill::<u16>(stream, to, pattern, count),
            4 => fill::<u32>(stream, to, pattern, count),
            _ => fill::<u64>(stream, to, pattern, count),
        }
    }
}

fn fill<T: Element>(stream: &mut Stream, to: At<'_>, pattern: &[u8], count: usize) -> Result<()> {
    let (to, value) = (Place::of(to), bytemuck::pod_read_unaligned::<T>(pattern));
    stream.submit(count * size_of::<T>() / 16, move |workers| {
        workers.split(count, PIECE / size_of::<T>(), |range| {
            // SAFETY: see `Place`. Each piece has one worker.
            unsafe { to.slice_mut(range) }.fill(value);
        })
    })
}

// SAFETY: each step is that of the buffer's own `HostMemory`. `free` touches no bytes, and the pool
// keeps only the blocks that it owns.
unsafe impl Handover for Cpu {
    const TRACKS_LOANS: bool = false;

    #[inline]
    fn describe(&self, buffer: &HostMemory) -> Result<Allocation> {
        Ok(buffer.describe())
    }

    #[inline]
    fn adopt(&self, _: u32, offer: Offer<'_>) -> Result<HostMemory> {
        let block = HostMemory::adopt(offer)?;
        lock(&self.pool.state).used += block.size() as u64;
        Ok(block)
    }

    #[inline]
    fn commit(&self, buffer: &mut HostMemory, ownership: Ownership) {
        buffer.commit(ownership);
    }
}

// SAFETY: an imported `HostMemory` is not owned, so the pool does not keep it, and `free` touches no
// bytes.
unsafe impl Import for Cpu {
    fn import(&self, _: u32, range: Foreign<'_>) -> Result<HostMemory> {
        // SAFETY: as above.
        let block = unsafe { HostMemory::import(&range) }?;
        let mut state = lock(&self.pool.state);
        if !range.is_existing() {
            state.check_room(block.size() as u64)?;
        }
        state.used += block.size() as u64;
        Ok(block)
    }
}
