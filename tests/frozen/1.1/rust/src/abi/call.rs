//! `hotbay.call/1`: named ops, which the manifest defines.
//!
//! A backend may offer the table beside its others. An *op plugin* offers it in place of devices: its
//! manifest has `op_memory`, its `list` writes an empty array, and no other entry of its device table
//! is called. Its `health` is asked about `OP_PLUGIN_DEVICE`.

use abi_stable::StableAbi;

use super::{Bytes, Device, ErrorSink, Instance, Status};

/// The name of `CallTable`.
pub const CALL_INTERFACE: &str = "hotbay.call/1";

/// Stands for an op plugin as a whole, where a call needs a device.
pub const OP_PLUGIN_DEVICE: Device = 1;

/// One op with its attributes, ready to run on one device.
pub type Plan = u64;

/// Whose memory a tensor is in. The values are those of DLPack's `DLDeviceType`.
pub type TensorSpace = i32;
/// The process's own.
pub const TENSOR_HOST: TensorSpace = 1;
/// A CUDA device's.
pub const TENSOR_CUDA: TensorSpace = 2;
/// That of another sort of device. Only its own backend is given such a tensor.
pub const TENSOR_OTHER: TensorSpace = 12;

/// The `code` of a signed integer, as in DLPack's `DLDataTypeCode`.
pub const TENSOR_INT: u8 = 0;
/// The `code` of an unsigned integer.
pub const TENSOR_UINT: u8 = 1;
/// The `code` of an IEEE 754 number.
pub const TENSOR_FLOAT: u8 = 2;
/// The `code` of bfloat16.
pub const TENSOR_BFLOAT: u8 = 4;

/// The layout of DLPack's `DLDevice`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct TensorDevice {
    /// The sort of memory.
    pub device_type: TensorSpace,
    /// The device's ordinal within its backend, or 0 for the host.
    pub device_id: i32,
}

/// The layout of DLPack's `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, StableAbi)]
pub struct TensorType {
    /// The sort of number, such as `TENSOR_FLOAT`.
    pub code: u8,
    /// The size of an element. It is 0 for an optional operand that is absent.
    pub bits: u8,
    /// Always 1.
    pub lanes: u16,
}

/// One operand. It has the layout of DLPack's `DLTensor`, so a pointer to one can be passed as that.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Tensor {
    /// The first element, aligned only for its own type. With `TENSOR_OTHER` it is what
    /// `hotbay.native/1` lends for the buffer.
    pub data: *mut (),
    /// Where it is.
    pub device: TensorDevice,
    /// The number of axes, at most 8.
    pub ndim: i32,
    /// The type of its elements.
    pub dtype: TensorType,
    /// The length of each axis, which may be 0.
    pub shape: *const i64,
    /// The distance in elements between neighbours on each axis. It is always given, and never
    /// negative. The elements of an input may coincide. No other operand shares an element with an
    /// operand that is written, and neither do two of that operand's own places.
    pub strides: *const i64,
    /// Bytes from `data` to the first element. It is 0 unless the space is `TENSOR_OTHER`.
    pub byte_offset: u64,
}

/// The value of a scalar.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, StableAbi)]
pub struct Number {
    /// The value of an `i64`, and 0 for an `f64`.
    pub integer: i64,
    /// The value of an `f64`, and the nearest to that of an `i64`.
    pub real: f64,
}

/// An attribute that is a number or a boolean, for a plugin that has no JSON reader.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct NumericAttribute {
    /// Its key.
    pub name: Bytes,
    /// Its value. True is 1, and false is 0.
    pub value: f64,
}

/// What to make a plan for.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct PlanRequest {
    /// A name that the manifest defines, such as `acme.attention/1`.
    pub name: Bytes,
    /// A JSON object that matches the definition's schema, with defaults filled in.
    pub attributes: Bytes,
    /// Those of its members that are numbers or booleans.
    pub numbers: *const NumericAttribute,
    /// How many there are.
    pub number_count: u64,
    /// Where the operands will be.
    pub device: TensorDevice,
}

/// Work that comes in pieces.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Pieces {
    /// The first argument of `run`.
    pub context: *mut (),
    /// Does one piece. Threads: any, and several at once.
    pub run: unsafe extern "C" fn(context: *mut (), index: u64),
    /// The number of pieces.
    pub count: u64,
}

/// Lends an op the process's compute threads, so that it needs no pool of its own.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Parallel {
    /// The first argument of `run`.
    pub context: *mut (),
    /// Does each piece once, on the calling thread and on any that are idle, and returns when all
    /// have ended. All may run on one thread, so no piece may wait for another.
    pub run: unsafe extern "C" fn(context: *mut (), pieces: Pieces),
}

/// One call. The host has checked it against the op's definition, and some operand that is written
/// has an element.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Call {
    /// The operands, in the definition's order.
    pub operands: *const Tensor,
    /// How many there are.
    pub operand_count: u64,
    /// Bit `i` is set if operand `i` may be written.
    pub writable: u64,
    /// The scalars, in the definition's order.
    pub scalars: *const Number,
    /// How many there are.
    pub scalar_count: u64,
    /// The driver's stream, as `hotbay.native/1` lends it, with the thread ready to use the driver.
    /// It is 0 for the host's memory.
    pub stream: u64,
    /// Scratch memory beside the operands, aligned for every type, with arbitrary contents. It is
    /// this call's alone until its work has ended.
    pub workspace: *mut (),
    /// Its size in bytes: what the plan asked for.
    pub workspace_size: u64,
    /// It is valid until the call returns.
    pub parallel: Parallel,
}

/// State: running; `release` also while stopped. Threads: all calls may overlap, even on one plan, and
/// with those of any other table. `run` counts as a call on the stream that it is given.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct CallTable {
    /// Makes a plan. No driver's context is current. After "unsupported" the host does without this
    /// provider for these attributes on this device.
    pub prepare: unsafe extern "C" fn(
        instance: Instance,
        request: *const PlanRequest,
        out: *mut Plan,
        error: ErrorSink,
    ) -> Status,

    /// Stores how many bytes of workspace a call needs. It is asked before each call, when the
    /// operands' `data`, the stream and the workspace are still 0.
    pub workspace: unsafe extern "C" fn(
        instance: Instance,
        plan: Plan,
        call: *const Call,
        out: *mut u64,
        error: ErrorSink,
    ) -> Status,

    /// On the host's memory, does the work before it returns. Elsewhere, queues it on the stream.
    /// It writes every element of every output, and reads none of those first.
    ///
    /// "Unsupported", here or from `workspace`, has the host try the next provider. It must come
    /// before anything is written.
    pub run: unsafe extern "C" fn(
        instance: Instance,
        plan: Plan,
        call: *const Call,
        error: ErrorSink,
    ) -> Status,

    /// Destroys a plan, all of whose work has ended. No driver's context is current.
    pub release: unsafe extern "C" fn(instance: Instance, plan: Plan, error: ErrorSink) -> Status,
}
