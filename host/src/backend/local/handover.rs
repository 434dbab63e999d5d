//! A [`Local`]'s calls that pass buffers to the next generation with no byte moved.

use std::mem::MaybeUninit;

use hotbay_plugin_api::abi;

use super::{Local, fetch, invoke, non_zero, offered};
use crate::backend::handles::{BufferHandle, DeviceHandle};
use crate::backend::sinks::{broken, call};
use crate::error::Result;

/// One buffer as its instance described it. It can be filled again without allocating.
///
/// It has its own copy of the deallocator's name, so it stays valid if that instance is unloaded.
#[derive(Default)]
pub(crate) struct Allocation {
    allocation: Option<abi::Allocation>,
    deallocator: Vec<u8>,
}

#[cfg(unix)]
impl Allocation {
    pub(crate) fn deallocator(&self) -> &[u8] {
        &self.deallocator
    }

    pub(crate) fn address(&self) -> Option<u64> {
        self.allocation.map(|allocation| allocation.address)
    }
}

impl Local {
    pub(crate) fn has_handover(&self) -> bool {
        self.tables.handover.is_some()
    }

    /// Describes a buffer of at least `size` bytes. "Unsupported" means that it must be copied.
    #[inline]
    pub(crate) fn describe(
        &self,
        buffer: BufferHandle,
        size: usize,
        out: &mut Allocation,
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
    pub(crate) fn adopt(&self, device: DeviceHandle, from: &Allocation) -> Result<BufferHandle> {
        let handover = offered(&self.tables.handover, "handover")?;
        let allocation = abi::Allocation {
            deallocator: abi::Bytes::new(&from.deallocator),
            ..from.allocation.expect("a buffer is described before it is adopted")
        };
        non_zero(fetch!(self, handover.adopt, device.0, &raw const allocation)).map(BufferHandle)
    }

    /// Takes on memory in this process, as if another instance had described it.
    #[cfg(unix)]
    pub(crate) fn adopt_range(
        &self,
        device: DeviceHandle,
        deallocator: &str,
        range: &abi::ForeignRange,
    ) -> Result<BufferHandle> {
        let abi::ForeignRange { address, size, kind, .. } = *range;
        let (name, context, reserved) = (abi::Bytes::new(&[]), 0, 0);
        let allocation =
            abi::Allocation { deallocator: name, address, size, context, kind, reserved };
        let deallocator = deallocator.into();
        self.adopt(device, &Allocation { allocation: Some(allocation), deallocator })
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
