//! From a plugin's file to a live instance, and every call on that instance.
//!
//! This is the only module of the library that calls the ABI. The modules above it use the typed
//! handles and the [`Command`] that are defined here.

mod calls;
mod command;
mod crashes;
mod handles;
mod handover;
mod image;
mod instance;
mod raw;
mod services;
mod sinks;
mod staging;
mod submit;
mod tables;

pub(crate) use calls::ListedDevice;
pub(crate) use command::{
    Access, Argument, Command, LaunchSize, Matrix, Op, OpKind, Product, Repeat, Touch, Types,
};
pub(crate) use crashes::{CrashWatch, ProgramCode};
pub(crate) use handles::{
    BufferHandle, DeviceHandle, EventHandle, Handle, KernelHandle, Place, StreamHandle,
};
pub(crate) use handover::Description;
pub(crate) use image::Image;
pub(crate) use instance::{CallGuard, Ending, Instance};
pub use raw::RawPlugin;
pub(crate) use staging::{Staged, Staging};
