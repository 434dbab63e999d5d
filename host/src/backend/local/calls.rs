//! A [`Local`]'s calls on devices, memory, streams, events and kernels.

use std::time::Duration;

use hotbay_plugin_api::{ErrorKind, KernelSource, MemoryKind, abi};

use super::{Local, fetch, invoke, non_zero, offered};
use crate::backend::handles::{
    BufferHandle, DeviceHandle, EventHandle, KernelHandle, Place, StreamHandle,
};
use crate::backend::reports::{ListedDevice, check_listing};
use crate::backend::sinks::{broken, call, call_for_json, call_waiting};
use crate::error::Result;

impl From<Place> for abi::BufferRef {
    #[inline(always)]
    fn from(place: Place) -> Self {
        Self { buffer: place.buffer.0, offset: place.offset as u64 }
    }
}

fn nanoseconds(timeout: Duration) -> u64 {
    timeout.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Local {
    pub(crate) fn devices(&self) -> Result<Vec<ListedDevice>> {
        let devices: Vec<ListedDevice> = call_for_json("device facts", |devices, error| {
            // SAFETY: the ABI's contract.
            unsafe { (self.tables.device.list)(self.raw, devices, error) }
        })?
        .unwrap_or_default();
        check_listing(&devices).map(|()| devices)
    }

    pub(crate) fn free_memory(&self, device: DeviceHandle) -> Result<u64> {
        fetch!(self, self.tables.device.free_memory, device.0)
    }

    /// Has the backend give back the freed memory that it keeps on a device, if it keeps any.
    pub(crate) fn trim_pool(&self, device: DeviceHandle) -> Result<()> {
        let Some(pool) = &self.tables.pool else { return Ok(()) };
        match invoke!(call, self, pool.trim, device.0) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
            trimmed => trimmed,
        }
    }

    pub(crate) fn alloc(
        &self,
        device: DeviceHandle,
        size: usize,
        kind: MemoryKind,
        zeroed: bool,
    ) -> Result<BufferHandle> {
        let (size, flags) = (size as u64, if zeroed { abi::ALLOC_ZEROED } else { 0 });
        non_zero(fetch!(self, self.tables.device.alloc, device.0, size, kind.code(), flags))
            .map(BufferHandle)
    }

    /// `range` must stay mapped until the buffer has been freed.
    pub(crate) fn import(
        &self,
        device: DeviceHandle,
        range: &abi::ForeignRange,
    ) -> Result<BufferHandle> {
        let import = offered(&self.tables.import, "way to import memory")?.import;
        non_zero(fetch!(self, import, device.0, range)).map(BufferHandle)
    }

    pub(crate) fn host_address(&self, buffer: BufferHandle) -> Result<u64> {
        match non_zero(fetch!(self, self.tables.device.host_address, buffer.0))? {
            aligned if aligned.is_multiple_of(8) => Ok(aligned),
            _ => Err(broken("returned an unaligned address")),
        }
    }

    pub(crate) fn upload(&self, stream: StreamHandle, from: &[u8], to: Place) -> Result<()> {
        invoke!(call, self, self.tables.device.upload, stream.0, abi::Bytes::new(from), to.into())
    }

    pub(crate) fn download(&self, stream: StreamHandle, from: Place, to: &mut [u8]) -> Result<()> {
        let (to, size) = (to.as_mut_ptr(), to.len() as u64);
        invoke!(call, self, self.tables.device.download, stream.0, from.into(), to, size)
    }

    pub(crate) fn create_stream(&self, device: DeviceHandle) -> Result<StreamHandle> {
        non_zero(fetch!(self, self.tables.device.stream_create, device.0)).map(StreamHandle)
    }

    /// Returns whether the stream is idle. An error also means that it is.
    #[inline]
    pub(crate) fn wait_stream(&self, stream: StreamHandle, timeout: Duration) -> Result<bool> {
        invoke!(call_waiting, self, self.tables.device.stream_wait, stream.0, nanoseconds(timeout))
    }

    pub(crate) fn order_after(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        invoke!(call, self, self.tables.device.stream_wait_event, stream.0, event.0)
    }

    pub(crate) fn record(&self, stream: StreamHandle) -> Result<EventHandle> {
        non_zero(fetch!(self, self.tables.device.event_record, stream.0)).map(EventHandle)
    }

    /// [`record`](Self::record), for an event that will not be timed.
    pub(crate) fn record_fence(&self, stream: StreamHandle) -> Result<EventHandle> {
        match self.tables.fence.map(|fence| fetch!(self, fence.record, stream.0)) {
            Some(Err(error)) if error.kind() == ErrorKind::Unsupported => self.record(stream),
            Some(recorded) => non_zero(recorded).map(EventHandle),
            None => self.record(stream),
        }
    }

    /// Returns whether the event has happened. An error also means that it has.
    pub(crate) fn wait_event(&self, event: EventHandle, timeout: Duration) -> Result<bool> {
        invoke!(call_waiting, self, self.tables.device.event_wait, event.0, nanoseconds(timeout))
    }

    /// The time from one past event to another, or zero if `to` came first.
    pub(crate) fn elapsed(&self, from: EventHandle, to: EventHandle) -> Result<Duration> {
        let nanoseconds: i64 = fetch!(self, self.tables.device.event_elapsed, from.0, to.0)?;
        Ok(Duration::from_nanos(nanoseconds.max(0) as u64))
    }

    pub(crate) fn compile(
        &self,
        device: DeviceHandle,
        source: &KernelSource,
    ) -> Result<KernelHandle> {
        let signature = serde_json::to_vec(source).expect("a signature is plain data");
        let (signature, code) = (abi::Bytes::new(&signature), abi::Bytes::new(&source.code));
        let kernels = offered(&self.tables.kernel, "kernels")?;
        non_zero(fetch!(self, kernels.compile, device.0, signature, code)).map(KernelHandle)
    }

    pub(crate) fn has_native(&self) -> bool {
        self.tables.native.is_some()
    }

    fn native(&self) -> Result<&abi::NativeTable> {
        offered(&self.tables.native, "native handles to lend")
    }

    /// Readies this thread to use the driver, and returns the driver's stream.
    pub(crate) fn enter(&self, stream: StreamHandle) -> Result<u64> {
        fetch!(self, self.native()?.enter, stream.0)
    }

    pub(crate) fn native_address(&self, buffer: BufferHandle) -> Result<u64> {
        fetch!(self, self.native()?.address, buffer.0)
    }

    pub(crate) fn leave(&self, stream: StreamHandle) -> Result<()> {
        invoke!(call, self, self.native()?.leave, stream.0)
    }
}
