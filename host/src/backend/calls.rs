//! An [`Instance`]'s calls on devices, memory, streams, ops and kernels.

use std::mem::MaybeUninit;
use std::time::Duration;

use hotbay_plugin_api::{DeviceFacts, KernelSource, MemoryKind, abi};

use super::Instance;
use super::sinks::{broken, call, call_for_json, call_waiting};
use crate::error::{Code, Error, Result};

/// A device, as its backend lists it.
#[derive(Clone, Debug, serde::Deserialize)]
pub(crate) struct ListedDevice {
    pub(crate) handle: abi::Device,
    #[serde(flatten)]
    pub(crate) facts: DeviceFacts,
}

/// The descriptor of a built-in operation.
pub(crate) trait Descriptor {}
impl Descriptor for abi::MatmulDescriptor {}
impl Descriptor for abi::BinaryDescriptor {}
impl Descriptor for abi::AxpyDescriptor {}
impl Descriptor for abi::ReduceDescriptor {}

/// Calls a table's entry with the instance first and an error sink last.
macro_rules! invoke {
    ($how:ident, $self:ident, $entry:expr $(, $argument:expr)*) => {{
        let entry = $entry;
        // SAFETY: the ABI's contract, which `Instance` asks of its callers.
        $how(|error| unsafe { entry($self.raw, $($argument,)* error) })
    }};
}

/// [`invoke!`], for an entry whose last argument receives a number.
macro_rules! fetch {
    ($self:ident, $entry:expr $(, $argument:expr)*) => {{
        let mut out = 0;
        invoke!(call, $self, $entry $(, $argument)*, &raw mut out).map(|()| out)
    }};
}

fn non_zero(handle: Result<u64>) -> Result<u64> {
    handle.and_then(|handle| {
        if handle == 0 { Err(broken("returned a handle or address of 0")) } else { Ok(handle) }
    })
}

#[inline]
fn offered<'a, T>(table: &'a Option<T>, what: &str) -> Result<&'a T> {
    table.as_ref().ok_or_else(|| not_offered(what))
}

#[cold]
fn not_offered(what: &str) -> Error {
    let message = format!("this backend has no {what}");
    Error::new(Code::UNSUPPORTED, message, "use a device that offers it")
}

fn nanoseconds(timeout: Duration) -> u64 {
    timeout.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Instance {
    #[inline]
    fn device(&self) -> &abi::DeviceTable {
        &self.image.tables.device
    }

    pub(crate) fn devices(&self) -> Result<Vec<ListedDevice>> {
        let devices: Vec<ListedDevice> = call_for_json("device facts", |devices, error| {
            // SAFETY: the ABI's contract.
            unsafe { (self.device().list)(self.raw, devices, error) }
        })?
        .unwrap_or_default();
        for (index, ListedDevice { handle, facts }) in devices.iter().enumerate() {
            let clashes = |other: &ListedDevice| {
                other.handle == *handle
                    || other.facts.ordinal == facts.ordinal
                    || other.facts.stable_id == facts.stable_id
            };
            non_zero(Ok(*handle))?;
            if devices[..index].iter().any(clashes) {
                return Err(broken("listed two devices with one handle, ordinal or stable id"));
            }
        }
        Ok(devices)
    }

    pub(crate) fn free_memory(&self, device: abi::Device) -> Result<u64> {
        fetch!(self, self.device().free_memory, device)
    }

    pub(crate) fn alloc(
        &self,
        device: abi::Device,
        size: u64,
        kind: MemoryKind,
        zeroed: bool,
    ) -> Result<abi::Buffer> {
        let flags = if zeroed { abi::ALLOC_ZEROED } else { 0 };
        non_zero(fetch!(self, self.device().alloc, device, size, kind.code(), flags))
    }

    pub(crate) fn free(&self, buffer: abi::Buffer) -> Result<()> {
        invoke!(call, self, self.device().free, buffer)
    }

    pub(crate) fn host_address(&self, buffer: abi::Buffer) -> Result<u64> {
        match non_zero(fetch!(self, self.device().host_address, buffer))? {
            aligned if aligned.is_multiple_of(8) => Ok(aligned),
            _ => Err(broken("returned an unaligned address")),
        }
    }

    pub(crate) fn upload(
        &self,
        stream: abi::Stream,
        from: &[u8],
        to: abi::BufferRef,
    ) -> Result<()> {
        invoke!(call, self, self.device().upload, stream, abi::Bytes::new(from), to)
    }

    pub(crate) fn download(
        &self,
        stream: abi::Stream,
        from: abi::BufferRef,
        to: &mut [u8],
    ) -> Result<()> {
        invoke!(call, self, self.device().download, stream, from, to.as_mut_ptr(), to.len() as u64)
    }

    pub(crate) fn copy(
        &self,
        stream: abi::Stream,
        from: abi::BufferRef,
        to: abi::BufferRef,
        size: u64,
    ) -> Result<()> {
        invoke!(call, self, self.device().copy, stream, from, to, size)
    }

    pub(crate) fn fill(
        &self,
        stream: abi::Stream,
        to: abi::BufferRef,
        pattern: &[u8],
        count: u64,
    ) -> Result<()> {
        invoke!(call, self, self.device().fill, stream, to, abi::Bytes::new(pattern), count)
    }

    pub(crate) fn create_stream(&self, device: abi::Device) -> Result<abi::Stream> {
        non_zero(fetch!(self, self.device().stream_create, device))
    }

    pub(crate) fn destroy_stream(&self, stream: abi::Stream) -> Result<()> {
        invoke!(call, self, self.device().stream_destroy, stream)
    }

    /// Whether the stream is idle. So it is after an error.
    #[inline]
    pub(crate) fn wait_stream(&self, stream: abi::Stream, timeout: Duration) -> Result<bool> {
        invoke!(call_waiting, self, self.device().stream_wait, stream, nanoseconds(timeout))
    }

    pub(crate) fn order_after(&self, stream: abi::Stream, event: abi::Event) -> Result<()> {
        invoke!(call, self, self.device().stream_wait_event, stream, event)
    }

    pub(crate) fn record(&self, stream: abi::Stream) -> Result<abi::Event> {
        non_zero(fetch!(self, self.device().event_record, stream))
    }

    /// Whether the event has happened. So it has after an error.
    pub(crate) fn wait_event(&self, event: abi::Event, timeout: Duration) -> Result<bool> {
        invoke!(call_waiting, self, self.device().event_wait, event, nanoseconds(timeout))
    }

    pub(crate) fn elapsed(&self, from: abi::Event, to: abi::Event) -> Result<i64> {
        fetch!(self, self.device().event_elapsed, from, to)
    }

    pub(crate) fn destroy_event(&self, event: abi::Event) -> Result<()> {
        invoke!(call, self, self.device().event_destroy, event)
    }

    pub(crate) fn supports<D: Descriptor>(
        &self,
        device: abi::Device,
        op: abi::OpCode,
        descriptor: &D,
    ) -> bool {
        let (descriptor, size) = (std::ptr::from_ref(descriptor).cast(), size_of::<D>() as u64);
        // SAFETY: the ABI's contract.
        let ask =
            |ops: abi::OpsTable| unsafe { (ops.supports)(self.raw, device, op, descriptor, size) };
        self.image.tables.ops.map(ask) == Some(abi::STATUS_OK)
    }

    #[inline]
    pub(crate) fn run<D: Descriptor>(
        &self,
        stream: abi::Stream,
        op: abi::OpCode,
        descriptor: &D,
    ) -> Result<()> {
        let (descriptor, size) = (std::ptr::from_ref(descriptor).cast(), size_of::<D>() as u64);
        invoke!(
            call,
            self,
            offered(&self.image.tables.ops, "built-in ops")?.run,
            stream,
            op,
            descriptor,
            size
        )
    }

    #[inline]
    fn kernels(&self) -> Result<&abi::KernelTable> {
        offered(&self.image.tables.kernel, "kernels")
    }

    pub(crate) fn compile(
        &self,
        device: abi::Device,
        source: &KernelSource,
    ) -> Result<abi::Kernel> {
        let signature = serde_json::to_vec(source).expect("a signature is plain data");
        let (signature, code) = (abi::Bytes::new(&signature), abi::Bytes::new(&source.code));
        non_zero(fetch!(self, self.kernels()?.compile, device, signature, code))
    }

    #[inline]
    pub(crate) fn launch(
        &self,
        stream: abi::Stream,
        kernel: abi::Kernel,
        launch: &abi::Launch,
        arguments: &[abi::Argument],
    ) -> Result<()> {
        invoke!(
            call,
            self,
            self.kernels()?.launch,
            stream,
            kernel,
            launch,
            arguments.as_ptr(),
            arguments.len() as u64
        )
    }

    pub(crate) fn destroy_kernel(&self, kernel: abi::Kernel) -> Result<()> {
        invoke!(call, self, self.kernels()?.destroy, kernel)
    }

    /// Has `next` borrow one of this instance's buffers, of at least `size` bytes. "Unsupported"
    /// means that it must be copied.
    pub(crate) fn lend(
        &self,
        buffer: abi::Buffer,
        size: u64,
        next: &Self,
        device: abi::Device,
    ) -> Result<abi::Buffer> {
        let ours = offered(&self.image.tables.handover, "handover")?;
        let theirs = offered(&next.image.tables.handover, "handover")?;
        let mut allocation = MaybeUninit::<abi::Allocation>::zeroed();
        invoke!(call, self, ours.describe, buffer, allocation.as_mut_ptr())?;
        // SAFETY: all zeros are a valid `Allocation`, and so is whatever the backend wrote.
        let allocation = unsafe { allocation.assume_init() };
        if allocation.size < size {
            return Err(broken("described a buffer as smaller than it is"));
        }
        non_zero(fetch!(next, theirs.adopt, device, &raw const allocation))
    }

    pub(crate) fn commit(&self, buffers: &[abi::Buffer], owned: bool) {
        if let (Some(handover), false) = (&self.image.tables.handover, buffers.is_empty()) {
            // SAFETY: the ABI's contract.
            unsafe {
                (handover.commit)(self.raw, buffers.as_ptr(), buffers.len() as u64, owned.into())
            };
        }
    }

    pub(crate) fn has_handover(&self) -> bool {
        self.image.tables.handover.is_some()
    }

    pub(crate) fn has_native(&self) -> bool {
        self.image.tables.native.is_some()
    }

    fn native(&self) -> Result<&abi::NativeTable> {
        offered(&self.image.tables.native, "native handles to lend")
    }

    pub(crate) fn enter(&self, stream: abi::Stream) -> Result<u64> {
        fetch!(self, self.native()?.enter, stream)
    }

    pub(crate) fn native_address(&self, buffer: abi::Buffer) -> Result<u64> {
        fetch!(self, self.native()?.address, buffer)
    }

    pub(crate) fn leave(&self, stream: abi::Stream) -> Result<()> {
        invoke!(call, self, self.native()?.leave, stream)
    }
}
