//! The program's buffers.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use cust::sys::{self, CUdeviceptr};
use hotbay_plugin_api::{MemoryKind, Result, Span};

use crate::driver::{Block, Checked};
use crate::gpu::Gpu;

/// A block that the program holds.
pub struct Buffer {
    /// Goes to the pool when the buffer is dropped.
    pub(crate) block: ManuallyDrop<Block>,
    pub(crate) gpu: Arc<Gpu>,
}

impl Buffer {
    pub(crate) fn new(block: Block, gpu: &Arc<Gpu>) -> Self {
        Self { block: ManuallyDrop::new(block), gpu: Arc::clone(gpu) }
    }

    pub(crate) fn address(&self) -> CUdeviceptr {
        self.block.address
    }

    pub(crate) fn zero(&self, size: usize) -> Result<()> {
        let Gpu { context, queue, .. } = &*self.gpu;
        if self.block.kind == MemoryKind::Pinned {
            // SAFETY: the block is host memory of at least this size, which nothing else uses.
            unsafe { self.block.on_host().cast::<u8>().write_bytes(0, size) };
            return Ok(());
        }
        context.run(|| {
            // SAFETY: the block has at least this size, and nothing else uses it.
            unsafe { sys::cuMemsetD8Async(self.address(), 0, size, queue.raw()) }.checked()?;
            queue.finish()
        })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the field's last use.
        let block = unsafe { ManuallyDrop::take(&mut self.block) };
        self.gpu.pool.forget(block.kind, block.size);
        self.gpu.pool.give_back(block);
    }
}

/// The device address of a place in a buffer.
///
/// The host has checked that whatever is done at this address stays inside the buffer, and keeps
/// the buffer until that work has ended.
pub(crate) fn address(span: Span<'_, Buffer>) -> CUdeviceptr {
    span.buffer.address() + span.offset as u64
}
