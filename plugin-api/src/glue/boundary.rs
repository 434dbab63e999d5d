//! The one wrapper that every call passes, and the conversions of its arguments.

use std::sync::OnceLock;
use std::time::Duration;

use crate::loan::LoanGuard;
use crate::{Error, Progress, Result, Span, abi, catch_panic};

impl abi::Bytes {
    /// Borrows `bytes`, for as long as the caller keeps them alive.
    #[inline]
    pub const fn new(bytes: &[u8]) -> Self {
        Self { ptr: bytes.as_ptr(), len: bytes.len() as u64 }
    }

    /// The bytes; none if the pointer is null.
    ///
    /// # Safety
    ///
    /// The pointer must be null, or valid for reading `len` bytes that stay unchanged for `'a`.
    #[inline]
    pub unsafe fn as_slice<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { slice(self.ptr, self.len) }
    }
}

/// # Safety
///
/// `first` must be null, or valid for reading `count` values that stay unchanged for `'a`.
#[inline]
pub(crate) unsafe fn slice<'a, T>(first: *const T, count: u64) -> &'a [T] {
    if first.is_null() {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(first, count as usize) }
}

/// What a call's result becomes in the ABI.
pub(super) trait IntoStatus {
    fn into_status(self) -> abi::Status;
}

impl IntoStatus for () {
    #[inline]
    fn into_status(self) -> abi::Status {
        abi::STATUS_OK
    }
}

impl IntoStatus for Progress {
    #[inline]
    fn into_status(self) -> abi::Status {
        match self {
            Self::Done => abi::STATUS_OK,
            Self::Pending => abi::STATUS_PENDING,
        }
    }
}

/// Runs `call`, letting no panic out, and reports its failure to `sink`.
///
/// # Safety
///
/// `sink` must be the one given to the current call.
#[inline]
pub(super) unsafe fn guard<T: IntoStatus>(
    sink: abi::ErrorSink,
    call: impl FnOnce() -> Result<T>,
) -> abi::Status {
    match catch_panic(call) {
        Ok(outcome) => outcome.into_status(),
        Err(error) => {
            let [code, message, help] = [error.code(), error.message(), error.help()]
                .map(|text| abi::Bytes::new(text.as_bytes()));
            // SAFETY: the sink is live, and the texts outlive the call.
            unsafe { (sink.report)(sink.context, code, message, help) };
            error.kind().status()
        }
    }
}

/// [`guard`], for a call that needs the initialized backend.
///
/// # Safety
///
/// As for [`guard`] and [`slot`].
#[inline]
pub(super) unsafe fn with_backend<B, T: IntoStatus>(
    instance: abi::Instance,
    sink: abi::ErrorSink,
    call: impl FnOnce(&B) -> Result<T>,
) -> abi::Status {
    // SAFETY: the caller's promise.
    unsafe { guard(sink, || call(backend(instance)?)) }
}

/// # Safety
///
/// `instance` must be null, or made by `create` for `B` and not destroyed during `'a`.
#[inline]
pub(super) unsafe fn slot<'a, B>(instance: abi::Instance) -> Result<&'a OnceLock<B>> {
    // SAFETY: the caller's promise.
    unsafe { instance.cast::<OnceLock<B>>().as_ref() }.ok_or_else(null)
}

/// # Safety
///
/// As for [`slot`].
#[inline]
pub(super) unsafe fn backend<'a, B>(instance: abi::Instance) -> Result<&'a B> {
    // SAFETY: the caller's promise.
    unsafe { slot(instance) }?.get().ok_or_else(|| Error::invalid("the backend is not initialized"))
}

#[cold]
pub(super) fn null() -> Error {
    Error::invalid("a pointer or handle is null")
}

/// Stores what `make` returns. `make` does not run if there is nowhere to store it.
///
/// # Safety
///
/// `out` must be null or valid for writing.
#[inline]
pub(super) unsafe fn store<T>(out: *mut T, make: impl FnOnce() -> Result<T>) -> Result<()> {
    if out.is_null() {
        return Err(null());
    }
    let value = make()?;
    // SAFETY: the caller's promise.
    unsafe { out.write(value) };
    Ok(())
}

/// # Safety
///
/// `sink` must be the one given to the current call.
pub(super) unsafe fn write_json(sink: abi::JsonSink, value: &impl serde::Serialize) -> Result<()> {
    let json = serde_json::to_vec(value).map_err(|error| Error::fault(error.to_string()))?;
    // SAFETY: the sink is live, and the text outlives the call.
    unsafe { (sink.write)(sink.context, abi::Bytes::new(&json)) };
    Ok(())
}

/// What a handle points to. It is never zero-sized, so each handle has an address of its own.
pub(super) struct Boxed<T> {
    pub(super) value: T,
    /// Its loan is tracked only for a buffer that has been in a handover.
    pub(super) guard: LoanGuard,
}

impl<T> Boxed<T> {
    pub(super) fn into_handle(self) -> u64 {
        Box::into_raw(Box::new(self)).expose_provenance() as u64
    }
}

pub(super) fn into_handle<T>(value: T) -> u64 {
    Boxed { value, guard: LoanGuard::untracked() }.into_handle()
}

#[inline]
fn pointer<T>(handle: u64) -> Result<*mut Boxed<T>> {
    match handle {
        0 => Err(null()),
        _ => Ok(std::ptr::with_exposed_provenance_mut(handle as usize)),
    }
}

/// # Safety
///
/// `handle` must be 0, or come from [`into_handle`] for a `T` that nothing changes during `'a`.
#[inline]
pub(super) unsafe fn shared<'a, T>(handle: u64) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    Ok(unsafe { &(*pointer::<T>(handle)?).value })
}

/// # Safety
///
/// `handle` must be 0, or come from [`into_handle`] for a `T` that nothing else uses during `'a`.
#[inline]
pub(super) unsafe fn exclusive<'a, T>(handle: u64) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    Ok(&mut unsafe { exclusive_box(handle) }?.value)
}

/// # Safety
///
/// As for [`exclusive`].
#[inline]
pub(super) unsafe fn exclusive_box<'a, T>(handle: u64) -> Result<&'a mut Boxed<T>> {
    // SAFETY: the caller's promise.
    Ok(unsafe { &mut *pointer(handle)? })
}

/// Ends a handle, and its loan, before the backend gets the value.
///
/// # Safety
///
/// `handle` must be 0, or come from [`into_handle`] for a `T` and never be used again.
pub(super) unsafe fn take<T>(handle: u64) -> Result<T> {
    // SAFETY: the caller's promise.
    let Boxed { value, guard } = *unsafe { Box::from_raw(pointer::<T>(handle)?) };
    drop(guard);
    Ok(value)
}

/// Drops the `T` behind a handle: the whole of a `destroy` entry.
pub(super) unsafe extern "C" fn destroy<T>(
    _: abi::Instance,
    handle: u64,
    error: abi::ErrorSink,
) -> abi::Status {
    // SAFETY: by the ABI's contract the handle is live, and this is its last use.
    unsafe { guard(error, || take::<T>(handle).map(drop)) }
}

/// # Safety
///
/// As for [`shared`].
#[inline]
pub(crate) unsafe fn span<'a, T>(place: abi::BufferRef) -> Result<Span<'a, T>> {
    // SAFETY: the caller's promise.
    Ok(Span { buffer: unsafe { shared(place.buffer) }?, offset: place.offset as usize })
}

pub(super) fn device_handle(ordinal: u32) -> abi::Device {
    u64::from(ordinal) + 1
}

pub(super) fn ordinal(device: abi::Device) -> Result<u32> {
    u32::try_from(device.wrapping_sub(1)).map_err(|_| null())
}

/// A wait's limit. It is capped so that a backend can add it to the present time.
pub(super) fn timeout(nanoseconds: u64) -> Duration {
    Duration::from_nanos(nanoseconds).min(Duration::from_secs(86_400))
}

pub(super) fn unknown(what: &str) -> Error {
    Error::unsupported(format!("this backend was built before that {what} existed"))
        .with_help("upgrade the backend")
}
