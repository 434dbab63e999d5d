//! `hotbay.fence/1`: events that are never timed, which many drivers make more cheaply.

use abi_stable::StableAbi;

use super::{ErrorSink, Event, Instance, Status, Stream};

/// The name of `FenceTable`. Without it, the host calls `event_record` instead.
pub const FENCE_INTERFACE: &str = "hotbay.fence/1";

/// State: running. Threads: as for every call that takes a stream.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct FenceTable {
    /// Does what `event_record` does, for an event that is never given to `event_elapsed`. The
    /// host follows a busy stream's progress by such events, and makes thousands in a second.
    pub record: unsafe extern "C" fn(
        instance: Instance,
        stream: Stream,
        out: *mut Event,
        error: ErrorSink,
    ) -> Status,
}
