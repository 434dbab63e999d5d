//! Devices, their queues and their memory.

use std::ptr::NonNull;
use std::time::Duration;

use crate::{DeviceFacts, Error, MemoryKind, Result};

/// The devices of a backend. Other calls name one by its [`DeviceFacts::ordinal`].
pub trait Devices: Sized + Send + Sync + 'static {
    /// Lists the devices, best first, without making a context on any.
    fn devices(&self) -> Result<Vec<DeviceFacts>>;

    /// How many bytes could be allocated now.
    fn free_memory(&self, _device: u32) -> Result<u64> {
        Err(Error::unsupported("this backend does not report free memory"))
    }
}

/// How a wait ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The work has ended.
    Done,
    /// The time ran out first.
    Pending,
}

/// Queues of work. A backend that does all work at once can make both types `()`.
///
/// When queued work fails, the stream's next wait reports it, once, and so does every event
/// recorded between the failure and that wait.
pub trait Streams: Sized + Send + Sync + 'static {
    /// A queue whose work runs in order. It is dropped only when idle.
    type Stream: Send + 'static;
    /// A point in a stream. It may be dropped before it happens, and may outlive its stream.
    type Event: Send + Sync + 'static;

    /// Makes a stream that waits for no other.
    fn create_stream(&self, device: u32) -> Result<Self::Stream>;

    /// Waits up to `timeout` for the queued work. Even an error means that the stream is idle.
    fn wait_stream(&self, stream: &mut Self::Stream, timeout: Duration) -> Result<Progress>;

    /// Makes an event that happens when the work queued so far has ended.
    fn record(&self, stream: &mut Self::Stream) -> Result<Self::Event>;

    /// [`record`](Self::record), for an event that is never timed. The host follows a busy stream
    /// by such events, so implement it if the driver makes them more cheaply.
    fn record_fence(&self, stream: &mut Self::Stream) -> Result<Self::Event> {
        self.record(stream)
    }

    /// Holds back the stream's later work until `event`, of the same device, has happened.
    fn order_after(&self, stream: &mut Self::Stream, event: &Self::Event) -> Result<()>;

    /// Waits up to `timeout` for the event. Even an error means that it has happened.
    fn wait_event(&self, event: &Self::Event, timeout: Duration) -> Result<Progress>;

    /// Nanoseconds from one past event to another, negative if `to` came first. A device that
    /// claims `profiling` implements it.
    fn elapsed(&self, _from: &Self::Event, _to: &Self::Event) -> Result<i64> {
        Err(Error::unsupported("this backend does not time events"))
    }
}

/// A place in a buffer.
#[derive(Debug)]
pub struct Span<'a, B> {
    /// The buffer.
    pub buffer: &'a B,
    /// Bytes from its start.
    pub offset: usize,
}

impl<B> Clone for Span<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B> Copy for Span<'_, B> {}

/// What to allocate.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AllocRequest {
    /// The device's ordinal.
    pub device: u32,
    /// Bytes, never 0.
    pub size: usize,
    /// A kind that the device claims.
    pub kind: MemoryKind,
    /// It must read as zeros, from any stream, once `alloc` returns.
    pub zeroed: bool,
}

impl AllocRequest {
    /// A request whose bytes may be arbitrary.
    pub fn new(device: u32, size: usize, kind: MemoryKind) -> Self {
        Self { device, size, kind, zeroed: false }
    }
}

/// Where the host sees a buffer.
#[derive(Clone, Copy, Debug)]
pub struct HostAddress(pub(crate) NonNull<u8>);

impl HostAddress {
    /// # Safety
    ///
    /// `start` must be aligned to 8 bytes and valid for reading and writing the whole buffer, from
    /// any thread, for as long as its memory lives. The backend may hold no reference to the bytes
    /// outside the work that it is given.
    pub unsafe fn new(start: NonNull<u8>) -> Self {
        Self(start)
    }
}

/// Memory on a device, and the copies to, from and within it.
pub trait Memory: Streams {
    /// One allocation. It is freed only when no queued work uses it.
    type Buffer: Send + Sync + 'static;

    /// Allocates memory aligned for every element type.
    fn alloc(&self, request: AllocRequest) -> Result<Self::Buffer>;

    /// Ends a buffer. Implement it to keep a pool, or to report a failure.
    ///
    /// After a [`Handover`](crate::Handover), or one that failed, the buffer may be one whose memory
    /// another generation owns. A [`HostMemory`](crate::HostMemory) is safe to wipe or pool even then.
    fn free(&self, buffer: Self::Buffer) -> Result<()> {
        drop(buffer);
        Ok(())
    }

    /// Gives back all the freed memory that is kept for reuse on a device, without making a context
    /// there. The host calls it when a trial or the next generation needs room.
    fn trim_pool(&self, _device: u32) -> Result<()> {
        Ok(())
    }

    /// The most freed memory that may be kept for reuse on a device. When the backend is isolated,
    /// it is the host that keeps freed buffers, within this limit.
    fn pool_limit(&self, _device: u32) -> Result<u64> {
        Err(Error::unsupported("this backend sets no limit on freed memory"))
    }

    /// Where the host sees a pinned or unified buffer.
    fn host_address(&self, _buffer: &Self::Buffer) -> Result<HostAddress> {
        Err(Error::unsupported("this backend's memory cannot be viewed from the host"))
    }

    /// Copies `from` to the device. The stream is idle.
    fn upload(
        &self,
        stream: &mut Self::Stream,
        from: &[u8],
        to: Span<'_, Self::Buffer>,
    ) -> Result<()>;

    /// Fills `to` from the device before it returns. The stream is idle.
    fn download(
        &self,
        stream: &mut Self::Stream,
        from: Span<'_, Self::Buffer>,
        to: &mut [u8],
    ) -> Result<()>;

    /// Queues a copy of `size` bytes, never 0, between two buffers.
    fn copy(
        &self,
        stream: &mut Self::Stream,
        from: Span<'_, Self::Buffer>,
        to: Span<'_, Self::Buffer>,
        size: usize,
    ) -> Result<()>;

    /// Queues writing `pattern`, of 1, 2, 4 or 8 bytes, `count` times, never 0.
    fn fill(
        &self,
        stream: &mut Self::Stream,
        to: Span<'_, Self::Buffer>,
        pattern: &[u8],
        count: usize,
    ) -> Result<()>;
}

/// Lends the driver's own pointers and streams to another library.
pub trait Native: Memory {
    /// Readies the calling thread to use the driver, and returns the driver's stream. A backend
    /// that has no such thing waits for the queued work and returns 0.
    fn enter(&self, stream: &mut Self::Stream) -> Result<u64>;

    /// The driver's pointer or handle for the start of a buffer.
    fn address(&self, buffer: &Self::Buffer) -> Result<u64>;

    /// Undoes what `enter` did, on the same thread.
    fn leave(&self, _stream: &mut Self::Stream) -> Result<()> {
        Ok(())
    }
}
