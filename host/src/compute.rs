//! The typed handles that programs hold.
//!
//! Each call here checks types and lengths, and hands the [`bay`](crate::bay) untyped bytes: most
//! as one `Command`. A named op's call is offered to one plan after another.

// Each uses only those above it.
mod accelerator;
mod context;

mod buffer;
mod event;

mod argument;
mod stream;
mod view;

mod frozen;
mod shaped;

mod import;
mod kernel;
mod lease;
mod matmul;
mod named;
mod ops;
mod transfer;

#[doc(hidden)]
pub mod binding;
mod private;

mod cases;
mod known_answers;
mod op_checks;

pub use accelerator::Accelerator;
pub use argument::Arg;
pub use buffer::{Buffer, Slice, SliceMut};
pub(crate) use cases::{Omitted, Runner, claimed_cases, unsupported_in_use};
pub use context::Context;
pub use event::StreamEvent;
pub use frozen::Frozen;
pub use import::MappedFile;
pub use kernel::{Extent, Grid, Kernel};
pub use lease::Lease;
pub use matmul::Matmul;
pub use named::{NamedOp, WatchedOp};
pub use op_checks::OpCheck;
pub(crate) use op_checks::{Comparison, Exam, Party, Turn};
pub(crate) use private::{Examinee, Guest};
pub use stream::Stream;
pub use view::{View, ViewMut};
