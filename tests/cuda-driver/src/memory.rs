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
}

pub(crate) struct Block {
    device: usize,
    pub(crate) kind: Kind,
    pub(crate) size: usize,
    /// Where its bytes are.
    host: usize,
}

fn layout(size: usize) -> Option<Layout> {
    Layout::from_size_align(size, 256).ok()
}

fn pointer(address: usize) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address)
}

#[derive(Default)]
pub(crate) struct Memory {
    blocks: BTreeMap<u64, Block>,
    spent: u64,
}

impl Memory {
    pub(crate) fn on(&self, device: usize) -> impl Iterator<Item = &Block> {
        self.blocks.values().filter(move |block| block.device == device)
    }

    /// Where `len` bytes are, if they lie in one allocation of this device.
    pub(crate) fn find(&self, device: usize, address: u64, len: usize) -> Option<*mut u8> {
        let (start, block) = self.blocks.range(..=address).next_back()?;
        let offset = (address - start) as usize;
        (block.device == device && offset.checked_add(len)? <= block.size)
            .then(|| pointer(block.host + offset))
    }

    /// As [`find`](Self::find), but an address in no allocation may be the program's own.
    fn find_for_copy(&self, device: usize, address: u64, len: usize) -> Option<*mut u8> {
        if address < DEVICE_BASE && self.find(device, address, 1).is_none() {
            return Some(pointer(address as usize));
        }
        self.find(device, address, len)
    }
}

impl State {
    fn free_bytes(&self, device: usize) -> usize {
        let own = self.memory.on(device).filter(|block| block.kind == Kind::Device);
        self.devices[device].model.memory - own.map(|block| block.size).sum::<usize>()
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
            if kind == Kind::Device { DEVICE_BASE + self.memory.spent } else { host as u64 };
        self.memory.spent += (size as u64).next_multiple_of(256) + (1 << 20);
        self.memory.blocks.insert(address, Block { device, kind, size, host });
        Ok(address)
    }

    fn free(&mut self, device: usize, address: u64, pinned: bool) -> Result<(), Code> {
        let fits = |block: &Block| block.device == device && (block.kind == Kind::Pinned) == pinned;
        let known = self.memory.blocks.get(&address).is_some_and(fits);
        require(known, "freeing what this function did not allocate in this context")?;
        self.finish_device(device)?;
        let Block { host, size, .. } = self.memory.blocks.remove(&address).ok_or(INVALID_VALUE)?;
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
        require(self.memory.find(device, to, N * count).is_some(), "a fill out of bounds")?;
        self.queue(device, stream, move |memory| {
            let to = memory.find(device, to, N * count).ok_or_else(freed)?;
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
        state.free(device, address, false)?;
    }

    fn cuMemFreeHost(state in device, address: u64) {
        state.free(device, address, true)?;
    }

    fn cuMemcpyAsync(state in device, to: u64, from: u64, size: usize, stream: u64) {
        let ends = move |memory: &Memory| {
            memory.find_for_copy(device, to, size).zip(memory.find_for_copy(device, from, size))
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
