//! Opens and starts NVIDIA's driver.

mod forwarders;
mod status;
#[cfg(windows)]
mod unreached;

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::OnceLock;

use cust::{CudaApiVersion, CudaFlags};
use hotbay_plugin_api::{Error, Result};
use libloading::Library;

pub(crate) use status::{Checked, no_device, too_old};

/// The name that the driver's own installer provides. `libcuda.so` is often the toolkit's stub.
const FILE: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// The release of the NVRTC that generates the built-in ops.
pub(crate) const OLDEST: Version = Version { major: 12, minor: 1 };

/// It is a static because cust calls plain functions, which have no other way to it.
static DRIVER: OnceLock<ManuallyDrop<Library>> = OnceLock::new();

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

/// Readies the driver at `path`; with none, the one in use or else the system's. It makes no
/// context, and may be tried again after a failure.
pub(crate) fn start(path: Option<&Path>) -> Result<Version> {
    if path.is_some() || DRIVER.get().is_none() {
        open(path)?;
    }
    cust::init(CudaFlags::empty()).checked()?;
    let version = CudaApiVersion::get().checked()?;
    let version = Version { major: version.major() as u32, minor: version.minor() as u32 };
    if version < OLDEST {
        return Err(too_old(format!("the driver runs CUDA {version}, and {OLDEST} is needed")));
    }
    Ok(version)
}

fn open(path: Option<&Path>) -> Result<()> {
    let absent = |reason: String| {
        Error::unavailable(format!("NVIDIA's driver was not found: {reason}"))
            .with_code("no-driver")
            .with_help(match path {
                Some(_) => "install it there, or correct `driver_library`",
                None => "install NVIDIA's driver; in a container, pass the GPU in (--gpus all)",
            })
    };
    let path = path.unwrap_or(Path::new(FILE));
    let library = crate::library::open(path).map_err(absent)?;
    let identity = find(&library, "cuInit")
        .ok_or_else(|| absent(format!("{} is some other library", path.display())))?;
    if find(DRIVER.get_or_init(|| library), "cuInit") != Some(identity) {
        let message = format!("another driver than {} is in use", path.display());
        return Err(Error::unavailable(message)
            .with_code("restart-required")
            .with_help("restart the process"));
    }
    Ok(())
}

fn find(library: &Library, name: &str) -> Option<*mut c_void> {
    // SAFETY: the symbol is taken as a bare address.
    unsafe { library.get::<*mut c_void>(name.as_bytes()) }.ok().map(|symbol| *symbol)
}

/// The driver's function of exactly this name.
fn function(name: &str) -> Option<*mut c_void> {
    if DRIVER.get().is_none() {
        open(None).ok()?;
    }
    find(DRIVER.get()?, name)
}
