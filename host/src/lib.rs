//! One program uses whatever accelerator a machine has, and its operator replaces a compute
//! backend while it runs.
//!
//! ```
//! use hotbay::{Host, Matmul};
//!
//! fn main() -> hotbay::Result<()> {
//!     hotbay::probe_hook(); // lets the host try new files in a child process
//!     let host = Host::builder().plugin_dir("plugins").watch(true).start()?;
//!     let device = host.accelerators().best()?; // a GPU if one works, else the CPU
//!     let stream = device.create_context()?.create_stream()?;
//!
//!     let weights = stream.upload(&[1.0_f32, 2.0, 3.0, 4.0])?;
//!     let input = stream.upload(&[10.0_f32, 1.0])?;
//!     let mut output = stream.alloc::<f32>(2)?;
//!     stream.matmul(Matmul::new(1, 2, 2), &input, &weights, &mut output)?;
//!     assert_eq!(stream.download(&output)?, [13.0, 24.0]);
//!     Ok(())
//! }
//! ```
//!
//! When a new build of the backend lands in the folder, this program does nothing: `stream` and
//! `weights` stay valid, and its next call runs the new code.
//!
//! Start at [`Host`], [`Accelerators`] and [`Stream`]. To write a backend, see [`plugin_api`].

// A module uses only those above it.
mod policy;
mod state;

mod error;

mod child;
mod file;
mod float_mode;
mod modules;
mod probe;
mod process;
mod sync;

mod time_limit;

mod task;

mod observe;

mod config;

mod definition;

mod catalog;

mod quarantine;

mod backend;

mod bay;

mod compute;

mod selection;
mod trial;

mod supervisor;

mod host;

#[cfg(test)]
mod schemas;

#[doc(hidden)]
pub use backend::RawPlugin;
#[cfg(all(unix, feature = "fuzzing"))]
#[doc(hidden)]
pub use backend::fuzz_worker_protocol;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use catalog::fuzz_windows_library;
pub use catalog::inspect;
pub use compute::{
    Accelerator, Arg, Buffer, Context, Extent, Frozen, Grid, Kernel, Lease, MappedFile, Matmul,
    NamedOp, Slice, SliceMut, Stream, StreamEvent, View, ViewMut, WatchedOp,
};
#[doc(hidden)]
pub use compute::{OpCheck, binding};
pub use definition::OperandShape;
pub use error::{Code, Error, Result};
pub use host::{Accelerators, Builder, Host, Installed, OpListing, OpProvider};
pub use hotbay_plugin_api as plugin_api;
pub use hotbay_plugin_api::{
    BackendKind, Capabilities, ComputeCapability, DataType, DeviceFacts, DeviceKind, Element,
    ErrorKind, Form, Health, HealthReport, KernelSource, Language, MemoryKind, OpMemory, OpName,
    Param, Reduction, Role, bf16, f16, semver, serde_json,
};
pub use observe::{
    Build, DeviceStatus, Event, EventKind, FileStatus, Metrics, OpStatus, PluginStatus, Source,
    Status, Subscription, Swap,
};
pub use policy::Policy;
#[doc(hidden)]
pub use quarantine::{Listing, Quarantine, Record};
pub use selection::{Criteria, Verdict};
pub use state::{IllegalTransition, State, Step};
pub use task::Task;
pub use trial::probe_hook;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// The manual's snippets run as tests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/embedding.md")]
#[doc = include_str!("../../docs/named-ops.md")]
struct Manual;
