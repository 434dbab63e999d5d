//! A context on a generation that may serve nobody yet, for the checks that are made on it.

use std::sync::Arc;

use hotbay_cpu_backend::Cpu;
use hotbay_plugin_api::entry_point;

use super::accelerator::Accelerator;
use super::context::Context;
use crate::backend::{CallGuard, Image, Instance, ListedDevice};
use crate::bay::{Bay, Rank};
use crate::definition::Offering;
use crate::error::{Code, Error, Result};
use crate::time_limit::{Cancel, TimeLimit};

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

/// A started generation whose named ops a check may call.
pub(crate) struct Guest {
    pub(crate) id: String,
    pub(crate) offering: Offering,
    pub(crate) instance: CallGuard,
}

impl Guest {
    pub(crate) fn new(id: &str, offering: &Offering, instance: CallGuard) -> Self {
        Self { id: id.to_owned(), offering: offering.clone(), instance }
    }
}

type Work<'a> = Box<dyn FnOnce(&Context) -> Result<()> + 'a>;

impl Examinee<'_> {
    /// Lends `work` a CPU backend that is started for it alone, so that a check of an op plugin depends on
    /// no other plugin. With 0 `threads`, it has one for each processor.
    pub(crate) fn on_own_cpu<T>(
        threads: usize,
        work: impl FnOnce(Examinee) -> Result<T>,
    ) -> Result<T> {
        let config = serde_json::json!({ "threads": threads, "memory_limit_bytes": 0, "pool_bytes": 0, "debug_kernels": false });
        let instance = Arc::new(Instance::create(Image::built_in("cpu", entry_point::<Cpu>())?)?);
        instance.initialize(&config.to_string(), &Cancel::default())?;
        instance.start(&Cancel::default())?;
        work(Examinee { id: "cpu", instance: &instance, device: &instance.devices()?[0] })
    }

    /// Lends `work` a context in a bay of its own, which leaves the program's counts alone.
    pub(crate) fn with_context<T>(self, work: impl FnOnce(&Context) -> Result<T>) -> Result<T> {
        self.with_guests(&[], work)
    }

    /// [`with_context`](Self::with_context), in which these guests provide named ops, the first being the
    /// best.
    pub(crate) fn with_guests<T>(
        self,
        guests: &[&Guest],
        work: impl FnOnce(&Context) -> Result<T>,
    ) -> Result<T> {
        let mut answer = None;
        self.lend(guests, Box::new(|context| work(context).map(|it| answer = Some(it))))?;
        Ok(answer.expect("the work has succeeded"))
    }

    /// It is not generic, so that it is compiled only once.
    fn lend(self, guests: &[&Guest], work: Work) -> Result<()> {
        let bay = Bay::private(self.id);
        for (Guest { id, offering, instance }, priority) in guests.iter().zip((i32::MIN..0).rev()) {
            let provider = bay.provider(id, offering, instance.instance().guard());
            bay.ops.enlist(&provider, Rank { priority, ..Rank::default() }, &|| Ok(()))?;
            bay.ops.serve(&provider);
        }
        bay.dock(self.instance.clone(), vec![self.device.clone()]);
        let accelerator = Accelerator::new(bay.clone(), bay.all_devices().remove(0));
        let outcome = accelerator.create_context().and_then(|context| work(&context));
        // Work that failed half way may have left commands queued, which must not outlast this call.
        TimeLimit::endless().poll("", || bay.sweep())?;
        for guest in guests {
            bay.ops.withdraw(&guest.id, true);
        }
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
