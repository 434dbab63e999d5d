//! An [`Instance`]'s calls that pass buffers to the next generation with no byte moved.

use std::mem::MaybeUninit;

use hotbay_plugin_api::abi;

use super::handles::{BufferHandle, DeviceHandle};
use super::instance::{Instance, fetch, invoke, non_zero, offered};
use super::sinks::{broken, call};
use crate::error::Result;

/// One buffer as its instance described it. It can be filled again without allocating.
///
/// It has its own copy of the deallocator's name, so it stays valid if that instance is unloaded.
#[derive(Default)]
pub(crate) struct Description {
    allocation: Option<abi::Allocation>,
    deallocator: Vec<u8>,
}

impl Instance {
    pub(crate) fn has_handover(&self) -> bool {
        self.tables.handover.is_some()
    }

    /// Describes a buffer of at least `size` bytes. "Unsupported" means that it must be copied.
    #[inline]
    pub(crate) fn describe(
        &self,
        buffer: BufferHandle,
        size: usize,
        out: &mut Description,
    ) -> Result<()> {
        let handover = offered(&self.tables.handover, "handover")?;
        let mut allocation = MaybeUninit::<abi::Allocation>::zeroed();
        invoke!(call, self, handover.describe, buffer.0, allocation.as_mut_ptr())?;
        // SAFETY: all zeros are a valid `Allocation`, and so is whatever the backend wrote.
        let allocation = unsafe { allocation.assume_init() };
        if allocation.size < size as u64 {
            return Err(broken("described a buffer as smaller than it is"));
        }
        let abi::Bytes { ptr, len } = allocation.deallocator;
        if out
            .allocation
            .is_none_or(|last| (last.deallocator.ptr, last.deallocator.len) != (ptr, len))
        {
            // SAFETY: by the ABI's contract the name is valid while this instance lives.
            unsafe { allocation.deallocator.as_slice() }.clone_into(&mut out.deallocator);
        }
        out.allocation = Some(allocation);
        Ok(())
    }

    /// Borrows what another instance has just described. "Unsupported" means that it must be
    /// copied.
    #[inline]
    pub(crate) fn adopt(&self, device: DeviceHandle, from: &Description) -> Result<BufferHandle> {
        let handover = offered(&self.tables.handover, "handover")?;
        let allocation = abi::Allocation {
            deallocator: abi::Bytes::new(&from.deallocator),
            ..from.allocation.expect("a buffer is described before it is adopted")
        };
        non_zero(fetch!(self, handover.adopt, device.0, &raw const allocation)).map(BufferHandle)
    }

    /// Makes this instance the owner of the buffers' memory, or a mere borrower.
    pub(crate) fn commit(&self, buffers: &[BufferHandle], owned: bool) {
        if let (Some(handover), false) = (&self.tables.handover, buffers.is_empty()) {
            let (first, count) = (buffers.as_ptr().cast::<abi::Buffer>(), buffers.len() as u64);
            // SAFETY: the ABI's contract. A `BufferHandle` is a transparent `abi::Buffer`.
            unsafe { (handover.commit)(self.raw, first, count, owned.into()) };
        }
    }
}
