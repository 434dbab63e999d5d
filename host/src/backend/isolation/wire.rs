//! What passes between a host and a worker: messages on a socket, and queued work in lanes.

pub(super) mod entry;
pub(super) mod frame;
pub(super) mod lane;
pub(super) mod lifeline;
pub(super) mod message;

/// The host and the worker must be built from the same sources, so this names the release. Raise
/// the last number when anything in this module changes between releases.
pub(super) const PROTOCOL: &str = concat!("worker-", env!("CARGO_PKG_VERSION"), "-2");

/// Every release's [`PROTOCOL`] starts with this, and no trial's does.
pub(super) const PROTOCOL_PREFIX: &str = "worker-";
