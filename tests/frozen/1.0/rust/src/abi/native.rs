//! `hotbay.native/1`: the driver's own pointers and streams, lent to another library.

use abi_stable::StableAbi;

use super::{Buffer, ErrorSink, Instance, Status, Stream};

/// The name of `NativeTable`.
pub const NATIVE_INTERFACE: &str = "hotbay.native/1";

/// State: running. Threads: `enter`, any `address` calls and `leave` come from one thread, with
/// no other call on the stream between them.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct NativeTable {
    /// Readies the calling thread to use the driver, and stores the driver's stream. A backend
    /// that has no such thing waits for the queued work and stores 0.
    pub enter: unsafe extern "C" fn(
        instance: Instance,
        stream: Stream,
        out: *mut u64,
        error: ErrorSink,
    ) -> Status,

    /// Stores the driver's pointer or handle for the start of a buffer.
    pub address: unsafe extern "C" fn(
        instance: Instance,
        buffer: Buffer,
        out: *mut u64,
        error: ErrorSink,
    ) -> Status,

    /// Undoes what a successful `enter` did to the thread.
    pub leave: unsafe extern "C" fn(instance: Instance, stream: Stream, error: ErrorSink) -> Status,
}
