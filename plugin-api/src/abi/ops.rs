//! `hotbay.ops/1`: built-in operations, which need no compiler.
//!
//! Half types compute in f32 and round once. Integers wrap. An output never overlaps an input.

use abi_stable::StableAbi;

use super::{BufferRef, DataType, Device, ErrorSink, Instance, ScalarBits, Status, Stream};

/// The name of `OpsTable`.
pub const OPS_INTERFACE: &str = "hotbay.ops/1";

/// An operation. Each has its own descriptor, which starts with 64 bits of flags.
pub type OpCode = u32;
/// `c = alpha * a * b + beta * c`, described by `MatmulDescriptor`.
pub const OP_MATMUL: OpCode = 1;
/// `out = a + b`, described by `BinaryDescriptor`.
pub const OP_ADD: OpCode = 2;
/// `out = a * b`, described by `BinaryDescriptor`.
pub const OP_MUL: OpCode = 3;
/// `y = alpha * x + y`, described by `AxpyDescriptor`.
pub const OP_AXPY: OpCode = 4;
/// The sum of each row, described by `ReduceDescriptor`. An empty row gives 0.
pub const OP_SUM: OpCode = 5;
/// The greatest of each row, described by `ReduceDescriptor`. NaN wins. No row is empty.
pub const OP_MAX: OpCode = 6;

/// `a` is stored as `k` rows of `m`.
pub const MATMUL_TRANSPOSE_A: u64 = 1;
/// `b` is stored as `n` rows of `k`.
pub const MATMUL_TRANSPOSE_B: u64 = 2;

/// A batch of row-major matrices.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, StableAbi)]
pub struct MatrixRef {
    /// The first element.
    pub data: BufferRef,
    /// Elements from one stored row to the next.
    pub leading: u64,
    /// Elements from one matrix to the next. 0 shares one input among the batch.
    pub stride: u64,
}

/// `batch` products of `m` by `k` and `k` by `n`. Of the sizes only `k` may be 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, StableAbi)]
pub struct MatmulDescriptor {
    /// `MATMUL_TRANSPOSE_A` and `MATMUL_TRANSPOSE_B`.
    pub flags: u64,
    /// The type of `a` and `b`.
    pub input_type: DataType,
    /// The type of `c`.
    pub output_type: DataType,
    /// Rows of the result.
    pub m: u64,
    /// The length of each dot product.
    pub k: u64,
    /// Columns of the result.
    pub n: u64,
    /// The number of products.
    pub batch: u64,
    /// Scales the product. A whole number for integer types.
    pub alpha: f64,
    /// Scales the old `c`. When it is 0, `c` is not read. A whole number for integer types.
    pub beta: f64,
    /// The left factor.
    pub a: MatrixRef,
    /// The right factor.
    pub b: MatrixRef,
    /// The result. No two of its elements share a place.
    pub c: MatrixRef,
}

/// An operation on two arrays, element by element.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, StableAbi)]
pub struct BinaryDescriptor {
    /// None is defined.
    pub flags: u64,
    /// The type of all three arrays.
    pub data_type: DataType,
    /// Always 0.
    pub reserved: u32,
    /// Elements in each, never 0.
    pub len: u64,
    /// The left operand.
    pub a: BufferRef,
    /// The right operand.
    pub b: BufferRef,
    /// The result.
    pub out: BufferRef,
}

/// A scaled array added to another, in place.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, StableAbi)]
pub struct AxpyDescriptor {
    /// None is defined.
    pub flags: u64,
    /// The type of `alpha` and both arrays.
    pub data_type: DataType,
    /// Always 0.
    pub reserved: u32,
    /// Elements in each, never 0.
    pub len: u64,
    /// The scale.
    pub alpha: ScalarBits,
    /// The array that is scaled.
    pub x: BufferRef,
    /// The array that is added to.
    pub y: BufferRef,
}

/// One result for each row of a dense matrix.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, StableAbi)]
pub struct ReduceDescriptor {
    /// None is defined.
    pub flags: u64,
    /// The type of `input`.
    pub input_type: DataType,
    /// The type of `out`.
    pub output_type: DataType,
    /// The number of results, never 0.
    pub rows: u64,
    /// Elements in each row.
    pub cols: u64,
    /// The matrix.
    pub input: BufferRef,
    /// The results.
    pub out: BufferRef,
}

/// State: running. Threads: calls that take one stream come one at a time.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct OpsTable {
    /// Returns "ok" if the device can run the descriptor of `size` bytes, else "unsupported".
    /// The descriptor's buffers are 0. It makes no context on the device.
    pub supports: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        op: OpCode,
        descriptor: *const (),
        size: u64,
    ) -> Status,

    /// Queues the operation, or returns "unsupported": the host does not ask first.
    pub run: unsafe extern "C" fn(
        instance: Instance,
        stream: Stream,
        op: OpCode,
        descriptor: *const (),
        size: u64,
        error: ErrorSink,
    ) -> Status,
}
