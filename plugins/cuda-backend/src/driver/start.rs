//! Starts the driver.

use std::path::Path;

use cust::{CudaApiVersion, CudaFlags};
use hotbay_plugin_api::Result;

use super::library;
use super::status::{Checked, too_old};
use crate::version::{OLDEST, Version};

/// Readies the driver at `path`; with none, the one in use or else the system's. It makes no
/// context, and may be tried again after a failure.
pub(crate) fn start(path: Option<&Path>) -> Result<Version> {
    library::open(path)?;
    cust::init(CudaFlags::empty()).checked()?;
    let version = CudaApiVersion::get().checked()?;
    let version = Version { major: version.major() as u32, minor: version.minor() as u32 };
    if version < OLDEST {
        return Err(too_old(format!("the driver runs CUDA {version}, and {OLDEST} is needed")));
    }
    Ok(version)
}
