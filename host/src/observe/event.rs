//! The events that a host emits.

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use hotbay_plugin_api::Health;
use semver::Version;
use serde::Serialize;

use super::Metrics;
use crate::error::Error;
use crate::state::State;

/// Something that happened. As JSON, it is one line of `hotbay run --json`.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Event {
    /// When.
    #[serde(serialize_with = "rfc3339")]
    #[cfg_attr(test, schemars(with = "String", extend("format" = "date-time")))]
    pub time: SystemTime,
    /// What.
    #[serde(flatten)]
    pub kind: EventKind,
    /// The generation that it is about, if any.
    #[serde(flatten)]
    pub source: Option<Source>,
}

fn rfc3339<S: serde::Serializer>(time: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&humantime::format_rfc3339_micros((*time).max(SystemTime::UNIX_EPOCH)))
}

/// One loaded build of a plugin, with one config.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Source {
    /// The plugin's id.
    pub plugin: String,
    /// The build's version.
    pub version: Version,
    /// Counts the loads of this id, from 1. It is 0 for a file that was never loaded.
    pub generation: u64,
}

/// How a new generation took over.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Swap {
    /// The hash of the file that now serves; none for a built-in backend.
    pub sha256: Option<String>,
    /// The longest that the swap held any call back, and at least the time for which it had every
    /// gate closed.
    #[serde(rename = "pause_seconds", serialize_with = "super::seconds")]
    #[cfg_attr(test, schemars(with = "f64"))]
    pub pause: Duration,
    /// Buffers that the new generation took on.
    pub buffers: usize,
    /// Bytes of those that could not be handed over.
    pub bytes_copied: u64,
    /// Those of them that the old generation had used in the program's own memory. A warning tells of it.
    #[serde(skip)]
    pub(crate) bytes_detached: u64,
    /// Streams that had work in flight, which the swap had to wait for.
    pub busy_streams: usize,
}

/// What happened.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(tag = "event", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum EventKind {
    /// A generation changed state.
    #[non_exhaustive]
    State {
        /// The old state.
        from: State,
        /// The new state.
        to: State,
        /// Why.
        reason: String,
    },
    /// A device's health changed.
    #[non_exhaustive]
    Health {
        /// The device's id.
        device: String,
        /// The old health.
        from: Health,
        /// The new health.
        to: Health,
        /// Why.
        reason: String,
    },
    /// A plugin's figures: now and then, and before it stops.
    #[non_exhaustive]
    Metrics {
        /// The figures.
        metrics: Metrics,
    },
    /// A file was refused without running any of its code.
    #[non_exhaustive]
    Rejected {
        /// The file; none for a built-in backend.
        #[serde(serialize_with = "super::lossy_path")]
        #[cfg_attr(test, schemars(with = "Option<String>"))]
        path: Option<PathBuf>,
        /// Why.
        error: Error,
    },
    /// Something failed.
    #[non_exhaustive]
    Error {
        /// What.
        error: Error,
    },
    /// Something deserves a look, and the host goes on.
    #[non_exhaustive]
    Warning {
        /// What.
        error: Error,
    },
    /// A GPU is preferred and none works.
    #[non_exhaustive]
    Fallback {
        /// The device used instead.
        device: String,
        /// Why no GPU works.
        reason: String,
    },
    /// The first scan has settled.
    #[non_exhaustive]
    Ready {
        /// The ids of the devices that can be selected, best first.
        devices: Vec<String>,
    },
    /// A new generation serves.
    Swapped(Swap),
    /// The host has gone back from a quarantined build to an earlier one. It follows a `swapped`.
    #[non_exhaustive]
    RolledBack {
        /// The hash of the file that now serves; none for a built-in backend.
        sha256: Option<String>,
        /// The hash of the quarantined file.
        from_sha256: String,
        /// What that build did wrong.
        error: Error,
    },
    /// A generation took a new config without a swap.
    #[non_exhaustive]
    Reconfigured {},
    /// A new generation was refused. The old one still serves.
    #[non_exhaustive]
    SwapFailed {
        /// The new one's file; none for a built-in backend.
        #[serde(serialize_with = "super::lossy_path")]
        #[cfg_attr(test, schemars(with = "Option<String>"))]
        path: Option<PathBuf>,
        /// Why.
        error: Error,
        /// The longest that the swap held any call back. It is zero if no gate was closed.
        #[serde(rename = "pause_seconds", serialize_with = "super::seconds")]
        #[cfg_attr(test, schemars(with = "f64"))]
        pause: Duration,
    },
    /// An isolated generation's worker has died, or was killed. Unfinished work fails, and other
    /// calls wait for the next worker.
    #[non_exhaustive]
    Crashed {
        /// How it ended, with its last output.
        error: Error,
    },
    /// A new worker serves, after a `crashed`.
    #[non_exhaustive]
    Recovered {
        /// The time since the death was found.
        #[serde(rename = "seconds", serialize_with = "super::seconds")]
        #[cfg_attr(test, schemars(with = "f64"))]
        took: Duration,
        /// Buffers whose contents outlived the worker.
        buffers_kept: usize,
        /// Buffers that must be written again.
        buffers_lost: usize,
    },
    /// A generation's code stays mapped after unloading.
    #[non_exhaustive]
    Retained {
        /// Why.
        reason: String,
    },
    /// This subscriber fell behind, and its oldest events were dropped.
    #[non_exhaustive]
    Missed {
        /// How many.
        count: u64,
    },
}

impl EventKind {
    /// The value of the JSON key `event`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::State { .. } => "state",
            Self::Health { .. } => "health",
            Self::Metrics { .. } => "metrics",
            Self::Rejected { .. } => "rejected",
            Self::Error { .. } => "error",
            Self::Warning { .. } => "warning",
            Self::Fallback { .. } => "fallback",
            Self::Ready { .. } => "ready",
            Self::Swapped(_) => "swapped",
            Self::RolledBack { .. } => "rolled-back",
            Self::Reconfigured {} => "reconfigured",
            Self::SwapFailed { .. } => "swap-failed",
            Self::Crashed { .. } => "crashed",
            Self::Recovered { .. } => "recovered",
            Self::Retained { .. } => "retained",
            Self::Missed { .. } => "missed",
        }
    }

    /// The error that it carries, if any.
    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Rejected { error, .. }
            | Self::Error { error }
            | Self::Warning { error }
            | Self::RolledBack { error, .. }
            | Self::Crashed { error }
            | Self::SwapFailed { error, .. } => Some(error),
            _ => None,
        }
    }
}

/// As in `cpu 1.0.0 #2 swapped: paused 41.0µs, 3 buffers, 0 bytes copied`.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(source) = &self.source {
            write!(f, "{source} ")?;
        }
        write!(f, "{}: {}", self.kind.name(), self.kind)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.plugin, self.version)?;
        if self.generation > 0 {
            write!(f, " #{}", self.generation)?;
        }
        Ok(())
    }
}

/// The details, for people. It may quote a plugin's own words, control characters and all.
impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let because =
            |reason: &str| if reason.is_empty() { String::new() } else { format!(": {reason}") };
        match self {
            Self::State { from, to: to @ State::Failed, .. } => write!(f, "{from} -> {to}"),
            Self::State { from, to, reason } => write!(f, "{from} -> {to}{}", because(reason)),
            Self::Health { device, to, reason, .. } => {
                write!(f, "{device} is {to}{}", because(reason))
            }
            Self::Metrics { metrics } => {
                let Metrics { calls, errors, mean_latency, .. } = metrics;
                write!(f, "{calls} calls, {errors} errors, {mean_latency:.1?} a call")
            }
            Self::Rejected { error, .. }
            | Self::Error { error }
            | Self::Warning { error }
            | Self::RolledBack { error, .. }
            | Self::Crashed { error }
            | Self::SwapFailed { error, .. } => write!(f, "{error} [{}]", error.code()),
            Self::Fallback { device, reason } => write!(f, "using {device}{}", because(reason)),
            Self::Ready { devices } if devices.is_empty() => f.write_str("no device"),
            Self::Ready { devices } => f.write_str(&devices.join(", ")),
            Self::Swapped(Swap { pause, buffers, bytes_copied, .. }) => {
                write!(f, "paused {pause:.1?}, {buffers} buffers, {bytes_copied} bytes copied")
            }
            Self::Recovered { took, buffers_kept, buffers_lost } => {
                write!(f, "after {took:.1?}, {buffers_kept} buffers kept, {buffers_lost} lost")
            }
            Self::Reconfigured {} => f.write_str("the new config applies"),
            Self::Retained { reason } => write!(f, "the code stays mapped{}", because(reason)),
            Self::Missed { count } => write!(f, "{count} events were dropped"),
        }
    }
}
