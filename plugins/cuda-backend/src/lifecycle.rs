//! The backend's start, settings, health and metrics.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use hotbay_plugin_api::{
    Backend, Cancel, Error, ErrorKind, Finding, Health, HealthReport, Interfaces, Result,
};

use crate::backend::Cuda;
use crate::config::Config;

impl Backend for Cuda {
    const MANIFEST: &'static str = include_str!("../manifest.json");
    const INTERFACES: Interfaces<Self> =
        Interfaces::new().ops().kernels().handover().native().shared_memory();
    type Config = Config;

    fn validate(config: &Config) -> Vec<Finding> {
        match Self::new(config.clone()) {
            Ok((_, warnings)) => warnings.iter().map(Finding::warning).collect(),
            Err(error) => vec![Finding::error(&error)],
        }
    }

    fn initialize(config: Config, _: &Cancel) -> Result<Self> {
        Self::new(config).map(|(backend, _)| backend)
    }

    fn stop(&self, _: &Cancel) -> Result<()> {
        self.gpus().for_each(|gpu| gpu.pool.release_spares());
        Ok(())
    }

    fn reconfigure(&self, config: Config) -> Result<()> {
        let unchanged = Config {
            memory_limit_bytes: config.memory_limit_bytes,
            pool_bytes: config.pool_bytes,
            synchronous: config.synchronous,
            log_launches: config.log_launches,
            allow_tf32: config.allow_tf32,
            ..self.config.clone()
        };
        if config != unchanged {
            return Err(Error::unsupported(
                "only the memory limits, TF32 and the debugging switches change without a swap",
            ));
        }
        self.shared.apply(&config);
        self.gpus().for_each(|gpu| gpu.pool.trim());
        Ok(())
    }

    fn health(&self, device: u32) -> Result<HealthReport> {
        let Some(gpu) = self.device(device)?.if_used() else { return Ok(HealthReport::healthy()) };
        Ok(match gpu.check().and_then(|()| gpu.blas_trouble()) {
            Ok(None) => HealthReport::healthy(),
            Ok(Some(trouble)) => HealthReport::new(Health::Degraded, trouble),
            Err(error) if error.kind() == ErrorKind::DeviceLost => {
                HealthReport::new(Health::Critical, format!("{error}; {}", error.help()))
            }
            Err(error) => HealthReport::new(Health::Unhealthy, error.message()),
        })
    }

    fn metrics(&self) -> BTreeMap<String, f64> {
        let usage: Vec<_> = self.gpus().map(|gpu| gpu.pool.usage()).collect();
        [
            ("devices", self.devices.len() as u64),
            ("devices_in_use", usage.len() as u64),
            ("driver_version", self.driver.number().into()),
            ("memory_used_bytes", usage.iter().map(|usage| usage.used).sum()),
            ("memory_pinned_bytes", usage.iter().map(|usage| usage.pinned).sum()),
            ("memory_pooled_bytes", usage.iter().map(|usage| usage.pooled).sum()),
            ("memory_free_bytes", self.gpus().filter_map(|gpu| gpu.pool.available().ok()).sum()),
            ("launches", self.shared.launches.load(Relaxed)),
            ("cublas_calls", self.shared.cublas_calls.load(Relaxed)),
            ("uploaded_bytes", self.shared.uploaded.load(Relaxed)),
            ("downloaded_bytes", self.shared.downloaded.load(Relaxed)),
            ("copied_bytes", self.shared.copied.load(Relaxed)),
            ("kernels_compiled", self.shared.kernels_compiled.load(Relaxed)),
            ("kernels_from_cache", self.shared.kernels_from_cache.load(Relaxed)),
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
        let manifest: Manifest = serde_json::from_str(Cuda::MANIFEST).unwrap();
        assert_eq!(manifest.version.to_string(), env!("CARGO_PKG_VERSION"));
        assert_eq!(manifest.capabilities, Capabilities::cuda());
    }
}
