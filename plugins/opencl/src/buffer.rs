//! The program's buffers.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hotbay_plugin_api::driver::{MaybeOwned, Release};
use hotbay_plugin_api::{Error, Result, Span};
use opencl3::error_codes::{
    CL_INVALID_BUFFER_SIZE, CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_RESOURCES,
};
use opencl3::memory as cl;
use opencl3::types::cl_mem;

use crate::device::Device;
use crate::driver::{Doing, Handle, Raw};
use crate::program::Value;

/// One reference to a memory object, which is not released when this value is dropped.
pub(crate) struct MemoryObject(pub(crate) Raw);

impl MemoryObject {
    pub(crate) fn raw(&self) -> cl_mem {
        self.0.0
    }

    pub(crate) fn bits(&self) -> u64 {
        self.0.bits()
    }
}

impl Release for MemoryObject {
    fn release(self) {
        // SAFETY: only the `MaybeOwned` that owns the reference calls this.
        drop(unsafe { Handle::new(self.raw(), cl::release_mem_object) });
    }
}

pub(crate) struct Buffer {
    pub(crate) memory: MaybeOwned<MemoryObject>,
    pub(crate) size: usize,
    pub(crate) device: Arc<Device>,
}

impl Buffer {
    pub(crate) fn new(device: &Arc<Device>, size: usize) -> Result<Self> {
        let largest = device.info.largest_buffer;
        if size as u64 > largest {
            let message = format!("a buffer has {size} bytes, and this device allows {largest}");
            return Err(Error::out_of_memory(message).with_help("split it into smaller ones"));
        }
        let context = device.context()?;
        // SAFETY: the context lives, and no memory of the host's is lent.
        let made = unsafe { cl::create_buffer(context.0, cl::CL_MEM_READ_WRITE, size, null_mut()) };
        let made = made.map_err(|status| match status {
            CL_INVALID_BUFFER_SIZE | CL_OUT_OF_RESOURCES => CL_MEM_OBJECT_ALLOCATION_FAILURE,
            other => other,
        });
        let memory = MemoryObject(Raw(device.watch(made.doing("allocating a buffer"))?));
        Ok(Self::counted(device, MaybeOwned::owned(memory), size))
    }

    pub(crate) fn counted(
        device: &Arc<Device>,
        memory: MaybeOwned<MemoryObject>,
        size: usize,
    ) -> Self {
        device.counts.memory_used.fetch_add(size as u64, Relaxed);
        Self { memory, size, device: Arc::clone(device) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.device.counts.memory_used.fetch_sub(self.size as u64, Relaxed);
    }
}

/// A buffer and a count of bytes, as a kernel's arguments. OpenCL has no pointers into a buffer.
pub(crate) fn place(span: Span<'_, Buffer>) -> [Value; 2] {
    [Value::Memory(span.buffer.memory.raw()), Value::count(span.offset)]
}
