//! Memory that the program owns, and lends to one generation after another.

use std::any::Any;
use std::fs::File;
use std::io;
use std::sync::Arc;
#[cfg(unix)]
use std::sync::OnceLock;

use hotbay_plugin_api::catch_panic;
use memmap2::Mmap;
use parking_lot::Mutex;

/// A whole file, mapped for reading.
pub(crate) struct FileMapping {
    #[cfg_attr(windows, expect(dead_code, reason = "Windows has no workers"))]
    pub(super) file: File,
    pub(crate) bytes: Mmap,
    /// The same file as workers are given it.
    #[cfg(unix)]
    pub(super) block: OnceLock<Arc<super::isolation::Block>>,
}

impl FileMapping {
    /// # Safety
    ///
    /// The file must not change while the mapping lives.
    pub(crate) unsafe fn new(file: File) -> io::Result<Self> {
        Ok(Self {
            // SAFETY: the caller's promise.
            bytes: unsafe { Mmap::map(&file) }?,
            file,
            #[cfg(unix)]
            block: OnceLock::new(),
        })
    }
}

/// What keeps foreign memory alive.
pub(crate) enum Owner {
    /// Nothing touches it but its drop. The lock only makes it `Sync`.
    Program(Mutex<Option<Box<dyn Any + Send>>>),
    #[cfg_attr(windows, expect(dead_code, reason = "Windows has no workers"))]
    File(Arc<FileMapping>),
}

/// The last generation to let go of the memory may do so on one of the host's threads, which a panic
/// of the program's must not end.
impl Drop for Owner {
    fn drop(&mut self) {
        if let Self::Program(owner) = self {
            let owner = owner.get_mut().take();
            let _ = catch_panic(|| {
                drop(owner);
                Ok(())
            });
        }
    }
}

/// Every instance that has a buffer over it keeps it alive.
pub(crate) struct ForeignMemory {
    pub(crate) address: u64,
    /// Never 0.
    pub(crate) size: usize,
    /// The address is the process's own, and not a device's.
    pub(crate) is_in_host: bool,
    /// Its bytes never change, so a copy of them is as good as they are.
    pub(crate) is_constant: bool,
    #[cfg_attr(windows, expect(dead_code, reason = "only its drop matters"))]
    pub(crate) owner: Owner,
}
