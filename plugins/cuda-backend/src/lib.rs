//! hotbay's CUDA backend, which `hotbay-cuda` exports as a plugin file, and [`discovery`].
//!
//! It builds with no CUDA toolkit and opens NVIDIA's libraries at run time. To that end it
//! defines the `cu*` functions that it calls, so a program that links this crate must not link
//! the driver too. Loading the plugin has no such limit.

pub mod discovery;

mod config;
mod context;
mod device;
mod driver;
mod kernel;
mod library;
mod loops;
mod memory;
mod module;
mod ops;
mod selection;
mod stream;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use hotbay_plugin_api::driver::lock;
use hotbay_plugin_api::{
    Backend, Cancel, Error, ErrorKind, Finding, Health, HealthReport, Interfaces, Result,
};

pub use config::Config;
use device::Device;
use driver::Version;
use kernel::Compiler;
use ops::Blas;

/// The backend: one device for each GPU that the config admits.
pub struct Cuda {
    /// As at initialization. `shared` has the settings that may have changed since.
    config: Config,
    driver: Version,
    /// Best first.
    devices: Vec<Device>,
    /// Or why there is none.
    compiler: Result<Compiler>,
    blas: Blas,
    shared: Arc<Shared>,
}

/// The settings that change while work runs, and the counts that work adds to.
#[derive(Default)]
struct Shared {
    memory_limit_bytes: AtomicU64,
    pool_bytes: AtomicU64,
    synchronous: AtomicBool,
    log_launches: AtomicBool,
    launches: AtomicU64,
    cublas_calls: AtomicU64,
    uploaded: AtomicU64,
    downloaded: AtomicU64,
    copied: AtomicU64,
}

impl Shared {
    fn apply(&self, config: &Config) {
        self.memory_limit_bytes.store(config.memory_limit_bytes, Relaxed);
        self.pool_bytes.store(config.pool_bytes, Relaxed);
        self.synchronous.store(config.synchronous, Relaxed);
        self.log_launches.store(config.log_launches, Relaxed);
    }
}

impl Backend for Cuda {
    const MANIFEST: &'static str = include_str!("../manifest.json");
    const INTERFACES: Interfaces<Self> = Interfaces::new().ops().kernels().handover().native();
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
        let Config { memory_limit_bytes, pool_bytes, synchronous, log_launches, .. } = config;
        let old = self.config.clone();
        if config != (Config { memory_limit_bytes, pool_bytes, synchronous, log_launches, ..old }) {
            return Err(Error::unsupported(
                "only the memory limits and the debugging switches change without a swap",
            ));
        }
        self.shared.apply(&config);
        self.gpus().for_each(|gpu| gpu.pool.trim());
        Ok(())
    }

    fn health(&self, device: u32) -> Result<HealthReport> {
        let Some(gpu) = self.device(device)?.if_used() else { return Ok(HealthReport::healthy()) };
        Ok(match gpu.check() {
            Ok(()) => HealthReport::healthy(),
            Err(error) if error.kind() == ErrorKind::DeviceLost => {
                HealthReport::new(Health::Critical, format!("{error}; {}", error.help()))
            }
            Err(error) => HealthReport::new(Health::Unhealthy, error.message()),
        })
    }

    fn metrics(&self) -> BTreeMap<String, f64> {
        let (compiled, cached) = self.compiler.as_ref().map_or((0, 0), Compiler::counts);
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
            ("kernels_compiled", compiled),
            ("kernels_from_cache", cached),
        ]
        .map(|(name, value)| (name.to_owned(), value as f64))
        .into()
    }
}

impl Cuda {
    /// The backend, which has made no context yet, and what is worth a warning.
    fn new(config: Config) -> Result<(Self, Vec<Error>)> {
        let driver = driver::start(config.driver_library.as_deref())?;
        let (chosen, mut warnings) = selection::choose(&config)?;
        let compiler = Compiler::new(&config, driver);
        match &compiler {
            Err(error) if error.code() == "bad-config" => return Err(error.clone()),
            Err(error) if config.use_nvrtc => warnings.push(error.clone()),
            Err(_) => {}
            Ok(compiler) => {
                warnings.extend(chosen.iter().filter_map(|one| compiler.target(one).err()))
            }
        }
        let blas = Blas::new(&config, driver)?;
        let shared = Arc::new(Shared::default());
        shared.apply(&config);
        let devices = chosen.into_iter().map(Device::new).collect();
        Ok((Self { config, driver, devices, compiler, blas, shared }, warnings))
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
