//! The driver's library, of which a process has one.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::OnceLock;

use hotbay_plugin_api::{Error, Result};
use libloading::Library;

use crate::loader;

/// The name that the driver's own installer provides. `libcuda.so` is often the toolkit's stub.
const FILE: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// It is a static because cust calls plain functions, which have no other way to it.
static DRIVER: OnceLock<ManuallyDrop<Library>> = OnceLock::new();

/// Opens the driver at `path`; with none, the one in use or else the system's.
pub(super) fn open(path: Option<&Path>) -> Result<()> {
    if path.is_none() && DRIVER.get().is_some() {
        return Ok(());
    }
    let absent = |reason: String| {
        Error::unavailable(format!("NVIDIA's driver was not found: {reason}"))
            .with_code("no-driver")
            .with_help(match path {
                Some(_) => "install it there, or correct `driver_library`",
                None => "install NVIDIA's driver; in a container, pass the GPU in (--gpus all)",
            })
    };
    let path = path.unwrap_or(Path::new(FILE));
    let library = loader::open(path).map_err(absent)?;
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
pub(super) fn function(name: &str) -> Option<*mut c_void> {
    open(None).ok()?;
    find(DRIVER.get()?, name)
}
