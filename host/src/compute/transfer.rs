//! Moving data to, from, within and between devices.

use hotbay_plugin_api::{Element, Scalar};

use super::buffer::{Buffer, Slice, SliceMut};
use super::context::Context;
use super::stream::Stream;
use crate::bay::{Command, Region};
use crate::error::{Code, Error, Result};

/// A copy between two devices takes this much of the host's memory.
const RELAYED_AT_ONCE: usize = 8 << 20;

/// Copies from one stream's device to another's.
#[cold]
fn relay(
    (source, from): (&Stream, Region),
    (target, to): (&Stream, Region),
    bytes: usize,
) -> Result<()> {
    let mut room = vec![0; bytes.min(RELAYED_AT_ONCE)];
    for start in (0..bytes).step_by(RELAYED_AT_ONCE) {
        let piece = &mut room[..RELAYED_AT_ONCE.min(bytes - start)];
        source.bay().download(source.queue(), from.skip(start), piece)?;
        target.bay().upload(target.queue(), piece, to.skip(start))?;
    }
    // The other device's stream is dropped next, and would take a failure with it.
    target.synchronize()
}

impl Stream {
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
        self.bay().upload(self.queue(), bytemuck::cast_slice(data), to.region)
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
    ///
    /// It fails if any of those elements was written by work that failed, on any stream, or was
    /// computed from such an element.
    pub fn read<'a, T: Element>(
        &self,
        from: impl Into<Slice<'a, T>>,
        data: &mut [T],
    ) -> Result<()> {
        let from = from.into();
        self.same_len(("the buffer", from.len()), ("the destination", data.len()))?;
        self.bay().download(self.queue(), from.region, bytemuck::cast_slice_mut(data))
    }

    /// Queues a copy between two buffers of this device, of any kinds.
    ///
    /// One of them may be on any other device. The copy then passes through the host's memory: it waits as
    /// a [`read`](Self::read) and a [`write`](Self::write) do, and the source is free on return.
    pub fn copy<'a, 'b, T: Element>(
        &self,
        from: impl Into<Slice<'a, T>>,
        to: impl Into<SliceMut<'b, T>>,
    ) -> Result<()> {
        let (from, to) = (from.into(), to.into().0);
        self.same_len(("the source", from.len()), ("the destination", to.len()))?;
        let bytes = from.len() * size_of::<T>();
        let is_own = |context: &Context| context.accelerator() == self.context().accelerator();
        match (is_own(from.context), is_own(to.context)) {
            (true, false) => {
                relay((self, from.region), (&to.context.create_stream()?, to.region), bytes)
            }
            (false, true) => {
                relay((&from.context.create_stream()?, from.region), (self, to.region), bytes)
            }
            _ => self.submit(&Command::Copy { from: from.region, to: to.region, bytes }),
        }
    }

    /// Queues setting every element to `value`.
    pub fn fill<'a, T: Element>(&self, to: impl Into<SliceMut<'a, T>>, value: T) -> Result<()> {
        let to = to.into().0;
        self.submit(&Command::Fill { to: to.region, value: Scalar::new(value), count: to.len() })
    }
}
