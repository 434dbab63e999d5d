//! What the host knows of one device, across all generations of its backend.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwap;
use hotbay_cases::Case;
use hotbay_plugin_api::{DeviceFacts, ErrorKind, Health, HealthReport};
use parking_lot::Mutex;

use super::needs::Needs;
use super::shapes::Shapes;
use crate::backend::{DeviceHandle, ListedDevice};
use crate::error::{Error, Result};
use crate::observe::{DeviceStatus, Meter};

/// A backend is suspected once it has had this many faults that the program cannot have caused.
const SUSPECT_FAULTS: u64 = 3;

/// Called when a device is lost, or its backend comes under suspicion.
pub(super) type Alarm = Arc<dyn Fn() + Send + Sync>;

pub(crate) struct Device {
    plugin: String,
    /// Its place among all the devices that its bay has had.
    pub(super) index: usize,
    /// Read with no lock, so that it can be read in a forked child too.
    facts: ArcSwap<DeviceFacts>,
    /// It has vanished, and another device has had its ordinal since.
    is_displaced: AtomicBool,
    health: Mutex<HealthReport>,
    /// The number of the program's contexts on it.
    contexts: AtomicUsize,
    pub(crate) needs: Needs,
    pub(crate) shapes: Shapes<Case>,
    pub(crate) meter: Meter,
    /// The number of faults that the program cannot have caused, and the latest.
    unprovoked: Mutex<(u64, Option<Error>)>,
    alarm: Alarm,
}

impl Device {
    pub(super) fn new(plugin: &str, index: usize, facts: DeviceFacts, alarm: Alarm) -> Self {
        Self {
            plugin: plugin.to_owned(),
            index,
            facts: ArcSwap::from_pointee(facts),
            is_displaced: AtomicBool::new(false),
            health: Mutex::default(),
            contexts: AtomicUsize::new(0),
            needs: Needs::default(),
            shapes: Shapes::default(),
            meter: Meter::default(),
            unprovoked: Mutex::default(),
            alarm,
        }
    }

    pub(crate) fn plugin(&self) -> &str {
        &self.plugin
    }

    /// No two devices of a host have the same id, whether or not they are still there.
    pub(crate) fn id(&self) -> String {
        if super::is_stand_in(&self.facts()) {
            self.plugin.clone()
        } else if self.is_displaced.load(Relaxed) {
            format!("{}:gone-{}", self.plugin, self.index)
        } else {
            format!("{}:{}", self.plugin, self.facts().ordinal)
        }
    }

    pub(crate) fn facts(&self) -> Arc<DeviceFacts> {
        self.facts.load_full()
    }

    /// The device as a generation lists it that knows it by `handle`.
    pub(crate) fn listed(&self, handle: DeviceHandle) -> ListedDevice {
        ListedDevice { handle, facts: DeviceFacts::clone(&self.facts()) }
    }

    /// Takes the facts of a listing that has this device.
    pub(super) fn set_facts(&self, facts: DeviceFacts) {
        self.facts.store(Arc::new(facts));
        self.is_displaced.store(false, Relaxed);
    }

    pub(super) fn displace(&self) {
        self.is_displaced.store(true, Relaxed);
    }

    pub(crate) fn health(&self) -> HealthReport {
        self.health.lock().clone()
    }

    /// Does nothing once the device is critical.
    pub(crate) fn set_health(&self, report: HealthReport) {
        let mut health = self.health.lock();
        if health.status != Health::Critical {
            *health = report;
        }
    }

    pub(crate) fn status(&self) -> DeviceStatus {
        DeviceStatus::new(self.id(), self.health(), &self.meter, self.facts().total_memory)
    }

    pub(crate) fn context_made(&self) {
        self.contexts.fetch_add(1, Relaxed);
    }

    pub(crate) fn context_dropped(&self) {
        self.contexts.fetch_sub(1, Relaxed);
    }

    /// Whether the program has a context on it, or anything made from a context.
    pub(crate) fn is_in_use(&self) -> bool {
        self.contexts.load(Relaxed) > 0
    }

    /// Passes a call's result on, after [counting](Self::count_failure) it if it failed.
    #[inline]
    pub(crate) fn counted<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.count_failure(error))
    }

    /// [`counted`](Self::counted), for a call outside any stream, which no stream's tally counts.
    pub(super) fn counted_call<T>(&self, result: Result<T>) -> Result<T> {
        self.meter.count_call();
        self.counted(result)
    }

    /// Counts a failure in which no code of the program's had a part.
    #[cold]
    pub(super) fn count_failure(&self, error: &Error) {
        self.count_provoked_failure(error);
        if error.is_fault_of_call() {
            let mut faults = self.unprovoked.lock();
            *faults = (faults.0 + 1, Some(error.clone()));
            if faults.0 == SUSPECT_FAULTS {
                (self.alarm)();
            }
        }
    }

    /// What speaks against the backend, if it has had several faults that the program cannot have
    /// caused.
    pub(crate) fn unprovoked_faults(&self) -> Option<Error> {
        let (count, last) = &*self.unprovoked.lock();
        let last = last.clone().filter(|_| *count >= SUSPECT_FAULTS)?;
        Some(last.about(format_args!("{count} calls on {} failed; the last", self.id())))
    }

    pub(crate) fn forget_unprovoked_faults(&self) {
        *self.unprovoked.lock() = Default::default();
    }

    /// Counts a failure that a kernel or a lease of the program's may have caused. A lost device is
    /// taken out of selection at once.
    #[cold]
    pub(super) fn count_provoked_failure(&self, error: &Error) {
        self.meter.count_error(error);
        if error.kind() == ErrorKind::DeviceLost && self.health().status != Health::Critical {
            self.set_health(Self::lost(error));
            (self.alarm)();
        }
    }

    pub(crate) fn lost(error: &Error) -> HealthReport {
        HealthReport::new(Health::Critical, format!("{error}; restart the process"))
    }

    /// Fails unless `owner`, the device of some `what`, is this one.
    #[inline]
    pub(crate) fn check_owns(&self, owner: &Self, what: &str) -> Result<()> {
        if std::ptr::eq(self, owner) { Ok(()) } else { Err(self.foreign(owner, what)) }
    }

    #[cold]
    fn foreign(&self, owner: &Self, what: &str) -> Error {
        let (ours, theirs) = (self.id(), owner.id());
        // All the devices of one backend in one host share an alarm.
        if self.plugin == owner.plugin && !Arc::ptr_eq(&self.alarm, &owner.alarm) {
            let message = format!("this call's {what} belongs to {theirs} of another `Host`");
            let help = format!("make the {what} on the host that uses it, or share one host");
            return Error::invalid(message, help);
        }
        let message =
            format!("this call is for {ours}, and its {what} belongs to another device, {theirs}");
        Error::invalid(message, format!("make the {what} on the device that uses it"))
    }
}
