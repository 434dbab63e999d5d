//! A context on a generation that may serve nobody yet, for the checks that are made on it.

use std::sync::Arc;

use super::accelerator::Accelerator;
use super::context::Context;
use crate::backend::{Instance, ListedDevice};
use crate::bay::Bay;
use crate::error::{Code, Error, Result};
use crate::time_limit::TimeLimit;

/// One device of a started instance.
///
/// Whoever uses it must keep the instance from being stopped or handed over meanwhile.
#[derive(Clone, Copy)]
pub(crate) struct Examinee<'a> {
    /// The backend's id.
    pub(crate) id: &'a str,
    pub(crate) instance: &'a Arc<Instance>,
    pub(crate) device: &'a ListedDevice,
}

impl Examinee<'_> {
    /// Lends `work` a context in a bay of its own, which leaves the program's counts alone.
    pub(crate) fn with_context<T>(self, work: impl FnOnce(&Context) -> Result<T>) -> Result<T> {
        let bay = Bay::private(self.id);
        bay.dock(self.instance.clone(), vec![self.device.clone()]);
        let accelerator = Accelerator::new(bay.clone(), bay.all_devices().remove(0));
        let outcome = accelerator.create_context().and_then(|context| work(&context));
        // Work that failed half way may have left commands queued, which must not outlast this call.
        TimeLimit::endless().poll("", || bay.sweep())?;
        if bay.refuse_calls() > 0 {
            // The handles may be dropped at any time, and so the instance can never be unloaded.
            std::mem::forget(self.instance.guard());
            let message = "the program's check kept a buffer, stream, event or kernel";
            let help = "drop all that the check makes before it returns";
            return Err(Error::new(Code::INVALID_ARGUMENT, message, help));
        }
        bay.vacate();
        outcome
    }
}
