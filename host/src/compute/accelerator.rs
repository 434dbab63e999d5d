//! One device, as a program sees it.

use std::fmt;
use std::sync::Arc;

use hotbay_plugin_api::{
    Capabilities, DataType, DeviceFacts, DeviceKind, Health, HealthReport, OpName,
};

use crate::backend::{OpKind, Types};
use crate::bay::{Bay, Device};
use crate::error::{Code, Error, Result};

/// One device. It stays valid, as does all that is made from it, when its backend is swapped.
#[derive(Clone)]
pub struct Accelerator(Arc<Held>);

/// Keeps the backend from being unloaded for want of a file, for as long as it lives.
struct Held {
    bay: Arc<Bay>,
    device: Arc<Device>,
}

impl Drop for Held {
    fn drop(&mut self) {
        self.bay.accelerator_dropped();
    }
}

impl Accelerator {
    pub(crate) fn new(bay: Arc<Bay>, device: Arc<Device>) -> Self {
        bay.accelerator_made();
        Self(Arc::new(Held { bay, device }))
    }

    pub(super) fn bay(&self) -> &Arc<Bay> {
        &self.0.bay
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        &self.0.device
    }

    /// Its backend's id and its ordinal, such as `cuda:0`. A swap can change the ordinal. A device
    /// that has vanished, and whose ordinal another has taken, is called like `cuda:gone-1`.
    pub fn id(&self) -> String {
        self.device().id()
    }

    /// Its backend's id.
    pub fn plugin(&self) -> &str {
        self.device().plugin()
    }

    /// All that its backend says about it, as of the latest swap or refresh.
    pub fn facts(&self) -> Arc<DeviceFacts> {
        self.device().facts()
    }

    /// Its model.
    pub fn name(&self) -> String {
        self.facts().name.clone()
    }

    /// The sort of hardware.
    pub fn kind(&self) -> DeviceKind {
        self.facts().kind
    }

    /// What it can do.
    pub fn capabilities(&self) -> Capabilities {
        self.facts().capabilities.clone()
    }

    /// How well it works, and why.
    pub fn health(&self) -> HealthReport {
        match self.bay().process.check() {
            Ok(()) => self.device().health(),
            Err(forked) => HealthReport::new(Health::Unknown, forked.message()),
        }
    }

    /// How many bytes could be allocated now. On a GPU, asking makes a context.
    pub fn free_memory(&self) -> Result<u64> {
        self.bay().ask(|serving| serving.free_memory(serving.handle_of(self.device())?))
    }

    /// Has the backend give back the freed memory that it keeps for reuse, so that another library
    /// or process can have it. On a GPU that waits for all queued work.
    ///
    /// hotbay's own allocations, trials and swaps never need this call.
    pub fn trim_pool(&self) -> Result<()> {
        self.bay().trim_pools(Some(self.device()))
    }

    /// Whether it has a built-in op for inputs and an output of these types.
    pub fn supports(&self, op: &OpName, input: DataType, output: DataType) -> bool {
        let Some(kind) = OpKind::named(op) else { return false };
        let supported = self.bay().ask(|serving| {
            let device = serving.handle_of(self.device())?;
            let lacking = || Error::new(Code::UNSUPPORTED, "it lacks the op", "");
            serving
                .supports(device, kind, Types { input, output })
                .then_some(())
                .ok_or_else(lacking)
        });
        supported.is_ok()
    }
}

/// Two are equal if they are one device of one host.
impl PartialEq for Accelerator {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.device(), other.device())
    }
}

impl Eq for Accelerator {}

impl fmt::Debug for Accelerator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Accelerator").field(&self.id()).finish()
    }
}
