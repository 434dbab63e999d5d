//! The backend's start, its devices, their health, and its metrics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hotbay_plugin_api::{
    Backend, Cancel, DeviceFacts, Devices, Finding, Health, HealthReport, Interfaces, Result,
};

use crate::backend::OpenCl;
use crate::config::Config;
use crate::device::{Counts, Device};
use crate::selection;

impl Backend for OpenCl {
    const MANIFEST: &'static str = include_str!("../manifest.json");
    const INTERFACES: Interfaces<Self> = Interfaces::new().ops().kernels().handover().native();
    type Config = Config;

    fn validate(config: &Config) -> Vec<Finding> {
        match selection::choose(config) {
            Ok((_, left_out)) => left_out.iter().map(Finding::warning).collect(),
            Err(error) => vec![Finding::error(&error)],
        }
    }

    fn initialize(config: Config, _: &Cancel) -> Result<Self> {
        let ((chosen, _), counts) = (selection::choose(&config)?, Arc::<Counts>::default());
        let device = |info| Device::new(info, &config, &counts).map(Arc::new);
        let devices = chosen.into_iter().map(device).collect::<Result<_>>()?;
        Ok(Self { devices, build_options: config.build_options, counts })
    }

    fn health(&self, device: u32) -> Result<HealthReport> {
        let device = self.device(device)?;
        if let Some(lost) = device.loss() {
            return Ok(HealthReport::new(Health::Critical, format!("{lost}; {}", lost.help())));
        }
        Ok(match device.info.is_available() {
            true => HealthReport::healthy(),
            false => HealthReport::new(Health::Unhealthy, "the driver says that it is unavailable"),
        })
    }

    fn metrics(&self) -> BTreeMap<String, f64> {
        let counts = &*self.counts;
        [
            ("devices", self.devices.len() as u64),
            ("memory_used_bytes", counts.memory_used.load(Relaxed)),
            ("launches", counts.launches.load(Relaxed)),
            ("programs_built", counts.programs_built.load(Relaxed)),
            ("uploaded_bytes", counts.uploaded.load(Relaxed)),
            ("downloaded_bytes", counts.downloaded.load(Relaxed)),
            ("copied_bytes", counts.copied.load(Relaxed)),
        ]
        .map(|(name, value)| (name.to_owned(), value as f64))
        .into()
    }
}

impl Devices for OpenCl {
    fn devices(&self) -> Result<Vec<DeviceFacts>> {
        let mut all: Vec<_> = self.devices.iter().map(|device| device.info.facts.clone()).collect();
        all.iter_mut().for_each(|facts| facts.capabilities.max_devices = self.devices.len() as u32);
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use hotbay_plugin_api::{Capabilities, Manifest};

    use super::*;

    #[test]
    fn the_manifest_has_the_crates_version_and_the_sdks_capabilities() {
        let manifest: Manifest = serde_json::from_str(OpenCl::MANIFEST).unwrap();
        assert_eq!(manifest.version.to_string(), env!("CARGO_PKG_VERSION"));
        assert_eq!(manifest.capabilities, Capabilities::opencl());
    }
}
