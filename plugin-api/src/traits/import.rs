//! Buffers over memory that the backend does not own.

use super::Memory;
use crate::{MemoryKind, Result, abi};

/// Lets the host keep a backend's memory itself. An isolated backend then loses no buffer when it
/// crashes, keeps its memory limit, and never waits for its streams in order to allocate.
///
/// # Safety
///
/// A buffer from [`import`](Self::import) must never release its memory, and may touch it only as
/// the host asks. Nothing may refer to the memory after the buffer's end, so [`Memory::free`] must
/// neither wipe nor pool it.
pub unsafe trait Import: Memory {
    /// Makes a buffer over `range`, which counts towards the memory limit as an allocation does.
    /// Return "unsupported" if the device cannot use that sort of memory for that kind of buffer.
    fn import(&self, device: u32, range: Foreign<'_>) -> Result<Self::Buffer>;
}

/// Memory that lives until the buffer over it has been freed. Only the SDK can make this value.
#[derive(Debug)]
pub struct Foreign<'a> {
    pub(crate) raw: &'a abi::ForeignRange,
    pub(crate) kind: MemoryKind,
}

impl Foreign<'_> {
    /// Its first byte, aligned for the type of its elements. Pinned memory starts a page, and shares
    /// no page with another buffer.
    pub fn address(&self) -> u64 {
        self.raw.address
    }

    /// Its length in bytes, never 0.
    pub fn size(&self) -> usize {
        self.raw.size as usize
    }

    /// Whether the address is the process's own. Otherwise it is the device's.
    ///
    /// The host reads and writes its own memory directly, with no upload or download, whenever no
    /// queued work uses it.
    pub fn is_in_host(&self) -> bool {
        self.raw.space == abi::SPACE_HOST
    }

    /// The kind of buffer to make.
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// Whether an earlier instance had this buffer already. If so, take it even past the limit.
    pub fn is_existing(&self) -> bool {
        self.raw.flags & abi::IMPORT_EXISTING != 0
    }
}

/// Device memory that outlives the process that made it. [`abi::SharedTable`] has the contract of
/// each method.
///
/// This trait is a draft, and may change or go in any release.
///
/// # Safety
///
/// `create` must return a descriptor that nothing else owns, and `map` an address at which the
/// device can use all of the block.
pub unsafe trait SharedMemory: Import {
    /// The number that the size of each of the device's blocks must be a multiple of.
    fn granularity(&self, device: u32) -> Result<usize>;

    /// Makes a block, and returns its file descriptor.
    fn create_block(&self, device: u32, size: usize) -> Result<i32>;

    /// Maps a whole block for reading and writing, and returns its address.
    fn map_block(&self, device: u32, descriptor: i32, size: usize) -> Result<u64>;

    /// Lets the device write to a whole mapping, or only read it.
    fn protect_block(&self, device: u32, mapping: Mapping, is_writable: bool) -> Result<()>;

    /// Ends a mapping, in which no buffer is left.
    fn unmap_block(&self, device: u32, mapping: Mapping) -> Result<()>;
}

/// A block that [`SharedMemory::map_block`] has mapped. Only the SDK can make this value.
#[derive(Debug)]
#[non_exhaustive]
pub struct Mapping {
    /// Where it is mapped.
    pub address: u64,
    /// Its length in bytes.
    pub size: usize,
}
