//! The hardware, drivers, libraries and variables that decide what backends can do. Nothing is
//! loaded to find them.

#[cfg_attr(unix, path = "machine/unix.rs")]
#[cfg_attr(windows, path = "machine/windows.rs")]
mod system;

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

const VARIABLES: [&str; 11] = [
    "HOTBAY_PLUGINS",
    "HOTBAY_CONFIG",
    "HOTBAY_CACHE_DIR",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "CUDA_HOME",
    "CUDA_PATH",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "OPENCL_DYLIB_PATH",
    "OCL_ICD_VENDORS",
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
        let libraries = system::visible_libraries();
        let library = |name: &str| {
            let is_it = |path: &&PathBuf| {
                path.file_name().is_some_and(|file| file.to_string_lossy().starts_with(name))
            };
            libraries.iter().find(is_it).map(|path| path.display().to_string())
        };
        let mut found =
            BTreeMap::from(system::LIBRARIES.map(|(purpose, name)| (purpose, library(name))));
        found.extend(system::kernel_driver());
        let compiler = ["cc", "gcc", "clang"].into_iter().find_map(|name| {
            let name = format!("{name}{}", env::consts::EXE_SUFFIX);
            folders("PATH").into_iter().map(|dir| dir.join(&name)).find(|file| file.is_file())
        });
        found
            .insert("C compiler, for CPU kernels", compiler.map(|file| file.display().to_string()));
        let value =
            |name| (name, env::var_os(name).map(|value| value.to_string_lossy().into_owned()));
        let environment = VARIABLES.into_iter().chain(system::VARIABLES).map(value).collect();
        Self { gpus: system::gpus(), found, environment }
    }
}

fn folders(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).map(|list| env::split_paths(&list).collect()).unwrap_or_default()
}

/// The maker of GPUs with this PCI id. A server's own display chip is no use for computing.
fn gpu_vendor(hex: &str) -> Option<&'static str> {
    match u16::from_str_radix(hex, 16).ok()? {
        0x10de => Some("NVIDIA"),
        0x1002 => Some("AMD"),
        0x8086 => Some("Intel"),
        _ => None,
    }
}
