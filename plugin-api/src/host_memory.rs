//! Memory in the host's process that can outlive the plugin that allocated it.

#[cfg_attr(unix, path = "host_memory/unix.rs")]
#[cfg_attr(windows, path = "host_memory/windows.rs")]
mod system;

use std::ptr::NonNull;

use crate::{AllocRequest, Allocation, Error, MemoryKind, Offer, Ownership, Result};

/// A block of zero-initialized memory from the operating system, ready for a
/// [`Handover`](crate::Handover). Memory from Rust's allocator is not: the next plugin may have
/// another.
#[derive(Debug)]
pub struct HostMemory {
    start: NonNull<u8>,
    size: usize,
    kind: MemoryKind,
    source: Source,
    owned: bool,
}

#[derive(Clone, Copy, Debug)]
enum Source {
    Heap,
    Pages,
}

/// From this size up a block is whole pages, which arrive zeroed and go back when freed.
const PAGES_FROM: usize = 256 << 10;

// SAFETY: the block belongs to no thread, and `&self` gives no safe way to change it.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// Allocates `request.size` zeroed bytes, aligned for every element type.
    pub fn new(request: &AllocRequest) -> Result<Self> {
        let AllocRequest { size, kind, .. } = *request;
        let source = if size < PAGES_FROM { Source::Heap } else { Source::Pages };
        let start = NonNull::new(system::allocate(source, size.max(1))).ok_or_else(|| {
            Error::out_of_memory(format!("the system refused to allocate {size} bytes"))
                .with_help("drop buffers that are no longer needed, or allocate less")
        })?;
        Ok(Self { start, size, kind, source, owned: true })
    }

    /// Borrows a block that an earlier generation allocated in the same way. Any other is
    /// "unsupported", so the host copies it.
    pub fn adopt(offer: Offer<'_>) -> Result<Self> {
        let source = [Source::Heap, Source::Pages]
            .into_iter()
            .find(|&source| system::deallocator(source) == offer.deallocator());
        let start = NonNull::new(std::ptr::with_exposed_provenance_mut(offer.address() as usize));
        match (source, start) {
            (Some(source), Some(start)) => {
                Ok(Self { start, size: offer.size(), kind: offer.kind(), source, owned: false })
            }
            _ => Err(Error::unsupported(format!("{} is not host memory", offer.deallocator()))),
        }
    }

    /// Describes the block for the next generation.
    pub fn describe(&self) -> Allocation {
        let address = self.start.as_ptr().expose_provenance() as u64;
        // SAFETY: these are the block's own address, size and deallocator.
        unsafe { Allocation::new(system::deallocator(self.source), address, self.size, self.kind) }
    }

    /// Records whether dropping this value releases the block.
    pub fn commit(&mut self, ownership: Ownership) {
        self.owned = ownership.is_ours();
    }

    /// Whether dropping this value releases the block.
    pub fn is_owned(&self) -> bool {
        self.owned
    }

    /// The kind that it was allocated as.
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The first byte, for a backend whose threads share the block.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The bytes.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the block has `size` initialized bytes, and the host lets one generation at a
        // time work on it.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.size) }
    }

    /// The bytes, to change.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.size) }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the block came from this source, and has one owner.
            unsafe { system::release(self.source, self.start.as_ptr(), self.size) };
        }
    }
}
