//! The backend's instance.

use std::sync::Arc;

use hotbay_plugin_api::{Error, Result};

use crate::device::{Counts, Device};

/// The backend: one device for each of the platforms' that it can use and the config admits.
pub(crate) struct OpenCl {
    /// Best first.
    pub(crate) devices: Vec<Arc<Device>>,
    pub(crate) build_options: String,
    pub(crate) counts: Arc<Counts>,
}

impl OpenCl {
    pub(crate) fn device(&self, ordinal: u32) -> Result<&Arc<Device>> {
        (self.devices.iter().find(|device| device.info.facts.ordinal == ordinal))
            .ok_or_else(|| Error::invalid(format!("the backend offers no opencl:{ordinal}")))
    }
}
