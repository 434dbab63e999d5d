//! A device's health, from its backend's own check, its answers and its rate of faults.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hotbay_cases::{Case, exact_cases};
use hotbay_plugin_api::{DeviceFacts, ErrorKind, Health, HealthReport};

use super::evidence::Evidence;
use super::shared::Shared;
use crate::backend::Space;
use crate::bay::{Bay, Device, ServingGuard};
use crate::compute::{Exam, Examinee, Guest, Omitted, Party};
use crate::definition::Offering;
use crate::error::{Code, Error};
use crate::time_limit::Cancel;

/// Each check runs this many of the shapes in use, each shrunk to this [cost](Case::cost).
const SHAPES: (usize, usize) = (4, 1 << 21);
/// It also runs this many of the suite's cases for the ops and types in use, among those of at most
/// this cost.
const SUITE: (usize, usize) = (16, 1 << 16);
/// It runs the examples of named ops that are in use, and as many of their shapes as of the built-in
/// ops', if those span at most this many bytes.
const MOST_OP_BYTES: usize = 1 << 20;
/// No case is begun after this long.
const BUDGET: Duration = Duration::from_millis(50);

/// A device is unhealthy when, between two checks, at least this many calls were the backend's
/// faults, and at least one call in this many. Fewer make it degraded.
const UNHEALTHY_FAULTS: u64 = 3;
const UNHEALTHY_ONE_IN: u64 = 4;

/// One round of checks.
pub(super) struct Round {
    pub(super) generation: u64,
    /// Counts the rounds, each of which takes other cases.
    pub(super) number: usize,
    /// Whether to run cases, besides the known answers.
    pub(super) takes_cases: bool,
    /// The stable ids of the devices on which the generation once passed the cases.
    pub(super) passed: Vec<String>,
    /// The evidence of the round before. Its cases are run again until they pass.
    pub(super) earlier: Vec<Evidence>,
    /// Raised once the backend's own check has returned, and only known answers remain.
    pub(super) answered: Cancel,
    pub(super) limit: Duration,
    pub(super) shared: Arc<Shared>,
    /// The generation's named ops.
    pub(super) ops: Offering,
}

/// What one round of checks found.
pub(super) struct Findings {
    pub(super) generation: u64,
    pub(super) reports: Vec<(Arc<Device>, HealthReport)>,
    pub(super) evidence: Vec<Evidence>,
    pub(super) metrics: Option<BTreeMap<String, f64>>,
}

impl Round {
    /// Asks the backend about each device, and then computes on those that are in use or in trouble.
    /// Others are left alone, since a check makes a context on a GPU.
    pub(super) fn check(&self, bay: &Arc<Bay>, serving: ServingGuard) -> Findings {
        bay.sweep();
        let devices = serving.listed();
        let own: Vec<_> = devices.iter().map(|&(_, handle)| serving.health(handle)).collect();
        let metrics = serving.metrics().inspect_err(|error| {
            if error.kind() != ErrorKind::Unsupported {
                tracing::warn!("no metrics: {error}");
            }
        });
        self.answered.raise();
        let mut evidence = Vec::new();
        let reports = devices.into_iter().zip(own).filter_map(|((device, handle), own)| {
            // A worker that was killed under the check says nothing about the device.
            if own.as_ref().is_err_and(|error| is_crash(error) && error.kind() != ErrorKind::Fault)
            {
                return None;
            }
            let report = own.clone().unwrap_or_else(|error| report_of(&error));
            let fault = own.err().filter(|error| error.kind() == ErrorKind::Fault);
            let status = device.health().status;
            let has_named_calls = self.shared.ops.is_in_use(device.plugin());
            let is_due = (status > Health::Healthy
                || device.is_in_use()
                || has_named_calls && self.ops.is_op_plugin())
                && report.status < Health::Unhealthy;
            if status == Health::Critical || !(is_due || fault.is_some()) {
                return Some((device, report));
            }
            // If the generation has been replaced or stopped meanwhile, there is nothing to report.
            let permit = bay.permit_own_check(self.limit).ok();
            let _permit = permit.filter(|it| it.serving.is_same_as(&serving))?;
            let listed = device.listed(handle);
            let examinee =
                Examinee { id: device.plugin(), instance: serving.instance(), device: &listed };
            // Beside an error is the case that gave it, and whether it came of the named ops.
            let computed = match fault {
                Some(fault) => Err((fault, None, self.ops.is_op_plugin())),
                None if self.ops.is_op_plugin() => Ok(()),
                None => {
                    self.compute(examinee, &device).map_err(|(error, case)| (error, case, false))
                }
            };
            let computed =
                computed.and_then(|()| match has_named_calls || self.ops.is_op_plugin() {
                    true => self.compute_named(examinee).map_err(|error| (error, None, true)),
                    false => Ok(()),
                });
            let report = match computed {
                // A device that the program has filled is not ill.
                Err((error, case, is_named)) if error.kind() != ErrorKind::OutOfMemory => {
                    let again =
                        || serving.health(handle).and_then(|_| self.compute_named(examinee));
                    let found = match is_named {
                        true => Evidence::of_named_op(&listed.facts.stable_id, &error, again),
                        false => Evidence::gather(examinee, &error, case),
                    };
                    // A crash fails the work of every stream, so it is the check's only if it repeats.
                    if is_crash(&error) && found.as_ref().is_none_or(|it| !it.repeats) {
                        return None;
                    }
                    evidence.extend(found);
                    self.report_on(&error, case.is_some(), &listed.facts)
                }
                _ => report,
            };
            Some((device, report))
        });
        let reports = reports.collect();
        Findings { generation: self.generation, reports, evidence, metrics: metrics.ok() }
    }

    /// Beside an error is the case that gave it, if the known answers did not.
    fn compute(&self, examinee: Examinee, device: &Device) -> Result<(), (Error, Option<Case>)> {
        let is_suspect = device.health().status > Health::Healthy;
        let known = if is_suspect { examinee.check_known_answers() } else { examinee.spot_check() };
        known.map_err(|error| (error, None))?;
        let (cases, start, mut last) = (self.cases(device), Instant::now(), None);
        let ran = examinee.run_cases(cases, &[], |case| {
            last = Some(*case);
            start.elapsed() < BUDGET
        });
        ran.map(drop).map_err(|error| (error, last))
    }

    /// `own` is the device to run the named ops on, unless it only stands in for an op plugin.
    fn compute_named(&self, own: Examinee) -> Result<(), Error> {
        let guest = Guest::new(own.id, &self.ops, own.instance.guard());
        let check = |party: Party| {
            party.check_examples(&|_| {})?;
            let memory = Space::of(&party.ground.device.facts).memory();
            let shapes =
                self.ops.definitions.iter().flat_map(|it| self.shared.ops.shapes_of(it.name()));
            let shapes = shapes.filter(|(sort, case, _)| {
                self.takes_cases && *sort == memory && case.bytes() <= MOST_OP_BYTES
            });
            let shapes: Vec<_> = shapes.map(|(_, case, _)| case).collect();
            let deadline = Instant::now() + BUDGET;
            let mut exam = Exam {
                deadline,
                most_bytes: MOST_OP_BYTES,
                announce: &|_| {},
                omitted: Omitted::default(),
            };
            exam.run_cases(party, &self.some_of(&shapes, SHAPES.0))
        };
        match self.ops.memory {
            None => check(Party { guest: &guest, ground: own }),
            // With no device to run on, there is nothing to hold against an op plugin.
            memory => self
                .shared
                .board
                .with_party(&guest, (memory, self.limit), |it| Ok(check(it)))
                .unwrap_or(Ok(())),
        }
    }

    /// This round's share of a list. The step is a prime that is longer than any list, so that every case
    /// gets its turn.
    fn some_of<C: Clone>(&self, all: &[C], count: usize) -> Vec<C> {
        let turns = self.number * count..self.number * count + count.min(all.len());
        turns.map(|turn| all[turn % all.len() * 100_003 % all.len()].clone()).collect()
    }

    /// Only ops and types that the program uses are run, so that no new code is loaded.
    fn cases(&self, device: &Device) -> Vec<Case> {
        let shapes = device.shapes.in_use().into_iter().filter(|_| self.takes_cases);
        let shapes: Vec<_> = shapes.map(|(case, _)| case.shrunk_to(SHAPES.1)).collect();
        let mut seen = HashSet::new();
        let ops =
            shapes.iter().map(|case| (case.op(), case.types)).filter(|it| seen.insert(it.clone()));
        let suite = ops.flat_map(|(op, types)| exact_cases(&op, types));
        let suite: Vec<_> = suite.filter(|case| case.cost() <= SUITE.1).collect();
        let stable_id = &device.facts().stable_id;
        let failed =
            self.earlier.iter().filter(|it| it.device == *stable_id).filter_map(|it| it.case);
        failed.chain(self.some_of(&shapes, SHAPES.0)).chain(self.some_of(&suite, SUITE.0)).collect()
    }

    fn report_on(&self, error: &Error, was_case: bool, facts: &DeviceFacts) -> HealthReport {
        let mut report = report_of(error);
        // A build that never passed the cases may always have been so, and release 1.0 let it serve.
        if was_case && !self.passed.contains(&facts.stable_id) && report.status == Health::Unhealthy
        {
            report.status = Health::Degraded;
        }
        report
    }
}

fn is_crash(error: &Error) -> bool {
    *error.code() == Code::BACKEND_CRASHED
}

fn report_of(error: &Error) -> HealthReport {
    match error.kind() {
        ErrorKind::DeviceLost => Device::lost(error),
        // A backend need not have a check of its own.
        ErrorKind::Unsupported => HealthReport::healthy(),
        _ => HealthReport::new(Health::Unhealthy, error.message()),
    }
}

/// One device's counts at the last check, and its health as last announced.
pub(super) struct Record {
    pub(super) device: Arc<Device>,
    pub(super) announced: Health,
    calls: u64,
    faults: u64,
}

impl Record {
    pub(super) fn new(device: Arc<Device>) -> Self {
        Self { device, announced: Health::Unknown, calls: 0, faults: 0 }
    }

    /// Sets the device's health to the worse of `report` and what its calls since last time show.
    pub(super) fn judge(&mut self, report: HealthReport) {
        let (calls, faults, last) = self.restart();
        let status = match faults {
            0 => Health::Healthy,
            UNHEALTHY_FAULTS.. if faults * UNHEALTHY_ONE_IN >= calls => Health::Unhealthy,
            _ => Health::Degraded,
        };
        let reason = last.filter(|_| faults > 0).map(|last| {
            format!("{faults} of {calls} calls failed in the backend; the last: {last}")
        });
        let by_faults = HealthReport::new(status, reason.unwrap_or_default());
        self.device.set_health(if by_faults.status > report.status { by_faults } else { report });
    }

    /// Starts counting anew. Returns the calls and faults since last time, and the last fault.
    pub(super) fn restart(&mut self) -> (u64, u64, Option<Error>) {
        let now = self.device.meter.read();
        let since =
            (now.calls.saturating_sub(self.calls), now.faults - self.faults, now.last_fault);
        (self.calls, self.faults) = (now.calls, now.faults);
        since
    }
}
