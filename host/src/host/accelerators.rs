//! Finding and selecting devices.

use std::sync::Arc;

use hotbay_plugin_api::{Backend, Capabilities, DeviceKind, Health, entry_point};

use super::{Core, Criteria};
use crate::budget::{Budget, Cancel};
use crate::catalog::Plugin;
use crate::compute::Accelerator;
use crate::error::{Code, Error, Result};
use crate::supervisor::{Message, Offer};
use crate::task::Task;

/// A host's devices, from [`Host::accelerators`](crate::Host::accelerators).
///
/// They are ranked: GPUs, CPUs, NPUs and others; within a kind by their backend's priority, then
/// dedicated ones first. Hardware that two backends offer, by its PCI address, goes to the one with
/// the higher priority whenever that one can be selected, whatever the preferences.
///
/// Unless said otherwise, a method waits for the first scan to settle, which the config's
/// `timeout_seconds` bounds for each step of each backend.
#[derive(Clone, Copy)]
pub struct Accelerators<'a>(&'a Arc<Core>);

/// How one device fared in a selection.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verdict {
    /// The device.
    pub accelerator: Accelerator,
    /// Whether it met every requirement.
    pub qualified: bool,
    /// Why it was not chosen; none for the one that was.
    pub why_not: Option<String>,
}

impl Core {
    fn offer(&self, cancel: &Cancel, enough: impl Fn(&Accelerator) -> bool) -> Result<Offer> {
        self.process.check()?;
        self.shared.board.offer(&Budget::until(cancel), enough)
    }

    fn select(&self, criteria: &Criteria, cancel: &Cancel) -> Result<Accelerator> {
        let Offer { devices, misconfigured, failures } = self.offer(cancel, |_| false)?;
        misconfigured.map_or(Ok(()), Err)?;
        let mut verdicts = judge(devices, criteria);
        if verdicts.first().is_some_and(|best| best.qualified) {
            return Ok(verdicts.swap_remove(0).accelerator);
        }
        let lost = verdicts.iter().map(|verdict| {
            format!(
                "{}: {}",
                verdict.accelerator.id(),
                verdict.why_not.as_deref().unwrap_or_default()
            )
        });
        Err(no_device("no device fits", lost, &failures))
    }

    fn refresh(&self, built_in: Option<Arc<Plugin>>) -> Result<()> {
        let keepers = self.ask(|reply| Message::Refresh(built_in, reply)).wait()?;
        keepers.into_iter().map(Task::wait).fold(Ok(()), Result::and)
    }
}

/// It takes the code and the help of the backend that is likeliest to be missed.
fn no_device(what: &str, lost: impl Iterator<Item = String>, failures: &[Error]) -> Error {
    let reasons: Vec<_> =
        lost.chain(failures.iter().map(|error| error.message().to_owned())).collect();
    let reasons =
        if reasons.is_empty() { "no backend is running".to_owned() } else { reasons.join("; ") };
    let (code, help) = match failures.first() {
        Some(error) => (error.code().clone(), error.help()),
        None => (
            Code::NO_DEVICE,
            "`hotbay doctor` says why each backend and device is or is not in use",
        ),
    };
    Error::new(code, format!("{what}: {reasons}"), help)
}

/// The device among `rivals` that is the same hardware, through a backend that knows it better.
fn better_way<'a>(device: &Accelerator, rivals: &'a [Accelerator]) -> Option<&'a Accelerator> {
    let own = device.facts();
    let place = own.pci_address.as_ref()?;
    rivals.iter().find(|rival| {
        let facts = rival.facts();
        rival.plugin() != device.plugin()
            && facts.priority > own.priority
            && facts.pci_address.as_ref().is_some_and(|other| other.eq_ignore_ascii_case(place))
    })
}

/// The winner first, then the others that qualified, then the rest.
fn judge(devices: Vec<(Accelerator, Option<String>)>, criteria: &Criteria) -> Vec<Verdict> {
    let (mut qualified, mut others) = (Vec::new(), Vec::new());
    for (accelerator, objection) in devices {
        let mut reasons = objection
            .map_or_else(|| criteria.shortfalls(&accelerator), |objection| vec![objection]);
        let score = criteria
            .scorer
            .as_ref()
            .filter(|_| reasons.is_empty())
            .map_or(0.0, |scorer| scorer(&accelerator));
        reasons.extend(score.is_nan().then(|| "the scorer ruled it out".to_owned()));
        if reasons.is_empty() {
            let is_shared = criteria.prefer_dedicated && !accelerator.facts().dedicated;
            qualified.push((score, is_shared, accelerator));
        } else {
            others.push(Verdict {
                accelerator,
                qualified: false,
                why_not: Some(reasons.join(", and ")),
            });
        }
    }
    let rivals: Vec<_> = qualified.iter().map(|(.., accelerator)| accelerator.clone()).collect();
    let mut doubles = Vec::new();
    qualified.retain(|(.., accelerator)| {
        let Some(better) = better_way(accelerator, &rivals) else { return true };
        let lost = format!("it is the same hardware as {}, which has priority", better.id());
        doubles.push(Verdict {
            accelerator: accelerator.clone(),
            qualified: true,
            why_not: Some(lost),
        });
        false
    });
    qualified.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    let winner = qualified
        .first()
        .map(|(score, is_shared, accelerator)| (*score, *is_shared, accelerator.id()));
    let ranked =
        qualified.into_iter().enumerate().map(|(place, (score, is_shared, accelerator))| {
            let lost =
                winner.as_ref().filter(|_| place > 0).map(|(best, best_is_shared, id)| match () {
                    () if score < *best => format!("it scored {score}, and {id} scored {best}"),
                    () if is_shared != *best_is_shared => format!("{id} has dedicated memory"),
                    () => format!("{id} ranks higher"),
                });
            Verdict { accelerator, qualified: true, why_not: lost }
        });
    ranked.chain(doubles).chain(others).collect()
}

impl<'a> Accelerators<'a> {
    pub(super) fn new(core: &'a Arc<Core>) -> Self {
        Self(core)
    }

    fn devices(self) -> Vec<(Accelerator, Option<String>)> {
        self.0.offer(&Cancel::default(), |_| false).map(|offer| offer.devices).unwrap_or_default()
    }

    /// Waits until every backend of the first scan has started or failed. It fails if one refused
    /// its config, since no other may then stand in for it.
    pub fn initialize(self) -> Result<()> {
        self.0.offer(&Cancel::default(), |_| false)?.misconfigured.map_or(Ok(()), Err)
    }

    /// [`initialize`](Self::initialize), as a future. After it, no other method waits for a start.
    pub fn initialize_async(self) -> Task<()> {
        let core = self.0.clone();
        Task::spawn(move |cancel| core.offer(cancel, |_| false)?.misconfigured.map_or(Ok(()), Err))
    }

    /// Every device of every running backend, in rank order, whether or not it can be selected.
    pub fn list(self) -> Vec<Accelerator> {
        self.devices().into_iter().map(|(accelerator, _)| accelerator).collect()
    }

    /// The length of the [`list`](Self::list).
    pub fn count(self) -> usize {
        self.devices().len()
    }

    /// The device at `index` in the [`list`](Self::list).
    pub fn by_index(self, index: usize) -> Option<Accelerator> {
        self.list().into_iter().nth(index)
    }

    /// The devices of one kind in the [`list`](Self::list), less those whose hardware can be
    /// selected through a backend with a higher priority. So work spread over them meets each once.
    pub fn by_kind(self, kind: DeviceKind) -> Vec<Accelerator> {
        let mut devices = self.devices();
        devices.retain(|(accelerator, _)| accelerator.kind() == kind);
        let selectable = devices.iter().filter(|(_, objection)| objection.is_none());
        let rivals: Vec<_> = selectable.map(|(accelerator, _)| accelerator.clone()).collect();
        let all = devices.into_iter().map(|(accelerator, _)| accelerator);
        all.filter(|accelerator| better_way(accelerator, &rivals).is_none()).collect()
    }

    /// The device with this id, such as `cpu:0`, if the policy allows it; it may be unhealthy.
    /// It returns as soon as that device runs, whatever other backends are doing.
    pub fn by_id(self, id: &str) -> Result<Accelerator> {
        let offer = self.0.offer(&Cancel::default(), |accelerator| accelerator.id() == id)?;
        match offer.devices.iter().find(|(accelerator, _)| accelerator.id() == id) {
            Some((accelerator, Some(objection)))
                if accelerator.health().status < Health::Unhealthy =>
            {
                Err(Error::new(
                    Code::NO_DEVICE,
                    format!("{id}: {objection}"),
                    "choose another device or policy",
                ))
            }
            Some((accelerator, _)) => Ok(accelerator.clone()),
            None => {
                let ids: Vec<_> =
                    offer.devices.iter().map(|(accelerator, _)| accelerator.id()).collect();
                let present =
                    (!ids.is_empty()).then(|| format!("the devices are {}", ids.join(", ")));
                let status = self.0.shared.board.status(0);
                let own = status
                    .plugins
                    .into_iter()
                    .filter(|plugin| id.split(':').next() == Some(&plugin.id));
                let failures: Vec<_> = own.filter_map(|plugin| plugin.error).collect();
                Err(no_device(&format!("there is no device {id}"), present.into_iter(), &failures))
            }
        }
    }

    /// The highest-ranked device that the policy allows and that is healthy now.
    pub fn best(self) -> Result<Accelerator> {
        self.select(&Criteria::new())
    }

    /// [`best`](Self::best), as a future.
    pub fn best_async(self) -> Task<Accelerator> {
        self.select_async(&Criteria::new())
    }

    /// [`best`](Self::best), among devices of one kind.
    pub fn best_of(self, kind: DeviceKind) -> Result<Accelerator> {
        self.select(&Criteria::new().kind(kind))
    }

    /// The [`best`](Self::best) device when first asked, and the same one for as long as it can be
    /// selected. So all parts of a program meet on one device, even if a better one appears.
    pub fn default(self) -> Result<Accelerator> {
        let best = self.best()?;
        let mut default = self.0.default.lock();
        let mut selectable =
            self.devices().into_iter().filter(|(_, objection)| objection.is_none());
        let kept = selectable.find(|(accelerator, _)| Some(accelerator.id()) == *default);
        let chosen = kept.map_or(best, |(accelerator, _)| accelerator);
        *default = Some(chosen.id());
        Ok(chosen)
    }

    /// The best device that meets `criteria`. The error says why each device fell short.
    pub fn select(self, criteria: &Criteria) -> Result<Accelerator> {
        self.0.select(criteria, &Cancel::default())
    }

    /// [`select`](Self::select), as a future.
    pub fn select_async(self, criteria: &Criteria) -> Task<Accelerator> {
        let (core, criteria) = (self.0.clone(), criteria.clone());
        Task::spawn(move |cancel| core.select(&criteria, cancel))
    }

    /// How every device fares against `criteria`, best first.
    pub fn explain(self, criteria: &Criteria) -> Vec<Verdict> {
        judge(self.devices(), criteria)
    }

    /// All that any device in the [`list`](Self::list) can do.
    pub fn capabilities(self) -> Capabilities {
        Capabilities::union(&self.list().iter().map(Accelerator::capabilities).collect::<Vec<_>>())
    }

    /// Applies any change to the files and the config, retries backends that were unavailable,
    /// lists every backend's devices again and checks their health. Handles stay valid.
    pub fn refresh(self) -> Result<()> {
        self.0.refresh(None)
    }

    /// [`refresh`](Self::refresh), as a future.
    pub fn refresh_async(self) -> Task<()> {
        let core = self.0.clone();
        Task::spawn(move |_| core.refresh(None))
    }

    /// Adds a backend that is compiled into the program, and waits for it to start. If it cannot,
    /// that is the error, and it is retried as any other would be.
    pub fn register<B: Backend>(self) -> Result<()> {
        let plugin = Arc::new(Plugin::built_in(B::MANIFEST, entry_point::<B>())?);
        self.0.refresh(Some(plugin.clone()))?;
        let mut plugins = self.0.shared.board.status(0).plugins.into_iter();
        plugins
            .find(|status| status.id == plugin.manifest.id)
            .and_then(|status| status.error)
            .map_or(Ok(()), Err)
    }
}

impl std::fmt::Debug for Accelerators<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Accelerators").finish_non_exhaustive()
    }
}
