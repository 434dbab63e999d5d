//! Moving data to, from and within a device.

use hotbay_plugin_api::Element;

use super::buffer::Region;
use super::{Buffer, Slice, SliceMut, Stream};
use crate::error::{Code, Error, Result};

/// Bytes moved in one pass through the gate, so that a swap never waits long for a transfer.
pub(super) const PIECE: usize = 8 << 20;

impl Stream {
    /// Fails unless two operands are equally long.
    #[inline]
    pub(super) fn same_len(&self, first: (&str, usize), second: (&str, usize)) -> Result<()> {
        if first.1 == second.1 { Ok(()) } else { Err(self.unequal(first, second)) }
    }

    #[cold]
    fn unequal(&self, (first, len): (&str, usize), (second, other): (&str, usize)) -> Error {
        let message = format!("{first} has {len} elements, and {second} has {other}");
        self.refuse(Error::invalid(message, "pass equal lengths, using a slice if need be"))
    }

    /// Allocates a buffer and [`write`](Self::write)s `data` to it.
    pub fn upload<T: Element>(&self, data: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(data.len())?;
        self.write(data, &mut buffer)?;
        Ok(buffer)
    }

    /// Waits for the queued work, then copies `data` to the device. To overlap a transfer with
    /// work, [`copy`](Self::copy) from a pinned buffer instead.
    pub fn write<'a, T: Element>(&self, data: &[T], to: impl Into<SliceMut<'a, T>>) -> Result<()> {
        let to = to.into().0;
        self.same_len(("the data", data.len()), ("the buffer", to.len()))?;
        self.acquire(to.region, true)?;
        bytemuck::cast_slice::<T, u8>(data).chunks(PIECE).enumerate().try_for_each(
            |(index, piece)| {
                let to = Region { offset: to.region.offset + index * PIECE, ..to.region };
                self.when_idle(|queue| {
                    // The backend is done with the caller's memory, but maybe not with the device's.
                    queue.dirty = true;
                    queue.instance.upload(queue.raw, piece, to.raw())
                })
            },
        )
    }

    /// [`read`](Self::read)s into a new vector.
    pub fn download<'a, T: Element>(&self, from: impl Into<Slice<'a, T>>) -> Result<Vec<T>> {
        let from = from.into();
        let mut data = bytemuck::try_zeroed_vec(from.len()).map_err(|()| {
            let message = format!("the host has no room for {} elements", from.len());
            Error::new(Code::OUT_OF_MEMORY, message, "download it in slices")
        })?;
        self.read(from, &mut data)?;
        Ok(data)
    }

    /// Waits for the queued work, then copies from the device into `data`.
    pub fn read<'a, T: Element>(
        &self,
        from: impl Into<Slice<'a, T>>,
        data: &mut [T],
    ) -> Result<()> {
        let from = from.into();
        self.same_len(("the buffer", from.len()), ("the destination", data.len()))?;
        self.acquire(from.region, false)?;
        if data.is_empty() {
            return self.synchronize();
        }
        bytemuck::cast_slice_mut::<T, u8>(data).chunks_mut(PIECE).enumerate().try_for_each(
            |(index, piece)| {
                let from = Region { offset: from.region.offset + index * PIECE, ..from.region };
                self.when_idle(|queue| queue.instance.download(queue.raw, from.raw(), piece))
            },
        )
    }

    /// Queues a copy between two buffers of this device, of any kinds.
    pub fn copy<'a, 'b, T: Element>(
        &self,
        from: impl Into<Slice<'a, T>>,
        to: impl Into<SliceMut<'b, T>>,
    ) -> Result<()> {
        let (from, to) = (from.into(), to.into().0);
        self.same_len(("the source", from.len()), ("the destination", to.len()))?;
        self.acquire(from.region, false)?;
        self.acquire(to.region, true)?;
        self.submit(|instance, stream| match (from.len() * size_of::<T>()) as u64 {
            0 => Ok(()),
            size => instance.copy(stream, from.region.raw(), to.region.raw(), size),
        })
    }

    /// Queues setting every element to `value`.
    pub fn fill<'a, T: Element>(&self, to: impl Into<SliceMut<'a, T>>, value: T) -> Result<()> {
        let to = to.into().0;
        self.acquire(to.region, true)?;
        self.submit(|instance, stream| match to.len() as u64 {
            0 => Ok(()),
            count => instance.fill(stream, to.region.raw(), bytemuck::bytes_of(&value), count),
        })
    }
}
