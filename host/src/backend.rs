//! From a candidate to a live instance: stage, probe, load. The only place that calls the ABI.

mod calls;
mod image;
mod instance;
mod probe;
mod raw;
mod services;
mod sinks;
mod staging;
mod tables;

pub(crate) use calls::{Descriptor, ListedDevice};
pub(crate) use image::Image;
pub(crate) use instance::Instance;
pub(crate) use probe::{Probe, ProbeCommand, ProbeRequest, Trial};
pub use raw::RawPlugin;
pub(crate) use staging::{Staged, Staging};
