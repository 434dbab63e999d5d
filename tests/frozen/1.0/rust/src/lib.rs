//! A plugin on the 1.0 ABI types and nothing else: one device that adds f32, and hands over. It has
//! every table, so that the host checks each one's layout, and one table that no host knows.
//!
//! Every `unsafe` here rests on the ABI's contract. A buffer's handle is a boxed [`Block`].

pub mod abi;

use std::ffi::c_void;
use std::ptr::{copy_nonoverlapping, from_ref, null};

use abi::*;
use abi_stable::StableAbi;

const TEXT: &[u8] = br#"{"abi": 1, "id": "acme", "version": "0.1.0", "telepathy": 7,
    "capabilities": {"kinds": ["acme"], "data_types": ["f32"], "ops": ["add"]}}"#;
const DEVICES: &str = r#"[{"handle": 1, "ordinal": 0, "stable_id": "acme-0", "name": "Acme 1.0",
    "kind": "other", "capabilities": {"kinds": ["acme"], "data_types": ["f32"], "ops": ["add"]}}]"#;

#[used]
#[unsafe(link_section = ".hotbay")]
static MANIFEST: [u8; TEXT.len()] = *TEXT.first_chunk().unwrap();

unsafe extern "C" {
    fn calloc(count: usize, size: usize) -> *mut c_void;
    fn free(address: *mut c_void);
}

struct Block {
    address: u64,
    size: u64,
    owned: bool,
}

fn text(text: &'static str) -> Bytes {
    Bytes { ptr: text.as_ptr(), len: text.len() as u64 }
}

unsafe fn read<'a>(bytes: Bytes) -> &'a [u8] {
    // SAFETY: the ABI's contract.
    unsafe { std::slice::from_raw_parts(bytes.ptr, bytes.len as usize) }
}

unsafe fn at<T>(place: BufferRef) -> *mut T {
    // SAFETY: the ABI's contract.
    (unsafe { (*(place.buffer as *const Block)).address } + place.offset) as *mut T
}

unsafe fn addition<'a>(op: OpCode, descriptor: *const ()) -> Option<&'a BinaryDescriptor> {
    // SAFETY: the ABI's contract.
    let add = (op == OP_ADD).then(|| unsafe { &*descriptor.cast::<BinaryDescriptor>() });
    add.filter(|add| add.flags == 0 && add.data_type == TYPE_F32)
}

/// An entry that runs its body and answers "ok", or with no body answers "unsupported".
macro_rules! entry {
    ($($name:tt: $type:ty),* => $body:expr) => {{
        #[allow(unused_unsafe)]
        unsafe extern "C" fn entry($($name: $type,)* _: ErrorSink) -> Status {
            // SAFETY: the ABI's contract.
            unsafe { $body };
            STATUS_OK
        }
        entry
    }};
    ($($type:ty),*) => {{
        unsafe extern "C" fn entry($(_: $type,)* error: ErrorSink) -> Status {
            // SAFETY: the ABI's contract.
            unsafe { (error.report)(error.context, text(""), text("it is not offered"), text("")) };
            STATUS_UNSUPPORTED
        }
        entry
    }};
}

extern "C" fn can_unload(_: ErrorSink) -> Status {
    STATUS_OK
}

static LIFECYCLE: LifecycleTable = LifecycleTable {
    create: entry!(_: Host, out: *mut Instance => *out = std::ptr::dangling_mut()),
    validate: entry!(_: Instance, _: Bytes, _: JsonSink => {}),
    initialize: entry!(_: Instance, _: Bytes, _: Cancel => {}),
    start: entry!(_: Instance, _: Cancel => {}),
    stop: entry!(_: Instance, _: Cancel => {}),
    reconfigure: entry!(Instance, Bytes),
    health: entry!(_: Instance, _: Device, _: JsonSink => {}),
    metrics: entry!(_: Instance, _: JsonSink => {}),
    destroy: entry!(_: Instance => {}),
    can_unload,
};

static DEVICE: DeviceTable = DeviceTable {
    list: entry!(_: Instance, sink: JsonSink => (sink.write)(sink.context, text(DEVICES))),
    free_memory: entry!(Instance, Device, *mut u64),
    alloc: entry!(_: Instance, _: Device, size: u64, _: MemoryKind, _: u64, out: *mut Buffer => {
        let address = calloc(size as usize, 1) as u64;
        *out = Box::into_raw(Box::new(Block { address, size, owned: true })) as u64;
    }),
    free: entry!(_: Instance, buffer: Buffer => {
        let block = Box::from_raw(buffer as *mut Block);
        if block.owned {
            free(block.address as *mut c_void);
        }
    }),
    host_address: entry!(Instance, Buffer, *mut u64),
    upload: entry!(_: Instance, _: Stream, from: Bytes, to: BufferRef => {
        copy_nonoverlapping(from.ptr, at(to), from.len as usize)
    }),
    download: entry!(_: Instance, _: Stream, from: BufferRef, to: *mut u8, size: u64 => {
        copy_nonoverlapping(at(from), to, size as usize)
    }),
    copy: entry!(_: Instance, _: Stream, from: BufferRef, to: BufferRef, size: u64 => {
        copy_nonoverlapping(at::<u8>(from), at(to), size as usize)
    }),
    fill: entry!(_: Instance, _: Stream, to: BufferRef, pattern: Bytes, count: u64 => {
        let len = pattern.len as usize;
        for index in 0..count as usize {
            copy_nonoverlapping(pattern.ptr, at::<u8>(to).add(index * len), len);
        }
    }),
    stream_create: entry!(_: Instance, _: Device, out: *mut Stream => *out = 1),
    stream_destroy: entry!(_: Instance, _: Stream => {}),
    stream_wait: entry!(_: Instance, _: Stream, _: u64 => {}),
    stream_wait_event: entry!(_: Instance, _: Stream, _: Event => {}),
    event_record: entry!(_: Instance, _: Stream, out: *mut Event => *out = 1),
    event_wait: entry!(_: Instance, _: Event, _: u64 => {}),
    event_elapsed: entry!(Instance, Event, Event, *mut i64),
    event_destroy: entry!(_: Instance, _: Event => {}),
};

unsafe extern "C" fn supports(_: Instance, _: Device, op: OpCode, of: *const (), _: u64) -> Status {
    // SAFETY: the ABI's contract.
    unsafe { addition(op, of) }.map_or(STATUS_UNSUPPORTED, |_| STATUS_OK)
}

static OPS: OpsTable = OpsTable {
    supports,
    run: entry!(_: Instance, _: Stream, op: OpCode, descriptor: *const (), _: u64 => {
        let Some(add) = addition(op, descriptor) else { return STATUS_UNSUPPORTED };
        for i in 0..add.len as usize {
            *at::<f32>(add.out).add(i) = *at::<f32>(add.a).add(i) + *at::<f32>(add.b).add(i);
        }
    }),
};

unsafe extern "C" fn commit(_: Instance, buffers: *const Buffer, count: u64, owned: u32) {
    for index in 0..count as usize {
        // SAFETY: the ABI's contract.
        unsafe { (*(*buffers.add(index) as *mut Block)).owned = owned == 1 };
    }
}

static HANDOVER: HandoverTable = HandoverTable {
    describe: entry!(_: Instance, buffer: Buffer, out: *mut Allocation => {
        let Block { address, size, .. } = *(buffer as *const Block);
        let (deallocator, kind) = (text("free"), MEMORY_DEVICE);
        *out = Allocation { deallocator, address, size, context: 0, kind, reserved: 0 };
    }),
    adopt: entry!(_: Instance, _: Device, from: *const Allocation, out: *mut Buffer => {
        let Allocation { deallocator, address, size, .. } = *from;
        if read(deallocator) != b"free" {
            return STATUS_UNSUPPORTED;
        }
        *out = Box::into_raw(Box::new(Block { address, size, owned: false })) as u64;
    }),
    commit,
};

static KERNEL: KernelTable = KernelTable {
    compile: entry!(Instance, Device, Bytes, Bytes, *mut Kernel),
    launch: entry!(Instance, Stream, Kernel, *const Launch, *const Argument, u64),
    destroy: entry!(Instance, Kernel),
};

static NATIVE: NativeTable = NativeTable {
    enter: entry!(Instance, Stream, *mut u64),
    address: entry!(Instance, Buffer, *mut u64),
    leave: entry!(Instance, Stream),
};

/// A table, its size and its layout.
unsafe fn find(name: Bytes) -> (*const (), usize, *const ()) {
    fn found<T: StableAbi>(table: &'static T) -> (*const (), usize, *const ()) {
        (from_ref(table).cast(), size_of::<T>(), from_ref(T::LAYOUT).cast())
    }
    unsafe extern "C" fn layout(name: Bytes) -> *const () {
        // SAFETY: the ABI's contract.
        unsafe { find(name) }.2
    }
    static LAYOUT: LayoutTable = LayoutTable { layout };
    // SAFETY: the ABI's contract.
    match std::str::from_utf8(unsafe { read(name) }).unwrap_or("") {
        LIFECYCLE_INTERFACE => found(&LIFECYCLE),
        DEVICE_INTERFACE => found(&DEVICE),
        OPS_INTERFACE => found(&OPS),
        KERNEL_INTERFACE => found(&KERNEL),
        HANDOVER_INTERFACE => found(&HANDOVER),
        NATIVE_INTERFACE | "acme.telepathy/7" => found(&NATIVE),
        LAYOUT_INTERFACE => (from_ref(&LAYOUT).cast(), size_of::<LayoutTable>(), null()),
        _ => (null(), 0, null()),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hotbay_plugin_query(name: Bytes, size: *mut u64) -> *const () {
    std::hint::black_box(&MANIFEST);
    // SAFETY: the ABI's contract.
    unsafe {
        let (table, bytes, _) = find(name);
        *size = bytes as u64;
        table
    }
}
