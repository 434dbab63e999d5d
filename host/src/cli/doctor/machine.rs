//! The hardware, drivers, libraries and variables that decide what backends can do. Nothing is
//! loaded to find them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

const VARIABLES: [&str; 9] = [
    "HOTBAY_PLUGINS",
    "HOTBAY_CONFIG",
    "HOTBAY_CACHE_DIR",
    "LD_LIBRARY_PATH",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "CUDA_HOME",
    "CUDA_PATH",
    "TMPDIR",
];

/// What each library is for, and how its file's name starts.
const LIBRARIES: [(&str, &str); 4] = [
    ("CUDA driver library", "libcuda.so.1"),
    ("NVRTC, for CUDA kernels", "libnvrtc.so"),
    ("cuBLAS, for fast matmul", "libcublas.so"),
    ("libmvec, for CPU kernels", "libmvec.so.1"),
];

#[derive(serde::Serialize)]
pub struct Machine {
    /// Each as its vendor and its address.
    pub gpus: Vec<String>,
    pub found: BTreeMap<&'static str, Option<String>>,
    pub environment: BTreeMap<&'static str, Option<String>>,
}

impl Machine {
    pub fn look() -> Self {
        let libraries = visible_libraries();
        let library = |name: &str| {
            let is_it = |path: &&PathBuf| {
                path.file_name().is_some_and(|file| file.to_string_lossy().starts_with(name))
            };
            libraries.iter().find(is_it).map(|path| path.display().to_string())
        };
        let mut found = BTreeMap::from(LIBRARIES.map(|(purpose, name)| (purpose, library(name))));
        let module = fs::read_to_string("/proc/driver/nvidia/version").ok();
        found.insert(
            "NVIDIA kernel module",
            module.and_then(|text| Some(text.lines().next()?.to_owned())),
        );
        let node = ["/dev/nvidiactl", "/dev/dxg"].into_iter().find(|node| Path::new(node).exists());
        found.insert("NVIDIA device node", node.map(str::to_owned));
        let compiler =
            folders("PATH").into_iter().map(|dir| dir.join("cc")).find(|file| file.is_file());
        found
            .insert("C compiler, for CPU kernels", compiler.map(|file| file.display().to_string()));
        let value =
            |name| (name, env::var_os(name).map(|value| value.to_string_lossy().into_owned()));
        Self { gpus: gpus(), found, environment: VARIABLES.map(value).into() }
    }
}

fn folders(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).map(|list| env::split_paths(&list).collect()).unwrap_or_default()
}

/// In the order in which the loader looks: `LD_LIBRARY_PATH`, then its cache.
fn visible_libraries() -> Vec<PathBuf> {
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

fn gpus() -> Vec<String> {
    let devices = fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten();
    let gpus = devices.filter_map(|device| {
        let read = |name| fs::read_to_string(device.path().join(name)).ok();
        read("class").filter(|class| class.starts_with("0x03"))?;
        // A server's own display chip is of this class too, and is no use for computing.
        let vendor = match read("vendor")?.trim() {
            "0x10de" => "NVIDIA",
            "0x1002" => "AMD",
            "0x8086" => "Intel",
            _ => return None,
        };
        Some(format!("{vendor} at {}", device.file_name().to_string_lossy()))
    });
    gpus.collect()
}
