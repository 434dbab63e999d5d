//! The NVRTC that serves one sort of device, behind a cache on disk.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use hotbay_plugin_api::{Cache, ComputeCapability, Error, Result};

use crate::config::Config;
use crate::shared::Shared;
use crate::toolkit::nvrtc::{Built, Nvrtc};
use crate::toolkit::search;
use crate::version::{self, Version};

pub(crate) struct Compiler {
    nvrtc: Nvrtc,
    portable_options: Vec<String>,
    native_options: Vec<String>,
    /// `nvrtc_options` names headers, which may change while the source stays the same.
    has_own_headers: bool,
    cache_dir: Option<PathBuf>,
    cache: OnceLock<Option<Cache>>,
    shared: Arc<Shared>,
}

fn no_compiler(reason: &str, help: impl Into<String>) -> Error {
    Error::unsupported(format!("{reason}, so portable and CUDA C kernels are off"))
        .with_code("no-compiler")
        .with_help(help)
}

/// How to get an NVRTC for such a device.
fn advice(device: ComputeCapability, driver: Version) -> String {
    let major = version::newest_major_for(device, driver);
    let wheel = if major == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
    format!(
        "install the whole toolkit for CUDA {major}, or run `pip install '{wheel}=={major}.*'` in \
         the active Python environment or in `python_environment`"
    )
}

impl Compiler {
    /// The error is `bad-config` if a setting is wrong, and otherwise `no-compiler`.
    pub(crate) fn new(
        config: &Config,
        device: ComputeCapability,
        driver: Version,
        shared: &Arc<Shared>,
    ) -> Result<Self> {
        if !config.use_nvrtc {
            return Err(no_compiler("`use_nvrtc` is false", "set it to true"));
        }
        let files = match &config.nvrtc_library {
            None => search::candidates("nvrtc", driver.major, config.python_environment.as_deref()),
            Some(path) => {
                Nvrtc::open(path).map_err(|reason| {
                    let message = format!("`nvrtc_library` cannot be used: {reason}");
                    Error::bad_config(message, "correct that setting, or remove it")
                })?;
                vec![path.clone()]
            }
        };
        let found = Nvrtc::first_that_serves(&files, device, driver);
        let (nvrtc, target) = found.map_err(|objections| match &config.nvrtc_library {
            _ if objections.is_empty() => {
                no_compiler("NVRTC was not found", advice(device, driver))
            }
            None => no_compiler(&objections.join("; "), advice(device, driver)),
            Some(_) => {
                let help = format!("remove `nvrtc_library`, and {}", advice(device, driver));
                no_compiler(&objections.join("; "), help)
            }
        })?;

        let mut native_options = target.options(&config.nvrtc_options);
        let folders = nvrtc.header_folders().into_iter();
        native_options.extend(folders.map(|folder| format!("-I{}", folder.display())));
        if !config.nvrtc_options.is_empty() {
            nvrtc.try_options(&native_options).map_err(|error| {
                let message = format!("`nvrtc_options` cannot be used: {error}");
                Error::bad_config(message, "correct that setting, or remove it")
            })?;
        }
        let names_headers = |it: &String| it.starts_with("-I") || it.contains("-include");
        Ok(Self {
            nvrtc,
            portable_options: target.options(&[]),
            native_options,
            has_own_headers: config.nvrtc_options.iter().any(names_headers),
            cache_dir: config.cache_dir.clone(),
            cache: OnceLock::new(),
            shared: Arc::clone(shared),
        })
    }

    pub(crate) fn version(&self) -> Version {
        self.nvrtc.version
    }

    fn cache(&self) -> Option<&Cache> {
        let open = || {
            Cache::open(self.cache_dir.as_deref(), "cuda")
                .inspect_err(|error| tracing::warn!("kernels are not cached: {error}"))
                .ok()
        };
        self.cache.get_or_init(open).as_ref()
    }

    /// Compiles the text that the backend has made of a portable kernel.
    pub(crate) fn build_portable(&self, source: &str, entry: &str) -> Result<Built> {
        self.build(source, entry, &self.portable_options, self.cache())
    }

    /// Compiles the program's CUDA C. The cache cannot tell when a header of the program's own has
    /// changed, so code that may include one is compiled every time.
    pub(crate) fn build_native(&self, source: &str, entry: &str) -> Result<Built> {
        let may_change = self.has_own_headers || source.contains("include \"");
        self.build(source, entry, &self.native_options, self.cache().filter(|_| !may_change))
    }

    fn build(
        &self,
        source: &str,
        entry: &str,
        options: &[String],
        cache: Option<&Cache>,
    ) -> Result<Built> {
        let compiler = format!("{} {options:?}", self.nvrtc.version);
        let key = [compiler.as_bytes(), entry.as_bytes(), source.as_bytes()];
        // An entry is the kernel's name, a NUL and the image.
        if let Some(stored) = cache.and_then(|cache| cache.get(&key))
            && let Some(end) = stored.iter().position(|&byte| byte == 0)
        {
            self.shared.kernels_from_cache.fetch_add(1, Relaxed);
            let entry = String::from_utf8_lossy(&stored[..end]).into_owned();
            return Ok(Built { entry, image: stored[end + 1..].to_vec() });
        }
        let built = self.nvrtc.compile(source, entry, options)?;
        self.shared.kernels_compiled.fetch_add(1, Relaxed);
        if let Some(cache) = cache
            && let Err(error) =
                cache.put(&key, &[built.entry.as_bytes(), &[0], &built.image].concat())
        {
            tracing::warn!("a kernel was not cached: {error}");
        }
        Ok(built)
    }
}
