//! Chooses how thoroughly the next generation is vetted, and against what.

use std::sync::Arc;
use std::time::Duration;

use hotbay_plugin_api::{Health, SwapMode};

use super::Keeper;
use crate::bay::Device;
use crate::catalog::Candidate;
use crate::error::Code;
use crate::supervisor::generation::{Generation, Terms, runs_isolated};
use crate::supervisor::plan::Plan;
use crate::trial::{NamedTerms, Serving, ServingDevice};

impl Keeper {
    /// A generation for the candidate that `plan` has chosen.
    pub(super) fn new_generation(&mut self, candidate: &Arc<Candidate>, plan: &Plan) -> Generation {
        let is_alike = |other: &Candidate| {
            other.has_code_of(candidate)
                && other.has_libraries_of(candidate)
                && other.config == candidate.config
        };
        let kept = self
            .probation
            .kept(candidate)
            .filter(|it| is_alike(&it.candidate) && plan.is_going_back);
        let current = self.running().filter(|current| !is_alike(&current.candidate));
        let terms = Terms {
            // A last resort needs only what release 1.0 asked for.
            budget: if plan.last_resort.is_some() {
                Duration::ZERO
            } else {
                candidate.rollout.trial
            },
            serving: current.map(|current| self.describe(current, candidate, plan)),
            replaces_other_code: current.is_some_and(|it| !it.candidate.has_code_of(candidate)),
            is_alone: runs_isolated(candidate)
                || self.current.as_ref().is_some_and(Generation::is_isolated),
            has_served: kept.is_some(),
            named: self.named_terms(candidate, plan),
        };
        self.generations += 1;
        let mut generation = Generation::new(
            (&self.shared, &self.tell),
            candidate,
            terms,
            self.generations,
            self.current.is_none(),
        );
        generation.outcome.passed = kept.map(|kept| kept.passed.clone()).unwrap_or_default();
        generation.doubt.clone_from(&plan.last_resort);
        generation.flaw =
            plan.last_resort.clone().filter(|doubt| *doubt.code() != Code::QUARANTINED);
        generation
    }

    fn named_terms(&self, candidate: &Candidate, plan: &Plan) -> NamedTerms {
        let (offering, registry) = (&candidate.plugin.ops, &self.shared.ops);
        let mut shapes: Vec<_> =
            offering.definitions.iter().flat_map(|it| registry.shapes_of(it.name())).collect();
        shapes.retain(|(memory, ..)| !offering.is_op_plugin() || *memory == offering.memory);

        // The build that the host or the operator is leaving is no measure of the one before it. Nor is
        // there anything new to compare when a build is only reloaded.
        let is_going_back =
            self.running().is_some_and(|Generation { candidate: current, .. }| {
                let is_removed = !plan.candidates.iter().any(|it| it.has_code_of(current));
                plan.is_going_back
                    || self.probation.kept(candidate).is_some()
                    || is_removed && candidate.plugin.rank() <= current.plugin.rank()
                    || current.has_code_of(candidate) && current.config == candidate.config
            });
        // During the first scan, which provider serves is only a matter of which started first.
        let mut rivals = if registry.is_settled() || !shapes.is_empty() {
            registry.serving()
        } else {
            Vec::new()
        };
        rivals.retain(|(provider, rank)| {
            let is_rival =
                offering.definitions.iter().any(|it| provider.offering.find(it.name()).is_some());
            is_rival && !rank.is_doubted && candidate.rollout.compares && !is_going_back
        });
        let compared_with: Vec<_> =
            rivals.iter().map(|(provider, _)| provider.id.clone()).collect();
        NamedTerms {
            shapes,
            references: compared_with
                .iter()
                .filter_map(|id| self.shared.board.build_of(id))
                .collect(),
            compared_with,
            // A build that will only get what the best provider declines may well be slower.
            is_timed: rivals.first().is_some_and(|(best, rank)| {
                best.id == self.id
                    || offering.is_op_plugin() && self.priority(candidate) >= rank.priority
            }),
            ground: None,
        }
    }

    fn describe(&self, current: &Generation, candidate: &Candidate, plan: &Plan) -> Serving {
        let listed = self.bay.listed_devices();
        let is_healthy = |device: &Arc<Device>| device.health().status <= Health::Degraded;
        let devices = (listed.iter())
            .map(|device| ServingDevice {
                stable_id: device.facts().stable_id.clone(),
                is_working: device.is_in_use() && is_healthy(device),
                shapes: device.shapes.in_use(),
            })
            .collect();
        let (old, new) = (&current.candidate.plugin, &candidate.plugin);
        let is_other_code = !current.candidate.has_code_of(candidate);
        // Speed is no reason to keep a build that is ailing, or that the operator is leaving for an
        // older one.
        let is_upgrade = new.rank() >= old.rank()
            && plan.candidates.iter().any(|it| it.has_code_of(&current.candidate));
        Serving {
            build: current.as_reference().filter(|_| is_other_code),
            is_timed: is_upgrade
                && [old, new].iter().all(|it| it.manifest.swap == SwapMode::Overlap)
                && !plan.is_serving_doubted
                && listed.iter().all(is_healthy),
            devices,
        }
    }
}
