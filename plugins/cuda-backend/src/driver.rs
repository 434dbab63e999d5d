//! Owning wrappers of the driver's objects. They know nothing of the backend's settings or traits.

mod binary;
mod block;
mod context;
mod event;
mod forwarders;
mod library;
mod module;
mod queue;
mod shareable;
mod start;
mod status;
#[cfg(windows)]
mod unreached;

pub(crate) use binary::is_whole;
pub(crate) use block::{Block, Origin, RawBlock, deallocator};
pub(crate) use context::Context;
pub use event::Event;
pub(crate) use event::Fences;
pub(crate) use module::{Function, Module, Shape};
pub(crate) use queue::Queue;
pub(crate) use shareable::{Shareable, has_attribute};
pub(crate) use start::start;
pub(crate) use status::{Checked, no_device};
