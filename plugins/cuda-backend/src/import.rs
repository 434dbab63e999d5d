//! Buffers in memory that the host owns, and device memory that outlives this process.

use cust::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
use hotbay_plugin_api::{Error, Foreign, Import, Mapping, MemoryKind, Result, SharedMemory};

use crate::backend::Cuda;
use crate::buffer::Buffer;
use crate::discovery;
use crate::driver::{RawBlock, Shareable, has_attribute};

// SAFETY: a block of the host's is never freed or pooled. At its end it is only unregistered.
unsafe impl Import for Cuda {
    fn import(&self, device: u32, range: Foreign<'_>) -> Result<Buffer> {
        let is_usable = match (range.kind(), range.is_in_host()) {
            (MemoryKind::Device, false) => true,
            // Kernels are given the host's address of pinned memory.
            (MemoryKind::Pinned, true) => has_attribute(
                discovery::find(device)?,
                CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
            )?,
            _ => false,
        };
        if !is_usable {
            let message = format!("the GPU cannot use this range as {} memory", range.kind());
            return Err(Error::unsupported(message));
        }
        let gpu = self.gpu(device)?;
        let block = RawBlock::import(&gpu.context, &range)?;
        if range.is_existing() {
            gpu.pool.count(&block);
        } else {
            gpu.pool.admit(&block)?;
        }
        Ok(Buffer::new(block, gpu))
    }
}

impl Cuda {
    fn shareable(&self, device: u32) -> Result<Shareable<'_>> {
        Ok(Shareable { context: &self.gpu(device)?.context, device: discovery::find(device)? })
    }
}

// SAFETY: the driver makes a new descriptor for each export, and a mapping covers the whole block.
unsafe impl SharedMemory for Cuda {
    fn granularity(&self, device: u32) -> Result<usize> {
        self.shareable(device)?.granularity()
    }

    fn create_block(&self, device: u32, size: usize) -> Result<i32> {
        self.gpu(device)?.pool.with_room(|| self.shareable(device)?.create(size))
    }

    fn map_block(&self, device: u32, descriptor: i32, size: usize) -> Result<u64> {
        self.shareable(device)?.map(descriptor, size)
    }

    fn protect_block(&self, device: u32, mapping: Mapping, is_writable: bool) -> Result<()> {
        self.shareable(device)?.protect(mapping.address, mapping.size, is_writable)
    }

    fn unmap_block(&self, device: u32, mapping: Mapping) -> Result<()> {
        // SAFETY: a `Mapping` is what `map_block` gave, and the host has left no buffer in it.
        unsafe { self.shareable(device)?.unmap(mapping.address, mapping.size) }
    }
}
