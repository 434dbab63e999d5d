//! From a plugin's file to a live instance, and every call on that instance.
//!
//! This is the only module of the library that calls the ABI. The modules above it use the typed
//! handles and the [`Command`] that are defined here.

mod command;
mod crashes;
mod foreign;
mod frame;
mod handles;
mod image;
mod instance;
#[cfg(unix)]
mod isolation;
mod libraries;
mod local;
mod raw;
mod reports;
mod services;
mod sinks;
mod staging;
mod tables;
mod worker_terms;

pub(crate) use command::{
    Access, Argument, Command, LaunchSize, Matrix, Op, OpKind, Product, Repeat, Touch, Types,
};
pub(crate) use crashes::{CrashWatch, ProgramCode, UncheckedCall};
pub(crate) use foreign::{FileMapping, ForeignMemory, Owner};
pub(crate) use frame::{Frame, PlanTerms, Space};
pub(crate) use handles::{
    BufferHandle, DeviceHandle, EventHandle, Handle, KernelHandle, Place, PlanHandle, StreamHandle,
};
pub(crate) use image::Image;
pub(crate) use instance::{CallGuard, Description, Instance};
#[cfg(all(unix, feature = "fuzzing"))]
pub use isolation::fuzz_worker_protocol;
#[cfg(unix)]
pub(crate) use isolation::serve_if_worker;
pub(crate) use libraries::{Conflict, conflicts, may_conflict};
pub(crate) use local::Ending;
pub use raw::RawPlugin;
pub(crate) use reports::ListedDevice;
pub(crate) use staging::{Staged, Staging};
pub(crate) use worker_terms::{Limits, Notice, WorkerTerms};
