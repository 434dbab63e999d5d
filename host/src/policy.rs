//! The choice between GPUs and the CPU.

use serde::{Deserialize, Serialize};

/// Which devices a program may be given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Policy {
    /// A GPU if one works, else the CPU.
    #[default]
    PreferGpu,
    /// A GPU, or an error.
    RequireGpu,
    /// The CPU. No other backend is loaded, so no driver is called.
    CpuOnly,
}

impl std::fmt::Display for Policy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::PreferGpu => "prefer-gpu",
            Self::RequireGpu => "require-gpu",
            Self::CpuOnly => "cpu-only",
        })
    }
}
