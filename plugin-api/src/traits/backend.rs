//! A backend's life.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;

use super::{Devices, Memory};
use crate::{Error, Finding, HealthReport, Interfaces, Result, abi};

/// A compute backend. It ends by being dropped, after every buffer, stream, event and kernel.
///
/// One loaded file may hold several instances, so keep no state in statics. Join every thread
/// by the time the backend is dropped; otherwise its code stays mapped for good.
pub trait Backend: Devices + Memory {
    /// The JSON of its [`Manifest`](crate::Manifest).
    const MANIFEST: &'static str;

    /// The optional traits that it implements, as in `Interfaces::new().ops().handover()`.
    const INTERFACES: Interfaces<Self>;

    /// Whether its code may be unmapped after its last instance. Set it to false if the backend
    /// leaves a pointer to its code or its statics with another library, such as a driver's callback.
    const CAN_UNLOAD: bool = true;

    /// Its settings. The host has checked them against the manifest's schema and filled in the
    /// schema's defaults.
    type Config: DeserializeOwned;

    /// Says what stands against `config` on this machine, such as a missing driver.
    fn validate(_config: &Self::Config) -> Vec<Finding> {
        Vec::new()
    }

    /// Makes the backend and finds its devices.
    fn initialize(config: Self::Config, cancel: &Cancel) -> Result<Self>;

    /// Gets ready for work.
    fn start(&self, _cancel: &Cancel) -> Result<()> {
        Ok(())
    }

    /// Goes idle, with no work queued. Buffers and the like live on, and `start` may follow.
    fn stop(&self, _cancel: &Cancel) -> Result<()> {
        Ok(())
    }

    /// Applies all of a new config while work runs, or fails and applies none. After a failure
    /// the host swaps in a new instance.
    fn reconfigure(&self, _config: Self::Config) -> Result<()> {
        Err(Error::unsupported("this backend takes a new config only by a swap"))
    }

    /// Checks one device, cheaply. The host calls it every few seconds.
    fn health(&self, _device: u32) -> Result<HealthReport> {
        Ok(HealthReport::healthy())
    }

    /// The backend's own figures, under a fixed set of snake_case names.
    fn metrics(&self) -> BTreeMap<String, f64> {
        BTreeMap::new()
    }
}

/// Tells a slow step that the host no longer waits for it.
#[derive(Debug)]
pub struct Cancel(pub(crate) abi::Cancel);

impl Cancel {
    /// Whether the step should give up. Its result will be ignored.
    pub fn is_cancelled(&self) -> bool {
        // SAFETY: the SDK lends a `Cancel` only during the call that was given the ABI's.
        unsafe { (self.0.is_cancelled)(self.0.context) != 0 }
    }
}

// SAFETY: the ABI lets any thread ask, for as long as the step lasts.
unsafe impl Sync for Cancel {}
