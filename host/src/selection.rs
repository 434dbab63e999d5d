//! Ranking devices, and choosing among them. Every such rule is here.

mod criteria;
mod verdict;

use std::cmp::Reverse;

use hotbay_plugin_api::{DeviceKind, Health};

pub use criteria::Criteria;
pub use verdict::Verdict;

use crate::compute::Accelerator;
use crate::config::Settings;
use crate::error::{Code, Error, Result};
use crate::policy::Policy;

/// The devices that a host has at one moment, and why it has no others.
#[derive(Default)]
pub(crate) struct Offer {
    policy: Policy,
    /// Best first.
    devices: Vec<Offered>,
    /// The backends that are not for the CPU come first, since those are likeliest to be missed.
    down: Vec<Down>,
}

struct Offered {
    accelerator: Accelerator,
    priority: Priority,
    /// Why the policy or its health keeps it from being selected.
    objection: Option<String>,
}

/// The operator's priority of a device, which is 0 if there is none, and then its priority among the
/// devices of its kind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Priority(i32, i32);

/// A backend that is not running.
pub(crate) struct Down {
    pub(crate) plugin: String,
    pub(crate) is_for_cpu: bool,
    /// The operator's, or 0.
    pub(crate) priority: i32,
    pub(crate) error: Error,
}

fn objection(accelerator: &Accelerator, policy: Policy) -> Option<String> {
    let health = accelerator.health();
    if policy == Policy::RequireGpu && accelerator.kind() != DeviceKind::Gpu {
        return Some("the policy requires a GPU".to_owned());
    }
    let is_ill = health.status >= Health::Unhealthy;
    is_ill.then(|| format!("it is {}: {}", health.status, health.reason))
}

impl Offer {
    /// Ranks `devices`. Those that tie stay in the order given.
    pub(crate) fn new(settings: &Settings, devices: Vec<Accelerator>, mut down: Vec<Down>) -> Self {
        let policy = settings.policy;
        let offered = |accelerator: Accelerator| {
            let given = settings.plugins.get(accelerator.plugin()).and_then(|own| own.priority);
            let priority =
                Priority(given.unwrap_or(0), given.unwrap_or(accelerator.facts().priority));
            Offered { objection: objection(&accelerator, policy), priority, accelerator }
        };
        let is_allowed =
            |it: &Accelerator| policy != Policy::CpuOnly || it.kind() == DeviceKind::Cpu;
        let mut devices: Vec<_> = devices.into_iter().filter(is_allowed).map(offered).collect();
        devices.sort_by_cached_key(|&Offered { ref accelerator, priority, .. }| {
            let facts = accelerator.facts();
            // An NPU comes after the CPU, since it may offer very little.
            let kinds = [DeviceKind::Gpu, DeviceKind::Cpu, DeviceKind::Npu];
            let kind = kinds.iter().position(|&kind| kind == facts.kind).unwrap_or(kinds.len());
            let can = &facts.capabilities;
            let ability = (can.ops.len(), can.languages.len(), can.data_types.len());
            (Reverse(priority.0), kind, Reverse(priority.1), !facts.dedicated, Reverse(ability))
        });
        down.sort_by_key(|down| down.is_for_cpu);
        Self { policy, devices, down }
    }

    /// Every device, best first, whether or not it can be selected.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Accelerator> {
        self.devices.iter().map(|offered| &offered.accelerator)
    }

    pub(crate) fn selectable(&self) -> impl Iterator<Item = &Accelerator> {
        let selectable = self.devices.iter().filter(|offered| offered.objection.is_none());
        selectable.map(|offered| &offered.accelerator)
    }

    /// Fails if a backend is down because of its config. No other may quietly stand in for it.
    pub(crate) fn check_configs(&self) -> Result<()> {
        match self.down.iter().find(|down| *down.error.code() == Code::BAD_CONFIG) {
            Some(down) => Err(down.error.clone()),
            None => Ok(()),
        }
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.check_configs().is_ok() && self.selectable().next().is_some()
    }

    /// The winner first, then the others that qualified, then the rest.
    pub(crate) fn judge(&self, criteria: &Criteria) -> Vec<Verdict> {
        verdict::judge(&self.devices, criteria)
    }

    pub(crate) fn select(&self, criteria: &Criteria) -> Result<Accelerator> {
        self.check_configs()?;
        let mut verdicts = self.judge(criteria);
        if verdicts.first().is_some_and(|best| best.qualified) {
            return Ok(verdicts.swap_remove(0).accelerator);
        }
        let reasons = verdicts.into_iter().map(|verdict| {
            format!("{}: {}", verdict.accelerator.id(), verdict.why_not.unwrap_or_default())
        });
        Err(no_device("no device fits", reasons, self.down.iter().collect()))
    }

    /// The devices of one kind, less those whose hardware can be selected in a better way.
    pub(crate) fn of_kind(&self, kind: DeviceKind) -> Vec<Accelerator> {
        let own = || self.devices.iter().filter(|it| it.accelerator.kind() == kind);
        let rivals: Vec<_> = own().filter(|it| it.objection.is_none()).collect();
        let best_ways = own().filter(|device| verdict::better_way(device, &rivals).is_none());
        best_ways.map(|device| device.accelerator.clone()).collect()
    }

    /// The device with this id, if the policy allows it. It may be unhealthy.
    pub(crate) fn by_id(&self, id: &str) -> Result<Accelerator> {
        match self.devices.iter().find(|offered| offered.accelerator.id() == id) {
            Some(Offered { accelerator, objection: Some(objection), .. })
                if accelerator.health().status < Health::Unhealthy =>
            {
                let help = "choose another device or policy";
                Err(Error::new(Code::NO_DEVICE, format!("{id}: {objection}"), help))
            }
            Some(offered) => Ok(offered.accelerator.clone()),
            None => {
                let ids: Vec<_> = self.all().map(Accelerator::id).collect();
                let others =
                    (!ids.is_empty()).then(|| format!("the devices are {}", ids.join(", ")));
                let own =
                    self.down.iter().filter(|down| id.split(':').next() == Some(&down.plugin));
                Err(no_device(&format!("there is no device {id}"), others, own.collect()))
            }
        }
    }

    /// The id of the device that is used in place of a preferred GPU, and why.
    pub(crate) fn fallback(&self) -> Option<(String, String)> {
        let best = self.devices.iter().find(|it| it.objection.is_none())?;
        if best.accelerator.kind() == DeviceKind::Gpu
            || self.policy != Policy::PreferGpu
            || self.check_configs().is_err()
        {
            return None;
        }
        // The best device stands in only for those that the operator has not ranked below it.
        let (rank, mut gpus) = (best.priority.0, self.devices.iter());
        let is_gpu = |it: &&Offered| it.accelerator.kind() == DeviceKind::Gpu;
        let ill =
            gpus.clone().filter(is_gpu).filter(|gpu| gpu.priority.0 >= rank).filter_map(|gpu| {
                Some(format!("{}: {}", gpu.accelerator.id(), gpu.objection.as_ref()?))
            });
        let down = self.down.iter().filter(|down| !down.is_for_cpu && down.priority >= rank);
        let down = down.map(|Down { error, .. }| format!("{error} [{}]", error.code()));
        let reasons: Vec<_> = ill.chain(down).collect();
        let is_chosen = reasons.is_empty() && (rank > 0 || gpus.any(|it| is_gpu(&it)));
        let reason = joined(reasons.into_iter(), "no backend offers a GPU");
        (!is_chosen).then(|| (best.accelerator.id(), reason))
    }
}

fn joined(reasons: impl Iterator<Item = String>, if_none: &str) -> String {
    let reasons: Vec<_> = reasons.collect();
    if reasons.is_empty() { if_none.to_owned() } else { reasons.join("; ") }
}

/// The error takes its code and its help from the first backend that is `down`.
fn no_device(what: &str, reasons: impl IntoIterator<Item = String>, down: Vec<&Down>) -> Error {
    let reasons = reasons.into_iter().chain(down.iter().map(|it| it.error.message().to_owned()));
    let message = format!("{what}: {}", joined(reasons, "no backend is running"));
    match down.first() {
        Some(Down { error, .. }) => Error::new(error.code().clone(), message, error.help()),
        None => {
            let help = "`hotbay doctor` says why each backend and device is or is not in use";
            Error::new(Code::NO_DEVICE, message, help)
        }
    }
}
