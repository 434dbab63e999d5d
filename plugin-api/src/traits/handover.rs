//! Passing buffers to the next generation with no byte moved.

use std::sync::{Mutex, PoisonError};

use super::Memory;
use crate::driver::lock;
use crate::{HostMemory, MemoryKind, Result, abi};

/// Lets a swap keep memory where it is. Without it, the host copies every buffer.
///
/// An "unsupported" error from `describe` or `adopt` has the host copy that buffer; any other fails
/// the swap. For memory in the process, [`HostHandover`] does all of this with no `unsafe`.
///
/// # Safety
///
/// A description must be of the buffer given, and a buffer must release its memory only while it
/// owns it: from its allocation, or after a commit that says so, until one that says otherwise.
pub unsafe trait Handover: Memory {
    /// Describes a buffer's whole allocation.
    fn describe(&self, buffer: &Self::Buffer) -> Result<Allocation>;

    /// Borrows what the previous generation described. Until [`commit`](Self::commit) says
    /// otherwise, dropping the result must leave the memory alone.
    fn adopt(&self, device: u32, offer: Offer<'_>) -> Result<Self::Buffer>;

    /// Records whether dropping `buffer` now releases its memory. It must not fail or panic.
    fn commit(&self, buffer: &mut Self::Buffer, ownership: Ownership);
}

/// Gives [`Handover`] to a backend whose buffers are in the host's memory.
pub trait HostHandover: Memory<Buffer = Mutex<HostMemory>> {}

// SAFETY: each step is that of the buffer's own `HostMemory`.
unsafe impl<B: HostHandover> Handover for B {
    fn describe(&self, buffer: &Self::Buffer) -> Result<Allocation> {
        Ok(lock(buffer).describe())
    }

    fn adopt(&self, _: u32, offer: Offer<'_>) -> Result<Self::Buffer> {
        HostMemory::adopt(offer).map(Mutex::new)
    }

    fn commit(&self, buffer: &mut Self::Buffer, ownership: Ownership) {
        buffer.get_mut().unwrap_or_else(PoisonError::into_inner).commit(ownership);
    }
}

/// A whole allocation, as the old generation describes it.
#[derive(Debug)]
pub struct Allocation(pub(crate) abi::Allocation);

impl Allocation {
    /// `deallocator` names a function that outlives both plugins, such as `free`, `munmap` or
    /// `cuMemFree`, and `address` is what that function takes.
    ///
    /// # Safety
    ///
    /// The description must be true of the buffer that it is returned for: the next generation
    /// will read, write and release those `size` bytes.
    pub unsafe fn new(
        deallocator: &'static str,
        address: u64,
        size: usize,
        kind: MemoryKind,
    ) -> Self {
        Self(abi::Allocation {
            deallocator: abi::Bytes::new(deallocator.as_bytes()),
            address,
            size: size as u64,
            context: 0,
            kind: kind.code(),
            reserved: 0,
        })
    }

    /// Names the driver's context that owns the allocation.
    #[must_use]
    pub fn in_context(mut self, context: u64) -> Self {
        self.0.context = context;
        self
    }
}

/// A whole allocation, as the new generation is offered it. Only the SDK makes one.
#[derive(Debug)]
pub struct Offer<'a> {
    pub(crate) deallocator: &'a str,
    pub(crate) kind: MemoryKind,
    pub(crate) raw: &'a abi::Allocation,
}

impl Offer<'_> {
    /// The name of the function that releases it.
    pub fn deallocator(&self) -> &str {
        self.deallocator
    }

    /// What that function takes.
    pub fn address(&self) -> u64 {
        self.raw.address
    }

    /// Bytes allocated.
    pub fn size(&self) -> usize {
        self.raw.size as usize
    }

    /// The driver's context that owns it, or 0.
    pub fn context(&self) -> u64 {
        self.raw.context
    }

    /// The kind that was asked for.
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }
}

/// Says who releases one buffer's memory from now on. Only the SDK makes one.
#[derive(Debug)]
pub struct Ownership(pub(crate) bool);

impl Ownership {
    /// Whether this generation does.
    pub fn is_ours(&self) -> bool {
        self.0
    }
}
