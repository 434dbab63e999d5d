//! `hotbay.handover/1`: buffers pass from one generation to the next with no byte moved.
//!
//! The old generation describes each buffer and the new one adopts it, which only borrows. When
//! all are adopted, `commit` moves the ownership. Until then either side can back out.

use abi_stable::StableAbi;

use super::{Buffer, Bytes, Device, ErrorSink, Instance, MemoryKind, Status};

/// The name of `HandoverTable`.
pub const HANDOVER_INTERFACE: &str = "hotbay.handover/1";

/// A whole allocation, in terms that need neither plugin's code.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Allocation {
    /// The function that releases it, which outlives both plugins: `free`, `munmap`, `HeapFree`
    /// (of the process's heap), `VirtualFree`, `cuMemFree`, `cuMemFreeHost`, `clReleaseMemObject`.
    /// The text stays valid while the describing instance lives.
    pub deallocator: Bytes,
    /// What that function takes: an address, or a driver's handle.
    pub address: u64,
    /// Bytes allocated, which may be more than were asked for.
    pub size: u64,
    /// The driver's context that owns it, or 0.
    pub context: u64,
    /// The kind that was asked for.
    pub kind: MemoryKind,
    /// Always 0.
    pub reserved: u32,
}

/// State: running. Threads: any, one at a time, while no work is queued and no call is using
/// the buffers.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct HandoverTable {
    /// Describes a buffer. "Unsupported" has the host copy it instead.
    pub describe: unsafe extern "C" fn(
        instance: Instance,
        buffer: Buffer,
        out: *mut Allocation,
        error: ErrorSink,
    ) -> Status,

    /// Borrows an allocation that an earlier generation described. "Unsupported", the answer to
    /// an unknown deallocator, has the host copy it instead.
    ///
    /// Until the commit, freeing `out` releases the handle and leaves the memory alone.
    pub adopt: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        from: *const Allocation,
        out: *mut Buffer,
        error: ErrorSink,
    ) -> Status,

    /// Makes the instance the owner of `count` buffers' memory if `owned` is 1, or a mere
    /// borrower if it is 0. It cannot fail.
    pub commit:
        unsafe extern "C" fn(instance: Instance, buffers: *const Buffer, count: u64, owned: u32),
}
