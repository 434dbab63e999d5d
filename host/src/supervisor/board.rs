//! What the keepers have to show. Selection and status read it without waiting for any keeper.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hotbay_plugin_api::{BackendKind, Health, OpMemory};
use parking_lot::{Condvar, Mutex};

use crate::backend::Space;
use crate::bay::{Bay, Device, is_stand_in};
use crate::catalog::{Candidate, Catalog, Entry, Refusal};
use crate::compute::Accelerator;
use crate::error::{Error, Result};
use crate::observe::{FileStatus, Metrics, PluginStatus, Status};
use crate::selection::{Down, Offer};
use crate::state::State;
use crate::time_limit::TimeLimit;
use crate::trial::Build;

/// How often a wait for the first scan looks whether it has been cancelled.
const CANCEL_POLL: Duration = Duration::from_millis(50);

pub(crate) struct Board {
    contents: Mutex<Contents>,
    changed: Condvar,
}

struct Contents {
    catalog: Arc<Catalog>,
    config_error: Option<Error>,
    rows: BTreeMap<String, Row>,
    /// The first scan has settled, or the host has ended.
    settled: bool,
}

/// What the keeper of one id shows.
pub(super) struct Row {
    bay: Arc<Bay>,
    /// Without the figures and the devices, which are read from the bay when they are asked for.
    pub(super) status: PluginStatus,
    /// The devices on offer, best first.
    pub(super) devices: Vec<Arc<Device>>,
    /// What it takes to start the serving build in a trial, if that can be done.
    pub(super) build: Option<Build>,
    pub(super) running_since: Option<Instant>,
    pub(super) probation_end: Option<Instant>,
    pub(super) backend_metrics: BTreeMap<String, f64>,
    /// The candidates that were tried, and what became of each.
    pub(super) fates: Vec<(Arc<Candidate>, State, Option<Error>)>,
    /// The keeper has acted on the first scan.
    pub(super) settled: bool,
}

impl Row {
    pub(super) fn status(&self) -> PluginStatus {
        let all = self.bay.all_devices();
        let devices: Vec<_> = all.iter().map(|device| device.status()).collect();
        let uptime = self.running_since.map(|since| since.elapsed()).unwrap_or_default();
        PluginStatus {
            health: devices.iter().map(|device| device.health).max().unwrap_or_default(),
            metrics: Metrics::new(uptime, &devices, self.backend_metrics.clone()),
            probation_left: self
                .probation_end
                .and_then(|end| end.checked_duration_since(Instant::now())),
            worker_pid: self.bay.worker_pid(),
            devices: devices
                .into_iter()
                .zip(all)
                .filter(|(_, it)| !is_stand_in(&it.facts()))
                .map(|it| it.0)
                .collect(),
            ops: self.bay.op_statuses(),
            ..self.status.clone()
        }
    }

    fn is_live(&self) -> bool {
        let is_lost = |device: &Arc<Device>| device.health().status == Health::Critical;
        !self.bay.is_stalled() && !self.bay.all_devices().iter().any(is_lost)
    }
}

impl Contents {
    fn is_op_plugin(&self, id: &str) -> bool {
        let mut plugins =
            self.catalog.entries_of(id).into_iter().filter_map(|entry| entry.plugin.as_ref());
        plugins.next().is_some_and(|first| first.ops.is_op_plugin())
            && plugins.all(|it| it.ops.is_op_plugin())
    }

    fn offer(&self) -> Offer {
        let devices = self.rows.values().flat_map(|row| {
            row.devices.iter().map(|device| Accelerator::new(row.bay.clone(), device.clone()))
        });
        let is_for_cpu = |id| {
            let entries = self.catalog.entries_of(id).into_iter();
            let mut plugins = entries.filter_map(|entry| entry.plugin.as_ref());
            plugins.any(|plugin| plugin.manifest.capabilities.kinds.contains(&BackendKind::CPU))
        };
        let down = self.rows.iter().filter_map(|(id, Row { status, .. })| {
            let error = status
                .error
                .clone()
                .filter(|_| status.serving.is_none() && !self.is_op_plugin(id))?;
            let priority = self.catalog.settings.plugin(id).priority.unwrap_or(0);
            Some(Down { plugin: id.clone(), is_for_cpu: is_for_cpu(id), priority, error })
        });
        Offer::new(&self.catalog.settings, devices.collect(), down.collect())
    }

    fn file_status(&self, entry: &Entry) -> FileStatus {
        let (state, error) = match &entry.verdict {
            Err(Refusal::Disabled) => (State::Disabled, None),
            Err(Refusal::Library) => (State::Library, None),
            Err(_) => (State::Rejected, entry.error()),
            Ok(candidate) => {
                let row = self.rows.get(&candidate.plugin.manifest.id);
                let fates = row.map_or(&[][..], |row| &row.fates);
                let is_it = |other: &Candidate| {
                    other.has_code_of(candidate) && other.plugin.path() == candidate.plugin.path()
                };
                match fates.iter().find(|(other, ..)| is_it(other)) {
                    Some((_, state, error)) => (*state, error.clone()),
                    None if fates.is_empty() => (State::Discovered, None),
                    None => (State::Shadowed, None),
                }
            }
        };
        let build = entry.plugin.as_ref().map(|plugin| plugin.build());
        FileStatus {
            path: entry.path.clone(),
            id: entry.id().map(str::to_owned),
            version: build.as_ref().map(|build| build.version.clone()),
            sha256: build.and_then(|build| build.sha256),
            state,
            error,
        }
    }

    fn is_live(&self) -> bool {
        self.rows.values().all(Row::is_live)
    }
}

impl Board {
    pub(super) fn new(catalog: Arc<Catalog>) -> Self {
        let contents =
            Contents { catalog, config_error: None, rows: BTreeMap::new(), settled: false };
        Self { contents: Mutex::new(contents), changed: Condvar::new() }
    }

    fn change<R>(&self, change: impl FnOnce(&mut Contents) -> R) -> R {
        let result = change(&mut self.contents.lock());
        self.changed.notify_all();
        result
    }

    pub(super) fn set_catalog(&self, catalog: Arc<Catalog>, config_error: Option<Error>) {
        self.change(|all| (all.catalog, all.config_error) = (catalog, config_error));
    }

    pub(super) fn add_row(&self, id: &str, bay: &Arc<Bay>) {
        let row = Row {
            bay: bay.clone(),
            status: PluginStatus::new(id),
            devices: Vec::new(),
            build: None,
            running_since: None,
            probation_end: None,
            backend_metrics: BTreeMap::new(),
            fates: Vec::new(),
            settled: false,
        };
        self.change(|all| all.rows.insert(id.to_owned(), row));
    }

    pub(super) fn remove_row(&self, id: &str) {
        self.change(|all| all.rows.remove(id));
    }

    pub(super) fn row<R>(&self, id: &str, change: impl FnOnce(&mut Row) -> R) -> R {
        self.change(|all| change(all.rows.get_mut(id).expect("a keeper has a row")))
    }

    /// A worker may die after its backend's row has gone, since handles can outlive the host.
    pub(super) fn count_crash(&self, id: &str) {
        self.change(|all| all.rows.get_mut(id).map(|row| row.status.crashes += 1));
    }

    pub(super) fn bay_of(&self, id: &str) -> Option<Arc<Bay>> {
        self.contents.lock().rows.get(id).map(|row| row.bay.clone())
    }

    pub(super) fn build_of(&self, id: &str) -> Option<Build> {
        self.contents.lock().rows.get(id)?.build.clone()
    }

    /// A backend that runs in this process, and has a device with this sort of memory.
    pub(super) fn ground(&self, memory: Option<OpMemory>) -> Option<(Arc<Bay>, Option<Build>)> {
        let has_it = |row: &&Row| {
            row.devices.iter().any(|device| Space::of(&device.facts()).memory() == memory)
        };
        let all: Vec<_> = self
            .contents
            .lock()
            .rows
            .values()
            .filter(has_it)
            .map(|it| (it.bay.clone(), it.build.clone()))
            .collect();
        all.into_iter().find(|(bay, _)| bay.serving().is_ok_and(|serving| !serving.is_isolated()))
    }

    /// Waits until the keeper of every backend has acted on the first scan.
    pub(super) fn wait_for_backends(&self, limit: &TimeLimit) -> Result<()> {
        let mut all = self.contents.lock();
        // An id that has any op plugin among its files may be waiting here itself.
        let is_ready = |all: &Contents, id: &str| {
            let mut plugins =
                all.catalog.entries_of(id).into_iter().filter_map(|entry| entry.plugin.as_ref());
            plugins.any(|it| it.ops.is_op_plugin())
                || all.rows.get(id).is_some_and(|row| row.settled)
        };
        while !(all.settled || all.catalog.ids().all(|id| is_ready(&all, id))) {
            limit.check_cancels("waiting for the backends to start")?;
            self.changed.wait_for(&mut all, CANCEL_POLL);
        }
        Ok(())
    }

    pub(super) fn keepers_have_settled(&self) -> bool {
        self.contents.lock().rows.values().all(|row| row.settled)
    }

    pub(super) fn is_settled(&self) -> bool {
        self.contents.lock().settled
    }

    pub(super) fn settle(&self) {
        self.change(|all| all.settled = true);
    }

    pub(super) fn close(&self) {
        self.change(|all| (all.settled, all.rows) = (true, BTreeMap::new()));
    }

    /// What is on offer now, even if backends are still starting.
    pub(crate) fn offer(&self) -> Offer {
        self.contents.lock().offer()
    }

    /// Waits until the first scan has settled, or sooner until some device is `enough`.
    pub(crate) fn settled_offer(
        &self,
        limit: &TimeLimit,
        enough: impl Fn(&Accelerator) -> bool,
    ) -> Result<Offer> {
        let mut contents = self.contents.lock();
        loop {
            let offer = contents.offer();
            if contents.settled || offer.all().any(&enough) {
                return Ok(offer);
            }
            limit.check_cancels("waiting for the backends to start")?;
            self.changed.wait_for(&mut contents, CANCEL_POLL);
        }
    }

    pub(crate) fn is_live(&self) -> bool {
        self.contents.lock().is_live()
    }

    pub(crate) fn status(&self, missed_events: u64) -> Status {
        let all = self.contents.lock();
        let settings = &all.catalog.settings;
        Status {
            live: all.is_live(),
            ready: all.offer().is_ready(),
            policy: settings.policy,
            config_file: settings.file.clone(),
            config_error: all.config_error.clone(),
            plugin_dirs: settings.plugin_dirs(),
            plugins: all.rows.values().map(Row::status).collect(),
            files: all.catalog.entries.iter().map(|entry| all.file_status(entry)).collect(),
            missed_events,
        }
    }
}
