//! One instance of a backend, and its `hotbay.lifecycle/1` calls.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hotbay_plugin_api::{ErrorKind, Finding, HealthReport, Severity, abi};

use super::image::Image;
use super::sinks::{backend_error, call, call_for_json};
use crate::budget::Cancel;
use crate::error::{Code, Error, Result};
use crate::process::Process;

/// Each of a backend's own figures becomes a label, so their number and names are bounded.
const MOST_METRICS: usize = 64;
const LONGEST_METRIC_NAME: usize = 64;

/// Its callers keep the ABI's rules on states and threads, and pass only live handles of this
/// instance: `supervisor` for the lifecycle, and `compute` for the rest. That is "the ABI's
/// contract" in the safety comments here and in `calls`.
///
/// Dropping it stops, destroys and unmaps it, so every handle must have been destroyed.
pub(crate) struct Instance {
    pub(super) raw: abi::Instance,
    pub(super) image: Image,
    running: AtomicBool,
    ended: bool,
    process: Process,
}

// SAFETY: the ABI lets any thread use an instance.
unsafe impl Send for Instance {}
// SAFETY: as above; which calls may overlap is up to the callers.
unsafe impl Sync for Instance {}

/// What came of unloading.
#[derive(Default)]
pub(crate) struct Ending {
    pub(crate) error: Option<Error>,
    /// Why the code stays mapped.
    pub(crate) retained: Option<String>,
}

/// Valid while `flag` is.
fn cancel(flag: &Cancel) -> abi::Cancel {
    unsafe extern "C" fn is_cancelled(context: *mut ()) -> u32 {
        // SAFETY: the context is the flag, which outlives the step.
        unsafe { &*context.cast::<Cancel>() }.is_raised().into()
    }
    abi::Cancel { context: std::ptr::from_ref(flag).cast_mut().cast(), is_cancelled }
}

impl Instance {
    pub(crate) fn create(mut image: Image) -> Result<Self> {
        let (mut raw, host) = (std::ptr::null_mut(), image.services.host());
        // SAFETY: the image keeps the services alive while it is mapped.
        let created =
            call(|error| unsafe { (image.tables.lifecycle.create)(host, &mut raw, error) });
        created.inspect_err(|_| drop(image.close()))?;
        Ok(Self {
            raw,
            image,
            running: AtomicBool::new(false),
            ended: false,
            process: Process::current(),
        })
    }

    fn table(&self) -> &abi::LifecycleTable {
        &self.image.tables.lifecycle
    }

    /// Validates `config` and initializes with it. Returns the warnings.
    pub(crate) fn initialize(&self, config: &str, flag: &Cancel) -> Result<Vec<Error>> {
        let config = abi::Bytes::new(config.as_bytes());
        let findings: Option<Vec<Finding>> = call_for_json("findings", |findings, error| {
            // SAFETY: the ABI's contract.
            unsafe { (self.table().validate)(self.raw, config, findings, error) }
        })?;
        let (mut errors, mut warnings) = (Vec::new(), Vec::new());
        for Finding { severity, code, message, help, .. } in findings.unwrap_or_default() {
            let is_config = code == Code::BAD_CONFIG.as_str();
            let kind = if is_config { ErrorKind::Invalid } else { ErrorKind::Unavailable };
            let list = if severity == Severity::Error { &mut errors } else { &mut warnings };
            list.push(backend_error(kind, &code, &message, &help));
        }
        // A wrong config comes first: it alone forbids falling back to another backend.
        errors.sort_by_key(|error| *error.code() != Code::BAD_CONFIG);
        if let Some(first) = errors.first() {
            let all: Vec<_> = errors.iter().map(Error::message).collect();
            return Err(Error::new(first.code().clone(), all.join("; "), first.help())
                .of_kind(first.kind()));
        }
        // SAFETY: the ABI's contract.
        call(|error| unsafe { (self.table().initialize)(self.raw, config, cancel(flag), error) })?;
        Ok(warnings)
    }

    pub(crate) fn start(&self, flag: &Cancel) -> Result<()> {
        // SAFETY: the ABI's contract.
        call(|error| unsafe { (self.table().start)(self.raw, cancel(flag), error) })?;
        self.running.store(true, Relaxed);
        Ok(())
    }

    /// Does nothing unless it is running.
    pub(crate) fn stop(&self, flag: &Cancel) -> Result<()> {
        if !self.running.swap(false, Relaxed) {
            return Ok(());
        }
        // SAFETY: the ABI's contract.
        call(|error| unsafe { (self.table().stop)(self.raw, cancel(flag), error) })
    }

    pub(crate) fn reconfigure(&self, config: &str) -> Result<()> {
        let config = abi::Bytes::new(config.as_bytes());
        // SAFETY: the ABI's contract.
        call(|error| unsafe { (self.table().reconfigure)(self.raw, config, error) })
    }

    pub(crate) fn health(&self, device: abi::Device) -> Result<HealthReport> {
        let report = call_for_json("a health report", |report, error| {
            // SAFETY: the ABI's contract.
            unsafe { (self.table().health)(self.raw, device, report, error) }
        })?;
        Ok(report.unwrap_or_else(HealthReport::healthy))
    }

    pub(crate) fn metrics(&self) -> Result<BTreeMap<String, f64>> {
        let all: Option<BTreeMap<String, serde_json::Value>> =
            call_for_json("metrics", |metrics, error| {
                // SAFETY: the ABI's contract.
                unsafe { (self.table().metrics)(self.raw, metrics, error) }
            })?;
        let named = all.into_iter().flatten().filter(|(name, _)| name.len() <= LONGEST_METRIC_NAME);
        Ok(named
            .filter_map(|(name, value)| Some((name, value.as_f64()?)))
            .take(MOST_METRICS)
            .collect())
    }

    /// Does what dropping does, and tells how it went.
    pub(crate) fn unload(mut self) -> Ending {
        self.end()
    }

    fn end(&mut self) -> Ending {
        if std::mem::replace(&mut self.ended, true) || !self.process.is_current() {
            return Ending::default();
        }
        let stopped = self.stop(&Cancel::default());
        // SAFETY: the ABI's contract; this is the instance's last use.
        let destroyed = call(|error| unsafe { (self.table().destroy)(self.raw, error) });
        Ending { error: stopped.and(destroyed).err(), retained: self.image.close().err() }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let Ending { error, retained } = self.end();
        if let Some(reason) = error.map(|error| error.to_string()).or(retained) {
            tracing::warn!("a backend did not unload cleanly: {reason}");
        }
    }
}
