//! Allocations, copies and fills.

use std::alloc::Layout;
use std::collections::BTreeMap;

use crate::entries;
use crate::state::{Code, ILLEGAL_ADDRESS, INVALID_VALUE, OUT_OF_MEMORY, State, misuse, require};

/// What new memory holds. It is NaN in every floating-point type.
pub(crate) const POISON: u8 = 0xff;
/// Device addresses start here, where the host would fault. None is given twice.
const DEVICE_BASE: u64 = 1 << 60;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Device,
    Pinned,
    Managed,
    /// The program's own memory, which it has had pinned.
    Registered,
    /// A mapping of shareable memory.
    Mapped(Access),
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Access {
    None,
    Read,
    Write,
}

pub(crate) struct Block {
    pub(crate) device: usize,
    pub(crate) kind: Kind,
    pub(crate) size: usize,
    /// Where its bytes are.
    pub(crate) host: usize,
}

fn layout(size: usize) -> Option<Layout> {
    Layout::from_size_align(size, 256).ok()
}

fn pointer(address: usize) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address)
}

#[derive(Default)]
pub(crate) struct Memory {
    pub(crate) blocks: BTreeMap<u64, Block>,
    spent: u64,
}

impl Memory {
    pub(crate) fn on(&self, device: usize) -> impl Iterator<Item = &Block> {
        self.blocks.values().filter(move |block| block.device == device)
    }

    /// Device addresses that have not been given before, starting at a multiple of `align`.
    pub(crate) fn fresh_addresses(&mut self, size: usize, align: usize) -> u64 {
        let start = self.spent.next_multiple_of(align as u64);
        self.spent = start + size as u64 + (1 << 20);
        DEVICE_BASE + start
    }

    /// Where `len` bytes are, if they lie in one allocation of this device that allows `access`.
    pub(crate) fn find(
        &self,
        device: usize,
        address: u64,
        len: usize,
        access: Access,
    ) -> Option<*mut u8> {
        let (start, block) = self.blocks.range(..=address).next_back()?;
        let offset = (address - start) as usize;
        let is_allowed = !matches!(block.kind, Kind::Mapped(allowed) if allowed < access);
        (block.device == device && is_allowed && offset.checked_add(len)? <= block.size)
            .then(|| pointer(block.host + offset))
    }

    /// As [`find`](Self::find), but an address in no allocation may be the program's own.
    fn find_for_copy(
        &self,
        device: usize,
        address: u64,
        len: usize,
        access: Access,
    ) -> Option<*mut u8> {
        if address < DEVICE_BASE && self.find(device, address, 1, access).is_none() {
            return Some(pointer(address as usize));
        }
        self.find(device, address, len, access)
    }
}

impl State {
    /// Each process counts only the memory that it has allocated or mapped itself.
    pub(crate) fn free_bytes(&self, device: usize) -> usize {
        let own =
            self.memory.on(device).filter(|it| matches!(it.kind, Kind::Device | Kind::Mapped(_)));
        self.devices[device].model.memory.saturating_sub(own.map(|block| block.size).sum())
    }

    /// Whether the driver and its libraries find memory for themselves.
    pub(crate) fn has_headroom(&self, device: usize) -> bool {
        self.free_bytes(device) >= self.script.headroom
    }

    fn allocate(&mut self, device: usize, kind: Kind, size: usize) -> Result<u64, Code> {
        require(size > 0, "an empty allocation")?;
        // The other kinds are bounded by the host's memory.
        let room = if kind == Kind::Device { self.free_bytes(device) } else { 4 << 30 };
        let layout = layout(size).filter(|_| size <= room).ok_or(OUT_OF_MEMORY)?;
        // SAFETY: the size is not 0.
        let start = std::ptr::NonNull::new(unsafe { std::alloc::alloc(layout) });
        let start = start.ok_or(OUT_OF_MEMORY)?.as_ptr();
        // SAFETY: they were just allocated.
        unsafe { start.write_bytes(POISON, size) };
        let host = start.expose_provenance();
        let address =
            if kind == Kind::Device { self.memory.fresh_addresses(size, 256) } else { host as u64 };
        self.memory.blocks.insert(address, Block { device, kind, size, host });
        Ok(address)
    }

    /// Waits for the device's work, and forgets a block of one of these kinds.
    fn remove(&mut self, device: usize, address: u64, kinds: &[Kind]) -> Result<Block, Code> {
        let fits = |block: &Block| block.device == device && kinds.contains(&block.kind);
        let known = self.memory.blocks.get(&address).is_some_and(fits);
        require(known, "freeing what this function did not allocate in this context")?;
        self.finish_device(device)?;
        self.memory.blocks.remove(&address).ok_or(INVALID_VALUE)
    }

    fn free(&mut self, device: usize, address: u64, kinds: &[Kind]) -> Result<(), Code> {
        let Block { host, size, .. } = self.remove(device, address, kinds)?;
        // SAFETY: `allocate` made it with this layout.
        unsafe { std::alloc::dealloc(pointer(host), layout(size).ok_or(INVALID_VALUE)?) };
        Ok(())
    }

    fn set<const N: usize>(
        &mut self,
        device: usize,
        stream: u64,
        (to, count): (u64, usize),
        value: [u8; N],
    ) -> Result<(), Code> {
        require(to.is_multiple_of(N as u64), "a misaligned fill")?;
        require(
            self.memory.find(device, to, N * count, Access::Write).is_some(),
            "a fill out of bounds",
        )?;
        self.queue(device, stream, move |memory| {
            let to = memory.find(device, to, N * count, Access::Write).ok_or_else(freed)?;
            // SAFETY: the range is inside an allocation.
            unsafe { std::slice::from_raw_parts_mut(to.cast::<[u8; N]>(), count) }.fill(value);
            Ok(())
        })
    }
}

fn freed() -> Code {
    misuse(ILLEGAL_ADDRESS, "queued work used memory that was freed")
}

entries! {
    fn cuMemGetInfo_v2(state in device, free: *mut usize, total: *mut usize) {
        (*free, *total) = (state.free_bytes(device), state.devices[device].model.memory);
    }

    fn cuMemAlloc_v2(state in device, address: *mut u64, size: usize) {
        *address = state.allocate(device, Kind::Device, size)?;
    }

    fn cuMemAllocManaged(state in device, address: *mut u64, size: usize, flags: u32) {
        require(flags == 1, "managed memory that is not attached globally")?;
        *address = state.allocate(device, Kind::Managed, size)?;
    }

    fn cuMemHostAlloc(state in device, address: *mut u64, size: usize, flags: u32) {
        require(flags & !3 == 0, "write-combined memory has two addresses")?;
        *address = state.allocate(device, Kind::Pinned, size)?;
    }

    fn cuMemFree_v2(state in device, address: u64) {
        state.free(device, address, &[Kind::Device, Kind::Managed])?;
    }

    fn cuMemFreeHost(state in device, address: u64) {
        state.free(device, address, &[Kind::Pinned])?;
    }

    fn cuMemHostRegister_v2(state in device, address: u64, size: usize, flags: u32) {
        require(flags & !3 == 0, "only ordinary, writable memory is simulated")?;
        let pages = |start: u64, size: usize| start / 4096..(start + size as u64).div_ceil(4096);
        let own = pages(address, size);
        let overlaps = |(&start, block): (&u64, &Block)| {
            let other = pages(start, block.size);
            block.kind == Kind::Registered && other.start < own.end && own.start < other.end
        };
        require(!state.memory.blocks.iter().any(overlaps), "a page was registered twice")?;
        let block = Block { device, kind: Kind::Registered, size, host: address as usize };
        state.memory.blocks.insert(address, block);
    }

    fn cuMemHostUnregister(state in device, address: u64) {
        state.remove(device, address, &[Kind::Registered])?;
    }

    fn cuMemcpyAsync(state in device, to: u64, from: u64, size: usize, stream: u64) {
        let ends = move |memory: &Memory| {
            let to = memory.find_for_copy(device, to, size, Access::Write);
            to.zip(memory.find_for_copy(device, from, size, Access::Read))
        };
        require(ends(&state.memory).is_some(), "a copy out of bounds")?;
        require(to.abs_diff(from) >= size as u64, "a copy onto itself")?;
        state.queue(device, stream, move |memory| {
            let (to, from) = ends(memory).ok_or_else(freed)?;
            to.copy_from_nonoverlapping(from, size);
            Ok(())
        })?;
    }

    fn cuMemsetD8Async(state in device, to: u64, value: u8, count: usize, stream: u64) {
        state.set(device, stream, (to, count), value.to_ne_bytes())?;
    }

    fn cuMemsetD16Async(state in device, to: u64, value: u16, count: usize, stream: u64) {
        state.set(device, stream, (to, count), value.to_ne_bytes())?;
    }

    fn cuMemsetD32Async(state in device, to: u64, value: u32, count: usize, stream: u64) {
        state.set(device, stream, (to, count), value.to_ne_bytes())?;
    }
}
