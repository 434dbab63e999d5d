//! An instance whose code is in this process: its `hotbay.lifecycle/1` calls, and its end.

mod calls;
mod foreign;
mod handover;
mod plans;
mod submit;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use hotbay_plugin_api::{ErrorKind, Finding, HealthReport, Severity, abi};

pub(super) use handover::Allocation;

use super::handles::{DeviceHandle, Handle};
use super::image::Image;
use super::reports::bounded_metrics;
use super::sinks::{backend_error, broken, call, call_for_json};
use super::tables::Tables;
use crate::error::{Code, Error, Result};
use crate::sync::{AtomicBool, Mutex};
use crate::time_limit::Cancel;

/// A backend that its plugin has created, in the host's process or in a worker's.
///
/// Its callers keep the ABI's rules on states and threads, and pass only live handles of this
/// instance. That is "the ABI's contract" in this module's safety comments.
pub(super) struct Local {
    raw: abi::Instance,
    tables: Tables,
    /// Taken when the instance ends.
    image: Mutex<Option<Image>>,
    is_started: AtomicBool,
}

// SAFETY: the ABI lets any thread use an instance.
unsafe impl Send for Local {}
// SAFETY: as above; which calls may overlap is up to the callers.
unsafe impl Sync for Local {}

/// Calls a table's entry with the instance first and an error sink last.
macro_rules! invoke {
    ($how:ident, $self:ident, $entry:expr $(, $argument:expr)*) => {{
        let entry = $entry;
        // SAFETY: the ABI's contract, which `Local` asks of its callers.
        $how(|error| unsafe { entry($self.raw, $($argument,)* error) })
    }};
}

/// [`invoke!`], for an entry whose last argument receives a number.
macro_rules! fetch {
    ($self:ident, $entry:expr $(, $argument:expr)*) => {{
        let mut out = 0;
        invoke!(call, $self, $entry $(, $argument)*, &raw mut out).map(|()| out)
    }};
}

use {fetch, invoke};

#[inline]
fn non_zero(handle: Result<u64>) -> Result<u64> {
    handle.and_then(|handle| {
        if handle == 0 { Err(broken("returned a handle or address of 0")) } else { Ok(handle) }
    })
}

/// An optional table, or an error that says that the backend has no `what`.
#[inline]
fn offered<'a, T>(table: &'a Option<T>, what: &str) -> Result<&'a T> {
    table.as_ref().ok_or_else(|| not_offered(what))
}

#[cold]
fn not_offered(what: &str) -> Error {
    let message = format!("this backend has no {what}");
    Error::new(Code::UNSUPPORTED, message, "use a device that offers it")
}

/// What came of unloading.
#[derive(Default)]
pub(crate) struct Ending {
    pub(crate) error: Option<Error>,
    /// Why the code stays mapped.
    pub(crate) retained: Option<String>,
}

impl Ending {
    /// Logs whatever went wrong, where there is no host to emit an event.
    pub(crate) fn warn(self) {
        if let Some(reason) = self.error.map(|error| error.to_string()).or(self.retained) {
            tracing::warn!("a backend did not unload cleanly: {reason}");
        }
    }
}

/// Valid while `flag` is.
fn cancel(flag: &Cancel) -> abi::Cancel {
    unsafe extern "C" fn is_cancelled(context: *mut ()) -> u32 {
        // SAFETY: the context is the flag, which outlives the step.
        unsafe { &*context.cast::<Cancel>() }.is_raised().into()
    }
    abi::Cancel { context: std::ptr::from_ref(flag).cast_mut().cast(), is_cancelled }
}

impl Local {
    pub(crate) fn create(mut image: Image) -> Result<Self> {
        let (mut raw, host) = (std::ptr::null_mut(), image.services.host());
        // SAFETY: the image keeps the services alive while it is mapped.
        let created =
            call(|error| unsafe { (image.tables.lifecycle.create)(host, &mut raw, error) });
        created.inspect_err(|_| drop(image.close()))?;
        Ok(Self {
            raw,
            tables: image.tables,
            image: Mutex::new(Some(image)),
            is_started: AtomicBool::new(false),
        })
    }

    fn table(&self) -> &abi::LifecycleTable {
        &self.tables.lifecycle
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
        self.is_started.store(true, Relaxed);
        Ok(())
    }

    #[cfg(unix)]
    pub(crate) fn is_started(&self) -> bool {
        self.is_started.load(Relaxed)
    }

    /// Stops the instance if it was started.
    pub(crate) fn stop(&self, flag: &Cancel) -> Result<()> {
        if !self.is_started.swap(false, Relaxed) {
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

    pub(crate) fn health(&self, device: DeviceHandle) -> Result<HealthReport> {
        let report = call_for_json("a health report", |report, error| {
            // SAFETY: the ABI's contract.
            unsafe { (self.table().health)(self.raw, device.0, report, error) }
        })?;
        Ok(report.unwrap_or_else(HealthReport::healthy))
    }

    pub(crate) fn metrics(&self) -> Result<BTreeMap<String, f64>> {
        let all: Option<BTreeMap<String, serde_json::Value>> =
            call_for_json("metrics", |metrics, error| {
                // SAFETY: the ABI's contract.
                unsafe { (self.table().metrics)(self.raw, metrics, error) }
            })?;
        Ok(bounded_metrics(all.unwrap_or_default()))
    }

    /// Destroys a handle. This alone of the device's calls is also allowed while stopped.
    pub(crate) fn destroy(&self, handle: Handle) -> Result<()> {
        let destroy = match handle {
            Handle::Buffer(_) => self.tables.device.free,
            Handle::Stream(_) => self.tables.device.stream_destroy,
            Handle::Event(_) => self.tables.device.event_destroy,
            Handle::Kernel(_) => offered(&self.tables.kernel, "kernels")?.destroy,
            Handle::Plan(_) => self.named_ops()?.release,
        };
        invoke!(call, self, destroy, handle.number())
    }

    /// Stops, destroys and unmaps the instance, the first time that it is called.
    pub(crate) fn end(&self) -> Ending {
        let Some(mut image) = self.image.lock().take() else { return Ending::default() };
        let stopped = self.stop(&Cancel::default());
        // SAFETY: the ABI's contract; this is the instance's last use.
        let destroyed = call(|error| unsafe { (self.table().destroy)(self.raw, error) });
        Ending { error: stopped.and(destroyed).err(), retained: image.close().err() }
    }
}
