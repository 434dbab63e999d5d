//! Finding and selecting devices.

use std::sync::Arc;

use hotbay_plugin_api::__export::Deviceless;
use hotbay_plugin_api::{Backend, Capabilities, DeviceKind, OpPlugin, entry_point};

use super::core::Core;
use crate::catalog::Plugin;
use crate::compute::Accelerator;
use crate::error::Result;
use crate::selection::{Criteria, Offer, Verdict};
use crate::task::Task;
use crate::time_limit::Cancel;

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

impl<'a> Accelerators<'a> {
    pub(super) fn new(core: &'a Arc<Core>) -> Self {
        Self(core)
    }

    fn offer(self) -> Result<Offer> {
        self.0.offer(&Cancel::default(), |_| false)
    }

    /// Waits until every backend of the first scan has started or failed. It fails if one refused
    /// its config, since no other may then stand in for it.
    pub fn initialize(self) -> Result<()> {
        self.offer()?.check_configs()
    }

    /// [`initialize`](Self::initialize), as a future. After it, no other method waits for a start.
    pub fn initialize_async(self) -> Task<()> {
        let core = self.0.clone();
        self.0.selecting.spawn(move |cancel| core.offer(cancel, |_| false)?.check_configs())
    }

    /// Every device of every running backend, in rank order, whether or not it can be selected.
    pub fn list(self) -> Vec<Accelerator> {
        self.offer().unwrap_or_default().all().cloned().collect()
    }

    /// The length of the [`list`](Self::list).
    pub fn count(self) -> usize {
        self.list().len()
    }

    /// The device at `index` in the [`list`](Self::list).
    pub fn by_index(self, index: usize) -> Option<Accelerator> {
        self.list().into_iter().nth(index)
    }

    /// The devices of one kind in the [`list`](Self::list), less those whose hardware can be
    /// selected through a backend with a higher priority. So work spread over them meets each once.
    pub fn by_kind(self, kind: DeviceKind) -> Vec<Accelerator> {
        self.offer().unwrap_or_default().of_kind(kind)
    }

    /// The device with this id, such as `cpu:0`, if the policy allows it; it may be unhealthy.
    /// It returns as soon as that device runs, whatever other backends are doing.
    pub fn by_id(self, id: &str) -> Result<Accelerator> {
        self.0.offer(&Cancel::default(), |accelerator| accelerator.id() == id)?.by_id(id)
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
        let offer = self.offer()?;
        let best = offer.select(&Criteria::new())?;
        let mut default = self.0.default.lock();
        let is_default =
            |it: &&Accelerator| default.as_ref().is_some_and(|was| Arc::ptr_eq(was, it.device()));
        let chosen = offer.selectable().find(is_default).cloned().unwrap_or(best);
        *default = Some(chosen.device().clone());
        Ok(chosen)
    }

    /// The best device that meets `criteria`. The error says why each device fell short.
    pub fn select(self, criteria: &Criteria) -> Result<Accelerator> {
        self.offer()?.select(criteria)
    }

    /// [`select`](Self::select), as a future.
    pub fn select_async(self, criteria: &Criteria) -> Task<Accelerator> {
        let (core, criteria) = (self.0.clone(), criteria.clone());
        self.0.selecting.spawn(move |cancel| core.offer(cancel, |_| false)?.select(&criteria))
    }

    /// How every device fares against `criteria`, best first.
    pub fn explain(self, criteria: &Criteria) -> Vec<Verdict> {
        self.offer().unwrap_or_default().judge(criteria)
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
        self.0.refreshing.spawn(move |_| core.refresh(None))
    }

    /// Adds a backend that is compiled into the program, and waits for it to start. If it cannot,
    /// that is the error, and it is retried as any other would be.
    pub fn register<B: Backend>(self) -> Result<()> {
        let plugin = Arc::new(Plugin::built_in(B::MANIFEST, entry_point::<B>())?);
        self.0.refresh(Some(plugin.clone()))?;
        let mut plugins = self.0.shared.board.status(0).plugins.into_iter();
        match plugins.find(|status| status.id == plugin.manifest.id).and_then(|it| it.error) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// [`register`](Self::register), for an op plugin.
    pub fn register_ops<P: OpPlugin>(self) -> Result<()> {
        self.register::<Deviceless<P>>()
    }
}

impl std::fmt::Debug for Accelerators<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Accelerators").finish_non_exhaustive()
    }
}
