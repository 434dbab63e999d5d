//! The memory of one buffer.

use std::ffi::c_void;
use std::sync::Arc;

use cust::sys::{self, CUdeviceptr};
use hotbay_plugin_api::driver::{MaybeOwned, Release};
use hotbay_plugin_api::{Foreign, MemoryKind, Offer, Result};

use super::context::Context;

/// An allocation, and whether this generation owns it.
pub(crate) type Block = MaybeOwned<RawBlock>;

/// An allocation that is not released when this value is dropped.
pub(crate) struct RawBlock {
    /// The same for kernels, for copies and, unless the memory is the device's own, for the host.
    pub(crate) address: CUdeviceptr,
    pub(crate) size: usize,
    /// The kind that was asked for.
    pub(crate) kind: MemoryKind,
    pub(crate) origin: Origin,
    context: Arc<Context>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    /// It is one whole allocation of the driver's.
    Driver,
    /// The host owns it. If it is pinned, it has been registered with the driver.
    Host,
}

impl RawBlock {
    /// With `unified`, a request for device memory also gets managed memory.
    pub(crate) fn allocate(
        context: &Arc<Context>,
        kind: MemoryKind,
        size: usize,
        unified: bool,
    ) -> Result<Block> {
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
        Ok(Block::owned(Self {
            address,
            size,
            kind,
            origin: Origin::Driver,
            context: Arc::clone(context),
        }))
    }

    /// Memory that another generation owns.
    pub(crate) fn adopt(context: &Arc<Context>, offer: &Offer<'_>) -> Block {
        let (address, size, kind) = (offer.address(), offer.size(), offer.kind());
        Block::borrowed(
            Self { address, size, kind, origin: Origin::Driver, context: Arc::clone(context) },
            offer,
        )
    }

    /// The host's memory: the device's own, or the process's to be pinned.
    pub(crate) fn import(context: &Arc<Context>, range: &Foreign<'_>) -> Result<Block> {
        let (address, size, kind) = (range.address(), range.size(), range.kind());
        let block =
            Self { address, size, kind, origin: Origin::Host, context: Arc::clone(context) };
        if kind == MemoryKind::Pinned {
            let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
            // SAFETY: the host keeps these pages mapped until the buffer has been freed.
            context.call(|| unsafe { sys::cuMemHostRegister_v2(block.on_host(), size, flags) })?;
        }
        Ok(Block::owned(block))
    }

    pub(crate) fn on_host(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }
}

/// The driver's function that releases memory of this kind.
pub(crate) fn deallocator(kind: MemoryKind) -> &'static str {
    if kind == MemoryKind::Pinned { "cuMemFreeHost" } else { "cuMemFree" }
}

impl Release for RawBlock {
    fn release(self) {
        // SAFETY: only the owning `Block` calls this, and no queued work uses the memory.
        self.context.release(|| unsafe {
            match (self.origin, self.kind) {
                (Origin::Driver, MemoryKind::Pinned) => sys::cuMemFreeHost(self.on_host()),
                (Origin::Driver, _) => sys::cuMemFree_v2(self.address),
                (Origin::Host, MemoryKind::Pinned) => sys::cuMemHostUnregister(self.on_host()),
                (Origin::Host, _) => sys::CUresult::CUDA_SUCCESS,
            }
        });
    }
}
