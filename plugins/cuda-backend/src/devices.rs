//! What the backend says of its devices.

use std::sync::atomic::Ordering::Relaxed;

use hotbay_plugin_api::{DeviceFacts, DeviceKind, Devices, Result};
use serde_json::Value;

use crate::backend::{Cuda, Device};
use crate::config::UnifiedMemory;

impl Cuda {
    fn facts(&self, Device { info, compiler, .. }: &Device) -> DeviceFacts {
        let mut facts = DeviceFacts::new(info.ordinal, &info.uuid, &info.name, DeviceKind::Gpu);
        facts.total_memory = match self.shared.memory_limit_bytes.load(Relaxed) {
            0 => info.total_memory,
            limit => limit.min(info.total_memory),
        };
        facts.dedicated = !info.integrated;
        facts.compute_capability = Some(info.compute_capability);
        facts.pci_address = Some(info.pci_address.clone());
        let compiler = compiler.as_ref().ok();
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
        Ok(self.devices.iter().map(|device| self.facts(device)).collect())
    }

    fn free_memory(&self, device: u32) -> Result<u64> {
        self.gpu(device)?.pool.available()
    }
}
