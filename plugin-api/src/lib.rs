//! Write a compute backend, or a named op, for hotbay.
//!
//! A backend is a type that implements [`Backend`], [`Devices`], [`Streams`] and [`Memory`], and
//! any of [`Ops`], [`Kernels`], [`Handover`], [`Import`] and [`Native`]. [`export!`] turns it into a
//! plugin when the crate is built as a `cdylib`. The boundary needs no `unsafe`: the SDK fills the C
//! tables of [`abi`], checks pointers, catches panics and forwards `tracing` records to the host.
//!
//! An op plugin is a manifest that defines the op, and one function: see [`export_op!`]. For several
//! ops, settings or a workspace, implement [`OpPlugin`]. A backend may have [`NamedOps`] too.
//!
//! The host validates every call before a backend sees it: ranges lie inside their buffers,
//! types match, and all handles of a call belong to one device. It also frees nothing that
//! queued work uses, and orders the uses of one buffer from several streams.

pub mod abi;
pub mod driver;
#[doc(hidden)]
pub mod places;
pub mod portable;
#[cfg(feature = "sources")]
#[doc(hidden)]
pub mod sources;

mod cache;
mod call;
mod deviceless;
mod error;
mod export;
mod glue;
mod host_memory;
mod image;
mod loan;
mod model;
mod traits;

pub use cache::Cache;
pub use call::{Call, Operand, Tensor, TensorMut};
pub use error::{Error, ErrorKind, Result, catch_panic};
pub use glue::{Interfaces, entry_point};
pub use half::{bf16, f16};
pub use host_memory::HostMemory;
pub use model::*;
pub use traits::*;
// Their types are in this API, and `tracing` is how a backend logs.
pub use {bytemuck, semver, serde_json, tracing};

/// What [`export!`] expands to. Not part of the API.
#[doc(hidden)]
pub mod __export {
    pub use crate::deviceless::Deviceless;
    pub use crate::export::{manifest_bytes, query};
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    pub use crate::image::threads::{
        create_thread, key_create, key_delete, key_get, key_set, on_thread_exit,
    };
}
