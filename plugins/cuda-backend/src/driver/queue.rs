//! The driver's streams. cust's own type would make every stream wait for the default one.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cust::sys::{self, CUstream};
use hotbay_plugin_api::{Progress, Result};

use super::context::Context;
use super::status::progress;

/// The driver's stream.
pub(crate) struct Queue {
    raw: CUstream,
    context: Arc<Context>,
}

// SAFETY: the driver's handles may be used from any thread, and from several at once.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Queue {
    pub(crate) fn new(context: &Arc<Context>, priority: u8) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // The driver's numbers fall as priority rises, and it clamps them.
        let priority = -i32::from(priority);
        // SAFETY: the pointer is to a local.
        context.call(|| unsafe { sys::cuStreamCreateWithPriority(&mut raw, flags, priority) })?;
        Ok(Self { raw, context: Arc::clone(context) })
    }

    pub(crate) fn raw(&self) -> CUstream {
        self.raw
    }

    pub(crate) fn wait(&self, timeout: Duration) -> Result<Progress> {
        // SAFETY: the stream lives.
        let poll = || progress(unsafe { sys::cuStreamQuery(self.raw) });
        // SAFETY: the stream lives.
        self.context.wait(timeout, poll, || unsafe { sys::cuStreamSynchronize(self.raw) })
    }

    /// Waits for the queued work, however long it takes.
    pub(crate) fn finish(&self) -> Result<()> {
        // SAFETY: the stream lives.
        self.context.call(|| unsafe { sys::cuStreamSynchronize(self.raw) })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: this is the stream's last use.
        self.context.release(|| unsafe { sys::cuStreamDestroy_v2(self.raw) });
    }
}
