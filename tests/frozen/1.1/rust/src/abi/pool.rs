//! `hotbay.pool/1`: freed memory that a backend keeps for reuse.

use abi_stable::StableAbi;

use super::{Device, ErrorSink, Instance, Status};

/// The name of `PoolTable`. A backend that keeps no freed memory needs none.
pub const POOL_INTERFACE: &str = "hotbay.pool/1";

/// State: running. Threads: beside any call that needs that state.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct PoolTable {
    /// Gives all the freed memory that the instance keeps on a device back to the driver or the
    /// system. It may wait for the device's work, and it makes no context.
    ///
    /// The host calls it when a trial or the next generation needs room, and when the program asks.
    pub trim: unsafe extern "C" fn(instance: Instance, device: Device, error: ErrorSink) -> Status,

    /// Stores the most freed memory that may be kept on a device. Where the host owns the memory,
    /// it is the host that keeps freed buffers, within this limit. It makes no context.
    pub limit: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        out: *mut u64,
        error: ErrorSink,
    ) -> Status,
}
