//! `hotbay.import/1`: buffers over memory that the backend does not own.

use abi_stable::StableAbi;

use super::{Buffer, Device, ErrorSink, Instance, MemoryKind, Status};

/// The name of `ImportTable`.
pub const IMPORT_INTERFACE: &str = "hotbay.import/1";

/// Whose addresses a range is given in.
pub type AddressSpace = u32;
/// The process's own. The host reads and writes such memory directly, with no `upload` or
/// `download`, whenever no queued work uses it.
pub const SPACE_HOST: AddressSpace = 1;
/// The device's, as `hotbay.native/1` lends them and `hotbay.shared/0` maps them.
pub const SPACE_DEVICE: AddressSpace = 2;

/// An earlier instance had this buffer already, so it is taken even past the memory limit.
pub const IMPORT_EXISTING: u64 = 1;

/// Memory that its owner keeps alive until the buffer over it has been freed.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct ForeignRange {
    /// Its first byte, aligned for the type of its elements. Pinned memory starts a page, and shares
    /// no page with another buffer.
    pub address: u64,
    /// Its length in bytes, never 0.
    pub size: u64,
    /// The space that `address` is in.
    pub space: AddressSpace,
    /// The kind of buffer to make.
    pub kind: MemoryKind,
    /// Any of the `IMPORT_` flags.
    pub flags: u64,
}

/// State: running. Threads: beside any call that needs that state, and while work is queued.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct ImportTable {
    /// Makes a buffer over `range`, whose bytes it leaves as they are. The buffer counts towards
    /// the backend's memory limit as an allocation does. Freeing it releases the handle alone.
    ///
    /// The answer is "unsupported" if the device cannot use that space for that kind of buffer.
    pub import: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        range: *const ForeignRange,
        out: *mut Buffer,
        error: ErrorSink,
    ) -> Status,
}
