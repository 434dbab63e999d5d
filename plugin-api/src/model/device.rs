//! What a backend says about one device.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Capabilities, ComputeCapability};
use crate::abi;

/// The sort of hardware. A name that the reader does not know is `other`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceKind {
    /// The host's processor.
    Cpu,
    /// A graphics processor.
    Gpu,
    /// A neural processor.
    Npu,
    /// Anything else.
    #[default]
    #[serde(other)]
    Other,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "cpu",
            Self::Gpu => "gpu",
            Self::Npu => "npu",
            Self::Other => "other",
        })
    }
}

/// Where an allocation lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum MemoryKind {
    /// The device's own memory.
    #[default]
    Device = abi::MEMORY_DEVICE,
    /// Host memory that the device reaches without a staging copy.
    Pinned = abi::MEMORY_PINNED,
    /// Memory with one address for the host and the device.
    Unified = abi::MEMORY_UNIFIED,
}

impl MemoryKind {
    /// The ABI's constant for this kind.
    pub const fn code(self) -> abi::MemoryKind {
        self as abi::MemoryKind
    }

    pub(crate) fn from_code(code: abi::MemoryKind) -> Option<Self> {
        [Self::Device, Self::Pinned, Self::Unified].into_iter().find(|kind| kind.code() == code)
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Device => "device",
            Self::Pinned => "pinned",
            Self::Unified => "unified",
        })
    }
}

/// What a backend says about one device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct DeviceFacts {
    /// The device's number within its backend: the 1 of `cuda:1`.
    pub ordinal: u32,
    /// Names the same hardware in every build of the backend, as a UUID does. A swap matches
    /// devices by it.
    pub stable_id: String,
    /// The model, for people.
    pub name: String,
    /// The sort of hardware.
    pub kind: DeviceKind,
    /// Bytes of memory that the process may use. 0 is unknown.
    #[serde(default)]
    pub total_memory: u64,
    /// It has memory of its own, as a discrete card does.
    #[serde(default)]
    pub dedicated: bool,
    /// Its hardware generation, where the vendor has such a number.
    #[serde(default)]
    pub compute_capability: Option<ComputeCapability>,
    /// Its place on the bus, as `0000:3b:00.0`. Of two backends' devices in one place, the one
    /// with the higher priority is chosen if it will do.
    #[serde(default)]
    pub pci_address: Option<String>,
    /// Among devices of one kind, a higher priority is chosen first. A vendor's own backend
    /// leaves it 0; a generic one goes below.
    #[serde(default)]
    pub priority: i32,
    /// What it can do.
    #[serde(default)]
    pub capabilities: Capabilities,
    /// Further facts, such as clocks and cache sizes.
    #[serde(default)]
    pub details: BTreeMap<String, Value>,
}

impl DeviceFacts {
    /// A device that claims nothing yet. Set the other fields afterwards.
    pub fn new(
        ordinal: u32,
        stable_id: impl Into<String>,
        name: impl Into<String>,
        kind: DeviceKind,
    ) -> Self {
        Self {
            ordinal,
            stable_id: stable_id.into(),
            name: name.into(),
            kind,
            total_memory: 0,
            dedicated: false,
            compute_capability: None,
            pci_address: None,
            priority: 0,
            capabilities: Capabilities::default(),
            details: BTreeMap::new(),
        }
    }

    /// Whether memory of `kind` can be allocated.
    pub fn has_memory(&self, kind: MemoryKind) -> bool {
        match kind {
            MemoryKind::Device => true,
            MemoryKind::Pinned => self.capabilities.pinned_memory,
            MemoryKind::Unified => self.capabilities.unified_memory,
        }
    }
}
