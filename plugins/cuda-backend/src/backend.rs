//! The backend's instance: the devices that it offers, and the libraries that serve each.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use hotbay_plugin_api::driver::lock;
use hotbay_plugin_api::{Error, Result};

use crate::blas::Blas;
use crate::compiler::Compiler;
use crate::config::{Config, UnifiedMemory};
use crate::discovery::DeviceInfo;
use crate::gpu::Gpu;
use crate::shared::Shared;
use crate::version::{self, Version};
use crate::{driver, selection};

/// The backend: one device for each GPU that the config admits.
pub struct Cuda {
    /// As at initialization. `shared` has the settings that may have changed since.
    pub(crate) config: Config,
    pub(crate) driver: Version,
    /// Best first.
    pub(crate) devices: Vec<Device>,
    pub(crate) shared: Arc<Shared>,
}

/// A device that is offered. It has no context until it is used.
pub(crate) struct Device {
    pub(crate) info: DeviceInfo,
    /// Or why there is none.
    pub(crate) compiler: Result<Arc<Compiler>>,
    blas: Arc<Blas>,
    gpu: OnceLock<Arc<Gpu>>,
    opening: Mutex<()>,
}

impl Device {
    pub(crate) fn if_used(&self) -> Option<&Arc<Gpu>> {
        self.gpu.get()
    }
}

impl Cuda {
    /// The backend, which has made no context yet, and what is worth a warning.
    pub(crate) fn new(config: Config) -> Result<(Self, Vec<Error>)> {
        let driver = driver::start(config.driver_library.as_deref())?;
        if let Some(folder) = config.python_environment.as_ref().filter(|it| !it.is_dir()) {
            let message = format!("`python_environment` is no folder: {}", folder.display());
            return Err(Error::bad_config(message, "correct that setting, or remove it"));
        }
        let (chosen, mut warnings) = selection::choose(&config)?;
        let shared = Arc::new(Shared::default());
        shared.apply(&config);

        // Devices of one compute capability share a compiler, since finding one takes a compilation.
        let mut compilers = BTreeMap::new();
        let mut devices = Vec::new();
        for info in chosen {
            let hardware = info.compute_capability;
            let find = || Compiler::new(&config, hardware, driver, &shared).map(Arc::new);
            let compiler = compilers.entry(hardware).or_insert_with(find).clone();
            match &compiler {
                Err(error) if error.code() == "bad-config" => return Err(error.clone()),
                Err(error) if config.use_nvrtc && !warnings.contains(error) => {
                    warnings.push(error.clone());
                }
                _ => {}
            }
            let blas = Arc::new(Blas::new(&config, version::newest_major_for(hardware, driver))?);
            let (gpu, opening) = Default::default();
            devices.push(Device { info, compiler, blas, gpu, opening });
        }
        Ok((Self { config, driver, devices, shared }, warnings))
    }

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
        let gpu = Gpu::open(&device.info, &self.shared, &device.blas, all_unified)?;
        Ok(device.gpu.get_or_init(|| Arc::new(gpu)))
    }

    /// The devices in use.
    pub(crate) fn gpus(&self) -> impl Iterator<Item = &Arc<Gpu>> {
        self.devices.iter().filter_map(Device::if_used)
    }
}
