//! Keeps the registry of named ops in step with the keeper's generation.

use std::sync::Arc;

use hotbay_plugin_api::Health;

use super::Keeper;
use crate::bay::{Provider, Rank};
use crate::catalog::{Candidate, Plugin};
use crate::error::Result;
use crate::observe::EventKind;
use crate::supervisor::generation::Generation;
use crate::time_limit::TimeLimit;

impl Keeper {
    pub(super) fn is_op_plugin(&self) -> bool {
        self.current.as_ref().is_some_and(Generation::is_op_plugin)
    }

    /// Whether the program has anything that needs the generation.
    pub(super) fn is_in_use(&self) -> bool {
        self.bay.is_in_use() || self.is_op_plugin() && self.shared.ops.is_in_use(&self.id)
    }

    pub(super) fn priority(&self, candidate: &Candidate) -> i32 {
        let given = self.settings().plugins.get(&self.id).and_then(|own| own.priority);
        given.unwrap_or(candidate.plugin.manifest.op_priority)
    }

    fn rank(&self, generation: &Generation) -> Rank {
        Rank {
            priority: self.priority(&generation.candidate),
            modified: generation.candidate.plugin.modified,
            is_doubted: generation.doubt.is_some(),
            is_unwanted: false,
        }
    }

    /// Tells the registry how the serving generation stands. A backend that is unwanted or unhealthy
    /// keeps its place, since only the handles on its own devices can reach it.
    pub(super) fn update_rank(&self, serving: &Generation) {
        let mut rank = self.rank(serving);
        if serving.is_op_plugin() {
            let devices = self.bay.listed_devices();
            rank.is_doubted |=
                devices.iter().any(|device| device.health().status >= Health::Unhealthy);
            rank.is_unwanted = self.standing.is_unwanted;
        }
        self.shared.ops.set_rank(&self.id, rank);
    }

    /// Has a started generation make a plan for each of the program's handles, if it has named ops or
    /// replaces one that has. It takes no call until the caller has it [`serve`](Self::serve), and the
    /// caller must otherwise withdraw it.
    pub(super) fn enlist(
        &self,
        next: &Generation,
        limit: &TimeLimit,
    ) -> Result<Option<Arc<Provider>>> {
        let has_ops = |it: &Generation| !it.candidate.plugin.ops.definitions.is_empty();
        if !has_ops(next) && !self.current.as_ref().is_some_and(has_ops) {
            return Ok(None);
        }
        // At a start the older file wins, as it did when the newer one arrived.
        let own = &next.candidate.plugin;
        if !self.shared.ops.is_settled() {
            let is_older =
                |it: &Plugin| (it.modified, &it.manifest.id) < (own.modified, &own.manifest.id);
            self.catalog.check_signatures(own, is_older)?;
        }
        let provider = self.bay.provider(&self.id, &next.candidate.plugin.ops, next.guard());
        let (registry, rank, own) = (self.shared.ops.clone(), self.rank(next), provider.clone());
        let enlisted = limit.run("preparing the named ops in use", move |watch| {
            registry.enlist(&own, rank, &|| watch.proceed())
        });
        enlisted.map(|()| Some(provider)).inspect_err(|_| self.shared.ops.withdraw(&self.id, false))
    }

    pub(super) fn serve(&self, provider: Option<Arc<Provider>>) {
        if let Some(provider) = provider {
            self.shared.ops.serve(&provider);
        }
    }

    /// Offers the ops of a generation that had been withdrawn for a stop.
    pub(super) fn offer_again(&self, generation: &Generation, limit: &TimeLimit) {
        match self.enlist(generation, limit) {
            Ok(provider) => self.serve(provider),
            Err(error) => generation
                .emit(EventKind::Error { error: error.about("its named ops are not offered") }),
        }
    }
}
