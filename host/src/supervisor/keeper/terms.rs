//! Chooses how thoroughly the next generation is vetted, and against what.

use std::sync::Arc;
use std::time::Duration;

use hotbay_cpu_backend::Cpu;
use hotbay_plugin_api::{Backend, Health, SwapMode};

use super::Keeper;
use crate::bay::Device;
use crate::catalog::Candidate;
use crate::error::Code;
use crate::supervisor::generation::{Generation, Terms, runs_isolated};
use crate::supervisor::plan::Plan;
use crate::trial::{Build, Serving, ServingDevice};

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
        // Of the built-in backends, the child is sure to have only the CPU's.
        let is_at_hand = old.path().is_some() || old.is_built_from(Cpu::MANIFEST);
        // Speed is no reason to keep a build that is ailing, or that the operator is leaving for an
        // older one.
        let is_upgrade = new.rank() >= old.rank()
            && plan.candidates.iter().any(|it| it.has_code_of(&current.candidate));
        Serving {
            build: (is_other_code && is_at_hand)
                .then(|| Build::of(&current.candidate, current.staged.as_deref())),
            is_timed: is_upgrade
                && [old, new].iter().all(|it| it.manifest.swap == SwapMode::Overlap)
                && !plan.is_serving_doubted
                && listed.iter().all(is_healthy),
            devices,
        }
    }
}
