//! Where Linux shows its GPUs, drivers and libraries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::{folders, gpu_vendor};

pub(super) const VARIABLES: [&str; 2] = ["LD_LIBRARY_PATH", "TMPDIR"];

/// What each library is for, and how its file's name starts.
pub(super) const LIBRARIES: [(&str, &str); 5] = [
    ("CUDA driver library", "libcuda.so.1"),
    ("NVRTC, for CUDA kernels", "libnvrtc.so"),
    ("cuBLAS, for fast matmul", "libcublas.so"),
    ("OpenCL loader", "libOpenCL.so.1"),
    ("libmvec, for CPU kernels", "libmvec.so.1"),
];

pub(super) fn kernel_driver() -> Vec<(&'static str, Option<String>)> {
    let module = fs::read_to_string("/proc/driver/nvidia/version").ok();
    let node = ["/dev/nvidiactl", "/dev/dxg"].into_iter().find(|node| Path::new(node).exists());
    vec![
        ("NVIDIA kernel module", module.and_then(|text| Some(text.lines().next()?.to_owned()))),
        ("NVIDIA device node", node.map(str::to_owned)),
    ]
}

/// In the order in which the loader looks: `LD_LIBRARY_PATH`, then its cache.
pub(super) fn visible_libraries() -> Vec<PathBuf> {
    let files = folders("LD_LIBRARY_PATH").into_iter().filter_map(|dir| fs::read_dir(dir).ok());
    let cache = Command::new("/sbin/ldconfig").arg("-p").stdin(Stdio::null()).output();
    let cache = cache
        .map(|output| String::from_utf8_lossy(&output.stdout).into_owned())
        .unwrap_or_default();
    let cached = cache
        .lines()
        .filter(|line| line.contains("64"))
        .filter_map(|line| Some(line.split_once(" => ")?.1.into()));
    files.flatten().flatten().map(|entry| entry.path()).chain(cached).collect()
}

pub(super) fn gpus() -> Vec<String> {
    let devices = fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten();
    let gpus = devices.filter_map(|device| {
        let read = |name| fs::read_to_string(device.path().join(name)).ok();
        read("class").filter(|class| class.starts_with("0x03"))?;
        let vendor = gpu_vendor(read("vendor")?.trim().strip_prefix("0x")?)?;
        Some(format!("{vendor} at {}", device.file_name().to_string_lossy()))
    });
    gpus.collect()
}
