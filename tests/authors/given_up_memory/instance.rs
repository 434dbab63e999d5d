//! Drives the pooling backend through its C tables, so that a test can order the calls as it likes.
//!
//! "The ABI's contract" below means that the instance is running, that each handle is a live one of
//! that instance, and that each pointer is to a local.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use hotbay_plugin_api::{abi, entry_point};

use super::backend::Pooling;

const DEVICE: abi::Device = 1;
const ERRORS: abi::ErrorSink = abi::ErrorSink { context: null_mut(), report: print_error };

unsafe extern "C" fn print_error(_: *mut (), _: abi::Bytes, message: abi::Bytes, _: abi::Bytes) {
    // SAFETY: the message is borrowed for the call.
    eprintln!("{}", String::from_utf8_lossy(unsafe { message.as_slice() }));
}

extern "C" fn never_cancelled(_: *mut ()) -> u32 {
    0
}

extern "C" fn no_service(_: *mut (), _: abi::Bytes, _: *mut u64) -> *const () {
    std::ptr::null()
}

/// # Safety
///
/// `T` must be the type of the table called `name`.
unsafe fn table<T: Copy>(name: &str) -> T {
    // SAFETY: the caller's promise. The backend has every table that is asked for here.
    unsafe { *entry_point::<Pooling>()(abi::Bytes::new(name.as_bytes()), &mut 0).cast() }
}

/// Calls a table's entry, which must succeed.
macro_rules! call {
    ($entry:expr, $($argument:expr),*) => {
        // SAFETY: the ABI's contract.
        assert_eq!(unsafe { ($entry)($($argument,)* ERRORS) }, abi::STATUS_OK)
    };
}

pub struct Instance {
    raw: abi::Instance,
    stream: abi::Stream,
    lifecycle: abi::LifecycleTable,
    device: abi::DeviceTable,
    handover: abi::HandoverTable,
}

impl Instance {
    pub fn start(config: &str) -> Self {
        // SAFETY: these are the types of the three tables.
        let (lifecycle, device, handover): (abi::LifecycleTable, abi::DeviceTable, _) = unsafe {
            let handover = table(abi::HANDOVER_INTERFACE);
            (table(abi::LIFECYCLE_INTERFACE), table(abi::DEVICE_INTERFACE), handover)
        };
        let host = abi::Host { context: null_mut(), query: no_service };
        let cancel = abi::Cancel { context: null_mut(), is_cancelled: never_cancelled };
        let (mut raw, mut stream) = (null_mut(), 0);
        call!(lifecycle.create, host, &mut raw);
        call!(lifecycle.initialize, raw, abi::Bytes::new(config.as_bytes()), cancel);
        call!(lifecycle.start, raw, cancel);
        call!(device.stream_create, raw, DEVICE, &mut stream);
        Self { raw, stream, lifecycle, device, handover }
    }

    pub fn upload(&self, bytes: &[u8]) -> abi::Buffer {
        let (size, mut buffer) = (bytes.len() as u64, 0);
        call!(self.device.alloc, self.raw, DEVICE, size, abi::MEMORY_DEVICE, 0, &mut buffer);
        let to = abi::BufferRef { buffer, offset: 0 };
        call!(self.device.upload, self.raw, self.stream, abi::Bytes::new(bytes), to);
        buffer
    }

    pub fn holds(&self, buffer: abi::Buffer, expected: &[u8]) -> bool {
        let (from, mut bytes) = (abi::BufferRef { buffer, offset: 0 }, vec![0; expected.len()]);
        let (to, size) = (bytes.as_mut_ptr(), bytes.len() as u64);
        call!(self.device.download, self.raw, self.stream, from, to, size);
        bytes == expected
    }

    pub fn free(&self, buffer: abi::Buffer) {
        call!(self.device.free, self.raw, buffer);
    }

    /// Has `next` adopt a buffer, and returns its handle there.
    pub fn lend(&self, buffer: abi::Buffer, next: &Self) -> abi::Buffer {
        let (mut allocation, mut adopted) = (MaybeUninit::uninit(), 0);
        call!(self.handover.describe, self.raw, buffer, allocation.as_mut_ptr());
        call!(next.handover.adopt, next.raw, DEVICE, allocation.as_ptr(), &mut adopted);
        adopted
    }

    pub fn describe_status(&self, buffer: abi::Buffer) -> abi::Status {
        let mut allocation = MaybeUninit::uninit();
        // SAFETY: the ABI's contract.
        unsafe { (self.handover.describe)(self.raw, buffer, allocation.as_mut_ptr(), ERRORS) }
    }

    pub fn commit(&self, buffer: abi::Buffer, owned: bool) {
        // SAFETY: the ABI's contract.
        unsafe { (self.handover.commit)(self.raw, &buffer, 1, owned.into()) };
    }

    /// Moves a buffer to `next` and frees its handle here, as a swap does.
    pub fn hand_over(&self, buffer: abi::Buffer, next: &Self) -> abi::Buffer {
        let adopted = self.lend(buffer, next);
        self.commit(buffer, false);
        next.commit(adopted, true);
        self.free(buffer);
        adopted
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        call!(self.device.stream_destroy, self.raw, self.stream);
        call!(self.lifecycle.destroy, self.raw);
    }
}
