//! Memory in the host's process that can outlive the plugin that allocated it.

#[cfg_attr(unix, path = "host_memory/unix.rs")]
#[cfg_attr(windows, path = "host_memory/windows.rs")]
mod system;

use std::ptr::NonNull;
use std::sync::OnceLock;

use crate::driver::{MaybeOwned, Release};
use crate::loan::Loan;
use crate::{AllocRequest, Allocation, Error, Foreign, MemoryKind, Offer, Ownership, Result};

/// A block of zero-initialized memory from the operating system, ready for a
/// [`Handover`](crate::Handover). Memory from Rust's allocator cannot be handed over, because the
/// next generation may use a different allocator.
///
/// # Borrowed blocks
///
/// A block is *borrowed* from [`adopt`](Self::adopt) until a commit makes it ours, and after a
/// commit has given it away. Before the SDK calls [`Memory::free`](crate::Memory::free) on a
/// borrowed buffer, it cuts the value off from the block. From then on every method works on a
/// *stand-in*: a private, zeroed block of the same size, allocated at its first use. So a backend
/// may wipe or pool whatever it is given to free. To save the stand-in's memory, do so only if the
/// block [`is_owned`](Self::is_owned).
///
/// With [`HostHandover`](crate::HostHandover), the bytes of a borrowed block are a stand-in even
/// before the buffer is freed. That stand-in starts as a copy of the block, and a commit that makes
/// the block ours discards it.
///
/// A method panics if it needs a stand-in and the system has no memory for one.
#[derive(Debug)]
pub struct HostMemory {
    block: MaybeOwned<Block>,
    kind: MemoryKind,
    /// Always empty while `block` is owned.
    stand_in: OnceLock<Box<MaybeOwned<Block>>>,
    /// Never give out a reference to `block` while it is borrowed, even while its loan is open.
    hides_borrowed_bytes: bool,
}

#[derive(Debug)]
struct Block {
    start: NonNull<u8>,
    size: usize,
    /// `None` for an imported block, which is never released.
    source: Option<Source>,
}

#[derive(Clone, Copy, Debug)]
enum Source {
    Heap,
    Pages,
}

/// From this size up a block is whole pages, which arrive zeroed and go back when freed.
const PAGES_FROM: usize = 256 << 10;

// SAFETY: the memory belongs to no thread, and `&self` gives no safe way to change it.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    fn allocate(size: usize) -> Result<MaybeOwned<Self>> {
        let source = if size < PAGES_FROM { Source::Heap } else { Source::Pages };
        let start = NonNull::new(system::allocate(source, size.max(1))).ok_or_else(|| {
            Error::out_of_memory(format!("the system refused to allocate {size} bytes"))
                .with_help("drop buffers that are no longer needed, or allocate less")
        })?;
        Ok(MaybeOwned::owned(Self { start, size, source: Some(source) }))
    }
}

impl Release for Block {
    fn release(self) {
        if let Some(source) = self.source {
            // SAFETY: the memory came from this source, and only its owner's `MaybeOwned` calls this.
            unsafe { system::release(source, self.start.as_ptr(), self.size) };
        }
    }
}

impl HostMemory {
    #[inline]
    fn with_block(block: MaybeOwned<Block>, kind: MemoryKind) -> Self {
        Self { block, kind, stand_in: OnceLock::new(), hides_borrowed_bytes: false }
    }

    /// Allocates `request.size` zeroed bytes, aligned for every element type.
    pub fn new(request: &AllocRequest) -> Result<Self> {
        Ok(Self::with_block(Block::allocate(request.size)?, request.kind))
    }

    /// Borrows a block that an earlier generation allocated in the same way. Any other offer is
    /// "unsupported", so the host copies that buffer.
    #[inline]
    pub fn adopt(offer: Offer<'_>) -> Result<Self> {
        let source = [Source::Heap, Source::Pages]
            .into_iter()
            .find(|&source| system::deallocator(source) == offer.deallocator());
        let start = NonNull::new(std::ptr::with_exposed_provenance_mut(offer.address() as usize));
        let (Some(_), Some(start)) = (source, start) else {
            return Err(Error::unsupported(format!("{} is not host memory", offer.deallocator())));
        };
        let block = Block { start, size: offer.size(), source };
        Ok(Self::with_block(MaybeOwned::borrowed(block, &offer), offer.kind()))
    }

    /// Refers to the host's memory in `range`, and never releases it. Device memory is
    /// "unsupported".
    ///
    /// # Safety
    ///
    /// The value must end with the buffer that is made of it, as [`Import`](crate::Import) requires.
    pub unsafe fn import(range: &Foreign<'_>) -> Result<Self> {
        let start = NonNull::new(std::ptr::with_exposed_provenance_mut(range.address() as usize));
        let Some(start) = start.filter(|_| range.is_in_host()) else {
            return Err(Error::unsupported("the range is not in the host's memory"));
        };
        let block = Block { start, size: range.size(), source: None };
        Ok(Self::with_block(MaybeOwned::owned(block), range.kind()))
    }

    /// Describes the block for the next generation. No generation adopts an imported block.
    #[inline]
    pub fn describe(&self) -> Allocation {
        let Block { start, size, source } = *self.current_block();
        let address = start.as_ptr().expose_provenance() as u64;
        let deallocator = source.map_or("none", system::deallocator);
        // SAFETY: these are the block's own address, size and deallocator.
        unsafe { Allocation::new(deallocator, address, size, self.kind) }
    }

    /// Records whether dropping this value releases the block.
    #[inline]
    pub fn commit(&mut self, ownership: Ownership) {
        // A value that was cut off and then pooled may be in a new buffer by now. The commit is
        // then about the stand-in, which is what `describe` described.
        if self.block.loan().is_some_and(|loan| !loan.is_open()) {
            if let Some(stand_in) = self.stand_in.take() {
                self.block = *stand_in;
            }
        }
        self.block.commit(ownership);
        if self.block.is_owned() {
            self.stand_in.take();
        }
    }

    /// Whether this generation owns the block. It is false for a stand-in and for an imported block.
    #[inline]
    pub fn is_owned(&self) -> bool {
        self.block.is_owned() && self.block.source.is_some()
    }

    /// The kind of memory that was requested.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// The block's size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.block.size
    }

    /// The first byte, for a backend whose threads share the block.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        if self.block.is_owned() { self.block.start } else { self.borrowed_start() }
    }

    /// Kept apart, so that the calls on a serving backend's buffers stay short.
    #[cold]
    fn borrowed_start(&self) -> NonNull<u8> {
        self.current_block().start
    }

    /// The bytes.
    pub fn bytes(&self) -> &[u8] {
        let Block { start, size, .. } = *self.referable_block();
        // SAFETY: the block has `size` initialized bytes. Either `self` owns them, or they are
        // borrowed by a backend that promised, in `Handover`, to use them only as the host asks.
        unsafe { std::slice::from_raw_parts(start.as_ptr(), size) }
    }

    /// The bytes, to change.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let Block { start, size, .. } = *self.referable_block();
        // SAFETY: as in `bytes`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), size) }
    }

    /// For a backend that has made no promise in an `unsafe impl`. Its safe code could move this
    /// value out of a borrowed buffer and keep a reference to the bytes, which nothing can revoke.
    pub(crate) fn hide_borrowed_bytes(&mut self) {
        self.hides_borrowed_bytes = true;
    }

    /// Whether the block is borrowed, by a buffer that the host has not freed.
    pub(crate) fn is_on_loan(&self) -> bool {
        self.block.loan().is_some_and(Loan::is_open)
    }

    /// The block, or its stand-in once this value has been cut off.
    #[inline]
    fn current_block(&self) -> &Block {
        match self.block.loan() {
            Some(loan) if !loan.is_open() => self.stand_in(loan),
            _ => &self.block,
        }
    }

    /// The block that safe code may hold references to.
    fn referable_block(&self) -> &Block {
        match self.block.loan() {
            Some(loan) if self.hides_borrowed_bytes => self.stand_in(loan),
            _ => self.current_block(),
        }
    }

    #[cold]
    fn stand_in(&self, loan: &Loan) -> &Block {
        self.stand_in.get_or_init(|| {
            let Block { start, size, .. } = *self.block;
            let stand_in = Block::allocate(size)
                .unwrap_or_else(|error| panic!("no stand-in for a borrowed block: {error}"));
            // SAFETY: both blocks have `size` bytes. The loan is open, so the borrowed block is
            // alive, and its owner does no work on it while the host has a borrower use it.
            loan.if_open(|| unsafe { stand_in.start.copy_from_nonoverlapping(start, size) });
            Box::new(stand_in)
        })
    }
}

/// These are the routes of a backend that implements `Handover` itself.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::loan::LoanGuard;

    const SIZE: usize = 100;

    fn sevens() -> HostMemory {
        let mut memory = HostMemory::new(&AllocRequest::new(0, SIZE, MemoryKind::Device)).unwrap();
        memory.bytes_mut().fill(7);
        memory
    }

    fn adopt(lender: &HostMemory, handle: &LoanGuard) -> HostMemory {
        let (deallocator, kind) = (system::deallocator(Source::Heap), lender.kind());
        let raw = &lender.describe().0;
        HostMemory::adopt(Offer { deallocator, kind, raw, loan: handle.loan() }).unwrap()
    }

    fn commit(memory: &mut HostMemory, is_ours: bool, handle: &LoanGuard) {
        memory.commit(Ownership { is_ours, loan: handle.loan().clone() });
    }

    #[test]
    fn a_pointer_taken_at_adoption_stays_the_blocks() {
        let (mut old, [old_handle, new_handle]) =
            (sevens(), [(); 2].map(|()| LoanGuard::tracked()));
        let mut new = adopt(&old, &new_handle);
        let start = new.bytes().as_ptr();
        commit(&mut old, false, &old_handle);
        commit(&mut new, true, &new_handle);
        drop((old_handle, old));
        assert_eq!((new.bytes().as_ptr(), new.bytes()), (start, &[7; SIZE][..]));
    }

    #[test]
    fn every_method_of_a_cut_off_value_gives_the_same_stand_in() {
        let (lender, handle) = (sevens(), LoanGuard::tracked());
        let mut borrower = adopt(&lender, &handle);
        drop(handle);
        assert_eq!(borrower.bytes(), [0; SIZE]);
        borrower.bytes_mut().fill(9);
        assert_eq!(lender.bytes(), [7; SIZE]);
        let start = borrower.start().as_ptr();
        assert_eq!(start.cast_const(), borrower.bytes().as_ptr());
        assert_eq!(start.addr() as u64, borrower.describe().0.address);
        assert!(!borrower.is_owned());
    }

    #[test]
    fn a_block_that_was_moved_to_another_buffer_does_not_take_its_commit() {
        let (lender, [own_handle, other_handle]) =
            (sevens(), [(); 2].map(|()| LoanGuard::tracked()));
        let mut borrower = adopt(&lender, &own_handle);
        commit(&mut borrower, true, &other_handle);
        assert!(!borrower.is_owned());
    }
}
