//! The handle from which a device's streams, buffers and kernels come. The methods that make each
//! of those are beside its type.

use std::fmt;
use std::sync::Arc;

use super::accelerator::Accelerator;
use crate::bay::{Bay, Device};
use crate::error::Result;

/// A device in use. Clones are cheap, and all contexts of one device share its memory.
#[derive(Clone)]
pub struct Context(Arc<InUse>);

/// Counts the device as in use for as long as it lives.
struct InUse(Accelerator);

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.device().context_dropped();
    }
}

impl Accelerator {
    /// Makes the handle from which streams, buffers and kernels come.
    pub fn create_context(&self) -> Result<Context> {
        self.bay().serving()?.handle_of(self.device())?;
        self.device().context_made();
        Ok(Context(Arc::new(InUse(self.clone()))))
    }
}

impl Context {
    /// Its device.
    #[inline]
    pub fn accelerator(&self) -> &Accelerator {
        &self.0.0
    }

    pub(super) fn bay(&self) -> &Arc<Bay> {
        self.accelerator().bay()
    }

    pub(super) fn device(&self) -> &Arc<Device> {
        self.accelerator().device()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.device().id()).finish()
    }
}
