//! `hotbay.device/1`: devices, memory, streams and events.

use abi_stable::StableAbi;

use super::{
    Buffer, BufferRef, Bytes, Device, ErrorSink, Event, Instance, JsonSink, Status, Stream,
};

/// The name of `DeviceTable`, which every plugin has.
pub const DEVICE_INTERFACE: &str = "hotbay.device/1";

/// Where an allocation lives.
pub type MemoryKind = u32;
/// The device's own memory. Every device has it.
pub const MEMORY_DEVICE: MemoryKind = 1;
/// Host memory that the device reaches without a staging copy.
pub const MEMORY_PINNED: MemoryKind = 2;
/// Memory with one address for the host and the device.
pub const MEMORY_UNIFIED: MemoryKind = 3;

/// The allocation reads as zeros, from any stream, once `alloc` returns.
pub const ALLOC_ZEROED: u64 = 1;

/// State: running; `free` and the two `destroy` calls also while stopped.
///
/// Threads: calls that take one stream come one at a time. All others may overlap.
///
/// Work that is queued and then fails is reported by the stream's next `stream_wait`, and by
/// every event recorded between the failure and that wait.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct DeviceTable {
    /// Writes an array, best device first, of `{"handle", "ordinal", "stable_id", "name", "kind",
    /// "capabilities"}`. The kind is `cpu`, `gpu`, `npu` or `other`. No two devices share a
    /// handle, an ordinal or a stable id. `schemas/device.json` has the optional keys.
    ///
    /// It makes no context on a device. A device keeps its handle for the life of the instance.
    pub list:
        unsafe extern "C" fn(instance: Instance, devices: JsonSink, error: ErrorSink) -> Status,

    /// Stores how many bytes could be allocated now.
    pub free_memory: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        out: *mut u64,
        error: ErrorSink,
    ) -> Status,

    /// Allocates `size` bytes, never 0, aligned for every type. Unless zeroed, the bytes are
    /// arbitrary but safe to read.
    pub alloc: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        size: u64,
        kind: MemoryKind,
        flags: u64,
        out: *mut Buffer,
        error: ErrorSink,
    ) -> Status,

    /// Releases the handle, and the memory if this instance owns it.
    pub free: unsafe extern "C" fn(instance: Instance, buffer: Buffer, error: ErrorSink) -> Status,

    /// Stores where the host sees a pinned or unified buffer for as long as its memory lives.
    pub host_address: unsafe extern "C" fn(
        instance: Instance,
        buffer: Buffer,
        out: *mut u64,
        error: ErrorSink,
    ) -> Status,

    /// Copies `from` to the device, and is done with it on return. The stream is idle.
    pub upload: unsafe extern "C" fn(
        instance: Instance,
        stream: Stream,
        from: Bytes,
        to: BufferRef,
        error: ErrorSink,
    ) -> Status,

    /// Copies `size` bytes to `to`, where they are on return. The stream is idle.
    pub download: unsafe extern "C" fn(
        instance: Instance,
        stream: Stream,
        from: BufferRef,
        to: *mut u8,
        size: u64,
        error: ErrorSink,
    ) -> Status,

    /// Queues a copy of `size` bytes, never 0, between two buffers.
    pub copy: unsafe extern "C" fn(
        instance: Instance,
        stream: Stream,
        from: BufferRef,
        to: BufferRef,
        size: u64,
        error: ErrorSink,
    ) -> Status,

    /// Queues writing `pattern`, of 1, 2, 4 or 8 bytes, `count` times, never 0.
    pub fill: unsafe extern "C" fn(
        instance: Instance,
        stream: Stream,
        to: BufferRef,
        pattern: Bytes,
        count: u64,
        error: ErrorSink,
    ) -> Status,

    /// Makes a stream that waits for no other.
    pub stream_create: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        out: *mut Stream,
        error: ErrorSink,
    ) -> Status,

    /// Destroys an idle stream. Its events may outlive it.
    pub stream_destroy:
        unsafe extern "C" fn(instance: Instance, stream: Stream, error: ErrorSink) -> Status,

    /// Waits up to `timeout_ns` for the queued work; 0 only looks. Any status but "pending"
    /// means that the stream is idle, and a failure is reported only once.
    pub stream_wait: unsafe extern "C" fn(
        instance: Instance,
        stream: Stream,
        timeout_ns: u64,
        error: ErrorSink,
    ) -> Status,

    /// Holds back the stream's later work until `event`, of the same device, has happened.
    /// The event may be destroyed before that.
    pub stream_wait_event: unsafe extern "C" fn(
        instance: Instance,
        stream: Stream,
        event: Event,
        error: ErrorSink,
    ) -> Status,

    /// Makes an event that happens when the work queued so far has ended.
    pub event_record: unsafe extern "C" fn(
        instance: Instance,
        stream: Stream,
        out: *mut Event,
        error: ErrorSink,
    ) -> Status,

    /// Waits up to `timeout_ns` for the event; 0 only looks. Any status but "pending" means that
    /// it has happened.
    pub event_wait: unsafe extern "C" fn(
        instance: Instance,
        event: Event,
        timeout_ns: u64,
        error: ErrorSink,
    ) -> Status,

    /// Stores the nanoseconds from one event to another, negative if `to` came first. Both have
    /// happened, on one device. Needed only by a device that claims `profiling`.
    pub event_elapsed: unsafe extern "C" fn(
        instance: Instance,
        from: Event,
        to: Event,
        out: *mut i64,
        error: ErrorSink,
    ) -> Status,

    /// Destroys an event, whether or not it has happened.
    pub event_destroy:
        unsafe extern "C" fn(instance: Instance, event: Event, error: ErrorSink) -> Status,
}
