//! Lends the driver's own stream and pointers to another library.

use hotbay_plugin_api::abi;

use super::device::Use;
use super::{Arg, Stream};
use crate::backend::Instance;
use crate::error::{Error, Result};

/// The driver's handles, valid inside [`Stream::lease`].
#[derive(Debug)]
pub struct Lease {
    stream: u64,
    buffers: Vec<(u64, usize)>,
}

impl Lease {
    /// The driver's stream, such as a `CUstream`. On the CPU it is 0, and the stream is idle.
    pub fn stream(&self) -> u64 {
        self.stream
    }

    /// The address of the first element of the buffer at `index`: a host pointer on the CPU, and
    /// a `CUdeviceptr` with CUDA.
    ///
    /// # Panics
    ///
    /// If fewer buffers were leased.
    pub fn address(&self, index: usize) -> u64 {
        let (start, offset) = self.buffers[index];
        start + offset as u64
    }

    /// The driver's handle for the buffer at `index`, and the range's offset in bytes, for a
    /// driver whose buffers are no addresses.
    ///
    /// # Panics
    ///
    /// If fewer buffers were leased.
    pub fn handle(&self, index: usize) -> (u64, usize) {
        self.buffers[index]
    }
}

/// Leaves the backend even if the borrower panics.
struct Entered<'a>(&'a Instance, abi::Stream);

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.0.leave(self.1) {
            tracing::warn!("a lease did not end cleanly: {error}");
        }
    }
}

impl Stream {
    /// Calls `borrower` with the driver's stream and the addresses of `buffers`, which are listed
    /// with [`args!`](crate::args). Work that it queues on that stream counts as this stream's.
    /// No swap happens meanwhile, so keep it short.
    ///
    /// # Safety
    ///
    /// The handles must not be used after `borrower` returns, except by work that it queued on the
    /// stream. It must stay inside the buffers, write only to those passed as `&mut`, and make no
    /// call on this host's handles but dropping them.
    pub unsafe fn lease<R>(
        &self,
        buffers: &mut [Arg<'_>],
        borrower: impl FnOnce(&Lease) -> R,
    ) -> Result<R> {
        let regions: Option<Vec<_>> = buffers.iter().map(Arg::region).collect();
        let regions = regions.ok_or_else(|| {
            self.refuse(Error::invalid("a scalar cannot be leased", "list only buffers"))
        })?;
        regions.iter().try_for_each(|&(region, writes)| self.acquire(region, writes))?;
        self.call(|queue| {
            queue.dirty = true;
            let stream = queue.instance.enter(queue.raw)?;
            let _entered = Entered(&queue.instance, queue.raw);
            queue.device.note(Use::NATIVE);
            let buffers = regions.iter().map(|(region, _)| {
                Ok((queue.instance.native_address(region.raw().buffer)?, region.offset))
            });
            Ok(borrower(&Lease { stream, buffers: buffers.collect::<Result<_>>()? }))
        })
    }
}
