//! A strict simulation of NVIDIA's driver, and of the little of cuBLAS that hotbay calls.
//!
//! It is stricter than the real one wherever that could hide a fault: new memory is poisoned and
//! ends at its last byte, work runs only when something waits for that very work, and a handle
//! serves only while its own context is current. Kernels run on an interpreter of their PTX.
//!
//! Each copy of the file is one machine. It reads its script from `<file>.json`, and appends each
//! misuse to `<file>.log`.

#![cfg(unix)]

mod capture;
mod cubin;
mod cublas;
mod device;
mod memory;
mod module;
mod ptx;
mod script;
mod shareable;
mod state;
mod stream;

use std::ffi::{CString, c_char};

/// Defines functions of the driver. A body sees the locked state, and with `in device`, the device
/// whose context is current.
macro_rules! entries {
    ($(
        fn $name:ident($state:ident $(in $device:ident)? $(, $arg:ident: $type:ty)*) $body:block
    )*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($arg: $type),*) -> i32 {
            $crate::state::call(stringify!($name), |$state| {
                $(let $device = $state.current()?;)?
                // SAFETY: the caller keeps the contract that NVIDIA's header gives its pointers.
                unsafe { $body }
                Ok(())
            })
        }
    )*};
}
pub(crate) use entries;

/// Reads the script again, and wakes the calls that it no longer holds.
#[unsafe(no_mangle)]
extern "C" fn simulated_reload() {
    state::lock().script = script::Script::read();
    state::SCRIPT_CHANGED.notify_all();
}

/// The calls made and the objects alive, as JSON. The caller releases it with `free`.
#[unsafe(no_mangle)]
extern "C" fn simulated_report() -> *mut c_char {
    let report = CString::new(state::lock().report().to_string()).expect("JSON has no NUL");
    // SAFETY: that is a C string.
    unsafe { libc::strdup(report.as_ptr()) }
}
