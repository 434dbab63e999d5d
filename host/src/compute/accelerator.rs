//! One device, as a program sees it.

use std::fmt;
use std::sync::Arc;

use hotbay_plugin_api::{Capabilities, DataType, DeviceFacts, DeviceKind, HealthReport, OpName};

use super::bay::Bay;
use super::context::Context;
use super::device::Device;
use super::{known_answers, ops};
use crate::backend::ListedDevice;
use crate::error::Result;

/// One device. It stays valid, as does all that is made from it, when its backend is swapped.
#[derive(Clone)]
pub struct Accelerator {
    pub(super) bay: Arc<Bay>,
    pub(super) device: Arc<Device>,
}

impl Accelerator {
    pub(crate) fn new(bay: Arc<Bay>, device: Arc<Device>) -> Self {
        Self { bay, device }
    }

    /// Its backend's id and its ordinal, such as `cuda:0`.
    pub fn id(&self) -> String {
        self.device.id()
    }

    /// Its backend's id.
    pub fn plugin(&self) -> &str {
        self.device.plugin()
    }

    /// All that its backend says about it, as of the latest swap or refresh.
    pub fn facts(&self) -> Arc<DeviceFacts> {
        self.device.facts()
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
        self.device.health()
    }

    /// How many bytes could be allocated now. On a GPU, asking makes a context.
    pub fn free_memory(&self) -> Result<u64> {
        let serving = self.bay.serving()?;
        serving.instance.free_memory(serving.handle_of(&self.device)?)
    }

    /// Whether it has a built-in op for inputs and an output of these types.
    pub fn supports(&self, op: &OpName, input: DataType, output: DataType) -> bool {
        self.bay.serving().is_ok_and(|serving| {
            let device = serving.handle_of(&self.device);
            device.is_ok_and(|device| ops::supports(&serving.instance, device, op, input, output))
        })
    }

    /// Makes the handle from which streams, buffers and kernels come.
    pub fn create_context(&self) -> Result<Context> {
        self.bay.serving()?.handle_of(&self.device)?;
        Ok(Context::new(self.clone()))
    }

    /// Runs small problems with known answers through everything that the device claims, and
    /// returns how many. A wrong result fails with [`Code::WRONG_ANSWER`](crate::Code).
    pub fn check_known_answers(&self) -> Result<usize> {
        let serving = self.bay.serving()?;
        let listed = ListedDevice {
            handle: serving.handle_of(&self.device)?,
            facts: DeviceFacts::clone(&self.facts()),
        };
        let exam = known_answers::check_known_answers(self.plugin(), &serving.instance, listed);
        let exam = self.device.outcome(exam)?;
        self.device.meter.include_calls(&exam.accelerator.device.meter);
        Ok(exam.checked)
    }
}

/// Two are equal if they are one device of one host.
impl PartialEq for Accelerator {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.device, &other.device)
    }
}

impl Eq for Accelerator {}

impl fmt::Debug for Accelerator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Accelerator").field(&self.id()).finish()
    }
}
