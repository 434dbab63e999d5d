//! `hotbay.kernel/1`: code that the program supplies.

use abi_stable::StableAbi;

use super::{
    BufferRef, Bytes, DataType, Device, ErrorSink, Instance, Kernel, ScalarBits, Status, Stream,
};

/// The name of `KernelTable`.
pub const KERNEL_INTERFACE: &str = "hotbay.kernel/1";

/// One argument of a launch: a scalar if `data.buffer` is 0, else a range of a buffer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, StableAbi)]
pub struct Argument {
    /// The type of the scalar, or of the range's elements.
    pub data_type: DataType,
    /// The scalar.
    pub scalar: ScalarBits,
    /// Where the range starts.
    pub data: BufferRef,
    /// Elements in the range.
    pub len: u64,
}

/// How much of a kernel to run.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, StableAbi)]
pub struct Launch {
    /// None is defined.
    pub flags: u64,
    /// For a map or a reduction: rows, never 0.
    pub rows: u64,
    /// For a map or a reduction: elements in each row. Only a reduction's may be 0.
    pub cols: u64,
    /// For a native kernel: blocks in each dimension, none 0.
    pub grid: [u32; 3],
    /// For a native kernel: threads of a block in each dimension, none 0.
    pub block: [u32; 3],
    /// For a native kernel: bytes of dynamic shared memory for each block.
    pub shared_bytes: u64,
}

/// State: running; `destroy` also while stopped.
///
/// Threads: calls that take one stream come one at a time. All others may overlap.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct KernelTable {
    /// Builds `code`. `signature` is JSON: `{"form", "language", "name", "params": [{"name",
    /// "type", "role"}], "reduction"}`.
    ///
    /// Code that does not compile is the caller's mistake, reported with the compiler's words.
    pub compile: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        signature: Bytes,
        code: Bytes,
        out: *mut Kernel,
        error: ErrorSink,
    ) -> Status,

    /// Queues a run. The `count` arguments match the signature's parameters, in order.
    pub launch: unsafe extern "C" fn(
        instance: Instance,
        stream: Stream,
        kernel: Kernel,
        launch: *const Launch,
        arguments: *const Argument,
        count: u64,
        error: ErrorSink,
    ) -> Status,

    /// Destroys a kernel.
    pub destroy:
        unsafe extern "C" fn(instance: Instance, kernel: Kernel, error: ErrorSink) -> Status,
}
