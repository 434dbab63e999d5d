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
    /// Always 0.
    pub reserved: u32,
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
    /// "type", "role"}], "reduction"}`. Any other key is a hint, and may be ignored; an unknown
    /// value is "unsupported".
    ///
    /// - `form`: `map` or `reduce`, in the language `portable`; or `native`, in `cuda-c`, `ptx`,
    ///   `cubin`, `opencl-c` or a backend's own, with `name` as the entry point.
    /// - `type`: `f16`, `bf16`, `f32`, `f64`, `i8` to `i64`, or `u8` to `u64`.
    /// - `role`: `scalar`; `input`, `output` or `inout`, with an element for each index; or
    ///   `table`, which is read anywhere.
    /// - `reduction`: `sum`, `product`, `min` or `max`; null unless the form is `reduce`.
    ///
    /// Portable code is C statements that run once for each element. They see each parameter's
    /// value by its name, half types as `f32` and an output as 0 at first; a table `t` as `t[j]`,
    /// `at(t, j)` and `t_len`; `i`, `row`, `col` and `cols` as `i64`; the types by the names
    /// above; and C's math functions, for either float type. A reduction combines the values of
    /// its one output over each row.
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
