//! The backend's settings.

use std::fmt;
use std::path::PathBuf;

use hotbay_plugin_api::ComputeCapability;
use serde::{Deserialize, Deserializer};

/// The backend's settings, as its manifest's schema describes them.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Config {
    pub(crate) devices: Option<Vec<DeviceName>>,
    pub(crate) prefer: Preference,
    #[serde(deserialize_with = "compute_capability")]
    pub(crate) min_compute_capability: ComputeCapability,
    pub(crate) unified_memory: UnifiedMemory,
    pub(crate) memory_limit_bytes: u64,
    pub(crate) pool_bytes: Option<u64>,
    pub(crate) stream_priority: u8,
    pub(crate) synchronous: bool,
    pub(crate) log_launches: bool,
    pub(crate) driver_library: Option<PathBuf>,
    pub(crate) python_environment: Option<PathBuf>,
    pub(crate) use_nvrtc: bool,
    pub(crate) nvrtc_library: Option<PathBuf>,
    pub(crate) nvrtc_options: Vec<String>,
    pub(crate) use_cublas: bool,
    pub(crate) cublas_library: Option<PathBuf>,
    pub(crate) allow_tf32: bool,
    pub(crate) cache_dir: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged)]
pub(crate) enum DeviceName {
    Ordinal(u32),
    Uuid(String),
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ordinal(ordinal) => ordinal.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Preference {
    First,
    HighestComputeCapability,
    MostMemory,
    FastestClock,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum UnifiedMemory {
    Never,
    OnRequest,
    Always,
}

fn compute_capability<'de, D: Deserializer<'de>>(input: D) -> Result<ComputeCapability, D::Error> {
    let text = String::deserialize(input)?;
    let parse = |(major, minor): (&str, &str)| {
        Some(ComputeCapability::new(major.parse().ok()?, minor.parse().ok()?))
    };
    (text.split_once('.').and_then(parse))
        .ok_or_else(|| serde::de::Error::custom("a compute capability looks like \"7.5\""))
}
