//! The part of a buffer or a kernel that the program's handle and the register share.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use hotbay_plugin_api::{DeviceKind, Form, KernelSource, MemoryKind, portable};

use super::device::Device;
use super::usage::Usage;
use crate::backend::{
    self, BufferHandle, ForeignMemory, Instance, KernelHandle, Place, ProgramCode,
};
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize};

/// A command as the bay takes it. Its handles are looked up only inside a gate.
pub(crate) type Command<'a> = backend::Command<'a, Region<'a>, &'a KernelCell>;

const PAGE: usize = 256;
type Page = [AtomicU64; PAGE];

/// The serving generation's handle for each buffer, by its place in the register. A handle changes
/// only while every gate is closed.
///
/// They lie side by side, and not in the buffers' cells, so that a swap rewrites them without a
/// cache miss for each. The pages never move, so a call reads a handle with no lock.
#[derive(Default)]
pub(super) struct BufferHandles(Vec<Arc<Page>>);

impl BufferHandles {
    #[inline]
    pub(super) fn get(&self, index: usize) -> BufferHandle {
        BufferHandle(self.0[index / PAGE][index % PAGE].load(Relaxed))
    }

    /// Gives a new buffer its handle. `index` is at most one past the highest so far.
    pub(super) fn add(&mut self, index: usize, handle: BufferHandle) {
        if index / PAGE == self.0.len() {
            self.0.push(Arc::new(std::array::from_fn(|_| AtomicU64::new(0))));
        }
        self.replace(index, handle);
    }

    #[inline]
    pub(super) fn replace(&self, index: usize, handle: BufferHandle) -> BufferHandle {
        let slot = &self.0[index / PAGE][index % PAGE];
        let old = BufferHandle(slot.load(Relaxed));
        slot.store(handle.0, Relaxed);
        old
    }
}

/// The address that one instance has lent for a buffer, which spares later calls the asking. Threads that
/// race to store it are inside gates, so they all have the same instance and the same address.
#[derive(Default)]
pub(super) struct KnownAddress {
    serial: AtomicU64,
    address: AtomicU64,
}

impl KnownAddress {
    #[inline(always)]
    pub(super) fn on(&self, instance: &Instance) -> Option<u64> {
        (self.serial.load(Acquire) == instance.serial).then(|| self.address.load(Relaxed))
    }

    pub(super) fn set(&self, instance: &Instance, address: u64) {
        self.address.store(address, Relaxed);
        self.serial.store(instance.serial, Release);
    }

    pub(super) fn forget(&self) {
        self.serial.store(0, Release);
    }
}

pub(crate) struct BufferCell {
    /// The page that has its handle.
    handles: Arc<Page>,
    pub(super) usage: Usage,
    /// Its place in the register.
    pub(super) index: u32,
    pub(crate) device: Arc<Device>,
    /// Bytes allocated, never 0.
    pub(super) size: usize,
    pub(crate) kind: MemoryKind,
    /// The number of host views of it, which a swap must not move.
    pub(super) pins: AtomicUsize,
    /// Nothing will write to it again.
    pub(super) is_frozen: AtomicBool,
    /// Where named ops find it, if it is in the host's memory.
    pub(super) address: KnownAddress,
    /// The program's own memory, if the buffer was made over that.
    pub(crate) foreign: Option<Arc<ForeignMemory>>,
    /// That memory is constant, and the serving generation has a copy of it.
    pub(super) is_detached: AtomicBool,
}

impl BufferCell {
    /// Its handle must have been added.
    pub(super) fn new(
        index: usize,
        handles: &BufferHandles,
        device: &Arc<Device>,
        size: usize,
        kind: MemoryKind,
    ) -> Self {
        Self {
            handles: handles.0[index / PAGE].clone(),
            usage: Usage::new(2 * index),
            index: index.try_into().expect("the register could not hold 2^32 buffers"),
            device: device.clone(),
            size,
            kind,
            pins: AtomicUsize::new(0),
            is_frozen: AtomicBool::new(false),
            address: KnownAddress::default(),
            foreign: None,
            is_detached: AtomicBool::new(false),
        }
    }

    pub(crate) fn is_in_place(&self) -> bool {
        self.foreign.is_some() && !self.is_detached.load(Relaxed)
    }

    /// The caller must be inside a gate, so that a swap either sees the pin or has ended.
    pub(crate) fn add_pin(&self) {
        self.pins.fetch_add(1, Relaxed);
    }

    pub(crate) fn remove_pin(&self) {
        self.pins.fetch_sub(1, Release);
    }

    /// Valid only inside a gate.
    #[inline(always)]
    pub(super) fn handle(&self) -> BufferHandle {
        BufferHandle(self.handles[self.index as usize % PAGE].load(Relaxed))
    }
}

/// The bytes of a buffer from some offset on.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    pub(crate) cell: &'a BufferCell,
    pub(crate) offset: usize,
}

impl Region<'_> {
    pub(crate) fn skip(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

impl From<Region<'_>> for Place {
    #[inline(always)]
    fn from(region: Region<'_>) -> Self {
        Self { buffer: region.cell.handle(), offset: region.offset }
    }
}

pub(crate) struct KernelCell {
    /// The serving generation's handle. It changes only while every gate is closed.
    pub(super) handle: AtomicU64,
    pub(super) usage: Usage,
    /// Its place in the register.
    pub(super) index: usize,
    pub(crate) device: Arc<Device>,
    /// Kept, to compile it again for the next generation.
    pub(crate) source: KernelSource,
    /// How many times its arguments' size a launch is taken to weigh.
    pub(super) weight_factor: usize,
    _code: ProgramCode,
}

impl KernelCell {
    pub(super) fn new(
        index: usize,
        handle: KernelHandle,
        device: &Arc<Device>,
        source: KernelSource,
    ) -> Self {
        // Its arguments do not tell how long a kernel with a loop of its own takes, so each launch
        // gets a checkpoint before it. On a GPU that would cost as much as a small launch itself, so
        // there only the launches over more than a few megabytes do.
        let weight_factor = match source.form == Form::NATIVE || portable::may_loop(&source) {
            false => 1,
            true if device.facts().kind == DeviceKind::Gpu => 16,
            true => usize::MAX,
        };
        Self {
            handle: AtomicU64::new(handle.0),
            usage: Usage::new(2 * index + 1),
            index,
            device: device.clone(),
            weight_factor,
            source,
            _code: ProgramCode::new(),
        }
    }
}

impl From<&KernelCell> for KernelHandle {
    #[inline(always)]
    fn from(cell: &KernelCell) -> Self {
        Self(cell.handle.load(Relaxed))
    }
}
