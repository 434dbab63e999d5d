//! What the keepers have to show, for selection and status to read without waiting for any.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use hotbay_plugin_api::{BackendKind, DeviceKind, Health};
use parking_lot::{Condvar, Mutex};

use crate::budget::Budget;
use crate::catalog::{Candidate, Catalog, Entry, Refusal};
use crate::compute::{Accelerator, Bay, Device};
use crate::error::{Code, Error, Result};
use crate::observe::{FileStatus, Metrics, PluginStatus, Status};
use crate::policy::Policy;
use crate::state::State;

pub(crate) struct Board {
    sheet: Mutex<Sheet>,
    changed: Condvar,
}

struct Sheet {
    catalog: Arc<Catalog>,
    config_error: Option<Error>,
    posts: BTreeMap<String, Post>,
    /// The first scan has settled, or the host has ended.
    settled: bool,
}

/// One keeper's part.
pub(super) struct Post {
    /// Weak, so that the keeper can tell when the program holds nothing.
    bay: Weak<Bay>,
    /// Without the figures and devices, which are read when asked for.
    pub(super) status: PluginStatus,
    /// The devices on offer, best first.
    pub(super) devices: Vec<Arc<Device>>,
    pub(super) running_since: Option<Instant>,
    pub(super) backend_metrics: BTreeMap<String, f64>,
    /// The candidates that were tried, and what became of each.
    pub(super) fates: Vec<(Arc<Candidate>, State, Option<Error>)>,
    /// The keeper has acted on the first scan.
    pub(super) settled: bool,
}

impl Post {
    pub(super) fn status(&self) -> PluginStatus {
        let known = self.bay.upgrade().map(|bay| bay.all_devices()).unwrap_or_default();
        let devices: Vec<_> = known.iter().map(|device| device.status()).collect();
        let uptime = self.running_since.map(|since| since.elapsed()).unwrap_or_default();
        PluginStatus {
            health: devices.iter().map(|device| device.health).max().unwrap_or_default(),
            metrics: Metrics::new(uptime, &devices, self.backend_metrics.clone()),
            devices,
            ..self.status.clone()
        }
    }
}

/// Why the policy or its health keeps a device from being selected.
fn objection(accelerator: &Accelerator, policy: Policy) -> Option<String> {
    let health = accelerator.health();
    match policy {
        Policy::RequireGpu if accelerator.kind() != DeviceKind::Gpu => {
            Some("the policy requires a GPU".to_owned())
        }
        _ if health.status >= Health::Unhealthy => {
            Some(format!("it is {}: {}", health.status, health.reason))
        }
        _ => None,
    }
}

impl Sheet {
    fn policy(&self) -> Policy {
        self.catalog.settings.policy
    }

    /// Every device on offer, best first.
    fn accelerators(&self) -> Vec<Accelerator> {
        let mut all = Vec::new();
        for post in self.posts.values() {
            let Some(bay) = post.bay.upgrade() else { continue };
            all.extend(
                post.devices.iter().map(|device| Accelerator::new(bay.clone(), device.clone())),
            );
        }
        all.retain(|accelerator| {
            self.policy() != Policy::CpuOnly || accelerator.kind() == DeviceKind::Cpu
        });
        all.sort_by_cached_key(|accelerator| {
            let facts = accelerator.facts();
            // An NPU comes after the CPU, since it may offer very little.
            let kind = [DeviceKind::Gpu, DeviceKind::Cpu, DeviceKind::Npu]
                .iter()
                .position(|&kind| kind == facts.kind);
            (kind.unwrap_or(usize::MAX), Reverse(facts.priority), !facts.dedicated)
        });
        all
    }

    fn selectable(&self) -> Vec<Accelerator> {
        let mut all = self.accelerators();
        all.retain(|accelerator| objection(accelerator, self.policy()).is_none());
        all
    }

    /// A backend that is down because of its config. Nothing may quietly stand in for it.
    fn misconfigured(&self) -> Option<&Error> {
        let down = self.posts.values().filter(|post| post.status.serving.is_none());
        down.filter_map(|post| post.status.error.as_ref())
            .find(|error| *error.code() == Code::BAD_CONFIG)
    }

    /// The errors of backends that are down, those that are not for the CPU first.
    fn failures(&self) -> Vec<(bool, &Error)> {
        let is_for_cpu = |id| {
            let mut plugins =
                self.catalog.entries_of(id).into_iter().filter_map(|entry| entry.plugin.as_ref());
            plugins.any(|plugin| plugin.manifest.capabilities.kinds.contains(&BackendKind::CPU))
        };
        let down = self.posts.iter().filter(|(_, post)| post.status.serving.is_none());
        let mut failures: Vec<_> = down
            .filter_map(|(id, post)| Some((is_for_cpu(id), post.status.error.as_ref()?)))
            .collect();
        failures.sort_by_key(|(is_for_cpu, _)| *is_for_cpu);
        failures
    }

    fn file_status(&self, entry: &Entry) -> FileStatus {
        let (state, error) = match &entry.verdict {
            Err(Refusal::Disabled) => (State::Disabled, None),
            Err(_) => (State::Rejected, entry.error()),
            Ok(candidate) => {
                let post = self.posts.get(&candidate.plugin.manifest.id);
                let fates = post.map_or(&[][..], |post| &post.fates);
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

    fn is_ready(&self) -> bool {
        self.misconfigured().is_none() && !self.selectable().is_empty()
    }

    fn is_live(&self) -> bool {
        let mut devices = self
            .posts
            .values()
            .filter_map(|post| post.bay.upgrade())
            .flat_map(|bay| bay.all_devices());
        devices.all(|device| device.health().status != Health::Critical)
    }
}

/// The devices on offer at one moment.
pub(crate) struct Offer {
    /// Best first, each with what keeps it from being selected.
    pub(crate) devices: Vec<(Accelerator, Option<String>)>,
    pub(crate) misconfigured: Option<Error>,
    /// Why other backends offer nothing, the likeliest to have a GPU first.
    pub(crate) failures: Vec<Error>,
}

impl Board {
    pub(super) fn new(catalog: Arc<Catalog>) -> Self {
        let sheet = Sheet { catalog, config_error: None, posts: BTreeMap::new(), settled: false };
        Self { sheet: Mutex::new(sheet), changed: Condvar::new() }
    }

    fn change<R>(&self, change: impl FnOnce(&mut Sheet) -> R) -> R {
        let result = change(&mut self.sheet.lock());
        self.changed.notify_all();
        result
    }

    pub(super) fn set_catalog(&self, catalog: Arc<Catalog>, config_error: Option<Error>) {
        self.change(|sheet| (sheet.catalog, sheet.config_error) = (catalog, config_error));
    }

    pub(super) fn add_post(&self, id: &str, bay: &Arc<Bay>) {
        let post = Post {
            bay: Arc::downgrade(bay),
            status: PluginStatus::new(id),
            devices: Vec::new(),
            running_since: None,
            backend_metrics: BTreeMap::new(),
            fates: Vec::new(),
            settled: false,
        };
        self.change(|sheet| sheet.posts.insert(id.to_owned(), post));
    }

    pub(super) fn remove_post(&self, id: &str) {
        self.change(|sheet| sheet.posts.remove(id));
    }

    pub(super) fn post<R>(&self, id: &str, change: impl FnOnce(&mut Post) -> R) -> R {
        self.change(|sheet| change(sheet.posts.get_mut(id).expect("a keeper has a post")))
    }

    pub(super) fn keepers_have_settled(&self) -> bool {
        self.sheet.lock().posts.values().all(|post| post.settled)
    }

    pub(super) fn is_settled(&self) -> bool {
        self.sheet.lock().settled
    }

    pub(super) fn settle(&self) {
        self.change(|sheet| sheet.settled = true);
    }

    pub(super) fn close(&self) {
        self.change(|sheet| (sheet.settled, sheet.posts) = (true, BTreeMap::new()));
    }

    pub(super) fn selectable(&self) -> Vec<Accelerator> {
        self.sheet.lock().selectable()
    }

    /// The device used in place of a preferred GPU, and why.
    pub(super) fn fallback(&self) -> Option<(String, String)> {
        let sheet = self.sheet.lock();
        let best =
            sheet.selectable().into_iter().next().filter(|best| best.kind() != DeviceKind::Gpu)?;
        if sheet.policy() != Policy::PreferGpu || sheet.misconfigured().is_some() {
            return None;
        }
        let gpus = sheet.accelerators().into_iter().filter(|gpu| gpu.kind() == DeviceKind::Gpu);
        let sick = gpus
            .filter_map(|gpu| Some(format!("{}: {}", gpu.id(), objection(&gpu, sheet.policy())?)));
        let down = sheet.failures().into_iter().filter(|(is_for_cpu, _)| !is_for_cpu);
        let reasons: Vec<_> =
            sick.chain(down.map(|(_, error)| format!("{error} [{}]", error.code()))).collect();
        Some((
            best.id(),
            if reasons.is_empty() {
                "no backend offers a GPU".to_owned()
            } else {
                reasons.join("; ")
            },
        ))
    }

    /// Waits until the first scan has settled, or sooner until some device is `enough`.
    pub(crate) fn offer(
        &self,
        budget: &Budget,
        enough: impl Fn(&Accelerator) -> bool,
    ) -> Result<Offer> {
        let since = Instant::now();
        let mut sheet = self.sheet.lock();
        while !sheet.settled && !sheet.accelerators().iter().any(&enough) {
            budget.check(since, "waiting for the backends to start")?;
            self.changed.wait_for(&mut sheet, std::time::Duration::from_millis(50));
        }
        let judged = |accelerator| {
            let objection = objection(&accelerator, sheet.policy());
            (accelerator, objection)
        };
        Ok(Offer {
            devices: sheet.accelerators().into_iter().map(judged).collect(),
            misconfigured: sheet.misconfigured().cloned(),
            failures: sheet.failures().into_iter().map(|(_, error)| error.clone()).collect(),
        })
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.sheet.lock().is_ready()
    }

    pub(crate) fn is_live(&self) -> bool {
        self.sheet.lock().is_live()
    }

    pub(crate) fn status(&self, missed_events: u64) -> Status {
        let sheet = self.sheet.lock();
        let settings = &sheet.catalog.settings;
        Status {
            live: sheet.is_live(),
            ready: sheet.is_ready(),
            policy: settings.policy,
            config_file: settings.file.clone(),
            config_error: sheet.config_error.clone(),
            plugin_dirs: settings.plugin_dirs(),
            plugins: sheet.posts.values().map(Post::status).collect(),
            files: sheet.catalog.entries.iter().map(|entry| sheet.file_status(entry)).collect(),
            missed_events,
        }
    }
}
