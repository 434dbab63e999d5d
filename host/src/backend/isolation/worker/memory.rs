//! The blocks that a worker has mapped, and the backend's handle for each of the host's buffers.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock};
use rangemap::RangeSet;
use rustix::mm::{Advice, MprotectFlags, madvise, mprotect};

use crate::backend::handles::{BufferHandle, DeviceHandle};
use crate::backend::isolation::pages::{Mapping, no_memory, page_size};
use crate::backend::local::Local;
use crate::error::Result;

#[derive(Default)]
pub(super) struct Memory {
    blocks: Mutex<HashMap<u64, Block>>,
    /// By the host's number, which is small.
    pub(super) buffers: RwLock<Vec<Option<Buffer>>>,
    /// Adopted buffers that the host has freed while work was queued.
    pub(super) unreleased: Mutex<Vec<BufferHandle>>,
    is_read_only: AtomicBool,
    /// The addresses of frozen buffers that were freed here. Another generation may still have them.
    left_frozen: Mutex<RangeSet<u64>>,
}

struct Block {
    address: u64,
    size: usize,
    home: Home,
}

enum Home {
    Host {
        _mapping: Mapping,
    },
    /// A file, or a block of another backend's.
    ReadOnly {
        _mapping: Mapping,
    },
    Device(DeviceHandle),
}

#[derive(Clone)]
pub(super) struct Buffer {
    pub(super) handle: BufferHandle,
    pub(super) device: DeviceHandle,
    pub(super) size: usize,
    pub(super) is_adopted: bool,
    /// The address of its pages, if they are read-only.
    pub(super) frozen: Option<u64>,
}

fn pointer(address: u64) -> *mut std::ffi::c_void {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

pub(super) fn pages_of(address: u64, size: usize) -> Range<u64> {
    let page = page_size() as u64;
    address / page * page..(address + size as u64).next_multiple_of(page)
}

/// `address` must start a page in a block of host memory.
pub(super) fn protect(address: u64, size: usize, is_writable: bool) -> Result<()> {
    let write = if is_writable { MprotectFlags::WRITE } else { MprotectFlags::empty() };
    // SAFETY: no Rust reference points into a block. A backend that writes where it may not faults.
    unsafe { mprotect(pointer(address), size, MprotectFlags::READ | write) }
        .map_err(|error| no_memory("memory could not be protected", &io::Error::from(error)))
}

impl Memory {
    pub(super) fn buffer(&self, number: u64) -> Buffer {
        self.buffers.read()[number as usize].clone().expect("the host has made this buffer")
    }

    pub(super) fn add(&self, number: u64, buffer: Buffer) {
        let mut buffers = self.buffers.write();
        let len = buffers.len().max(number as usize + 1);
        buffers.resize(len, None);
        buffers[number as usize] = Some(buffer);
    }

    /// Forgets a buffer. If it was frozen, its pages stay read-only until another is placed in them.
    pub(super) fn remove(&self, number: u64) -> Option<Buffer> {
        let buffer = self.buffers.write().get_mut(number as usize)?.take()?;
        if let Some(address) = buffer.frozen {
            self.left_frozen.lock().insert(pages_of(address, buffer.size));
        }
        Some(buffer)
    }

    /// Gives the pages of a new buffer in the host's memory the access that it needs.
    pub(super) fn prepare(&self, address: u64, size: usize, is_frozen: bool) -> Result<()> {
        let (pages, mut left) = (pages_of(address, size), self.left_frozen.lock());
        if is_frozen || (left.overlaps(&pages) && !self.is_read_only.load(Relaxed)) {
            protect(pages.start, (pages.end - pages.start) as usize, !is_frozen)?;
            // A frozen buffer that is never made must not leave its pages read-only for good.
            if is_frozen { left.insert(pages) } else { left.remove(pages) }
        }
        Ok(())
    }

    pub(super) fn address_of(&self, block: u64) -> u64 {
        self.blocks.lock()[&block].address
    }

    pub(super) fn map(
        &self,
        local: &Local,
        (number, size): (u64, usize),
        device: Option<DeviceHandle>,
        file: OwnedFd,
    ) -> Result<()> {
        let (address, home) = match device {
            Some(device) => {
                (local.map_block(device, file.as_fd(), size as u64)?, Home::Device(device))
            }
            None => {
                let mapping = Mapping::of(file, size)
                    .map_err(|error| no_memory("the worker could not map memory", &error))?;
                let address = mapping.at(0, size).expose_provenance() as u64;
                // SAFETY: this advice only keeps the buffers out of a core file.
                let _ = unsafe { madvise(pointer(address), size, Advice::LinuxDontDump) };
                (address, Home::Host { _mapping: mapping })
            }
        };
        self.blocks.lock().insert(number, Block { address, size, home });
        Ok(())
    }

    pub(super) fn map_read_only(&self, number: u64, size: usize, file: OwnedFd) -> Result<()> {
        let mapping = Mapping::read_only(file, size)
            .map_err(|error| no_memory("the worker could not map memory", &error))?;
        let address = mapping.at(0, size).expose_provenance() as u64;
        self.blocks
            .lock()
            .insert(number, Block { address, size, home: Home::ReadOnly { _mapping: mapping } });
        Ok(())
    }

    pub(super) fn is_read_only(&self, block: u64) -> bool {
        matches!(self.blocks.lock()[&block].home, Home::ReadOnly { .. })
    }

    pub(super) fn unmap(&self, local: &Local, number: u64) -> Result<()> {
        let block = self.blocks.lock().remove(&number);
        match block {
            Some(Block { address, size, home: Home::Device(device) }) => {
                local.unmap_block(device, (address, size as u64))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn unmap_all(&self, local: &Local) -> Result<()> {
        let numbers: Vec<_> = self.blocks.lock().keys().copied().collect();
        numbers.into_iter().try_for_each(|number| self.unmap(local, number))
    }

    pub(super) fn protect_all(&self, local: &Local, is_writable: bool) -> Result<()> {
        self.is_read_only.store(!is_writable, Relaxed);
        for &Block { address, size, ref home } in self.blocks.lock().values() {
            match *home {
                Home::Host { .. } => protect(address, size, is_writable)?,
                Home::ReadOnly { .. } => {}
                Home::Device(device) => {
                    local.protect_block(device, (address, size as u64), is_writable)?
                }
            }
        }
        for buffer in self.buffers.read().iter().flatten().filter(|_| is_writable) {
            if let Some(address) = buffer.frozen {
                let pages = pages_of(address, buffer.size);
                protect(pages.start, (pages.end - pages.start) as usize, false)?;
            }
        }
        Ok(())
    }

    /// Older kernels do not know the advice, and then the first pass is only slower.
    pub(super) fn populate(&self, block: u64, ranges: &[Range<usize>]) {
        let start = self.address_of(block);
        for range in ranges {
            let first = pointer(start + range.start as u64);
            // SAFETY: this advice only reads the pages.
            let _ = unsafe { madvise(first, range.len(), Advice::LinuxPopulateRead) };
        }
    }
}
