//! The releases of CUDA.

use std::fmt;

use hotbay_plugin_api::ComputeCapability;

/// The release of the NVRTC that generates the built-in ops.
pub(crate) const OLDEST: Version = Version { major: 12, minor: 1 };

/// A release of CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version {
    pub(crate) major: u32,
    pub(crate) minor: u32,
}

impl Version {
    /// As the driver gives it: 12040 for 12.4.
    pub(crate) fn number(self) -> u32 {
        1000 * self.major + 10 * self.minor
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// The newest major release of the toolkit that runs on such a device. CUDA 13 dropped those below
/// compute capability 7.5.
pub(crate) fn newest_major_for(device: ComputeCapability, driver: Version) -> u32 {
    if device < ComputeCapability::new(7, 5) { 12 } else { driver.major }
}
