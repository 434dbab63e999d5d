//! Typed memory on a device, and ranges of it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use hotbay_plugin_api::{DataType, Element, MemoryKind};

use super::context::Context;
use crate::bay::{BufferCell, Queue, Region};
use crate::error::{Code, Error, Result};

/// A buffer of any type.
pub(super) struct Allocation {
    pub(super) cell: Arc<BufferCell>,
    pub(super) context: Context,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.context.bay().release_buffer(&self.cell);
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

impl Context {
    /// Allocates `len` elements of device memory, with arbitrary values. No stream's earlier work
    /// uses the memory, unlike that of [`Stream::alloc`](crate::Stream::alloc).
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::new(self, len, MemoryKind::Device, false)
    }

    /// Allocates `len` zeros in device memory.
    pub fn alloc_zeroed<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::new(self, len, MemoryKind::Device, true)
    }

    /// Allocates `len` zeros in any kind of memory. Pinned and unified buffers can be
    /// [viewed](Buffer::view) from the host.
    pub fn alloc_in<T: Element>(&self, kind: MemoryKind, len: usize) -> Result<Buffer<T>> {
        Buffer::new(self, len, kind, true)
    }
}

impl<T: Element> Buffer<T> {
    fn new(context: &Context, len: usize, kind: MemoryKind, zeroed: bool) -> Result<Self> {
        let size = Self::size(context, len)?;
        Ok(Self::of(context.bay().make_buffer(context.device(), size, kind, zeroed)?, context, len))
    }

    /// A buffer that was dropped with work queued on `queue` alone, if one fits.
    pub(super) fn reuse(context: &Context, queue: &Arc<Queue>, len: usize) -> Result<Option<Self>> {
        let cell = context.bay().reuse_buffer(queue, Self::size(context, len)?)?;
        Ok(cell.map(|cell| Self::of(cell, context, len)))
    }

    pub(super) fn of(cell: Arc<BufferCell>, context: &Context, len: usize) -> Self {
        Self {
            allocation: Allocation { cell, context: context.clone() },
            len,
            element: PhantomData,
        }
    }

    #[cfg(test)]
    pub(crate) fn cell(&self) -> &Arc<BufferCell> {
        &self.allocation.cell
    }

    /// The bytes to allocate for `len` elements. The ABI has no empty allocation.
    fn size(context: &Context, len: usize) -> Result<usize> {
        let size = len.checked_mul(size_of::<T>()).filter(|&size| isize::try_from(size).is_ok());
        size.map(|size| size.max(8)).ok_or_else(|| {
            let message = "the buffer's size exceeds the address space";
            let error = Error::new(Code::OUT_OF_MEMORY, message, "allocate less");
            context.bay().refuse(context.device(), error)
        })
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

/// A range of a buffer that work may read. `&Buffer` converts to one.
#[derive(Clone, Copy)]
pub struct Slice<'a, T> {
    pub(super) region: Region<'a>,
    pub(super) context: &'a Context,
    len: usize,
    element: PhantomData<T>,
}

/// A range of a buffer that work may write. `&mut Buffer` converts to one.
pub struct SliceMut<'a, T>(pub(super) Slice<'a, T>);

/// A range with its type as a value, so that the work on it is compiled once for all types.
#[derive(Clone, Copy)]
pub(super) struct Elements<'a> {
    pub(super) region: Region<'a>,
    pub(super) data_type: DataType,
    pub(super) len: usize,
}

impl<'a, T: Element> Slice<'a, T> {
    #[inline(always)]
    pub(super) fn untyped(self) -> Elements<'a> {
        Elements { region: self.region, data_type: T::TYPE, len: self.len }
    }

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
        let region = self.region.skip(start * size_of::<T>());
        Ok(Self { region, len: end - start, ..self })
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
            region: Region { cell: &buffer.allocation.cell, offset: 0 },
            context: &buffer.allocation.context,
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
        write!(f, "[{}; {}] on {}", T::TYPE, self.len, self.region.cell.device.id())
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
