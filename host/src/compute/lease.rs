//! Lends the driver's own stream and pointers to another library.

use super::argument::Arg;
use super::stream::Stream;
use crate::backend::{Access, Argument, Touch};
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

impl Stream {
    /// Calls `borrower` with the driver's stream and the addresses of `buffers`, which are listed
    /// with [`args!`](crate::args). Work that it queues on that stream counts as this stream's.
    /// No swap happens meanwhile, so keep it short. Like a [`read`](Self::read), it fails for
    /// elements that are known to come from work that failed.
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
        let touches = buffers.iter().map(|arg| match arg.0 {
            Argument::Range { start, data_type, len, role } => {
                let access = if role.writes() { Access::Update } else { Access::Read };
                Ok(Touch::dense(start, access, len * data_type.size()))
            }
            Argument::Scalar(_) => {
                Err(self.refuse(Error::invalid("a scalar cannot be leased", "list only buffers")))
            }
        });
        let touches: Vec<_> = touches.collect::<Result<_>>()?;
        self.bay().lease(self.queue(), &touches, |stream, handles| {
            let offsets = touches.iter().map(|touch| touch.start.offset);
            borrower(&Lease { stream, buffers: handles.into_iter().zip(offsets).collect() })
        })
    }
}
