//! Finds a device in this process on which a provider's named ops can be checked.

use std::time::Duration;

use hotbay_plugin_api::OpMemory;

use super::board::Board;
use crate::backend::Space;
use crate::compute::{Examinee, Guest, Party};
use crate::error::{Code, Error, Result};

/// The threads of the CPU backend that is started for a check of an op plugin.
const THREADS: usize = 2;

pub(super) fn no_ground() -> Error {
    let message = "it works on CUDA memory, and no CUDA device is running in this process";
    Error::new(
        Code::NO_DEVICE,
        message,
        "`hotbay doctor` says why; an isolated GPU takes no op plugins",
    )
}

impl Board {
    /// Lends `work` a provider with a device for this sort of memory: one of the provider's own if it is a
    /// running backend. A check that outlasts `limit` holds up no swap.
    pub(super) fn with_party<T>(
        &self,
        guest: &Guest,
        (memory, limit): (Option<OpMemory>, Duration),
        work: impl FnOnce(Party) -> Result<T>,
    ) -> Result<T> {
        let bay = match guest.offering.memory {
            Some(OpMemory::Host) => {
                return Examinee::on_own_cpu(THREADS, |ground| work(Party { guest, ground }));
            }
            Some(_) => self.ground(memory).map(|(bay, _)| bay),
            None => self.bay_of(&guest.id),
        };
        let permit = bay.ok_or_else(no_ground)?.permit_own_check(limit)?;
        let mut listed = permit.serving.listed();
        listed.retain(|(device, _)| Space::of(&device.facts()).memory() == memory);
        // A check makes a context on a GPU, so one that the program is using is the best.
        let (device, handle) =
            listed.into_iter().min_by_key(|(it, _)| !it.is_in_use()).ok_or_else(no_ground)?;
        let ground = Examinee {
            id: device.plugin(),
            instance: permit.serving.instance(),
            device: &device.listed(handle),
        };
        work(Party { guest, ground })
    }
}
