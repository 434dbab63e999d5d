//! What the host tells about itself: events, counts, status and Prometheus text.

mod bus;
mod event;
mod meter;
mod prometheus;
mod status;

pub(crate) use bus::Bus;
pub use bus::Subscription;
pub use event::{Event, EventKind, Source, Swap};
pub(crate) use meter::{Meter, OpMeter, Reading, TIMED_EVERY, Tally};
pub use status::{Build, DeviceStatus, FileStatus, Metrics, OpStatus, PluginStatus, Status};

use std::time::Duration;

fn seconds<S: serde::Serializer>(span: &Duration, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_f64(span.as_secs_f64())
}

/// A path that is not UTF-8 must not make a whole document fail.
fn lossy_path<S: serde::Serializer>(
    path: &Option<std::path::PathBuf>,
    out: S,
) -> Result<S::Ok, S::Error> {
    serde::Serialize::serialize(&path.as_ref().map(|path| path.to_string_lossy()), out)
}
