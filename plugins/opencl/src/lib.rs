//! hotbay's OpenCL backend, as a plugin file.
//!
//! It builds with no OpenCL installed, opens the system's ICD loader at run time, and calls only
//! what OpenCL 1.2 has.

mod device;
mod discovery;
mod driver;
mod kernel;
mod loops;
mod memory;
mod ops;
mod program;
mod stream;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hotbay_plugin_api::driver::lock;
use hotbay_plugin_api::{Backend, Cancel, Finding, Health, HealthReport, Interfaces, Result};

use device::Device;

hotbay_plugin_api::export!(OpenCl);

/// The backend: one device for each of the platforms' that it can use and the config admits.
struct OpenCl {
    /// Best first.
    devices: Vec<Arc<Device>>,
    build_options: String,
    counts: Arc<Counts>,
}

/// The settings, as the manifest's schema describes them.
#[derive(serde::Deserialize)]
struct Config {
    devices: Option<Vec<u32>>,
    use_cpus: bool,
    work_group_size: Option<usize>,
    build_options: String,
}

/// What all devices add to.
#[derive(Default)]
struct Counts {
    memory_used: AtomicU64,
    launches: AtomicU64,
    programs_built: AtomicU64,
    uploaded: AtomicU64,
    downloaded: AtomicU64,
    copied: AtomicU64,
}

impl Backend for OpenCl {
    const MANIFEST: &'static str = include_str!("../manifest.json");
    const INTERFACES: Interfaces<Self> = Interfaces::new().ops().kernels().handover().native();
    type Config = Config;

    fn validate(config: &Config) -> Vec<Finding> {
        match device::choose(config) {
            Ok((_, left_out)) => left_out.iter().map(Finding::warning).collect(),
            Err(error) => vec![Finding::error(&error)],
        }
    }

    fn initialize(config: Config, _: &Cancel) -> Result<Self> {
        let ((chosen, _), counts) = (device::choose(&config)?, Arc::<Counts>::default());
        let device = |info| Device::new(info, &config, &counts).map(Arc::new);
        let devices = chosen.into_iter().map(device).collect::<Result<_>>()?;
        Ok(Self { devices, build_options: config.build_options, counts })
    }

    fn health(&self, device: u32) -> Result<HealthReport> {
        Ok(match self.device(device)?.info.is_available() {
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
