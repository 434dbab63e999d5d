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

mod frozen;
mod kernel;
mod lease;
mod matmul;
mod ops;
mod transfer;

mod private;

mod cases;
mod known_answers;

pub use accelerator::Accelerator;
pub use argument::Arg;
pub use buffer::{Buffer, Slice, SliceMut};
pub(crate) use cases::{Omitted, Runner, claimed_cases, unsupported_in_use};
pub use context::Context;
pub use event::StreamEvent;
pub use frozen::Frozen;
pub use kernel::{Extent, Grid, Kernel};
pub use lease::Lease;
pub use matmul::Matmul;
pub(crate) use private::Examinee;
pub use stream::Stream;
pub use view::{View, ViewMut};
