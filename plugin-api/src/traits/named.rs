//! Named ops, as a backend or an op plugin provides them.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;

use crate::{Call, Error, HealthReport, Result, abi};

/// Serves the ops that the manifest's `named_ops` defines. [`abi::CallTable`] has the contract.
pub trait NamedOps: Sized + Send + Sync + 'static {
    /// One op with its attributes, ready for one device. It is dropped once its work has ended.
    type Plan: Send + Sync + 'static;

    /// Makes a plan. Return "unsupported" to leave these attributes to another provider.
    fn prepare(&self, request: &PlanRequest<'_>) -> Result<Self::Plan>;

    /// How many bytes of workspace a call needs. Its operands have no addresses yet.
    fn workspace(&self, _plan: &Self::Plan, _call: &Call<'_>) -> Result<usize> {
        Ok(0)
    }

    /// Does the work if it is in the host's memory, and otherwise queues it on the call's stream.
    /// "Unsupported" passes the call to the next provider, and must come before anything is written.
    fn call(&self, plan: &Self::Plan, call: &Call<'_>) -> Result<()>;
}

/// What to make a plan for.
#[derive(Debug)]
pub struct PlanRequest<'a> {
    pub(crate) name: &'a str,
    pub(crate) attributes: &'a [u8],
    pub(crate) device: abi::TensorDevice,
}

impl PlanRequest<'_> {
    /// A name that the manifest defines, such as `acme.attention/1`.
    pub fn name(&self) -> &str {
        self.name
    }

    /// The attributes. They match the definition's schema, whose defaults are filled in.
    pub fn attributes<A: DeserializeOwned>(&self) -> Result<A> {
        serde_json::from_slice(self.attributes).map_err(|error| {
            Error::invalid(format!("the plugin cannot read the attributes: {error}"))
                .with_help("correct that attribute; the op's schema should have caught it")
        })
    }

    /// The device's ordinal within its backend, or 0 for the host's memory.
    pub fn device(&self) -> u32 {
        self.device.device_id as u32
    }
}

/// A plugin that has named ops and no devices. [`export_ops!`](crate::export_ops) exports it.
///
/// One loaded file may hold several instances, so keep no state in statics.
pub trait OpPlugin: NamedOps {
    /// The JSON of its [`Manifest`](crate::Manifest), which has `op_memory` and `named_ops`.
    const MANIFEST: &'static str;

    /// As [`Backend::CAN_UNLOAD`](crate::Backend::CAN_UNLOAD).
    const CAN_UNLOAD: bool = true;

    /// Its settings, checked against the manifest's schema. New ones get a new instance.
    type Config: DeserializeOwned;

    /// Makes the plugin. Return "unavailable" if this machine cannot run it.
    fn initialize(config: Self::Config) -> Result<Self>;

    /// Checks the plugin, cheaply. The host calls it every few seconds.
    fn health(&self) -> Result<HealthReport> {
        Ok(HealthReport::healthy())
    }

    /// The plugin's own figures, under a fixed set of snake_case names.
    fn metrics(&self) -> BTreeMap<String, f64> {
        BTreeMap::new()
    }
}

/// Lends a backend's compute threads to the named ops that run on its streams.
///
/// # Safety
///
/// `share` must call `work` exactly once with each index below `count`.
pub unsafe trait Threads: Sized + Send + Sync + 'static {
    /// Calls `work` on this thread and on any that are idle. `work` does not panic, and may call
    /// this method again.
    fn share(&self, count: usize, work: &(dyn Fn(usize) + Sync));
}
