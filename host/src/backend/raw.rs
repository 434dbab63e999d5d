//! A plugin's tables with nothing above them, for tools that test plugins.

use std::path::Path;
use std::sync::Arc;

use hotbay_plugin_api::abi;
use parking_lot::Mutex;

use super::Image;
use super::services::Services;
use super::tables::Tables;
use crate::catalog::Plugin;
use crate::error::{Error, Result};

/// A plugin's checked tables, for a tool that calls the [ABI](abi) itself, as `hotbay check` does.
/// It is public for the command alone, and may change in any release.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RawPlugin {
    /// The services to pass to `create`.
    pub host: abi::Host,
    /// `hotbay.lifecycle/1`.
    pub lifecycle: abi::LifecycleTable,
    /// `hotbay.device/1`.
    pub device: abi::DeviceTable,
    /// `hotbay.ops/1`.
    pub ops: Option<abi::OpsTable>,
    /// `hotbay.kernel/1`.
    pub kernel: Option<abi::KernelTable>,
    /// `hotbay.handover/1`.
    pub handover: Option<abi::HandoverTable>,
    /// `hotbay.native/1`.
    pub native: Option<abi::NativeTable>,
    /// `hotbay.fence/1`.
    pub fence: Option<abi::FenceTable>,
    /// `hotbay.pool/1`.
    pub pool: Option<abi::PoolTable>,
    /// `hotbay.import/1`.
    pub import: Option<abi::ImportTable>,
}

// SAFETY: the ABI lets any thread use the tables and the services, which are never freed.
unsafe impl Send for RawPlugin {}
// SAFETY: as above.
unsafe impl Sync for RawPlugin {}

impl RawPlugin {
    /// Loads the file or the bundle where it is, with no probe, for the rest of the process's life.
    ///
    /// # Safety
    ///
    /// This runs the file's code, which must keep the ABI's contract. The file must not be written
    /// to afterwards.
    pub unsafe fn load(file: impl AsRef<Path>) -> Result<Self> {
        let file = file.as_ref();
        let path = std::path::absolute(file).map_err(|error| Error::unreadable(file, &error))?;
        let (plugin, library) = (Plugin::read(&path)?, Plugin::library_of(&path)?);
        let image = Image::open(&plugin.manifest.id, &library, plugin.siblings())
            .map_err(|error| error.about(file.display()))?;
        // A leak checker must find a pointer to what is kept on purpose.
        static KEPT: Mutex<Vec<Arc<Services>>> = Mutex::new(Vec::new());
        KEPT.lock().push(Arc::clone(&image.services));
        let Tables {
            lifecycle, device, ops, kernel, handover, native, fence, pool, import, ..
        } = image.tables;
        let host = image.services.host();
        Ok(Self { host, lifecycle, device, ops, kernel, handover, native, fence, pool, import })
    }
}
