//! The program and the libraries that are loaded in this process.

#[cfg_attr(unix, path = "modules/unix.rs")]
#[cfg_attr(windows, path = "modules/windows.rs")]
mod system;

use std::path::PathBuf;

pub(crate) use system::{loaded_as, loaded_modules};

pub(crate) struct Module {
    /// As the loader found it. On Linux it is empty for the program.
    pub(crate) path: PathBuf,
    /// From its first mapped byte to its last.
    #[cfg(unix)]
    pub(crate) addresses: std::ops::Range<usize>,
}
