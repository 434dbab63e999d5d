//! The tables `hotbay.device/1`, `hotbay.fence/1` and `hotbay.pool/1`, which every backend gets, and
//! `hotbay.native/1`.

use super::boundary::{
    destroy, device_handle, exclusive, into_handle, null, ordinal, shared, span, store, take,
    timeout, unknown, with_backend, write_json,
};
use crate::abi::{self, BufferRef, Bytes, ErrorSink, Instance, Status};
use crate::{AllocRequest, Backend, DeviceFacts, Error, MemoryKind, Native};

/// Defines table entries whose body has the initialized backend at hand.
macro_rules! entries {
    ($bound:path; $(fn $name:ident($backend:ident $(, $arg:ident: $type:ty)*) $body:block)*) => {$(
        unsafe extern "C" fn $name<B: $bound>(
            instance: Instance,
            $($arg: $type,)*
            error: ErrorSink,
        ) -> Status {
            // SAFETY: by the ABI's contract every handle is live and of its declared sort, every
            // pointer is valid for the call, and no other call is using the stream.
            unsafe { with_backend(instance, error, |$backend: &B| $body) }
        }
    )*};
}
pub(super) use entries;

pub(super) const fn table<B: Backend>() -> abi::DeviceTable {
    abi::DeviceTable {
        list: list::<B>,
        free_memory: free_memory::<B>,
        alloc: alloc::<B>,
        free: free::<B>,
        host_address: host_address::<B>,
        upload: upload::<B>,
        download: download::<B>,
        copy: copy::<B>,
        fill: fill::<B>,
        stream_create: stream_create::<B>,
        stream_destroy: destroy::<B::Stream>,
        stream_wait: stream_wait::<B>,
        stream_wait_event: stream_wait_event::<B>,
        event_record: event_record::<B>,
        event_wait: event_wait::<B>,
        event_elapsed: event_elapsed::<B>,
        event_destroy: destroy::<B::Event>,
    }
}

#[derive(serde::Serialize)]
struct Listed {
    handle: abi::Device,
    #[serde(flatten)]
    facts: DeviceFacts,
}

entries! {
    Backend;

    fn list(backend, devices: abi::JsonSink) {
        let listed = |facts: DeviceFacts| Listed { handle: device_handle(facts.ordinal), facts };
        write_json(devices, &backend.devices()?.into_iter().map(listed).collect::<Vec<_>>())
    }

    fn free_memory(backend, device: abi::Device, out: *mut u64) {
        store(out, || backend.free_memory(ordinal(device)?))
    }

    fn alloc(backend, device: abi::Device, size: u64, kind: u32, flags: u64, out: *mut u64) {
        if flags & !abi::ALLOC_ZEROED != 0 {
            return Err(unknown("allocation flag"));
        }
        let request = AllocRequest {
            device: ordinal(device)?,
            size: usize::try_from(size)
                .map_err(|_| Error::out_of_memory("the size exceeds the address space"))?,
            kind: MemoryKind::from_code(kind).ok_or_else(|| unknown("memory kind"))?,
            zeroed: flags & abi::ALLOC_ZEROED != 0,
        };
        store(out, || backend.alloc(request).map(into_handle))
    }

    fn free(backend, buffer: abi::Buffer) {
        backend.free(take(buffer)?)
    }

    fn host_address(backend, buffer: abi::Buffer, out: *mut u64) {
        let address = backend.host_address(shared(buffer)?)?;
        store(out, || Ok(address.0.as_ptr().expose_provenance() as u64))
    }

    fn upload(backend, stream: abi::Stream, from: Bytes, to: BufferRef) {
        backend.upload(exclusive(stream)?, from.as_slice(), span(to)?)
    }

    fn download(backend, stream: abi::Stream, from: BufferRef, to: *mut u8, size: u64) {
        if to.is_null() {
            return Err(null());
        }
        let to = std::slice::from_raw_parts_mut(to, size as usize);
        backend.download(exclusive(stream)?, span(from)?, to)
    }

    fn copy(backend, stream: abi::Stream, from: BufferRef, to: BufferRef, size: u64) {
        backend.copy(exclusive(stream)?, span(from)?, span(to)?, size as usize)
    }

    fn fill(backend, stream: abi::Stream, to: BufferRef, pattern: Bytes, count: u64) {
        if !matches!(pattern.as_slice().len(), 1 | 2 | 4 | 8) {
            return Err(unknown("pattern size"));
        }
        backend.fill(exclusive(stream)?, span(to)?, pattern.as_slice(), count as usize)
    }

    fn stream_create(backend, device: abi::Device, out: *mut abi::Stream) {
        store(out, || backend.create_stream(ordinal(device)?).map(into_handle))
    }

    fn stream_wait(backend, stream: abi::Stream, timeout_ns: u64) {
        backend.wait_stream(exclusive(stream)?, timeout(timeout_ns))
    }

    fn stream_wait_event(backend, stream: abi::Stream, event: abi::Event) {
        backend.order_after(exclusive(stream)?, shared(event)?)
    }

    fn event_record(backend, stream: abi::Stream, out: *mut abi::Event) {
        store(out, || backend.record(exclusive(stream)?).map(into_handle))
    }

    fn event_wait(backend, event: abi::Event, timeout_ns: u64) {
        backend.wait_event(shared(event)?, timeout(timeout_ns))
    }

    fn event_elapsed(backend, from: abi::Event, to: abi::Event, out: *mut i64) {
        store(out, || backend.elapsed(shared(from)?, shared(to)?))
    }
}

pub(super) const fn fence_table<B: Backend>() -> abi::FenceTable {
    abi::FenceTable { record: record_fence::<B> }
}

pub(super) const fn pool_table<B: Backend>() -> abi::PoolTable {
    abi::PoolTable { trim: trim_pool::<B>, limit: pool_limit::<B> }
}

entries! {
    Backend;

    fn record_fence(backend, stream: abi::Stream, out: *mut abi::Event) {
        store(out, || backend.record_fence(exclusive(stream)?).map(into_handle))
    }

    fn trim_pool(backend, device: abi::Device) {
        backend.trim_pool(ordinal(device)?)
    }

    fn pool_limit(backend, device: abi::Device, out: *mut u64) {
        store(out, || backend.pool_limit(ordinal(device)?))
    }
}

pub(super) const fn native_table<B: Native>() -> abi::NativeTable {
    abi::NativeTable { enter: enter::<B>, address: address::<B>, leave: leave::<B> }
}

entries! {
    Native;

    fn enter(backend, stream: abi::Stream, out: *mut u64) {
        store(out, || backend.enter(exclusive(stream)?))
    }

    fn address(backend, buffer: abi::Buffer, out: *mut u64) {
        store(out, || backend.address(shared(buffer)?))
    }

    fn leave(backend, stream: abi::Stream) {
        backend.leave(exclusive(stream)?)
    }
}
