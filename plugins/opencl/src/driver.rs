//! The ICD loader, the driver's statuses, and owned references to its objects.
//!
//! opencl3's owning types panic when a release fails, as one may on a lost device. So the backend
//! calls its plain functions, and holds objects as [`Handle`]s.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};

use hotbay_plugin_api::{Error, Result};
use opencl3::error_codes::{self as codes, error_text};
use opencl3::types::{cl_command_queue, cl_event};
use opencl3::{command_queue, memory};

/// What one of opencl3's plain functions returns.
pub(crate) type Answer<T> = std::result::Result<T, i32>;

pub(crate) const INSTALL_A_DRIVER: &str = "install the GPU vendor's OpenCL driver, such as \
    intel-opencl-icd, rocm-opencl or mesa-opencl-icd, or remove this plugin";

/// Opens the ICD loader. cl3 holds it in a static that is never dropped, so the loader and the
/// drivers behind it stay when this plugin is unmapped, as their threads and the kept contexts
/// need. A failure stays in that static too, until the host loads the plugin afresh.
pub(crate) fn open() -> Result<()> {
    check_named_loader()?;
    cl3::load_library().as_ref().map(drop).map_err(|reason| {
        Error::unavailable(format!("the OpenCL loader cannot be opened: {reason}"))
            .with_code("no-driver")
            .with_help(INSTALL_A_DRIVER)
    })
}

/// cl3 takes the first file in `OPENCL_DYLIB_PATH` that opens, whatever it is. If none does, it takes
/// the system's loader, and says nothing.
fn check_named_loader() -> Result<()> {
    let Some(list) = std::env::var_os("OPENCL_DYLIB_PATH") else { return Ok(()) };
    let mut reasons = Vec::new();
    for file in list.to_string_lossy().split(';') {
        // SAFETY: this runs the constructors of a library that the operator chose. It stays loaded,
        // and the symbol is taken as a bare address.
        unsafe {
            match libloading::Library::new(file).map(ManuallyDrop::new) {
                Ok(library) if library.get::<*const ()>(b"clGetPlatformIDs").is_ok() => {
                    return Ok(());
                }
                Ok(_) => {
                    reasons.push(format!("{file:?} is some other library"));
                    break;
                }
                Err(reason) => reasons.push(reason.to_string()),
            }
        }
    }
    let message = format!("OPENCL_DYLIB_PATH names no OpenCL loader: {}", reasons.join("; "));
    Err(Error::unavailable(message)
        .with_code("no-driver")
        .with_help("correct OPENCL_DYLIB_PATH, or unset it to use the system's loader"))
}

/// The error for a status. `doing` reads as "copying a buffer".
pub(crate) fn failure(doing: &str, status: i32) -> Error {
    let message = format!("{doing} failed with {} ({status})", error_text(status));
    match status {
        codes::CL_MEM_OBJECT_ALLOCATION_FAILURE | codes::CL_OUT_OF_HOST_MEMORY => {
            Error::out_of_memory(message).with_help("free some buffers, or allocate less")
        }
        codes::CL_DEVICE_NOT_AVAILABLE => {
            Error::unavailable(message).with_help("see whether another process holds the device")
        }
        codes::CL_CONTEXT_TERMINATED_KHR => {
            Error::device_lost(message).with_help("restart the process")
        }
        codes::DLOPEN_FUNCTION_NOT_AVAILABLE => Error::unavailable(message)
            .with_code("driver-too-old")
            .with_help("install an ICD loader for OpenCL 1.2 or later"),
        _ => Error::fault(message).with_help(
            "look for a kernel that leaves its buffers, and for the driver in the system's log",
        ),
    }
}

/// Turns a status into an error.
pub(crate) trait Doing<T> {
    fn doing(self, what: &str) -> Result<T>;
}

impl<T> Doing<T> for Answer<T> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|status| failure(what, status))
    }
}

/// One of the driver's objects, which something else keeps alive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Raw(pub(crate) *mut c_void);

// SAFETY: any thread may use OpenCL's objects, and several at once. The exception, a kernel's
// arguments, is behind a lock.
unsafe impl Send for Raw {}
// SAFETY: as above.
unsafe impl Sync for Raw {}

impl Raw {
    pub(crate) fn from_bits(bits: u64) -> Self {
        Self(std::ptr::with_exposed_provenance_mut(bits as usize))
    }

    pub(crate) fn bits(self) -> u64 {
        self.0.expose_provenance() as u64
    }
}

type Release = unsafe fn(*mut c_void) -> Answer<()>;

/// One reference to one of the driver's objects.
pub(crate) struct Handle {
    raw: Raw,
    release: Release,
}

impl Handle {
    /// # Safety
    ///
    /// `raw` must be a reference that nothing else releases, and `release` must suit its type.
    pub(crate) unsafe fn new(raw: *mut c_void, release: Release) -> Self {
        Self { raw: Raw(raw), release }
    }

    /// A new in-order queue that times its commands. `context` must be the device's.
    pub(crate) fn queue(context: Raw, device: Raw) -> Result<Self> {
        use command_queue::{
            CL_QUEUE_PROFILING_ENABLE, create_command_queue, release_command_queue,
        };
        // SAFETY: the driver checks the context and the device, and the new queue is ours to release.
        unsafe {
            let queue = create_command_queue(context.0, device.0, CL_QUEUE_PROFILING_ENABLE);
            Ok(Self::new(queue.doing("making a queue")?, release_command_queue))
        }
    }

    pub(crate) fn raw(&self) -> *mut c_void {
        self.raw.0
    }

    pub(crate) fn bits(&self) -> u64 {
        self.raw.bits()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: `new`'s promise. The driver keeps the object for any queued work that uses it.
        if let Err(status) = unsafe { (self.release)(self.raw.0) } {
            tracing::warn!("{}", failure("releasing an object", status));
        }
    }
}

/// One byte of the device's memory, for the smallest command that really runs on the device.
pub(crate) struct Scratch(Handle);

impl Scratch {
    pub(crate) fn new(context: Raw) -> Result<Self> {
        // SAFETY: the context lives, no memory of the host's is lent, and the buffer is ours.
        unsafe {
            let made = memory::create_buffer(context.0, memory::CL_MEM_READ_WRITE, 1, null_mut());
            Ok(Self(Handle::new(made.doing("allocating a byte")?, memory::release_mem_object)))
        }
    }

    /// Queues a fill of the byte, and returns its event.
    pub(crate) fn touch(&self, queue: cl_command_queue) -> Answer<cl_event> {
        let zero = std::ptr::from_ref(&0_u8).cast();
        // SAFETY: the queue and the buffer live, and the pattern has one byte.
        unsafe { command_queue::enqueue_fill_buffer(queue, self.0.raw(), zero, 1, 0, 1, 0, null()) }
    }
}
