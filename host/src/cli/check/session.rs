//! Calls a plugin as a host does, but holds it to the rules that a host lets pass.
//!
//! The suite keeps the ABI's rules on states, threads, handles and ranges. That is "the ABI's
//! contract" in its safety comments.

use std::cell::RefCell;

use hotbay::plugin_api::{Finding, Severity, SwapMode, abi};
use hotbay::{DeviceFacts, RawPlugin};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::Subject;
use super::report::{Checked, Stop, ensure, skip};

/// How a call ended.
pub struct Answer {
    entry: &'static str,
    pub status: abi::Status,
    reports: Vec<String>,
}

impl Answer {
    pub fn of(entry: &'static str, call: impl FnOnce(abi::ErrorSink) -> abi::Status) -> Self {
        type Reports = RefCell<Vec<String>>;
        unsafe extern "C" fn report(
            context: *mut (),
            _: abi::Bytes,
            text: abi::Bytes,
            _: abi::Bytes,
        ) {
            // SAFETY: the context is the list below, and by the ABI's contract the text is live.
            let (reports, text) = unsafe { (&*context.cast::<Reports>(), text.as_slice()) };
            reports.borrow_mut().push(String::from_utf8_lossy(text).into_owned());
        }
        let reports = Reports::default();
        let status =
            call(abi::ErrorSink { context: (&raw const reports).cast_mut().cast(), report });
        Self { entry, status, reports: reports.into_inner() }
    }

    /// Fails unless the status is `wanted`, and a failure was reported exactly once.
    pub fn is(&self, wanted: abi::Status) -> Checked {
        let Self { entry, status, reports } = self;
        let words = reports.first().map_or_else(String::new, |words| format!(" ({words})"));
        let (got, expected) = (status_name(*status), status_name(wanted));
        ensure!(*status == wanted, "`{entry}` answered {got}{words}, not {expected}");
        let due = usize::from(![abi::STATUS_OK, abi::STATUS_PENDING].contains(status));
        let count = reports.len();
        ensure!(count == due, "`{entry}` answered {got} and reported {count} errors, not {due}");
        Ok(())
    }

    pub fn ok(&self) -> Checked {
        self.is(abi::STATUS_OK)
    }

    /// Whether the answer is "ok". It fails unless it is that or `other`.
    pub fn ok_or(&self, other: abi::Status) -> Checked<bool> {
        if self.status == other { self.is(other).map(|()| false) } else { self.ok().map(|()| true) }
    }
}

pub fn status_name(status: abi::Status) -> String {
    let names = [
        "ok",
        "invalid",
        "unsupported",
        "out of memory",
        "unavailable",
        "fault",
        "device lost",
        "pending",
    ];
    names.get(status as usize).map_or_else(|| status.to_string(), |name| format!("\"{name}\""))
}

/// Calls an entry of a table, with the session's instance first and an error sink last.
macro_rules! call {
    ($session:expr, $table:expr, $entry:ident $(, $argument:expr)*) => {{
        let (instance, entry) = ($session.instance(), $table.$entry);
        $crate::check::session::Answer::of(stringify!($entry), |error| {
            // SAFETY: the ABI's contract.
            unsafe { entry(instance, $($argument,)* error) }
        })
    }};
}
pub(super) use call;

/// [`call!`], for an entry that must succeed and store a handle or an address.
macro_rules! fetch {
    ($session:expr, $table:expr, $entry:ident $(, $argument:expr)*) => {{
        let mut out = 0_u64;
        let answer = $crate::check::session::call!($session, $table, $entry $(, $argument)*, &raw mut out);
        answer.ok().and_then(|()| {
            $crate::check::report::ensure!(out != 0, "`{}` stored 0", stringify!($entry));
            Ok(out)
        })
    }};
}
pub(super) use fetch;

/// Makes a call that must succeed, and reads the JSON that it wrote, if any.
pub fn json<T: DeserializeOwned>(call: impl FnOnce(abi::JsonSink) -> Answer) -> Checked<Option<T>> {
    unsafe extern "C" fn write(context: *mut (), piece: abi::Bytes) {
        // SAFETY: the context is the vector below, and by the ABI's contract the piece is live.
        unsafe { (*context.cast::<Vec<u8>>()).extend(piece.as_slice()) }
    }
    let mut text = Vec::<u8>::new();
    let answer = call(abi::JsonSink { context: (&raw mut text).cast(), write });
    answer.ok()?;
    (!text.is_empty()).then(|| serde_json::from_slice(&text)).transpose().map_err(|error| {
        Stop::Failed(format!("`{}` wrote JSON that does not fit: {error}", answer.entry))
    })
}

pub fn cancel(is_raised: bool) -> abi::Cancel {
    unsafe extern "C" fn is_cancelled(context: *mut ()) -> u32 {
        context.addr() as u32
    }
    abi::Cancel { context: std::ptr::without_provenance_mut(is_raised.into()), is_cancelled }
}

pub struct Plugin<'a> {
    pub subject: &'a Subject,
    pub tables: RawPlugin,
    config: String,
    /// The first failure in a destructor, which the check in progress is blamed for.
    late: Mutex<Option<Stop>>,
}

impl<'a> Plugin<'a> {
    pub fn load(subject: &'a Subject) -> Checked<Self> {
        // SAFETY: this process exists to find out whether the file keeps the contract.
        let tables = unsafe { RawPlugin::load(&subject.file) }?;
        Ok(Self { subject, tables, config: subject.config.to_string(), late: Mutex::new(None) })
    }

    pub fn config(&self) -> abi::Bytes {
        abi::Bytes::new(self.config.as_bytes())
    }

    pub fn note(&self, dropped: Checked) {
        if let Err(stop) = dropped {
            self.late.lock().get_or_insert(stop);
        }
    }

    /// `found`, unless it is a pass and a destructor has failed since the last call.
    pub fn settle(&self, found: Checked) -> Checked {
        let late = self.late.lock().take();
        found.and(late.map_or(Ok(()), Err))
    }

    /// Skips a check that needs two instances at once, unless the manifest allows them.
    pub fn need_overlap(&self) -> Checked {
        need_overlap(self.subject)
    }
}

pub fn need_overlap(subject: &Subject) -> Checked {
    if subject.manifest.swap == SwapMode::Overlap {
        Ok(())
    } else {
        skip("its `swap` is `restart`")
    }
}

#[derive(Clone, PartialEq, serde::Deserialize)]
pub struct Device {
    pub handle: abi::Device,
    #[serde(flatten)]
    pub facts: DeviceFacts,
}

/// One instance. Dropping it stops and destroys it.
pub struct Session<'a> {
    pub plugin: &'a Plugin<'a>,
    instance: abi::Instance,
    is_running: Mutex<bool>,
}

// SAFETY: the ABI lets any thread use an instance.
unsafe impl Sync for Session<'_> {}

impl<'a> Session<'a> {
    pub fn created(plugin: &'a Plugin<'a>) -> Checked<Self> {
        let (mut instance, tables) = (std::ptr::null_mut(), &plugin.tables);
        // SAFETY: the ABI's contract; the services are never freed.
        Answer::of("create", |error| unsafe {
            (tables.lifecycle.create)(tables.host, &mut instance, error)
        })
        .ok()?;
        Ok(Self { plugin, instance, is_running: Mutex::new(false) })
    }

    pub fn running(plugin: &'a Plugin<'a>) -> Checked<Self> {
        let session = Self::created(plugin)?;
        session.validate()?;
        session.initialize()?;
        session.start()?;
        Ok(session)
    }

    pub fn instance(&self) -> abi::Instance {
        self.instance
    }

    pub fn tables(&self) -> &'a RawPlugin {
        &self.plugin.tables
    }

    pub fn validate(&self) -> Checked {
        let config = self.plugin.config();
        let findings: Option<Vec<Finding>> =
            json(|sink| call!(self, self.tables().lifecycle, validate, config, sink))?;
        for Finding { severity, message, .. } in findings.into_iter().flatten() {
            ensure!(severity != Severity::Error, "`validate` found: {message}");
        }
        Ok(())
    }

    pub fn initialize(&self) -> Checked {
        call!(self, self.tables().lifecycle, initialize, self.plugin.config(), cancel(false)).ok()
    }

    pub fn start(&self) -> Checked {
        call!(self, self.tables().lifecycle, start, cancel(false)).ok()?;
        *self.is_running.lock() = true;
        Ok(())
    }

    pub fn stop(&self) -> Checked {
        *self.is_running.lock() = false;
        call!(self, self.tables().lifecycle, stop, cancel(false)).ok()
    }

    pub fn is_running(&self) -> bool {
        *self.is_running.lock()
    }

    pub fn devices(&self) -> Checked<Vec<Device>> {
        Ok(json(|sink| call!(self, self.tables().device, list, sink))?.unwrap_or_default())
    }

    /// This instance's handle for the hardware that another instance listed.
    pub fn same_as(&self, device: &Device) -> Checked<Device> {
        self.device(&device.facts.stable_id)
    }

    pub fn device(&self, id: &str) -> Checked<Device> {
        let found = self.devices()?.into_iter().find(|own| own.facts.stable_id == id);
        found.ok_or_else(|| {
            Stop::Failed(format!("a second instance has no device with the stable id {id:?}"))
        })
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if self.is_running() {
            self.plugin.note(self.stop());
        }
        self.plugin.note(call!(self, self.tables().lifecycle, destroy).ok());
    }
}
