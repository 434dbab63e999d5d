//! The typed handles that programs hold.
//!
//! Each call here checks types and lengths, and hands the [`bay`](crate::bay) untyped bytes: most
//! as one `Command`. Nothing here calls a plugin or takes a lock.

// Each uses only those above it.
mod accelerator;
mod context;

mod buffer;
mod event;

mod argument;
mod stream;
mod view;

mod kernel;
mod lease;
mod matmul;
mod ops;
mod transfer;

mod known_answers;

pub use accelerator::Accelerator;
pub use argument::Arg;
pub use buffer::{Buffer, Slice, SliceMut};
pub use context::Context;
pub use event::StreamEvent;
pub use kernel::{Extent, Grid, Kernel};
pub(crate) use known_answers::{check_known_answers, rehearse_swap, spot_check};
pub use lease::Lease;
pub use matmul::Matmul;
pub use stream::Stream;
pub use view::{View, ViewMut};
