//! What the owner of an isolated instance gives it, and hears from it.

#![cfg_attr(windows, expect(dead_code, reason = "Windows has no workers"))]

use std::sync::Arc;
use std::time::Duration;

use super::staging::Staged;
use crate::error::Error;
use crate::probe::ProbeCommand;

/// All that it takes to start a build's workers.
pub(crate) struct WorkerTerms {
    pub(crate) probe: ProbeCommand,
    pub(crate) id: String,
    /// The built-in CPU backend has no copy.
    pub(crate) staged: Option<Arc<Staged>>,
    pub(crate) limits: Limits,
    /// It is called on the instance's own thread, and must not call the instance.
    pub(crate) notify: Box<dyn Fn(Notice) + Send + Sync>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Limits {
    /// The longest that a lifecycle step or a health check may take.
    pub(crate) step: Duration,
    /// The longest that a stream's queued work may make no progress.
    pub(crate) work: Option<Duration>,
    /// The measure of the waits between repeated deaths.
    pub(crate) retry: Duration,
}

#[derive(Clone)]
pub(crate) enum Notice {
    /// A worker has died. The error's kind is `Fault` if only the build can have caused that.
    Crashed(Error),
    /// The next worker could not be started. It will be tried again.
    RestartFailed(Error),
    /// A new worker serves, this long after the death was found.
    Recovered { took: Duration, buffers_kept: usize, buffers_lost: usize },
}
