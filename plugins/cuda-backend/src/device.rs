//! The devices that the backend offers, and what it holds on each one that is in use.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use hotbay_plugin_api::driver::Recent;
use hotbay_plugin_api::{DeviceFacts, DeviceKind, Devices, Error, Result};
use serde_json::Value;

use crate::config::UnifiedMemory;
use crate::context::Context;
use crate::discovery::{self, DeviceInfo};
use crate::memory::Pool;
use crate::module::Function;
use crate::ops::BuiltIns;
use crate::stream::{Queue, Workspace};
use crate::{Cuda, Shared, lock};

pub(crate) struct Device {
    info: DeviceInfo,
    gpu: OnceLock<Arc<Gpu>>,
    opening: Mutex<()>,
}

/// A device in use.
pub(crate) struct Gpu {
    pub(crate) info: DeviceInfo,
    pub(crate) context: Arc<Context>,
    pub(crate) shared: Arc<Shared>,
    pub(crate) pool: Pool,
    pub(crate) built_ins: BuiltIns,
    pub(crate) recent: Recent<Function>,
    /// For work that belongs to no stream.
    pub(crate) queue: Queue,
    /// Left by streams that have ended. Releasing one would wait for all of the device's work.
    pub(crate) workspaces: Mutex<Vec<Workspace>>,
}

impl Device {
    pub(crate) fn new(info: DeviceInfo) -> Self {
        Self { info, gpu: OnceLock::new(), opening: Mutex::new(()) }
    }

    pub(crate) fn if_used(&self) -> Option<&Arc<Gpu>> {
        self.gpu.get()
    }
}

impl Gpu {
    fn open(info: &DeviceInfo, shared: &Arc<Shared>, all_unified: bool) -> Result<Self> {
        let context = Arc::new(Context::retain(discovery::find(info.ordinal)?)?);
        Ok(Self {
            info: info.clone(),
            pool: Pool::new(&context, shared, all_unified),
            built_ins: BuiltIns::default(),
            recent: Recent::default(),
            queue: Queue::new(&context, 0)?,
            workspaces: Mutex::default(),
            shared: Arc::clone(shared),
            context,
        })
    }

    /// Fails if the context has, even by another library's work.
    pub(crate) fn check(&self) -> Result<()> {
        self.context.run(|| self.queue.poll().map(drop))
    }
}

impl Cuda {
    pub(crate) fn device(&self, ordinal: u32) -> Result<&Device> {
        (self.devices.iter().find(|device| device.info.ordinal == ordinal))
            .ok_or_else(|| Error::invalid(format!("the backend offers no cuda:{ordinal}")))
    }

    /// The device, with its context made if this is its first use.
    pub(crate) fn gpu(&self, ordinal: u32) -> Result<&Arc<Gpu>> {
        let device = self.device(ordinal)?;
        if let Some(gpu) = device.if_used() {
            return Ok(gpu);
        }
        let _opening = lock(&device.opening);
        if let Some(gpu) = device.if_used() {
            return Ok(gpu);
        }
        let all_unified = self.config.unified_memory == UnifiedMemory::Always;
        let gpu = Gpu::open(&device.info, &self.shared, all_unified)?;
        Ok(device.gpu.get_or_init(|| Arc::new(gpu)))
    }

    /// The devices in use.
    pub(crate) fn gpus(&self) -> impl Iterator<Item = &Arc<Gpu>> {
        self.devices.iter().filter_map(Device::if_used)
    }

    fn facts(&self, info: &DeviceInfo) -> DeviceFacts {
        let mut facts = DeviceFacts::new(info.ordinal, &info.uuid, &info.name, DeviceKind::Gpu);
        facts.total_memory = match self.shared.memory_limit_bytes.load(Relaxed) {
            0 => info.total_memory,
            limit => limit.min(info.total_memory),
        };
        facts.dedicated = !info.integrated;
        facts.compute_capability = Some(info.compute_capability);
        facts.pci_address = Some(info.pci_address.clone());
        let compiler = self.compiler.as_ref().ok().filter(|compiler| compiler.target(info).is_ok());
        facts.capabilities = info.capabilities(compiler.is_some());
        facts.capabilities.max_memory = facts.total_memory;
        facts.capabilities.max_devices = self.devices.len() as u32;
        facts.capabilities.unified_memory &= self.config.unified_memory != UnifiedMemory::Never;
        if let Ok(Value::Object(all)) = serde_json::to_value(info) {
            let above = ["ordinal", "name", "pci_address", "compute_capability", "total_memory"];
            facts.details.extend(all.into_iter().filter(|(key, _)| !above.contains(&&**key)));
        }
        let nvrtc = compiler.map(|compiler| compiler.version().to_string());
        facts.details.insert("nvrtc_version".to_owned(), nvrtc.into());
        facts
    }
}

impl Devices for Cuda {
    fn devices(&self) -> Result<Vec<DeviceFacts>> {
        Ok(self.devices.iter().map(|device| self.facts(&device.info)).collect())
    }

    fn free_memory(&self, device: u32) -> Result<u64> {
        self.gpu(device)?.pool.available()
    }
}
