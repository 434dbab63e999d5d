//! One allocation of the driver's.

use std::ffi::c_void;
use std::sync::Arc;

use cust::sys::{self, CUdeviceptr};
use hotbay_plugin_api::{MemoryKind, Result};

use crate::context::Context;

/// Its one address serves kernels, copies and, unless it is the device's own memory, the host.
pub(crate) struct Block {
    pub(crate) address: CUdeviceptr,
    pub(crate) size: usize,
    /// The kind that was asked for.
    pub(crate) kind: MemoryKind,
    /// Dropping it releases the memory.
    pub(crate) owned: bool,
    context: Arc<Context>,
}

impl Block {
    /// `unified` makes even the device's own kind managed memory.
    pub(crate) fn new(
        context: &Arc<Context>,
        kind: MemoryKind,
        size: usize,
        unified: bool,
    ) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointers are to locals.
        context.call(|| unsafe {
            match kind {
                MemoryKind::Pinned => {
                    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
                    let mut start = std::ptr::null_mut();
                    let result = sys::cuMemHostAlloc(&mut start, size, flags);
                    address = start.expose_provenance() as CUdeviceptr;
                    result
                }
                MemoryKind::Device if !unified => sys::cuMemAlloc_v2(&mut address, size),
                _ => {
                    let flags = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
                    sys::cuMemAllocManaged(&mut address, size, flags)
                }
            }
        })?;
        Ok(Self { address, size, kind, owned: true, context: Arc::clone(context) })
    }

    /// Memory that another generation owns.
    pub(super) fn borrowed(
        context: &Arc<Context>,
        kind: MemoryKind,
        size: usize,
        address: CUdeviceptr,
    ) -> Self {
        Self { address, size, kind, owned: false, context: Arc::clone(context) }
    }

    pub(super) fn on_host(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }
}

/// The driver's function that releases memory of this kind.
pub(super) fn deallocator(kind: MemoryKind) -> &'static str {
    if kind == MemoryKind::Pinned { "cuMemFreeHost" } else { "cuMemFree" }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the memory is ours, and no queued work uses it.
            self.context.release(|| unsafe {
                match self.kind {
                    MemoryKind::Pinned => sys::cuMemFreeHost(self.on_host()),
                    _ => sys::cuMemFree_v2(self.address),
                }
            });
        }
    }
}
