//! What the host knows of one device, across all generations of its backend.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hotbay_plugin_api::{DataType, DeviceFacts, ErrorKind, Health, HealthReport, OpName, abi};
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::observe::{DeviceStatus, Meter};

pub(crate) struct Device {
    plugin: String,
    /// What the program has used, as bits of [`Use`]. Written only at each first use.
    used: AtomicU64,
    /// Each context has a clone.
    pub(super) contexts: Arc<()>,
    known: Mutex<Known>,
    pub(crate) meter: Meter,
    /// Called when the device is lost.
    alarm: Arc<dyn Fn() + Send + Sync>,
}

struct Known {
    facts: Arc<DeviceFacts>,
    health: HealthReport,
}

/// Something that a program can come to rely on, so that a new generation must have it too.
#[derive(Clone, Copy)]
pub(super) struct Use(u64);

pub(super) const OPS: [(abi::OpCode, OpName); 6] = [
    (abi::OP_MATMUL, OpName::MATMUL),
    (abi::OP_ADD, OpName::ADD),
    (abi::OP_MUL, OpName::MUL),
    (abi::OP_AXPY, OpName::AXPY),
    (abi::OP_SUM, OpName::SUM),
    (abi::OP_MAX, OpName::MAX),
];

impl Use {
    pub(super) const KERNELS: Self = Self(1 << 32);
    pub(super) const NATIVE: Self = Self(1 << 33);
    pub(super) const PINNED: Self = Self(1 << 34);
    pub(super) const UNIFIED: Self = Self(1 << 35);
    pub(super) const TIMING: Self = Self(1 << 36);

    #[inline]
    pub(super) fn op(op: abi::OpCode, data_type: DataType) -> Self {
        Self(1 << op | 1 << (16 + data_type.code()))
    }
}

impl Device {
    pub(super) fn new(
        plugin: &str,
        facts: DeviceFacts,
        alarm: Arc<dyn Fn() + Send + Sync>,
    ) -> Self {
        let known = Mutex::new(Known { facts: Arc::new(facts), health: HealthReport::default() });
        Self {
            plugin: plugin.to_owned(),
            used: AtomicU64::new(0),
            contexts: Arc::new(()),
            known,
            meter: Meter::default(),
            alarm,
        }
    }

    pub(crate) fn plugin(&self) -> &str {
        &self.plugin
    }

    pub(crate) fn id(&self) -> String {
        format!("{}:{}", self.plugin, self.facts().ordinal)
    }

    pub(crate) fn facts(&self) -> Arc<DeviceFacts> {
        self.known.lock().facts.clone()
    }

    pub(super) fn set_facts(&self, facts: DeviceFacts) {
        self.known.lock().facts = Arc::new(facts);
    }

    pub(crate) fn health(&self) -> HealthReport {
        self.known.lock().health.clone()
    }

    /// Does nothing once the device is critical.
    pub(crate) fn set_health(&self, report: HealthReport) {
        let health = &mut self.known.lock().health;
        if health.status != Health::Critical {
            *health = report;
        }
    }

    pub(crate) fn status(&self) -> DeviceStatus {
        DeviceStatus::new(self.id(), self.health(), &self.meter, self.facts().total_memory)
    }

    /// Whether the program has a context on it, or anything made from one.
    pub(crate) fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.contexts) > 1
    }

    #[inline]
    pub(super) fn note(&self, used: Use) {
        if self.used.load(Relaxed) & used.0 != used.0 {
            self.used.fetch_or(used.0, Relaxed);
        }
    }

    /// The first thing that the program has used and that `next` would take away.
    pub(super) fn first_loss(&self, next: &DeviceFacts, next_has_native: bool) -> Option<String> {
        let (used, facts) = (self.used.load(Relaxed), self.facts());
        let (old, new) = (&facts.capabilities, &next.capabilities);
        let ops = OPS.map(|(code, name)| (1 << code, name.to_string()));
        let types = DataType::ALL
            .iter()
            .map(|data_type| (1 << (16 + data_type.code()), data_type.to_string()));
        let flags = [
            (Use::KERNELS, "jit"),
            (Use::PINNED, "pinned_memory"),
            (Use::UNIFIED, "unified_memory"),
            (Use::TIMING, "profiling"),
        ];
        let mut named =
            ops.into_iter().chain(types).chain(flags.map(|(bit, name)| (bit.0, name.to_owned())));
        let lost = named.find(|(bit, name)| used & bit != 0 && old.has(name) && !new.has(name));
        let native = (used & Use::NATIVE.0 != 0 && !next_has_native)
            .then(|| abi::NATIVE_INTERFACE.to_owned());
        lost.map(|(_, name)| name).or(native)
    }

    /// Counts a failed call, and takes a lost device out of selection at once.
    #[inline]
    pub(super) fn outcome<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.failed(error))
    }

    #[cold]
    pub(super) fn failed(&self, error: &Error) {
        self.meter.count_error(error);
        if error.kind() == ErrorKind::DeviceLost && self.health().status != Health::Critical {
            self.set_health(Self::lost(error));
            (self.alarm)();
        }
    }

    pub(crate) fn lost(error: &Error) -> HealthReport {
        HealthReport::new(Health::Critical, format!("{error}; restart the process"))
    }
}
