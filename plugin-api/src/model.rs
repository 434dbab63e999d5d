//! The data that backends and programs both speak of.

mod capabilities;
mod data_type;
mod device;
mod kernel;
mod manifest;
mod names;
mod report;

pub use capabilities::{Capabilities, ComputeCapability};
pub use data_type::{DataType, Element, Scalar};
pub use device::{DeviceFacts, DeviceKind, MemoryKind};
pub use kernel::{KernelSource, Param, Reduction, Role};
pub use manifest::{Manifest, OpMemory, SwapMode};
pub use names::{BackendKind, Form, Language, OpName};
pub use report::{Finding, Health, HealthReport, Severity};
