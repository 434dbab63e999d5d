//! The handles that programs hold, their gates, and moving them between generations.
//!
//! A [`Bay`] is where one backend's generations dock. It registers every live buffer, stream,
//! event and kernel, so that a swap can re-point them all while the gates are closed.
//!
//! Lock order: a stream's gate, then the bay's control gate. No thread but the one that swaps
//! holds two streams' gates, and no plugin is called under the control gate but by that thread.

mod accelerator;
mod bay;
mod buffer;
mod context;
mod device;
mod event;
mod gate;
mod kernel;
mod known_answers;
mod lease;
mod matmul;
mod migrate;
mod ops;
mod queue;
mod release;
mod stream;
mod transfer;
mod usage;
mod view;

pub use accelerator::Accelerator;
pub(crate) use bay::{Bay, Serving};
pub use buffer::{Buffer, Slice, SliceMut};
pub use context::Context;
pub(crate) use device::Device;
pub use event::StreamEvent;
pub use kernel::{Arg, Extent, Grid, Kernel};
pub(crate) use known_answers::{check_known_answers, rehearse_swap, spot_check};
pub use lease::Lease;
pub use matmul::Matmul;
pub(crate) use migrate::{Leftovers, Moved, Prepared};
pub use stream::Stream;
pub use view::{View, ViewMut};
