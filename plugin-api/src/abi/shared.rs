//! `hotbay.shared/0`: device memory that outlives the process that made it.
//!
//! This table is a draft. Unlike every other, it may change or go in any release.
//!
//! A *block* is device memory that lives for as long as some process has its file descriptor or a
//! mapping of it. The host keeps the descriptor, and has each worker process map the block. It makes
//! buffers in a mapping with `hotbay.import/1`.

use abi_stable::StableAbi;

use super::{Device, ErrorSink, Instance, Status};

/// The name of `SharedTable`.
pub const SHARED_INTERFACE: &str = "hotbay.shared/0";

/// State: running; `unmap` also while stopped. Threads: beside any call that needs that state.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct SharedTable {
    /// Stores the number that the size of each of the device's blocks must be a multiple of.
    /// "Unsupported" means that the device has no such memory.
    pub granularity: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        out: *mut u64,
        error: ErrorSink,
    ) -> Status,

    /// Makes a block, and stores its descriptor, which the caller closes.
    pub create: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        size: u64,
        out: *mut i32,
        error: ErrorSink,
    ) -> Status,

    /// Maps a whole block for reading and writing, and stores its address. The descriptor is
    /// borrowed for the call.
    pub map: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        descriptor: i32,
        size: u64,
        out: *mut u64,
        error: ErrorSink,
    ) -> Status,

    /// Lets the device write to a whole mapping if `writable` is 1, or only read it if it is 0.
    pub protect: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        address: u64,
        size: u64,
        writable: u32,
        error: ErrorSink,
    ) -> Status,

    /// Ends a mapping, in which no buffer is left.
    pub unmap: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        address: u64,
        size: u64,
        error: ErrorSink,
    ) -> Status,
}
