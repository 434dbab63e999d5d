//! NVRTC behind a cache on disk.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hotbay_plugin_api::{Cache, Error, Result};

use super::nvrtc::{Built, Nvrtc, Target, no_compiler};
use crate::config::Config;
use crate::discovery::DeviceInfo;
use crate::driver::Version;

pub(crate) struct Compiler {
    nvrtc: Nvrtc,
    driver: Version,
    cache_dir: Option<PathBuf>,
    cache: OnceLock<Option<Cache>>,
    compiled: AtomicU64,
    cached: AtomicU64,
}

impl Compiler {
    pub(crate) fn new(config: &Config, driver: Version) -> Result<Self> {
        let nvrtc = match &config.nvrtc_library {
            _ if !config.use_nvrtc => {
                return Err(no_compiler("`use_nvrtc` is false", driver).with_help("set it to true"));
            }
            None => Nvrtc::search(driver)?,
            Some(path) => Nvrtc::open(path).map_err(|reason| {
                let message = format!("`nvrtc_library` cannot be used: {reason}");
                Error::bad_config(message, "correct that setting, or remove it")
            })?,
        };
        let (cache_dir, cache) = (config.cache_dir.clone(), OnceLock::new());
        Ok(Self { nvrtc, driver, cache_dir, cache, compiled: 0.into(), cached: 0.into() })
    }

    pub(crate) fn version(&self) -> Version {
        self.nvrtc.version
    }

    /// Kernels compiled, and kernels found in the cache.
    pub(crate) fn counts(&self) -> (u64, u64) {
        (self.compiled.load(Relaxed), self.cached.load(Relaxed))
    }

    /// It fails if this NVRTC cannot serve the device.
    pub(crate) fn target(&self, device: &DeviceInfo) -> Result<Target> {
        self.nvrtc.target(device.compute_capability, self.driver).ok_or_else(|| {
            let reason = format!(
                "NVRTC {} makes no code that a driver for CUDA {} runs on cuda:{} (compute \
                 capability {})",
                self.nvrtc.version, self.driver, device.ordinal, device.compute_capability
            );
            let help = "set `nvrtc_library` to one that knows the GPU and suits the driver";
            no_compiler(&reason, self.driver).with_help(help)
        })
    }

    fn cache(&self) -> Option<&Cache> {
        let open = || {
            Cache::open(self.cache_dir.as_deref(), "cuda")
                .inspect_err(|error| tracing::warn!("kernels are not cached: {error}"))
                .ok()
        };
        self.cache.get_or_init(open).as_ref()
    }

    pub(super) fn build(&self, source: &str, entry: &str, device: &DeviceInfo) -> Result<Built> {
        let target = self.target(device)?;
        let compiler = format!("{} {:?}", self.nvrtc.version, target.options());
        let key = [compiler.as_bytes(), entry.as_bytes(), source.as_bytes()];
        // An entry is the kernel's name, a NUL and the image.
        if let Some(stored) = self.cache().and_then(|cache| cache.get(&key))
            && let Some(end) = stored.iter().position(|&byte| byte == 0)
        {
            self.cached.fetch_add(1, Relaxed);
            let entry = String::from_utf8_lossy(&stored[..end]).into_owned();
            return Ok(Built { entry, image: stored[end + 1..].to_vec() });
        }
        let built = self.nvrtc.compile(source, entry, target)?;
        self.compiled.fetch_add(1, Relaxed);
        if let Some(cache) = self.cache()
            && let Err(error) =
                cache.put(&key, &[built.entry.as_bytes(), &[0], &built.image].concat())
        {
            tracing::warn!("a kernel was not cached: {error}");
        }
        Ok(built)
    }
}
