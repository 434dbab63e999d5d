//! Runs an instance in a *worker*: a child process that may crash or hang without ending the host.
//!
//! The host keeps everything that must outlive a worker: the buffers' memory, the kernels' sources
//! and the config. A *life* is one worker process, from its start to its death. The [`Proxy`] stands
//! in for the instance, and starts one life after another. It keeps the ABI's rules towards its
//! callers, to whom a death looks like a failure of queued work.
//!
//! `docs/architecture.md` has the protocol.

// What both sides share.
mod pages;
mod wire;

// The worker's side.
mod worker;

// The host's side. Each uses only those above it.
mod extents;
mod heap;
mod launch;
mod plugin_file;
mod track;

mod death;
mod huge_pages;

mod life;

mod ledger;
mod run;
mod watchdog;

mod proxy;

#[cfg(feature = "fuzzing")]
mod fuzzing;

#[cfg(feature = "fuzzing")]
pub use fuzzing::fuzz_worker_protocol;
pub(super) use heap::Block;
pub(super) use ledger::Loan;
pub(super) use proxy::Proxy;
pub(crate) use worker::serve_if_worker;
