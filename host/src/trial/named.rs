//! The child's part of a trial that is about named ops.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Instant;

use hotbay_plugin_api::OpMemory;

use super::child::Child;
use super::protocol::{Build, Findings, Stage};
use super::timing::{Times, race};
use crate::backend::{Instance, ListedDevice, Space, conflicts};
use crate::bay::stand_in;
use crate::compute::{Comparison, Exam, Examinee, Guest, Omitted, Party, Turn};
use crate::definition::OpCase;
use crate::error::{Code, Error, Result};

/// A shape in use whose operands span more bytes than this is left out.
const MOST_BYTES: usize = 512 << 20;
/// Only the shapes that make the most work are timed.
const MOST_TIMED: usize = 8;

/// A backend, with its devices.
struct Ground(Guest, Vec<ListedDevice>);

impl Ground {
    fn of(guest: Guest) -> Result<Self> {
        let devices = guest.instance.devices()?;
        Ok(Self(guest, devices))
    }

    fn device_for(&self, memory: Option<OpMemory>) -> Option<Examinee<'_>> {
        let device = self.1.iter().find(|device| Space::of(&device.facts).memory() == memory)?;
        Some(Examinee { id: &self.0.id, instance: self.0.instance.instance(), device })
    }
}

/// A provider that serves, started here.
struct Reference {
    ground: Ground,
    _instance: ManuallyDrop<Arc<Instance>>,
}

impl Reference {
    /// `shared` is the device for an op plugin, if there is one.
    fn party<'a>(
        &'a self,
        memory: Option<OpMemory>,
        shared: Option<Examinee<'a>>,
    ) -> Option<Party<'a>> {
        let guest = &self.ground.0;
        let ground = match guest.offering.memory {
            Some(own) => shared.filter(|_| Some(own) == memory),
            None => self.ground.device_for(memory),
        };
        Some(Party { guest, ground: ground? })
    }
}

fn guest(build: &Build, instance: &Arc<Instance>) -> Guest {
    Guest::new(&build.id, &build.ops, instance.guard())
}

impl Child {
    fn announce(&self, turn: Turn) {
        self.reach(match turn {
            Turn::Candidate(case) => Stage::NamedCase(case.to_string()),
            Turn::Reference => Stage::Reference,
        });
    }

    /// Tries an op plugin on a backend that has its sort of memory.
    pub(super) fn try_op_plugin(&self, instance: &Arc<Instance>) -> Result<Findings> {
        let (guest, mut findings) = (guest(&self.request.candidate, instance), Findings::default());
        let mut try_on =
            |ground: Examinee<'_>| self.try_ops(Party { guest: &guest, ground }, &mut findings);
        self.reach(Stage::Reference);
        if guest.offering.memory == Some(OpMemory::Host) {
            Examinee::on_own_cpu(0, try_on)?;
        } else {
            let none = || Error::new(Code::NO_DEVICE, "no backend has a device for it", "");
            let build = self.request.named.ground.as_ref().ok_or_else(none)?;
            let backend = self.start_for_good(build)?;
            let ground = Ground::of(self::guest(build, &backend))?;
            try_on(ground.device_for(guest.offering.memory).ok_or_else(none)?)?;
        }
        findings.passed.push(stand_in().facts.stable_id);
        Ok(findings)
    }

    /// Tries a backend's own named ops on one of its devices.
    pub(super) fn try_own_ops(&self, ground: Examinee, findings: &mut Findings) -> Result<()> {
        let guest = guest(&self.request.candidate, ground.instance);
        if guest.offering.definitions.is_empty() {
            Ok(())
        } else {
            self.try_ops(Party { guest: &guest, ground }, findings)
        }
    }

    /// The comparisons go first, with half of the budget. The checks on made-up cases have the rest.
    fn try_ops(&self, candidate: Party, findings: &mut Findings) -> Result<()> {
        let (request, announce) = (&self.request, &|turn: Turn| self.announce(turn));
        candidate.check_examples(announce)?;
        if request.budget.is_zero() {
            return Ok(());
        }
        let (start, memory) = (Instant::now(), Space::of(&candidate.ground.device.facts).memory());
        let in_use = request.named.shapes.iter().filter(|(sort, ..)| *sort == memory);
        let in_use: Vec<_> = in_use.map(|(_, case, calls)| (case.clone(), *calls)).collect();
        let mut comparison =
            Comparison::new(candidate, in_use.iter().map(|(case, _)| case.clone()).collect());
        let deadline = start + request.budget / 2;
        let mut exam =
            Exam { deadline, most_bytes: MOST_BYTES, announce, omitted: Omitted::default() };

        for (index, build) in request.named.references.iter().enumerate() {
            if comparison.is_complete() {
                break;
            }
            self.reach(Stage::Reference);
            let Some(reference) = self.start_reference(build, findings)? else { continue };
            let Some(party) = reference.party(memory, Some(candidate.ground)) else { continue };
            if let Some(failure) = comparison.with(party, &mut exam)? {
                findings.uncompared = Some(failure.into());
            }
            if index == 0 && request.named.is_timed {
                findings.op_slowdown = self.time_ops([party, candidate], &in_use)?;
            }
        }
        comparison.finish(&mut exam)?;
        if request.runs_suite {
            exam.deadline = Instant::now() + request.budget / 2;
            exam.run_suite(candidate)?;
        }
        findings.omitted += exam.omitted;
        Ok(())
    }

    fn start_reference(&self, build: &Build, findings: &mut Findings) -> Result<Option<Reference>> {
        // Here it would run on the candidate's libraries, and agreeing with it would prove nothing.
        let conflicts =
            build.file.iter().flat_map(|it| conflicts(&build.id, it.as_ref(), &build.siblings));
        if let Some(conflict) = conflicts.into_iter().find(|conflict| conflict.foreign.is_some()) {
            findings.uncompared = Some(conflict.error.into());
            return Ok(None);
        }
        let instance = self.start_for_good(build)?;
        Ok(Some(Reference { ground: Ground::of(guest(build, &instance))?, _instance: instance }))
    }

    /// How many times as long the second party takes as the first, on the shapes that both take.
    fn time_ops(&self, parties: [Party; 2], shapes: &[(OpCase, u64)]) -> Result<Option<f64>> {
        let (deadline, mut total) = (Instant::now() + self.request.budget, Times::default());
        let shapes = shapes.iter().filter(|(case, _)| case.bytes() <= MOST_BYTES).take(MOST_TIMED);
        parties[0].with_runner(|theirs| {
            parties[1].with_runner(|ours| {
                for (case, calls) in shapes.take_while(|_| Instant::now() < deadline) {
                    let (Ok(old), Ok(new)) = (theirs.stage(case), ours.stage(case)) else {
                        continue;
                    };
                    let time = |side: usize, repeats| {
                        self.announce(if side == 0 {
                            Turn::Reference
                        } else {
                            Turn::Candidate(case)
                        });
                        [&old, &new][side].time(repeats)
                    };
                    // Whatever is wrong with an answer has been found by now.
                    if let Ok(times) = race(time, deadline, self.request.slowdown) {
                        total.add(times, *calls as f64);
                    }
                }
                self.reach(Stage::Reference);
                Ok(())
            })
        })?;
        Ok(total.slowdown())
    }
}
