//! What the platforms say about their devices. Nothing here makes a context.
//!
//! Answers are read as bytes, since opencl3's typed queries panic on one of an unexpected size.

use bytemuck::Pod;
use hotbay_plugin_api::{Capabilities, DataType, DeviceFacts, DeviceKind, Error, Result};
use opencl3::device as cl;
use opencl3::error_codes::CL_PLATFORM_NOT_FOUND_KHR;
use opencl3::platform::platform;
use serde_json::json;

use crate::driver::{self, Doing, Raw};

/// `cl_nv_device_attribute_query` has it, though Khronos's headers do not.
const CL_DEVICE_PCI_DOMAIN_ID_NV: u32 = 0x400A;

/// One device. Sizes are in bytes.
pub(crate) struct Info {
    pub(crate) id: Raw,
    pub(crate) platform: Raw,
    pub(crate) facts: DeviceFacts,
    pub(crate) largest_buffer: u64,
    /// What the start of a sub-buffer must be a multiple of.
    pub(crate) alignment: usize,
    pub(crate) local_memory: u64,
    pub(crate) max_group: usize,
    pub(crate) max_group_sides: [usize; 3],
    /// It can divide and take roots of f32 as IEEE 754 says, which OpenCL does not do unasked.
    pub(crate) rounds_correctly: bool,
}

/// Every device of every platform, by ordinal, or why the backend cannot use it.
pub(crate) fn all() -> Result<Vec<Result<Info>>> {
    driver::open()?;
    let platforms = match platform::get_platform_ids() {
        Err(CL_PLATFORM_NOT_FOUND_KHR) => Vec::new(),
        answer => answer.doing("listing the OpenCL platforms")?,
    };
    if platforms.is_empty() {
        return Err(Error::unavailable("the OpenCL loader finds no platform")
            .with_code("no-driver")
            .with_help(driver::INSTALL_A_DRIVER));
    }
    let (mut found, mut names) = (Vec::new(), Vec::new());
    for own in platforms {
        let name =
            text(&platform::get_platform_data(own, platform::CL_PLATFORM_NAME).unwrap_or_default());
        // One broken platform must not hide the others.
        let ids = cl::get_device_ids(own, cl::CL_DEVICE_TYPE_ALL).unwrap_or_else(|status| {
            tracing::warn!(
                "{}",
                driver::failure(&format!("listing the devices of {name}"), status)
            );
            Vec::new()
        });
        for id in ids {
            found.push(describe(found.len() as u32, Raw(id), Raw(own), &name));
        }
        names.push(name);
    }
    if found.is_empty() {
        return Err(no_device(
            format!("no OpenCL platform shows a device; there is {}", names.join(", ")),
            "install the driver for this GPU, and let this user open it: on Linux, join the \
             group `render`",
        ));
    }
    // Like devices with no place on the bus are told apart by their order.
    let mut seen = Vec::new();
    for Info { facts, .. } in found.iter_mut().flatten() {
        let earlier = seen.iter().filter(|&id| *id == facts.stable_id).count();
        seen.push(facts.stable_id.clone());
        facts.stable_id += &format!("/{earlier}");
    }
    Ok(found)
}

pub(crate) fn no_device(message: String, help: &str) -> Error {
    Error::unavailable(message).with_code("no-device").with_help(help)
}

/// A C string that the driver wrote.
pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').trim().to_owned()
}

/// The value that `bytes` start with.
pub(crate) fn value<T: Pod>(bytes: &[u8]) -> Option<T> {
    bytes.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

fn query<T: Pod>(device: Raw, name: u32) -> Option<T> {
    value(&cl::get_device_data(device.0, name).ok()?)
}

impl Info {
    pub(crate) fn is_available(&self) -> bool {
        query::<u32>(self.id, cl::CL_DEVICE_AVAILABLE).is_some_and(|yes| yes != 0)
    }
}

fn describe(ordinal: u32, id: Raw, platform: Raw, platform_name: &str) -> Result<Info> {
    let words = |name| text(&cl::get_device_data(id.0, name).unwrap_or_default());
    let small = |name| query::<u32>(id, name).unwrap_or(0);
    let large = |name| query::<u64>(id, name).unwrap_or(0);
    let (extensions, version) = (words(cl::CL_DEVICE_EXTENSIONS), words(cl::CL_DEVICE_VERSION));
    let has = |extension: &str| extensions.split_whitespace().any(|own| own == extension);
    let mut name = words(cl::CL_DEVICE_NAME);
    if has("cl_amd_device_attribute_query") {
        // The plain name is the instruction set's, such as gfx1100.
        name = format!("{} {name}", words(cl::CL_DEVICE_BOARD_NAME_AMD)).trim().to_owned();
    }

    let is_full = words(cl::CL_DEVICE_PROFILE) == "FULL_PROFILE";
    let is_little_endian = small(cl::CL_DEVICE_ENDIAN_LITTLE) != 0;
    let needs = [
        (release(&version) >= Some((1, 2)), "OpenCL 1.2"),
        (small(cl::CL_DEVICE_COMPILER_AVAILABLE) != 0, "a compiler"),
        (is_full || has("cles_khr_int64"), "64-bit integers"),
        (is_little_endian && cfg!(target_endian = "little"), "little-endian byte order"),
    ];
    if let Some((_, lack)) = needs.iter().find(|(is_met, _)| !is_met) {
        return Err(Error::unavailable(format!("opencl:{ordinal} ({name}) lacks {lack}"))
            .with_code("missing-capability")
            .with_help("install a newer driver, or leave the device out of `devices`"));
    }

    let kind = match large(cl::CL_DEVICE_TYPE) {
        bits if bits & cl::CL_DEVICE_TYPE_CPU != 0 => DeviceKind::Cpu,
        bits if bits & cl::CL_DEVICE_TYPE_GPU != 0 => DeviceKind::Gpu,
        _ => DeviceKind::Other,
    };
    let place = pci_address(id, has);
    let stable_id = format!("{platform_name}/{}", place.as_ref().unwrap_or(&name));
    let mut facts = DeviceFacts::new(ordinal, stable_id, name, kind);
    facts.pci_address = place;
    // Below a backend that was written for the hardware.
    facts.priority = -1;
    facts.total_memory = large(cl::CL_DEVICE_GLOBAL_MEM_SIZE);
    facts.dedicated = kind != DeviceKind::Cpu && small(cl::CL_DEVICE_HOST_UNIFIED_MEMORY) == 0;
    facts.capabilities = Capabilities::opencl();
    facts.capabilities.max_memory = facts.total_memory;
    if !has("cl_khr_fp64") {
        facts.capabilities.data_types.remove(&DataType::F64);
    }
    let largest_buffer = large(cl::CL_DEVICE_MAX_MEM_ALLOC_SIZE);
    let alignment = (small(cl::CL_DEVICE_MEM_BASE_ADDR_ALIGN) as usize / 8).max(1);
    let local_memory = large(cl::CL_DEVICE_LOCAL_MEM_SIZE);
    let max_group = query(id, cl::CL_DEVICE_MAX_WORK_GROUP_SIZE).unwrap_or(1);
    let details = [
        ("platform", json!(platform_name)),
        ("vendor", json!(words(cl::CL_DEVICE_VENDOR))),
        ("opencl_version", json!(version)),
        ("driver_version", json!(words(cl::CL_DRIVER_VERSION))),
        ("compute_units", json!(small(cl::CL_DEVICE_MAX_COMPUTE_UNITS))),
        ("largest_buffer", json!(largest_buffer)),
        ("buffer_alignment", json!(alignment)),
        ("local_memory", json!(local_memory)),
        ("max_work_group_size", json!(max_group)),
    ];
    facts.details = details.map(|(key, value)| (key.to_owned(), value)).into();
    let rounding = large(cl::CL_DEVICE_SINGLE_FP_CONFIG);
    Ok(Info {
        id,
        platform,
        facts,
        largest_buffer,
        alignment,
        local_memory,
        max_group,
        max_group_sides: query(id, cl::CL_DEVICE_MAX_WORK_ITEM_SIZES).unwrap_or([1; 3]),
        rounds_correctly: rounding & cl::CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0,
    })
}

/// The numbers in "OpenCL 1.2 and the vendor's words".
fn release(version: &str) -> Option<(u32, u32)> {
    let (major, minor) = version.split_whitespace().nth(1)?.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// By this the host knows a GPU that another backend offers too.
fn pci_address(id: Raw, has: impl Fn(&str) -> bool) -> Option<String> {
    let [domain, bus, device, function]: [u32; 4] = if has("cl_khr_pci_bus_info") {
        query(id, cl::CL_DEVICE_PCI_BUS_INFO_KHR)?
    } else if has("cl_nv_device_attribute_query") {
        let slot: u32 = query(id, cl::CL_DEVICE_PCI_SLOT_ID_NV)?;
        let domain = query(id, CL_DEVICE_PCI_DOMAIN_ID_NV).unwrap_or(0);
        [domain, query(id, cl::CL_DEVICE_PCI_BUS_ID_NV)?, slot >> 3, slot & 7]
    } else if has("cl_amd_device_attribute_query") {
        let [.., bus, device, function]: [u8; 24] = query(id, cl::CL_DEVICE_TOPOLOGY_AMD)?;
        [0, bus, device, function].map(u32::from)
    } else {
        return None;
    };
    Some(format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
}
