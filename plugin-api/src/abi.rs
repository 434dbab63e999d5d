//! The C ABI between the host and a plugin: types and constants, no logic.
//!
//! A plugin carries a JSON manifest in a section named `.hotbay` and exports one function,
//! `hotbay_plugin_query`, which hands out tables of functions by name. A published table never
//! changes; the ABI grows by new names. `hotbay.lifecycle/1` and `hotbay.device/1` are required.
//!
//! The manifest needs `abi`, `id` and `version`; `schemas/manifest.json` has its other keys. In
//! every JSON document, a reader ignores the keys that it does not know.
//!
//! Rules for every table:
//!
//! - No entry is null. One that a backend cannot serve returns [`STATUS_UNSUPPORTED`].
//! - Pointers and [`Bytes`] are borrowed for the call. Whoever allocates frees.
//! - A call that fails reports once to its [`ErrorSink`] and leaves its outputs alone.
//! - Enumerations are integers with named constants. An unknown value or flag is "unsupported".
//! - Nothing unwinds across a call.
//! - The host has validated the arguments: handles are live and belong to one device, and ranges
//!   lie inside their buffers. It keeps buffers and kernels alive until queued work has ended.
//! - Calls come from any thread. Each says which calls may run beside it.

mod base;
mod call;
mod device;
mod fence;
mod handover;
mod import;
mod kernel;
mod layout;
mod lifecycle;
mod native;
mod ops;
mod pool;
mod services;
mod shared;
mod threads;

pub use base::*;
pub use call::*;
pub use device::*;
pub use fence::*;
pub use handover::*;
pub use import::*;
pub use kernel::*;
pub use layout::*;
pub use lifecycle::*;
pub use native::*;
pub use ops::*;
pub use pool::*;
pub use services::*;
pub use shared::*;
pub use threads::*;
