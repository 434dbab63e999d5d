//! A device's primary context, which every generation and every other CUDA library shares.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cust::sys::{self, CUcontext, CUresult};
use hotbay_plugin_api::{Error, ErrorKind, Result};

use crate::driver::Checked;

/// One reference to a primary context. It is current only during a call, on top of whatever the
/// calling thread had, and it is never reset.
pub(crate) struct Context {
    primary: ManuallyDrop<cust::context::Context>,
    /// The failure that ended it.
    lost: OnceLock<Error>,
}

impl Context {
    pub(crate) fn retain(device: cust::device::Device) -> Result<Self> {
        let mut callers = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuCtxGetCurrent(&mut callers) }.checked()?;
        // cust puts the context in the place of the thread's current one.
        let primary = cust::context::Context::new(device).checked()?;
        // SAFETY: that was current a moment ago. Null takes ours off the thread's stack.
        unsafe { sys::cuCtxSetCurrent(callers) }.checked()?;
        Ok(Self { primary: ManuallyDrop::new(primary), lost: OnceLock::new() })
    }

    pub(crate) fn raw(&self) -> CUcontext {
        self.primary.as_raw()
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

    /// Runs `work` with the context current.
    #[inline]
    pub(crate) fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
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

impl Drop for Context {
    fn drop(&mut self) {
        // The last release would destroy a lost context, and a reload might then seem to work in
        // a process that NVIDIA says must end.
        if self.lost.get().is_some() {
            return;
        }
        // SAFETY: this is the field's last use.
        let primary = unsafe { ManuallyDrop::take(&mut self.primary) };
        // On failure cust hands the context back, and dropping that would release it again.
        let released = cust::context::Context::drop(primary).map_err(|(error, context)| {
            std::mem::forget(context);
            error
        });
        if let Err(failure) = released.checked() {
            tracing::warn!("the driver did not release a context: {}", Error::from(failure));
        }
    }
}
