//! Typed memory on a device, and ranges of it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use hotbay_plugin_api::{Element, ErrorKind, MemoryKind, abi};

use super::Context;
use super::device::{Device, Use};
use super::release::Key;
use super::usage::Usage;
use crate::backend::Instance;
use crate::error::{Code, Error, Result};

/// A buffer as the register has it.
pub(super) struct BufferCell {
    /// Changed only while every gate is closed.
    pub(super) raw: AtomicU64,
    pub(super) usage: Usage,
    pub(super) device: Arc<Device>,
    /// Bytes allocated, never 0.
    pub(super) size: u64,
    pub(super) kind: MemoryKind,
    /// Host views of it, which a swap must not move.
    pub(super) pins: AtomicUsize,
}

/// A buffer of any type.
pub(super) struct Allocation {
    pub(super) context: Context,
    pub(super) cell: Arc<BufferCell>,
    key: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.context.bay().release_used(Key::Buffer(self.key), &self.cell.usage);
    }
}

/// Elements on a device. It can be dropped at any time: its memory lives until the queued work
/// that uses it has ended.
///
/// Any stream of its device may use it. Work that conflicts runs in the order of the calls.
pub struct Buffer<T> {
    pub(super) allocation: Allocation,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    pub(super) fn new(
        context: &Context,
        len: usize,
        kind: MemoryKind,
        zeroed: bool,
    ) -> Result<Self> {
        let allocation = allocate(context, len.checked_mul(size_of::<T>()), kind, zeroed)?;
        Ok(Self { allocation, len, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where it lives.
    pub fn kind(&self) -> MemoryKind {
        self.allocation.cell.kind
    }

    /// A range of it, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_, T>> {
        Slice::from(self).slice(range)
    }

    /// A range of it, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SliceMut<'_, T>> {
        self.slice(range).map(SliceMut)
    }
}

fn allocate(
    context: &Context,
    size: Option<usize>,
    kind: MemoryKind,
    zeroed: bool,
) -> Result<Allocation> {
    let (bay, device) = (context.bay(), context.device());
    bay.process.check()?;
    let Some(size) =
        size.filter(|&size| isize::try_from(size).is_ok()).map(|size| size.max(8) as u64)
    else {
        let message = "the buffer's size exceeds the address space";
        return device.outcome(Err(Error::new(Code::OUT_OF_MEMORY, message, "allocate less")));
    };
    if kind != MemoryKind::Device {
        if !device.facts().has_memory(kind) {
            let message = format!("{} has no {kind} memory", device.id());
            return device.outcome(Err(Error::new(
                Code::UNSUPPORTED,
                message,
                "use device memory",
            )));
        }
        device.note(if kind == MemoryKind::Pinned { Use::PINNED } else { Use::UNIFIED });
    }
    bay.reap(false);
    let attempt = || {
        let alloc = |instance: &Instance, device| instance.alloc(device, size, kind, zeroed);
        bay.make(device, alloc, Instance::free, |registry, _, raw| {
            let (raw, pins) = (AtomicU64::new(raw), AtomicUsize::new(0));
            let cell = Arc::new(BufferCell {
                raw,
                usage: Usage::new(),
                device: device.clone(),
                size,
                kind,
                pins,
            });
            device.meter.allocated(size);
            Allocation {
                context: context.clone(),
                key: registry.buffers.insert(cell.clone()),
                cell,
            }
        })
    };
    match attempt() {
        // Buffers that were dropped with work queued may be all that stands in the way.
        Err(error) if error.kind() == ErrorKind::OutOfMemory && bay.has_doomed.load(Relaxed) => {
            bay.wait_for_doomed();
            attempt()
        }
        outcome => outcome,
    }
}

/// Bytes of a buffer, from some offset on.
#[derive(Clone, Copy)]
pub(super) struct Region<'a> {
    pub(super) allocation: &'a Allocation,
    pub(super) offset: usize,
}

impl Region<'_> {
    /// Valid only inside a stream's gate.
    #[inline]
    pub(super) fn raw(&self) -> abi::BufferRef {
        abi::BufferRef {
            buffer: self.allocation.cell.raw.load(Relaxed),
            offset: self.offset as u64,
        }
    }
}

/// A range of a buffer that work may read. `&Buffer` converts to one.
#[derive(Clone, Copy)]
pub struct Slice<'a, T> {
    pub(super) region: Region<'a>,
    len: usize,
    element: PhantomData<T>,
}

/// A range of a buffer that work may write. `&mut Buffer` converts to one.
pub struct SliceMut<'a, T>(pub(super) Slice<'a, T>);

impl<T: Element> Slice<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A range within this one.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            let message = format!("the range {start}..{end} is not inside {} elements", self.len);
            return Err(Error::invalid(message, "keep the range inside the buffer"));
        }
        let region = Region { offset: self.region.offset + start * size_of::<T>(), ..self.region };
        Ok(Self { region, len: end - start, element: PhantomData })
    }
}

impl<T: Element> SliceMut<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// A range within this one.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for Slice<'a, T> {
    #[inline]
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self {
            region: Region { allocation: &buffer.allocation, offset: 0 },
            len: buffer.len,
            element: PhantomData,
        }
    }
}

impl<'a, T: Element> From<&'a SliceMut<'_, T>> for Slice<'a, T> {
    fn from(slice: &'a SliceMut<'_, T>) -> Self {
        slice.0
    }
}

impl<'a, T: Element> From<&'a mut Buffer<T>> for SliceMut<'a, T> {
    #[inline]
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Self(Slice::from(&*buffer))
    }
}

impl<'a, T: Element> From<&'a mut SliceMut<'_, T>> for SliceMut<'a, T> {
    fn from(slice: &'a mut SliceMut<'_, T>) -> Self {
        Self(slice.0)
    }
}

impl<T: Element> fmt::Debug for Slice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}; {}] on {}", T::TYPE, self.len, self.region.allocation.cell.device.id())
    }
}

impl<T: Element> fmt::Debug for SliceMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Slice::from(self).fmt(f)
    }
}
