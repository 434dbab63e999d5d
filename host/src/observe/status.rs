//! A snapshot of a host.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use hotbay_plugin_api::{Health, HealthReport};
use semver::Version;
use serde::Serialize;

use super::{Meter, OpMeter, Reading};
use crate::error::{Code, Error};
use crate::policy::Policy;
use crate::state::State;

/// A host at one moment. Taking it calls no plugin, so it works while one hangs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// False only when the process must restart: a device is lost, or calls are stuck behind a
    /// plugin that hangs.
    pub live: bool,
    /// A device that the policy allows works.
    pub ready: bool,
    /// The policy in force.
    pub policy: Policy,
    /// The config file in force, if any.
    #[serde(serialize_with = "super::lossy_path")]
    pub config_file: Option<PathBuf>,
    /// Why the latest edit of the config was refused, until one is accepted.
    pub config_error: Option<Error>,
    /// The folders that are searched.
    #[serde(serialize_with = "lossy_paths")]
    pub plugin_dirs: Vec<PathBuf>,
    /// Every backend that has a file, or that the program still has a handle on, by id.
    pub plugins: Vec<PluginStatus>,
    /// Every file found, then the built-in backends.
    pub files: Vec<FileStatus>,
    /// Events that subscribers were too slow for.
    pub missed_events: u64,
}

impl Status {
    /// All that a forked child can say of its parent's host.
    pub(crate) fn forked() -> Self {
        Self {
            live: false,
            ready: false,
            policy: Policy::default(),
            config_file: None,
            config_error: None,
            plugin_dirs: Vec::new(),
            plugins: Vec::new(),
            files: Vec::new(),
            missed_events: 0,
        }
    }
}

fn lossy_paths<S: serde::Serializer>(paths: &[PathBuf], out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(paths.iter().map(|path| path.to_string_lossy()))
}

fn optional_seconds<S: serde::Serializer>(
    span: &Option<Duration>,
    out: S,
) -> Result<S::Ok, S::Error> {
    span.map(|span| span.as_secs_f64()).serialize(out)
}

/// One file, and what became of it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FileStatus {
    /// Where it is; none for a built-in backend.
    #[serde(serialize_with = "super::lossy_path")]
    pub path: Option<PathBuf>,
    /// Its id, if its manifest could be read.
    pub id: Option<String>,
    /// Its version, likewise.
    pub version: Option<Version>,
    /// Its hash, likewise.
    pub sha256: Option<String>,
    /// What became of it.
    pub state: State,
    /// Why it was rejected, or failed.
    pub error: Option<Error>,
}

/// One build of a plugin.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Build {
    /// Its file; none for a built-in backend.
    #[serde(serialize_with = "super::lossy_path")]
    pub path: Option<PathBuf>,
    /// Its version.
    pub version: Version,
    /// The hash of its file or its bundle.
    pub sha256: Option<String>,
    /// The libraries of other builds that it runs on in place of its own, by where those builds had
    /// them. While there are any, a serving build differs from the wanted one.
    #[serde(serialize_with = "lossy_paths", skip_serializing_if = "Vec::is_empty")]
    pub foreign_libraries: Vec<PathBuf>,
}

/// One backend or op plugin.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PluginStatus {
    /// Its id.
    pub id: String,
    /// The state of its present generation.
    pub state: State,
    /// The worst health among its devices, or an op plugin's own.
    pub health: Health,
    /// The number of its present generation, or 0.
    pub generation: u64,
    /// The build that the files and the config ask for.
    pub wanted: Option<Build>,
    /// The build that is running.
    pub serving: Option<Build>,
    /// Why the wanted build, with the wanted config, is not the one running.
    pub error: Option<Error>,
    /// What deserves a look about the serving build, such as a trial that could not be run.
    pub warnings: Vec<Error>,
    /// How much longer the serving build is on probation, if it is.
    #[serde(rename = "probation_seconds_left", serialize_with = "optional_seconds")]
    pub probation_left: Option<Duration>,
    /// The id of the process that runs it, if it is isolated and its worker is not being replaced.
    pub worker_pid: Option<u32>,
    /// Workers that have died while they served.
    pub crashes: u64,
    /// Swaps that went back from a quarantined build.
    pub rollbacks: u64,
    /// The number of its builds that are quarantined, among those that could run.
    #[serde(skip)]
    pub(crate) quarantined: usize,
    /// Swaps that succeeded.
    pub swaps: u64,
    /// Swaps that were refused.
    pub failed_swaps: u64,
    /// The pauses of all swaps together, including those that failed or were cancelled.
    #[serde(rename = "pause_seconds", serialize_with = "super::seconds")]
    pub pause: Duration,
    /// The number of those pauses.
    #[serde(skip)]
    pub(crate) pauses: u64,
    /// Generations whose code stayed mapped.
    pub retained: u64,
    /// Its figures.
    pub metrics: Metrics,
    /// Every device that it has had.
    pub devices: Vec<DeviceStatus>,
    /// Every named op that it has provided.
    pub ops: Vec<OpStatus>,
}

impl PluginStatus {
    pub(crate) fn new(id: &str) -> Self {
        Self {
            id: id.to_owned(),
            state: State::Discovered,
            health: Health::Unknown,
            generation: 0,
            wanted: None,
            serving: None,
            error: None,
            warnings: Vec::new(),
            probation_left: None,
            worker_pid: None,
            crashes: 0,
            rollbacks: 0,
            quarantined: 0,
            swaps: 0,
            failed_swaps: 0,
            pause: Duration::ZERO,
            pauses: 0,
            retained: 0,
            metrics: Metrics::default(),
            devices: Vec::new(),
            ops: Vec::new(),
        }
    }
}

/// One device. Its counts run on across swaps.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceStatus {
    /// Its id, such as `cpu:0`.
    pub id: String,
    /// Its health.
    pub health: Health,
    /// Why.
    pub reason: String,
    /// Calls made to it.
    pub calls: u64,
    /// Calls that failed, by code.
    pub errors: BTreeMap<Code, u64>,
    /// The sample of calls on streams that were timed.
    pub timed_calls: u64,
    /// How long those took together.
    #[serde(rename = "timed_seconds", serialize_with = "super::seconds")]
    pub timed_total: Duration,
    /// Bytes in the program's buffers.
    pub memory_bytes: u64,
    /// Buffers that were dropped while queued work still used them, and so were freed later.
    pub deferred_frees: u64,
    /// Bytes that it has. 0 is unknown.
    pub total_memory: u64,
}

impl DeviceStatus {
    pub(crate) fn new(id: String, health: HealthReport, meter: &Meter, total_memory: u64) -> Self {
        let reading = meter.read();
        Self {
            id,
            health: health.status,
            reason: health.reason,
            calls: reading.calls,
            errors: reading.errors,
            timed_calls: reading.timed,
            timed_total: reading.timed_total,
            memory_bytes: reading.bytes,
            deferred_frees: reading.deferred_frees,
            total_memory,
        }
    }
}

/// The calls that one plugin has taken of one named op. Its counts run on across swaps.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OpStatus {
    /// The op's name.
    pub name: String,
    /// Calls that the plugin took.
    pub calls: u64,
    /// Calls that failed, by code.
    pub errors: BTreeMap<Code, u64>,
    /// The sample of calls that were timed.
    pub timed_calls: u64,
    /// How long those took together. Queued work is not in it.
    #[serde(rename = "timed_seconds", serialize_with = "super::seconds")]
    pub timed_total: Duration,
}

impl OpStatus {
    pub(crate) fn new(name: &str, meter: &OpMeter) -> Self {
        let Reading { calls, errors, timed, timed_total, .. } = meter.read();
        Self { name: name.to_owned(), calls, errors, timed_calls: timed, timed_total }
    }
}

/// A backend's figures, over all its devices.
#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Metrics {
    /// How long it has been running. A swap does not reset it.
    #[serde(rename = "uptime_seconds", serialize_with = "super::seconds")]
    #[cfg_attr(test, schemars(with = "f64"))]
    pub uptime: Duration,
    /// Calls made to it.
    pub calls: u64,
    /// Calls that failed.
    pub errors: u64,
    /// How long a call on a stream keeps its caller, from a sample. Queued work is not in it.
    #[serde(rename = "mean_latency_seconds", serialize_with = "super::seconds")]
    #[cfg_attr(test, schemars(with = "f64"))]
    pub mean_latency: Duration,
    /// Bytes in the program's buffers.
    pub memory_bytes: u64,
    /// The backend's own figures, as of its latest health check.
    pub backend: BTreeMap<String, f64>,
}

impl Metrics {
    pub(crate) fn new(
        uptime: Duration,
        devices: &[DeviceStatus],
        backend: BTreeMap<String, f64>,
    ) -> Self {
        let sum = |part: fn(&DeviceStatus) -> u64| devices.iter().map(part).sum::<u64>();
        let timed: Duration = devices.iter().map(|device| device.timed_total).sum();
        Self {
            uptime,
            calls: sum(|device| device.calls),
            errors: sum(|device| device.errors.values().sum()),
            mean_latency: timed.div_f64(sum(|device| device.timed_calls).max(1) as f64),
            memory_bytes: sum(|device| device.memory_bytes),
            backend,
        }
    }
}
