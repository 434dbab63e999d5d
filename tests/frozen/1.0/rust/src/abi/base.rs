//! The entry point, and the types that every table uses.

use abi_stable::StableAbi;

/// The value of the manifest's `abi` key.
pub const ABI_VERSION: u32 = 1;
/// The section that holds the manifest: UTF-8 JSON, optionally padded with NULs.
pub const MANIFEST_SECTION: &str = ".hotbay";
/// The name under which a plugin exports its `Query` function.
pub const ENTRY_POINT: &str = "hotbay_plugin_query";

/// Returns the table called `name` and stores its size in bytes, or returns null.
///
/// The table stays valid while the plugin is mapped. State: any. Threads: any.
pub type Query = unsafe extern "C" fn(name: Bytes, size: *mut u64) -> *const ();

/// Borrowed bytes. Text is UTF-8, with no terminator.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Bytes {
    /// The first byte; may be null when `len` is 0.
    pub ptr: *const u8,
    /// The number of bytes.
    pub len: u64,
}

/// Receives a JSON document, in one piece or several.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct JsonSink {
    /// The first argument of `write`.
    pub context: *mut (),
    /// Appends `text`. Only the thread that was given the sink may call it.
    pub write: unsafe extern "C" fn(context: *mut (), text: Bytes),
}

/// Receives the reason why a call failed.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct ErrorSink {
    /// The first argument of `report`.
    pub context: *mut (),
    /// Takes a short kebab-case code such as `no-driver`, what happened, and what to do about it.
    /// Any may be empty. Only the thread that was given the sink may call it.
    pub report: unsafe extern "C" fn(context: *mut (), code: Bytes, message: Bytes, help: Bytes),
}

/// How a call ended. The host takes an unknown value for a fault.
pub type Status = u32;
/// Done.
pub const STATUS_OK: Status = 0;
/// The caller made a mistake. Nothing was done.
pub const STATUS_INVALID: Status = 1;
/// The backend or the device does not offer this. Nothing was done.
pub const STATUS_UNSUPPORTED: Status = 2;
/// The device has too little memory.
pub const STATUS_OUT_OF_MEMORY: Status = 3;
/// It cannot be done now, or on this machine. The host may try again later.
pub const STATUS_UNAVAILABLE: Status = 4;
/// The backend or its driver failed. This counts against the device's health.
pub const STATUS_FAULT: Status = 5;
/// The device is unusable until the process restarts.
pub const STATUS_DEVICE_LOST: Status = 6;
/// A wait ran out of time and the work goes on. This is no failure and reports nothing.
pub const STATUS_PENDING: Status = 7;

/// One backend, as made by `create`. An image may hold several at once.
pub type Instance = *mut ();
/// A device. Like every handle it is opaque, not zero, and chosen by the backend.
pub type Device = u64;
/// An allocation on a device.
pub type Buffer = u64;
/// A queue of work that runs in order.
pub type Stream = u64;
/// A point in a stream.
pub type Event = u64;
/// Compiled code on a device.
pub type Kernel = u64;

/// A place in a buffer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, StableAbi)]
pub struct BufferRef {
    /// The buffer.
    pub buffer: Buffer,
    /// Bytes from its start; a multiple of the element's size.
    pub offset: u64,
}

/// The type of an element.
pub type DataType = u32;
/// IEEE 754 binary16.
pub const TYPE_F16: DataType = 1;
/// bfloat16: the upper half of a binary32.
pub const TYPE_BF16: DataType = 2;
/// IEEE 754 binary32.
pub const TYPE_F32: DataType = 3;
/// IEEE 754 binary64.
pub const TYPE_F64: DataType = 4;
/// Signed, 8 bits.
pub const TYPE_I8: DataType = 5;
/// Signed, 16 bits.
pub const TYPE_I16: DataType = 6;
/// Signed, 32 bits.
pub const TYPE_I32: DataType = 7;
/// Signed, 64 bits.
pub const TYPE_I64: DataType = 8;
/// Unsigned, 8 bits.
pub const TYPE_U8: DataType = 9;
/// Unsigned, 16 bits.
pub const TYPE_U16: DataType = 10;
/// Unsigned, 32 bits.
pub const TYPE_U32: DataType = 11;
/// Unsigned, 64 bits.
pub const TYPE_U64: DataType = 12;

/// One element of a type named elsewhere: its bytes come first in memory, and the rest is zero.
pub type ScalarBits = u64;
