//! What NVIDIA hardware this process can use. Only [`free_memory`] makes a context.
//!
//! ```
//! use hotbay_cuda_backend::discovery;
//!
//! match discovery::detect_all() {
//!     Ok(devices) => assert_eq!(devices.len() as u32, discovery::device_count()),
//!     Err(error) => println!("no CUDA: {error}; {}", error.help()),
//! }
//! ```

use std::path::Path;

use cust::device::{Device, DeviceAttribute as Attribute};
use cust::sys;
use hotbay_plugin_api::{Capabilities, ComputeCapability, Error, Language, Result};

use crate::driver::{self, Checked, Context};
use crate::toolkit::nvrtc::Nvrtc;
use crate::toolkit::search;

/// The oldest hardware that runs the built-in ops.
pub const MIN_COMPUTE_CAPABILITY: ComputeCapability = ComputeCapability::new(5, 0);

/// What the driver says about one GPU. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its number among the devices that `CUDA_VISIBLE_DEVICES` lets through.
    pub ordinal: u32,
    /// The model.
    pub name: String,
    /// `GPU-` and the UUID that `nvidia-smi -L` shows. A MIG instance has its own.
    pub uuid: String,
    /// Its place on the bus, as `0000:3b:00.0`.
    pub pci_address: String,
    /// Its hardware generation.
    pub compute_capability: ComputeCapability,
    /// Its memory.
    pub total_memory: u64,
    /// It shares the host's memory.
    pub integrated: bool,
    /// Its streaming multiprocessors.
    pub multiprocessors: u32,
    /// Threads in a warp.
    pub warp_size: u32,
    /// The most threads in a block.
    pub max_threads_per_block: u32,
    /// The most threads in each dimension of a block.
    pub max_block: [u32; 3],
    /// The most blocks in each dimension of a grid.
    pub max_grid: [u32; 3],
    /// The most shared memory that a block can have, static and dynamic together.
    pub max_shared_memory_per_block: u32,
    /// The shared memory of a multiprocessor.
    pub shared_memory_per_multiprocessor: u32,
    /// The peak clock of its cores. 0 is unknown.
    pub clock_khz: u32,
    /// The peak clock of its memory. 0 is unknown.
    pub memory_clock_khz: u32,
    /// Its L2 cache.
    pub l2_cache: u32,
    /// It has managed memory that the host may touch while kernels run.
    pub unified_memory: bool,
    /// It runs several kernels at once.
    pub concurrent_kernels: bool,
    /// Its compute mode keeps every process out.
    pub prohibited: bool,
    /// The newest CUDA that the driver runs, as `12.4`.
    pub driver_version: String,
}

impl DeviceInfo {
    /// Why the backend cannot use it, when it wants `minimum` or better.
    pub(crate) fn objection(&self, minimum: ComputeCapability) -> Option<Error> {
        let Self { ordinal, name, compute_capability: own, .. } = self;
        let minimum = minimum.max(MIN_COMPUTE_CAPABILITY);
        if *own < minimum {
            let message = format!(
                "cuda:{ordinal} ({name}) has compute capability {own}, below the minimum {minimum}"
            );
            let help = match *own < MIN_COMPUTE_CAPABILITY {
                true => "use a newer GPU",
                false => "lower `min_compute_capability`, or use a newer GPU",
            };
            return Some(
                Error::unavailable(message).with_code("missing-capability").with_help(help),
            );
        }
        self.prohibited.then(|| {
            Error::unavailable(format!("cuda:{ordinal} ({name}) is in the prohibited compute mode"))
                .with_help("change the mode with `nvidia-smi --compute-mode`")
        })
    }

    pub(crate) fn capabilities(&self, jit: bool) -> Capabilities {
        let mut can = Capabilities::cuda();
        can.max_memory = self.total_memory;
        can.unified_memory = self.unified_memory;
        can.tensor_ops = self.compute_capability.major >= 7;
        can.jit = jit;
        can.languages.retain(|language| jit || [Language::PTX, Language::CUBIN].contains(language));
        can
    }
}

/// Uses the driver at `path` instead of the system's, and starts it. Call it first: a process
/// keeps the first driver that it opens.
pub fn use_driver(path: &Path) -> Result<()> {
    driver::start(Some(path)).map(drop)
}

/// Whether the backend can use some GPU. [`detect_all`] says why not.
pub fn is_available() -> bool {
    (0..device_count()).any(is_device_available)
}

/// How many GPUs the driver shows; 0 on any failure.
pub fn device_count() -> u32 {
    count().unwrap_or(0)
}

/// Whether this GPU exists, is new enough and admits processes.
pub fn is_device_available(ordinal: u32) -> bool {
    detect(ordinal).is_ok_and(|device| device.objection(MIN_COMPUTE_CAPABILITY).is_none())
}

/// Describes every GPU, of which there is at least one.
pub fn detect_all() -> Result<Vec<DeviceInfo>> {
    (0..count()?).map(detect).collect()
}

/// Describes one GPU.
pub fn detect(ordinal: u32) -> Result<DeviceInfo> {
    let device = find(ordinal)?;
    let get = |attribute| device.get_attribute(attribute).checked().map(|value| value as u32);
    // NVIDIA has deprecated these, so a later driver may not answer.
    let optional = |attribute| get(attribute).unwrap_or(0);
    Ok(DeviceInfo {
        ordinal,
        name: device.name().checked()?,
        uuid: uuid(device)?,
        pci_address: format!(
            "{:04x}:{:02x}:{:02x}.0",
            get(Attribute::PciDomainId)?,
            get(Attribute::PciBusId)?,
            get(Attribute::PciDeviceId)?
        ),
        compute_capability: ComputeCapability::new(
            get(Attribute::ComputeCapabilityMajor)?,
            get(Attribute::ComputeCapabilityMinor)?,
        ),
        total_memory: device.total_memory().checked()? as u64,
        integrated: get(Attribute::Integrated)? != 0,
        multiprocessors: get(Attribute::MultiprocessorCount)?,
        warp_size: get(Attribute::WarpSize)?,
        max_threads_per_block: get(Attribute::MaxThreadsPerBlock)?,
        max_block: [
            get(Attribute::MaxBlockDimX)?,
            get(Attribute::MaxBlockDimY)?,
            get(Attribute::MaxBlockDimZ)?,
        ],
        max_grid: [
            get(Attribute::MaxGridDimX)?,
            get(Attribute::MaxGridDimY)?,
            get(Attribute::MaxGridDimZ)?,
        ],
        max_shared_memory_per_block: (get(Attribute::MaxSharedMemoryPerBlock)?)
            .max(shared_memory_on_request(device)?),
        shared_memory_per_multiprocessor: get(Attribute::MaxSharedMemoryPerMultiprocessor)?,
        clock_khz: optional(Attribute::ClockRate),
        memory_clock_khz: optional(Attribute::MemoryClockRate),
        l2_cache: get(Attribute::L2CacheSize)?,
        // Without the second, a host view would crash whenever any kernel ran.
        unified_memory: get(Attribute::ManagedMemory)? != 0
            && get(Attribute::ConcurrentManagedAccess)? != 0,
        concurrent_kernels: get(Attribute::ConcurrentKernels)? != 0,
        prohibited: optional(Attribute::ComputeMode)
            == sys::CUcomputemode::CU_COMPUTEMODE_PROHIBITED as u32,
        driver_version: driver::start(None)?.to_string(),
    })
}

/// What the backend can do on this GPU with its default settings.
pub fn capabilities(ordinal: u32) -> Result<Capabilities> {
    let (device, driver) = (detect(ordinal)?, driver::start(None)?);
    let files = search::candidates("nvrtc", driver.major, None);
    let nvrtc = Nvrtc::first_that_serves(&files, device.compute_capability, driver);
    Ok(device.capabilities(nvrtc.is_ok()))
}

/// The bytes of this GPU's memory that are free. It holds a context during the call, and making
/// one is slow.
pub fn free_memory(ordinal: u32) -> Result<u64> {
    Context::briefly(find(ordinal)?, Context::free_memory)
}

pub(crate) fn count() -> Result<u32> {
    driver::start(None)?;
    match Device::num_devices().checked()? {
        0 => Err(driver::no_device("the driver shows no GPU".to_owned())),
        count => Ok(count),
    }
}

pub(crate) fn find(ordinal: u32) -> Result<Device> {
    let count = count()?;
    if ordinal >= count {
        return Err(driver::no_device(format!("there is no GPU {ordinal} among {count}")));
    }
    Ok(Device::get_device(ordinal).checked()?)
}

fn uuid(device: Device) -> Result<String> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, device.as_raw()) }.checked()?;
    let mut text = "GPU".to_owned();
    for (index, byte) in uuid.bytes.iter().enumerate() {
        let dash = if matches!(index, 0 | 4 | 6 | 8 | 10) { "-" } else { "" };
        text += &format!("{dash}{byte:02x}");
    }
    Ok(text)
}

fn shared_memory_on_request(device: Device) -> Result<u32> {
    let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
    let mut bytes = 0;
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuDeviceGetAttribute(&mut bytes, attribute, device.as_raw()) }.checked()?;
    Ok(bytes as u32)
}
