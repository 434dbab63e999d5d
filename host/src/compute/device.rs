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
    /// Likewise the types that each of [`OPS`] has been used with, as bits of [`types_bit`].
    used_ops: [AtomicU64; OPS.len()],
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

/// In the order of their codes.
pub(super) const OPS: [(abi::OpCode, OpName); 6] = [
    (abi::OP_MATMUL, OpName::MATMUL),
    (abi::OP_ADD, OpName::ADD),
    (abi::OP_MUL, OpName::MUL),
    (abi::OP_AXPY, OpName::AXPY),
    (abi::OP_SUM, OpName::SUM),
    (abi::OP_MAX, OpName::MAX),
];

impl Use {
    pub(super) const KERNELS: Self = Self(1);
    pub(super) const NATIVE: Self = Self(1 << 1);
    pub(super) const PINNED: Self = Self(1 << 2);
    pub(super) const UNIFIED: Self = Self(1 << 3);
    pub(super) const TIMING: Self = Self(1 << 4);
}

/// An op's output has its input's type, or the one that this widens to.
#[inline]
fn types_bit(input: DataType, output: DataType) -> u64 {
    1 << (2 * input.code() + u32::from(output != input))
}

#[inline]
fn set(bits: &AtomicU64, bit: u64) {
    if bits.load(Relaxed) & bit == 0 {
        bits.fetch_or(bit, Relaxed);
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
            used_ops: Default::default(),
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
        set(&self.used, used.0);
    }

    #[inline]
    pub(super) fn note_op(&self, op: abi::OpCode, input: DataType, output: DataType) {
        set(&self.used_ops[(op - abi::OP_MATMUL) as usize], types_bit(input, output));
    }

    /// Each op that the program has run, with its input's type and its output's.
    fn ops_in_use(&self) -> impl Iterator<Item = (OpName, DataType, DataType)> {
        OPS.into_iter().zip(&self.used_ops).flat_map(|((_, op), used)| {
            let all = DataType::ALL.iter().flat_map(|&of| [(of, of), (of, of.widened())]);
            all.filter(|&(input, output)| used.load(Relaxed) & types_bit(input, output) != 0)
                .map(move |(input, output)| (op.clone(), input, output))
        })
    }

    /// The first thing that the program has used and that `next` would take away.
    pub(super) fn first_loss(
        &self,
        next: &DeviceFacts,
        next_has_native: bool,
        next_supports: impl Fn(&OpName, DataType, DataType) -> bool,
    ) -> Option<String> {
        let (used, facts) = (self.used.load(Relaxed), self.facts());
        let is_lost = |name: &str| facts.capabilities.has(name) && !next.capabilities.has(name);
        let op = self.ops_in_use().find(|(op, input, output)| {
            is_lost(&op.to_string()) || is_lost(input.name()) || !next_supports(op, *input, *output)
        });
        let flags = [
            (Use::KERNELS, "jit"),
            (Use::PINNED, "pinned_memory"),
            (Use::UNIFIED, "unified_memory"),
            (Use::TIMING, "profiling"),
        ];
        let flag = flags.into_iter().find(|(bit, name)| used & bit.0 != 0 && is_lost(name));
        let native =
            (used & Use::NATIVE.0 != 0 && !next_has_native).then_some(abi::NATIVE_INTERFACE);
        let named = flag.map(|(_, name)| name).or(native).map(|name| format!("\"{name}\""));
        op.map(|(op, input, output)| format!("{op} from {input} to {output}")).or(named)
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
