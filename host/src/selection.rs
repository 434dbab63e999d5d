//! Ranking devices, and choosing among them. Every such rule is here.

mod criteria;
mod verdict;

use std::cmp::Reverse;

use hotbay_plugin_api::{DeviceKind, Health};

pub use criteria::Criteria;
pub use verdict::Verdict;

use crate::compute::Accelerator;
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
    /// Why the policy or its health keeps it from being selected.
    objection: Option<String>,
}

/// A backend that is not running.
pub(crate) struct Down {
    pub(crate) plugin: String,
    pub(crate) is_for_cpu: bool,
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
    pub(crate) fn new(policy: Policy, mut devices: Vec<Accelerator>, mut down: Vec<Down>) -> Self {
        devices.retain(|device| policy != Policy::CpuOnly || device.kind() == DeviceKind::Cpu);
        devices.sort_by_cached_key(|device| {
            let facts = device.facts();
            // An NPU comes after the CPU, since it may offer very little.
            let kinds = [DeviceKind::Gpu, DeviceKind::Cpu, DeviceKind::Npu];
            let kind = kinds.iter().position(|&kind| kind == facts.kind).unwrap_or(kinds.len());
            (kind, Reverse(facts.priority), !facts.dedicated)
        });
        down.sort_by_key(|down| down.is_for_cpu);
        let offered =
            |accelerator| Offered { objection: objection(&accelerator, policy), accelerator };
        Self { policy, devices: devices.into_iter().map(offered).collect(), down }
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
        let devices = self.devices.iter().map(|it| (it.accelerator.clone(), it.objection.clone()));
        verdict::judge(devices, criteria)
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
        let rivals: Vec<_> = self.selectable().filter(|it| it.kind() == kind).cloned().collect();
        let own = self.all().filter(|device| device.kind() == kind);
        own.filter(|device| verdict::better_way(device, &rivals).is_none()).cloned().collect()
    }

    /// The device with this id, if the policy allows it. It may be unhealthy.
    pub(crate) fn by_id(&self, id: &str) -> Result<Accelerator> {
        match self.devices.iter().find(|offered| offered.accelerator.id() == id) {
            Some(Offered { accelerator, objection: Some(objection) })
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
        let best = self.selectable().next().filter(|best| best.kind() != DeviceKind::Gpu)?;
        if self.policy != Policy::PreferGpu || self.check_configs().is_err() {
            return None;
        }
        let gpus = self.devices.iter().filter(|it| it.accelerator.kind() == DeviceKind::Gpu);
        let ill = gpus.filter_map(|gpu| {
            Some(format!("{}: {}", gpu.accelerator.id(), gpu.objection.as_ref()?))
        });
        let down = self.down.iter().filter(|down| !down.is_for_cpu);
        let down = down.map(|Down { error, .. }| format!("{error} [{}]", error.code()));
        Some((best.id(), joined(ill.chain(down), "no backend offers a GPU")))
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
