//! Passing buffers to the next generation with no byte moved.

use std::sync::{Mutex, PoisonError};

use super::Memory;
use crate::driver::lock;
use crate::loan::Loan;
use crate::{Error, HostMemory, MemoryKind, Result, abi};

/// Lets a swap keep memory where it is. Without it, the host copies every buffer.
///
/// An "unsupported" error from `describe` or `adopt` has the host copy that buffer; any other fails
/// the swap. For memory in the process, [`HostHandover`] does all of this with no `unsafe`. For a
/// driver's memory, [`MaybeOwned`](crate::driver::MaybeOwned) keeps track of the owner.
///
/// # Safety
///
/// A description must be of the buffer given, and a buffer must release its memory only while it
/// owns it: a buffer from `alloc` starts as the owner, an adopted buffer starts as a borrower, and
/// each commit sets which of the two it is from then on.
///
/// While a buffer is a borrower, another generation may be using its memory. The backend may then
/// touch the memory only as the host asks, as in a download, and not after the buffer's end.
/// [`Memory::free`] is called for borrowed buffers too, and must neither wipe nor pool their memory.
/// A [`HostMemory`] is cut off from a borrowed block before that call, so only a pointer taken
/// earlier can reach the block.
pub unsafe trait Handover: Memory {
    /// Whether the SDK cuts a [`HostMemory`] off before `free`, and matches each [`Ownership`] to
    /// its buffer. That costs an allocation for each buffer while the program is paused. hotbay's
    /// own backends turn it off, and so promise to touch nothing in `free` that is not owned.
    #[doc(hidden)]
    const TRACKS_LOANS: bool = true;

    /// Describes a buffer's whole allocation.
    fn describe(&self, buffer: &Self::Buffer) -> Result<Allocation>;

    /// Borrows what the previous generation described. Until [`commit`](Self::commit) says
    /// otherwise, dropping the result must leave the memory alone.
    fn adopt(&self, device: u32, offer: Offer<'_>) -> Result<Self::Buffer>;

    /// Records whether dropping `buffer` now releases its memory. It must not fail or panic.
    fn commit(&self, buffer: &mut Self::Buffer, ownership: Ownership);
}

/// Gives [`Handover`] to a backend whose buffers are in the host's memory.
///
/// The backend's safe code cannot read, write or release memory that another generation owns,
/// whatever it does with a buffer. See [`HostMemory`] for what such a buffer holds instead.
pub trait HostHandover: Memory<Buffer = Mutex<HostMemory>> {}

// SAFETY: each step is that of the buffer's own `HostMemory`, which is told to hide its block from
// the backend's code whenever the block is borrowed.
unsafe impl<B: HostHandover> Handover for B {
    fn describe(&self, buffer: &Self::Buffer) -> Result<Allocation> {
        let memory = lock(buffer);
        // The backend may have moved a borrowed block into this buffer.
        if memory.is_on_loan() {
            return Err(Error::unsupported("the buffer's memory belongs to another generation"));
        }
        Ok(memory.describe())
    }

    fn adopt(&self, _: u32, offer: Offer<'_>) -> Result<Self::Buffer> {
        let mut memory = HostMemory::adopt(offer)?;
        memory.hide_borrowed_bytes();
        Ok(Mutex::new(memory))
    }

    fn commit(&self, buffer: &mut Self::Buffer, ownership: Ownership) {
        let memory = buffer.get_mut().unwrap_or_else(PoisonError::into_inner);
        memory.hide_borrowed_bytes();
        memory.commit(ownership);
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
    #[inline]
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

/// A whole allocation, as the new generation is offered it. Only the SDK can make an offer.
#[derive(Debug)]
pub struct Offer<'a> {
    pub(crate) deallocator: &'a str,
    pub(crate) kind: MemoryKind,
    pub(crate) raw: &'a abi::Allocation,
    pub(crate) loan: &'a Loan,
}

impl Offer<'_> {
    /// The name of the function that releases the allocation.
    #[inline]
    pub fn deallocator(&self) -> &str {
        self.deallocator
    }

    /// The address or handle that the deallocator takes.
    #[inline]
    pub fn address(&self) -> u64 {
        self.raw.address
    }

    /// Bytes allocated.
    #[inline]
    pub fn size(&self) -> usize {
        self.raw.size as usize
    }

    /// The driver's context that owns the allocation, or 0.
    pub fn context(&self) -> u64 {
        self.raw.context
    }

    /// The kind that was asked for.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }
}

/// Says who releases one buffer's memory from now on. Only the SDK can make this value.
#[derive(Debug)]
pub struct Ownership {
    pub(crate) is_ours: bool,
    /// Tells which buffer the commit is for.
    pub(crate) loan: Loan,
}

impl Ownership {
    /// Whether this generation releases the memory.
    #[inline]
    pub fn is_ours(&self) -> bool {
        self.is_ours
    }
}
