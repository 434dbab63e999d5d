//! A device's primary context, which every generation and every other CUDA library shares.

use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::OnceLock;
use std::time::Duration;

use cust::device::Device;
use cust::sys::{self, CUcontext, CUresult, CUstreamCaptureMode};
use hotbay_plugin_api::{Error, ErrorKind, Progress, Result, driver};

use super::library;
use super::status::Checked;

/// A primary context. It is current only during a call, on top of whatever the calling thread had,
/// and it is never reset.
pub(crate) struct Context {
    handle: u64,
    /// The failure that ended it.
    lost: OnceLock<Error>,
}

fn retain(device: Device) -> Result<u64> {
    let mut raw = null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuDevicePrimaryCtxRetain(&mut raw, device.as_raw()) }.checked()?;
    Ok(raw.expose_provenance() as u64)
}

/// Undoes one [`retain`].
fn release(device: Device) {
    // SAFETY: the function takes no pointer.
    if let Err(failure) = unsafe { sys::cuDevicePrimaryCtxRelease_v2(device.as_raw()) }.checked() {
        tracing::warn!("the driver did not release a context: {}", Error::from(failure));
    }
}

/// While it lives, the thread is in the relaxed mode of graph capture. In the default mode, one
/// allocation, query or wait on any thread breaks a capture that another library has begun.
struct Relaxed(Option<CUstreamCaptureMode>);

impl Relaxed {
    fn begin() -> Self {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local. If this fails, so does the call that follows it.
        let exchanged = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.checked();
        Self(exchanged.ok().map(|()| mode))
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.0 {
            // SAFETY: the pointer is to a mode that the driver gave.
            unsafe { sys::cuThreadExchangeStreamCaptureMode(mode) };
        }
    }
}

impl Context {
    /// The process's one reference, which all generations share and none releases. The last release
    /// would destroy the context: making it again is slow, and would hide that it had been lost.
    pub(crate) fn kept(device: Device) -> Result<Self> {
        // The address tells the drivers apart, where plugins have opened several.
        let name = format!("cuda {:?} {}", library::function("cuInit"), device.as_raw());
        let handle = driver::keep(&name, || retain(device), |_| release(device))?;
        Ok(Self { handle, lost: OnceLock::new() })
    }

    /// Gives `work` a reference that is released afterwards.
    pub(crate) fn briefly<T>(device: Device, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let context = Self { handle: retain(device)?, lost: OnceLock::new() };
        let outcome = work(&context);
        release(device);
        outcome
    }

    pub(crate) fn raw(&self) -> CUcontext {
        with_exposed_provenance_mut(self.handle as usize)
    }

    /// Makes the context current until this thread calls [`leave`](Self::leave).
    #[inline]
    pub(crate) fn enter(&self) -> Result<()> {
        if let Some(error) = self.lost.get() {
            return Err(error.clone());
        }
        // SAFETY: the context is retained.
        unsafe { sys::cuCtxPushCurrent_v2(self.raw()) }.checked().map_err(|e| self.note(e.into()))
    }

    #[inline]
    pub(crate) fn leave(&self) -> Result<()> {
        let mut popped = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuCtxPopCurrent_v2(&mut popped) }.checked().map_err(|e| self.note(e.into()))
    }

    /// Runs `work` with the context current, and keeps it clear of other libraries' graph captures.
    pub(crate) fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enqueue(|| {
            let _relaxed = Relaxed::begin();
            work()
        })
    }

    /// A quicker [`run`](Self::run), for `work` that only queues something and so breaks no capture.
    #[inline]
    pub(crate) fn enqueue<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        struct Entered<'a>(&'a Context);
        impl Drop for Entered<'_> {
            fn drop(&mut self) {
                if let Err(error) = self.0.leave() {
                    tracing::warn!("the thread's own context was not restored: {error}");
                }
            }
        }
        self.enter()?;
        let _entered = Entered(self);
        work().map_err(|error| self.note(error))
    }

    /// Makes one driver call with the context current.
    #[inline]
    pub(crate) fn call(&self, call: impl FnOnce() -> CUresult) -> Result<()> {
        self.run(|| Ok(call().checked()?))
    }

    /// As [`call`](Self::call), for a destructor. A lost context has nothing left to release, and
    /// reports itself at the next call.
    pub(crate) fn release(&self, call: impl FnOnce() -> CUresult) {
        match self.call(call) {
            Err(error) if error.kind() != ErrorKind::DeviceLost => {
                tracing::warn!("the driver did not release an object: {error}");
            }
            _ => {}
        }
    }

    /// Polls until `timeout` has passed, since the driver's own waits have none.
    ///
    /// A lost context runs nothing more. After any other failed poll the work may still run, and the
    /// host would take an error for its end, so `finish` waits for it first.
    pub(super) fn wait(
        &self,
        timeout: Duration,
        poll: impl Fn() -> Result<Progress>,
        finish: impl FnOnce() -> CUresult,
    ) -> Result<Progress> {
        self.run(|| match driver::poll(timeout, poll) {
            Err(error) if error.kind() != ErrorKind::DeviceLost => {
                finish().checked()?;
                Err(error)
            }
            ended => ended,
        })
    }

    pub(crate) fn free_memory(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        self.call(|| unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok(free as u64)
    }

    #[cold]
    fn note(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::DeviceLost {
            self.lost.get_or_init(|| error.clone());
        }
        error
    }
}
