//! What the driver's result codes mean.
//!
//! cust's `CUresult` is a closed enum from CUDA 11.4, and its `CudaError` knows fewer codes still
//! and panics when shown against NVIDIA's stub. So the forwarders keep the driver's own code here,
//! and every error is made from that.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};

use cust::error::CudaResult;
use cust::sys::CUresult;
use hotbay_plugin_api::{Error, Progress, Result};

use super::library;

/// In place of a code: the driver has no such function.
pub(super) const MISSING: c_int = -1;

/// A driver call that failed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
    function: &'static str,
    pub(crate) code: c_int,
}

thread_local! {
    static LAST: Cell<Failure> = const { Cell::new(Failure { function: "a call", code: 999 }) };
}

/// Keeps a failure for [`Checked`], and gives cust one of the few results that it acts on.
#[inline]
pub(super) fn for_cust(function: &'static str, code: c_int) -> CUresult {
    if code == 0 {
        return CUresult::CUDA_SUCCESS;
    }
    LAST.set(Failure { function, code });
    if code == 600 { CUresult::CUDA_ERROR_NOT_READY } else { CUresult::CUDA_ERROR_UNKNOWN }
}

/// The result of a call into cust.
pub(crate) trait Checked<T> {
    /// Call it before the thread's next driver call.
    fn checked(self) -> Result<T, Failure>;
}

impl Checked<()> for CUresult {
    #[inline]
    fn checked(self) -> Result<(), Failure> {
        if self == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(LAST.get()) }
    }
}

impl<T> Checked<T> for CudaResult<T> {
    fn checked(self) -> Result<T, Failure> {
        self.map_err(|_| LAST.get())
    }
}

/// The result of a query.
pub(super) fn progress(result: CUresult) -> Result<Progress> {
    if result == CUresult::CUDA_ERROR_NOT_READY {
        return Ok(Progress::Pending);
    }
    result.checked()?;
    Ok(Progress::Done)
}

pub(super) fn too_old(message: String) -> Error {
    Error::unavailable(message).with_code("driver-too-old").with_help("update NVIDIA's driver")
}

pub(crate) fn no_device(message: String) -> Error {
    let error = |message| Error::unavailable(message).with_code("no-device");
    match std::env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(shown) => error(format!("{message}, and CUDA_VISIBLE_DEVICES is {shown:?}"))
            .with_help("unset CUDA_VISIBLE_DEVICES, or set it to a GPU that `nvidia-smi -L` lists"),
        None => error(message).with_help(
            "check that `nvidia-smi` lists a GPU; in a container, pass it in (--gpus all)",
        ),
    }
}

/// The driver's own words. The stub has none.
fn words(code: c_int) -> Option<String> {
    // It has no forwarder, since cust's signature could not pass a newer code.
    type Describe = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
    let mut text = std::ptr::null();
    // SAFETY: that is the function's signature, and what it stores is a static C string.
    unsafe {
        let describe: Describe = std::mem::transmute(library::function("cuGetErrorString")?);
        (describe(code, &mut text) == 0 && !text.is_null())
            .then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
    }
}

impl From<Failure> for Error {
    #[cold]
    fn from(Failure { function, code }: Failure) -> Self {
        if code == MISSING {
            return too_old(format!("the driver has no function {function}"));
        }
        let words = words(code).map(|words| format!(": {words}")).unwrap_or_default();
        let said = format!("{function} gave CUDA error {code}{words}");
        match code {
            2 => Error::out_of_memory(format!("the GPU has too little memory ({said})"))
                .with_help("drop some buffers, or see with `nvidia-smi` who else holds memory"),
            3 => Error::unavailable(format!(
                "the driver cannot start, as in a child that was forked after its parent had \
                 started CUDA ({said})"
            ))
            .with_code("forked")
            .with_help(
                "spawn this process instead of forking it, fork before any use of CUDA, or set \
                 `isolation` to \"process\"",
            ),
            4 => Error::unavailable(format!("the process is exiting ({said})")),
            34 => Error::unavailable(format!("the driver is only the toolkit's stub ({said})"))
                .with_code("stub-driver")
                .with_help(
                    "install NVIDIA's driver, take the toolkit's `stubs` folder off \
                     LD_LIBRARY_PATH, and restart the process",
                ),
            35 | 36 | 222 => too_old(format!("the driver is too old ({said})")),
            803 | 804 => {
                too_old(format!("the driver's library and kernel module do not match ({said})"))
                    .with_help(
                        "reboot if the driver was just updated; else update it, or take a \
                         `compat` folder off LD_LIBRARY_PATH",
                    )
            }
            100 => no_device(format!("the driver shows no GPU ({said})")),
            46 | 101 => Error::unavailable(format!("the GPU cannot be had ({said})"))
                .with_help("see with `nvidia-smi` whether its compute mode keeps this process out"),
            802 => Error::unavailable(format!("the machine's GPUs are not ready ({said})"))
                .with_help("check that NVIDIA's daemons run, such as nvidia-fabricmanager"),
            701 => Error::invalid(format!("the launch needs more than the GPU has ({said})"))
                .with_help("use fewer threads in a block, or less shared memory"),
            801 => Error::unsupported(format!("the GPU cannot do this ({said})"))
                .with_help("select another device"),
            // After any of these, the context fails every call.
            214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 810 | 911 => {
                Error::device_lost(format!("the GPU's context has failed ({said})")).with_help(
                    "restart the process; the setting `synchronous` shows which work fails",
                )
            }
            _ => Error::fault(said).with_help("look for the cause in `nvidia-smi` and `dmesg`"),
        }
    }
}
