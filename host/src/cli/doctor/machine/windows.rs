//! Where Windows shows its GPUs and libraries.

use std::fs;
use std::path::PathBuf;

use windows_sys::Win32::Devices::DeviceAndDriverInstallation::{
    CM_GETIDLIST_FILTER_CLASS, CM_GETIDLIST_FILTER_PRESENT, CM_Get_Device_ID_ListW,
};
use windows_sys::w;

use super::{folders, gpu_vendor};

pub(super) const VARIABLES: [&str; 2] = ["TEMP", "TMP"];

/// What each library is for, and how its file's name starts.
pub(super) const LIBRARIES: [(&str, &str); 4] = [
    ("CUDA driver library", "nvcuda.dll"),
    ("NVRTC, for CUDA kernels", "nvrtc64_"),
    ("cuBLAS, for fast matmul", "cublas64_"),
    ("OpenCL loader", "OpenCL.dll"),
];

/// It comes and goes with the driver's library.
pub(super) fn kernel_driver() -> Vec<(&'static str, Option<String>)> {
    Vec::new()
}

/// In the order in which the CUDA backend looks: the system's folder, the toolkit, then PATH.
pub(super) fn visible_libraries() -> Vec<PathBuf> {
    let system = folders("SystemRoot").into_iter().map(|root| root.join("System32"));
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().flat_map(folders);
    let toolkits = toolkits.flat_map(|root| [root.join("bin"), root.join("bin").join("x64")]);
    let files =
        system.chain(toolkits).chain(folders("PATH")).filter_map(|dir| fs::read_dir(dir).ok());
    files.flatten().flatten().map(|entry| entry.path()).collect()
}

pub(super) fn gpus() -> Vec<String> {
    let display_adapters = w!("{4d36e968-e325-11ce-bfc1-08002be10318}");
    let flags = CM_GETIDLIST_FILTER_CLASS | CM_GETIDLIST_FILTER_PRESENT;
    let mut ids = vec![0_u16; 1 << 15];
    // SAFETY: the class ends in NUL, and the buffer has that length. A failure leaves it empty.
    unsafe { CM_Get_Device_ID_ListW(display_adapters, ids.as_mut_ptr(), ids.len() as u32, flags) };
    let ids = ids.split(|&unit| unit == 0).map(String::from_utf16_lossy);
    let gpus = ids.filter_map(|id| {
        let vendor = gpu_vendor(id.strip_prefix("PCI\\VEN_")?.get(..4)?)?;
        Some(format!("{vendor} at {id}"))
    });
    gpus.collect()
}
