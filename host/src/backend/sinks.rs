//! The host's ends of the sinks that a call writes to.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use hotbay_plugin_api::{ErrorKind, abi};
use serde::de::DeserializeOwned;

use crate::error::{Code, Error, Result};

/// The most that is kept of one message, and of one JSON document.
pub(super) const MOST_TEXT_BYTES: usize = 64 << 10;
const MOST_JSON_BYTES: usize = 4 << 20;

/// # Safety
///
/// As for [`abi::Bytes::as_slice`].
pub(super) unsafe fn text(bytes: abi::Bytes) -> String {
    // SAFETY: the caller's promise.
    let bytes = unsafe { bytes.as_slice() };
    String::from_utf8_lossy(&bytes[..bytes.len().min(MOST_TEXT_BYTES)]).into_owned()
}

/// An error in a backend's words. Empty ones are filled in.
#[cold]
pub(super) fn backend_error(kind: ErrorKind, code: &str, message: &str, help: &str) -> Error {
    let code = Code::from_backend(code, kind);
    let message = if message.is_empty() {
        format!("the backend failed with {code}")
    } else {
        message.to_owned()
    };
    let help = match kind {
        _ if !help.is_empty() => help,
        ErrorKind::Invalid => "check the call's arguments",
        ErrorKind::Unsupported => "use a device that offers it",
        ErrorKind::OutOfMemory => "drop buffers that are no longer needed, or allocate less",
        ErrorKind::Unavailable => "check the device and its driver",
        ErrorKind::DeviceLost => "restart the process",
        _ => "report this to the backend's author",
    };
    Error::new(code, message, help).of_kind(kind)
}

type Report = Option<Box<[String; 3]>>;

thread_local! {
    /// What the call in progress has reported. Each call takes it, so it needs no destructor, and
    /// it works even while the thread is ending.
    static REPORTED: Cell<ManuallyDrop<Report>> = const { Cell::new(ManuallyDrop::new(None)) };
}

#[inline(always)]
fn replace_report(report: Report) -> Report {
    ManuallyDrop::into_inner(REPORTED.replace(ManuallyDrop::new(report)))
}

unsafe extern "C" fn report(_: *mut (), code: abi::Bytes, message: abi::Bytes, help: abi::Bytes) {
    // SAFETY: by the ABI's contract the texts are live.
    replace_report(Some(Box::new([code, message, help].map(|part| unsafe { text(part) }))));
}

/// The ABI lets only the calling thread report, so one sink serves every call.
const ERROR_SINK: &abi::ErrorSink = &abi::ErrorSink { context: std::ptr::dangling_mut(), report };

/// Makes a call that may be pending. Returns whether it is done.
#[inline(always)]
pub(super) fn call_waiting(call: impl FnOnce(abi::ErrorSink) -> abi::Status) -> Result<bool> {
    // If the compiler saw the value, it would store the two halves and then load them as one, and
    // the processor's wait for those stores would be a tenth of a small call.
    let sink = *std::hint::black_box(ERROR_SINK);
    match (call(sink), replace_report(None)) {
        (abi::STATUS_OK, None) => Ok(true),
        (status, report) => unusual_outcome(status, report),
    }
}

fn unusual_outcome(status: abi::Status, report: Report) -> Result<bool> {
    match status {
        abi::STATUS_OK => Ok(true),
        abi::STATUS_PENDING => Ok(false),
        status => {
            let [code, message, help] = *report.unwrap_or_default();
            Err(backend_error(ErrorKind::from_status(status), &code, &message, &help))
        }
    }
}

#[inline(always)]
pub(super) fn call(call: impl FnOnce(abi::ErrorSink) -> abi::Status) -> Result<()> {
    if call_waiting(call)? {
        Ok(())
    } else {
        Err(broken("answered \"pending\" to a call that is no wait"))
    }
}

/// Makes a call that writes JSON. Writing nothing gives `None`.
pub(super) fn call_for_json<T: DeserializeOwned>(
    what: &str,
    write_json: impl FnOnce(abi::JsonSink, abi::ErrorSink) -> abi::Status,
) -> Result<Option<T>> {
    unsafe extern "C" fn write(context: *mut (), piece: abi::Bytes) {
        // SAFETY: the context is the vector below, and by the ABI's contract the piece is live.
        let (json, piece) = unsafe { (&mut *context.cast::<Vec<u8>>(), piece.as_slice()) };
        json.extend(piece.iter().take(MOST_JSON_BYTES.saturating_sub(json.len())));
    }
    let mut json = Vec::<u8>::new();
    let sink = abi::JsonSink { context: (&raw mut json).cast(), write };
    call(|error| write_json(sink, error))?;
    let parsed = (!json.is_empty()).then(|| serde_json::from_slice(&json)).transpose();
    parsed.map_err(|error| broken(&format!("wrote {what} that cannot be read: {error}")))
}

/// The backend did something that the ABI forbids.
#[cold]
pub(super) fn broken(what: &str) -> Error {
    backend_error(ErrorKind::Fault, "", &format!("the backend {what}"), "")
}
