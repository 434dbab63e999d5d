//! The native part of `hotbay.Host`.

use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::Poll;

use hotbay::{Accelerator, Code, Context, Criteria, Error, Subscription};
use parking_lot::Mutex;
use pyo3::prelude::*;
use serde::Deserialize;

use crate::callback::Function;
use crate::device::{Device, Shared, Space};
use crate::error::{Raise, exception, from_json, named, to_json};
use crate::per_process::PerProcess;
use crate::release::{self, Detached};
use crate::task::Task;
use crate::{callback, logs, wait};

/// The hosts of this process.
#[derive(Default)]
pub struct Open {
    all: Mutex<Vec<Weak<Slot>>>,
    /// Those that have not wholly ended.
    running: AtomicUsize,
}

pub static OPEN: PerProcess<Open> = PerProcess::new();

impl Open {
    fn check_process(&self) -> PyResult<()> {
        if std::ptr::eq(self, OPEN.get()) {
            return Ok(());
        }
        let (message, help) =
            ("this handle was made before a fork", "start a new host in the child");
        Err(exception(Error::new(Code::UNAVAILABLE, message, help)))
    }
}

struct Running {
    host: hotbay::Host,
    _counted: Counted,
}

struct Counted(&'static Open);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
        logs::ring();
    }
}

/// A host until it is closed. Its locks are taken only with the GIL.
pub struct Slot {
    running: Mutex<Option<Arc<Running>>>,
    /// So that all handles of one device share its spare streams.
    devices: Mutex<Vec<Weak<Detached<Shared>>>>,
    open: &'static Open,
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(running) = self.running.get_mut().take() {
            drop(Detached::new(running));
        }
    }
}

impl Slot {
    fn running(&self) -> PyResult<Arc<Running>> {
        self.open.check_process()?;
        let running = self.running.lock().clone();
        running.ok_or_else(|| {
            exception(Error::new(Code::UNAVAILABLE, "the host is closed", "start another"))
        })
    }

    /// For what waits for nothing.
    fn ask<T: Send>(&self, py: Python, ask: impl FnOnce(&hotbay::Host) -> T + Send) -> PyResult<T> {
        let running = self.running()?;
        Ok(py.detach(move || ask(&running.host)))
    }

    /// For what may wait until the backends have started.
    fn wait_for<T: Send + 'static>(
        &self,
        py: Python,
        ask: impl FnOnce(&hotbay::Host) -> T + Send + 'static,
    ) -> PyResult<T> {
        let running = self.running()?;
        wait::for_thread(py, move || ask(&running.host))
    }

    fn device(self: &Arc<Self>, accelerator: Accelerator) -> Device {
        let known: Vec<_> = self.devices.lock().iter().filter_map(Weak::upgrade).collect();
        if let Some(shared) = known.iter().find(|it| it.accelerator == accelerator) {
            return Device(shared.clone());
        }
        let device = Device::new(accelerator, Some(self.clone()));
        *self.devices.lock() = known.iter().chain([&device.0]).map(Arc::downgrade).collect();
        device
    }

    fn close(&self, py: Python) -> PyResult<()> {
        let Some(running) = self.running.lock().take() else { return Ok(()) };
        wait::for_thread(py, move || drop(running))?;
        release::collect(py);
        Ok(())
    }
}

/// The best device of the same host as `other` whose memory is in `space`.
pub fn device_for(py: Python, other: &Device, space: Space) -> PyResult<Option<Device>> {
    let Some(Ok(slot)) = other.0.host.clone().map(Arc::downcast::<Slot>) else { return Ok(None) };
    let found = slot.wait_for(py, move |host| {
        let verdicts = host.accelerators().explain(&Criteria::new()).into_iter();
        verdicts
            .filter(|it| it.qualified)
            .map(|it| it.accelerator)
            .find(|it| Space::of(it) == space)
    })?;
    Ok(found.map(|accelerator| slot.device(accelerator)))
}

/// Closes every host of this process.
#[pyfunction]
pub fn close_hosts(py: Python) -> PyResult<()> {
    let all: Vec<_> = OPEN.get().all.lock().iter().filter_map(Weak::upgrade).collect();
    all.iter().try_for_each(|slot| slot.close(py))
}

#[pyfunction]
pub fn count_hosts() -> usize {
    OPEN.get().running.load(SeqCst)
}

/// The keywords of `Host.select`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Wanted {
    kind: Option<hotbay::DeviceKind>,
    min_memory: u64,
    min_free_memory: u64,
    min_compute_capability: Option<(u32, u32)>,
    dtypes: Vec<hotbay::DataType>,
    ops: Vec<hotbay::OpName>,
    features: Vec<String>,
    prefer_dedicated: bool,
}

fn criteria(json: &str) -> PyResult<Criteria> {
    let wanted: Wanted = from_json(json)?;
    let mut all =
        Criteria::new().min_memory(wanted.min_memory).min_free_memory(wanted.min_free_memory);
    all = wanted.dtypes.into_iter().fold(all, Criteria::data_type);
    all = wanted.ops.into_iter().fold(all, Criteria::op);
    all = wanted.features.into_iter().fold(all, Criteria::feature);
    if let Some(kind) = wanted.kind {
        all = all.kind(kind);
    }
    if let Some((major, minor)) = wanted.min_compute_capability {
        all = all.min_compute_capability(major, minor);
    }
    Ok(if wanted.prefer_dedicated { all.prefer_dedicated() } else { all })
}

/// Runs the program's own check, which returns why it refuses the build, if it does. This is the one place where
/// a thread of the host's enters Python.
fn run_check(check: &Py<PyAny>, candidate: &Context) -> Result<(), String> {
    let refusal = Python::try_attach(|py| {
        let device = Device::new(candidate.accelerator().clone(), None);
        let answer =
            callback::call(check.bind(py), (device.clone(),), None).and_then(|it| it.extract());
        // The host refuses a build whose check has kept a handle, which a cycle of garbage could.
        if Arc::strong_count(&device.0) > 1 {
            static COLLECT: Function = Function::new("gc", "collect");
            let _ = COLLECT.get(py).and_then(|collect| callback::call(collect, (), None));
        }
        device.drop_streams(py);
        answer.unwrap_or_else(|error| Some(error.to_string()))
    });
    refusal.unwrap_or_else(|| Some("Python is exiting".to_owned())).map_or(Ok(()), Err)
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    plugins: Vec<PathBuf>,
    packages: Vec<PathBuf>,
    command: PathBuf,
    config_file: Option<PathBuf>,
    config: Option<String>,
    policy: Option<String>,
    isolate: Option<bool>,
    watch: bool,
    builtin: bool,
    remember_crashes: bool,
    check: Option<Py<PyAny>>,
}

#[pyclass(frozen, module = "hotbay._core")]
pub struct Host(Arc<Slot>);

#[pymethods]
impl Host {
    #[new]
    fn new(py: Python, options: Options) -> PyResult<Self> {
        let mut builder = hotbay::Host::builder()
            .probe_command(options.command, &[])
            .watch(options.watch)
            .builtin(options.builtin)
            .remember_crashes(options.remember_crashes);
        builder = options.plugins.into_iter().fold(builder, hotbay::Builder::plugin_dir);
        builder = options.packages.into_iter().fold(builder, hotbay::Builder::package_dir);
        if let Some(file) = options.config_file {
            builder = builder.config_file(file);
        }
        if let Some(config) = options.config {
            builder = builder.config(from_json(&config)?);
        }
        if let Some(policy) = options.policy {
            builder = builder.policy(named("policy", &policy)?);
        }
        if let Some(isolate) = options.isolate {
            builder = builder.isolate(isolate);
        }
        if let Some(check) = options.check {
            builder = builder.check(move |candidate| Ok(run_check(&check, candidate)?));
        }
        let (host, open) = (py.detach(|| builder.start()).or_raise()?, OPEN.get());
        open.running.fetch_add(1, SeqCst);
        let running = Mutex::new(Some(Arc::new(Running { host, _counted: Counted(open) })));
        let slot = Arc::new(Slot { running, devices: Mutex::default(), open });
        let mut all = open.all.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&slot));
        Ok(Self(slot))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        self.0.close(py)
    }

    fn is_open(&self) -> bool {
        self.0.running().is_ok()
    }

    fn is_live(&self, py: Python) -> bool {
        self.0.ask(py, hotbay::Host::is_live).unwrap_or(false)
    }

    fn is_ready(&self, py: Python) -> bool {
        self.0.ask(py, hotbay::Host::is_ready).unwrap_or(false)
    }

    fn status(&self, py: Python) -> PyResult<String> {
        self.0.ask(py, |host| to_json(&host.status()))
    }

    fn prometheus(&self, py: Python) -> PyResult<String> {
        self.0.ask(py, |host| host.status().to_prometheus())
    }

    fn ops(&self, py: Python) -> PyResult<String> {
        self.0.wait_for(py, |host| to_json(&host.ops()))
    }

    fn devices(&self, py: Python) -> PyResult<Vec<Device>> {
        let all = self.0.wait_for(py, |host| host.accelerators().list())?;
        Ok(all.into_iter().map(|it| self.0.device(it)).collect())
    }

    fn device(&self, py: Python, id: Option<String>) -> PyResult<Device> {
        let found = self.0.wait_for(py, move |host| match id {
            Some(id) => host.accelerators().by_id(&id),
            None => host.accelerators().default(),
        });
        Ok(self.0.device(found?.or_raise()?))
    }

    fn select(&self, py: Python, wanted: &str) -> PyResult<Task> {
        let (criteria, slot) = (criteria(wanted)?, self.0.clone());
        let task = self.0.ask(py, |host| host.accelerators().select_async(&criteria))?;
        Ok(Task::new(task, move |it| slot.device(it)))
    }

    /// Each device, whether it qualified, and why it was not chosen.
    fn explain(&self, py: Python, wanted: &str) -> PyResult<Vec<(Device, bool, Option<String>)>> {
        let criteria = criteria(wanted)?;
        let all = self.0.wait_for(py, move |host| host.accelerators().explain(&criteria))?;
        Ok(all
            .into_iter()
            .map(|it| (self.0.device(it.accelerator), it.qualified, it.why_not))
            .collect())
    }

    fn refresh(&self, py: Python) -> PyResult<Task> {
        Ok(Task::new(self.0.ask(py, |host| host.accelerators().refresh_async())?, |()| None::<u8>))
    }

    fn reload(&self, py: Python, id: &str) -> PyResult<Task> {
        Ok(Task::new(self.0.ask(py, |host| host.reload_async(id))?, |swap| to_json(&swap)))
    }

    fn roll_back(&self, py: Python, id: &str) -> PyResult<Task> {
        Ok(Task::new(self.0.ask(py, |host| host.roll_back_async(id))?, |swap| to_json(&swap)))
    }

    fn events(&self, py: Python) -> PyResult<Events> {
        Ok(Events(Arc::new(Mutex::new(self.0.ask(py, hotbay::Host::subscribe)?)), self.0.open))
    }
}

#[pyclass(frozen, module = "hotbay._core")]
pub struct Events(Arc<Mutex<Subscription>>, &'static Open);

#[pymethods]
impl Events {
    /// Its result is the next event as JSON, or nothing once the host has ended. Only the latest task is woken.
    fn next(&self) -> PyResult<Task> {
        self.1.check_process()?;
        let subscription = self.0.clone();
        let next = std::future::poll_fn(move |context| match subscription.try_lock() {
            Some(mut events) => std::pin::pin!(events.next_async()).poll(context).map(Ok),
            None => Poll::Ready(Err(crate::error::invalid(
                "another thread is reading these events",
                "give each reader its own `Host.events()`",
            ))),
        });
        Ok(Task::new(next, |event| event.as_ref().map(to_json)))
    }
}
