//! A device's health, from its backend's own check, its known answers and its rate of faults.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hotbay_plugin_api::{DeviceFacts, ErrorKind, Health, HealthReport};

use crate::backend::ListedDevice;
use crate::bay::{Bay, Device, ServingGuard};
use crate::compute::{check_known_answers, spot_check};
use crate::error::Error;
use crate::time_limit::Cancel;

/// A device is unhealthy when, between two checks, at least this many calls were the backend's
/// faults, and at least one call in this many. Fewer make it degraded.
const UNHEALTHY_FAULTS: u64 = 3;
const UNHEALTHY_ONE_IN: u64 = 4;

/// What one round of checks found.
pub(super) struct Findings {
    pub(super) generation: u64,
    pub(super) reports: Vec<(Arc<Device>, HealthReport)>,
    pub(super) metrics: Option<BTreeMap<String, f64>>,
}

/// Asks the backend about each device, raises `answered`, and then checks known answers on those
/// that are in use or in trouble. Others are left alone, since a check makes a context on a GPU.
pub(super) fn check(
    bay: &Arc<Bay>,
    serving: ServingGuard,
    generation: u64,
    answered: &Cancel,
    limit: Duration,
) -> Findings {
    bay.sweep();
    let devices = serving.listed();
    let ask = |&(_, handle): &(_, _)| serving.health(handle).unwrap_or_else(|it| report_of(&it));
    let own: Vec<_> = devices.iter().map(ask).collect();
    let metrics = serving.metrics().inspect_err(|error| {
        if error.kind() != ErrorKind::Unsupported {
            tracing::warn!("no metrics: {error}");
        }
    });
    answered.raise();
    let reports = devices.into_iter().zip(own).filter_map(|((device, handle), own)| {
        let is_suspect = device.health().status > Health::Healthy;
        let is_due = is_suspect || device.is_in_use();
        if !is_due || own.status >= Health::Unhealthy || device.health().status == Health::Critical
        {
            return Some((device, own));
        }
        // If the generation has been replaced or stopped meanwhile, there is nothing to report.
        let _permit =
            bay.permit_own_check(limit).ok().filter(|it| it.serving.is_same_as(&serving))?;
        let listed = ListedDevice { handle, facts: DeviceFacts::clone(&device.facts()) };
        let check = if is_suspect { check_known_answers } else { spot_check };
        Some(match check(device.plugin(), serving.instance(), listed) {
            // A device that the program has filled is not ill.
            Err(error) if error.kind() != ErrorKind::OutOfMemory => (device, report_of(&error)),
            _ => (device, own),
        })
    });
    Findings { generation, reports: reports.collect(), metrics: metrics.ok() }
}

fn report_of(error: &Error) -> HealthReport {
    match error.kind() {
        ErrorKind::DeviceLost => Device::lost(error),
        // A backend need not have a check of its own.
        ErrorKind::Unsupported => HealthReport::healthy(),
        _ => HealthReport::new(Health::Unhealthy, error.message()),
    }
}

/// One device's counts at the last check, and its health as last announced.
pub(super) struct Record {
    pub(super) device: Arc<Device>,
    pub(super) announced: Health,
    calls: u64,
    faults: u64,
}

impl Record {
    pub(super) fn new(device: Arc<Device>) -> Self {
        Self { device, announced: Health::Unknown, calls: 0, faults: 0 }
    }

    /// Sets the device's health to the worse of `report` and what its calls since last time show.
    pub(super) fn judge(&mut self, report: HealthReport) {
        let (calls, faults, last) = self.restart();
        let status = match faults {
            0 => Health::Healthy,
            UNHEALTHY_FAULTS.. if faults * UNHEALTHY_ONE_IN >= calls => Health::Unhealthy,
            _ => Health::Degraded,
        };
        let reason = last.filter(|_| faults > 0).map(|last| {
            format!("{faults} of {calls} calls failed in the backend; the last: {last}")
        });
        let by_faults = HealthReport::new(status, reason.unwrap_or_default());
        self.device.set_health(if by_faults.status > report.status { by_faults } else { report });
    }

    /// Starts counting anew. Returns the calls and faults since last time, and the last fault.
    pub(super) fn restart(&mut self) -> (u64, u64, Option<Error>) {
        let now = self.device.meter.read();
        let since =
            (now.calls.saturating_sub(self.calls), now.faults - self.faults, now.last_fault);
        (self.calls, self.faults) = (now.calls, now.faults);
        since
    }
}
