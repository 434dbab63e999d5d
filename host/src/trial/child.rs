//! The child's side of a trial.

use std::fs::File;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use hotbay_cases::Case;
use hotbay_cpu_backend::Cpu;
use hotbay_plugin_api::{ErrorKind, entry_point};

use super::protocol::{Build, Findings, PROTOCOL, Report, Request, Stage};
use super::timing::{self, Times};
use crate::backend::{Image, Instance, conflicts};
use crate::child;
use crate::compute::{Examinee, Omitted, claimed_cases};
use crate::error::{Code, Result};
use crate::modules::loaded_modules;
use crate::probe::{ProbeCommand, VARIABLE};
use crate::time_limit::Cancel;

/// A shape in use is shrunk to this [cost](Case::cost), which is 256 MiB of f32 at most.
const LARGEST_SHAPE: usize = 1 << 26;

static IS_HOOKED: AtomicBool = AtomicBool::new(false);

/// Lets hosts in this program try each new plugin in a child process before loading it, so that
/// a build that crashes, hangs or computes wrongly never gets in. It also lets them isolate
/// backends in worker processes. Call it first in `main`.
///
/// The child is this same program. There, this function runs the trial or the worker, and never
/// returns.
pub fn probe_hook() {
    let Some(protocol) = std::env::var_os(VARIABLE) else { return IS_HOOKED.store(true, Relaxed) };
    crate::float_mode::reset();
    #[cfg(unix)]
    crate::backend::serve_if_worker(&protocol);
    let serve = || {
        if protocol != PROTOCOL {
            return Err(io::Error::other("the probe and the host are different releases"));
        }
        let mut line = String::new();
        io::stdin().read_line(&mut line)?;
        // From here on, nothing that a plugin prints can pass for a report.
        let reports = child::claim_stdout().ok_or_else(io::Error::last_os_error)?;
        let child = Child { request: serde_json::from_str(&line)?, reports };
        child::end_with_the_parent()?;
        child.report(&child.run().map_or_else(|it| Report::Failed(it.into()), Report::Finished));
        Ok(())
    };
    child::exit_at_once(serve().inspect_err(|error| eprintln!("{error}")).is_err().into())
}

/// This program, if it calls [`probe_hook`].
pub(crate) fn own_probe_command() -> Option<ProbeCommand> {
    IS_HOOKED.load(Relaxed).then(ProbeCommand::default)
}

pub(super) struct Child {
    pub(super) request: Request,
    reports: File,
}

impl Child {
    fn report(&self, report: &Report) {
        let line = serde_json::to_string(report).expect("a report is plain data");
        // It starts a line of its own. If it cannot be written, the host has gone.
        let _ = (&self.reports).write_all(format!("\n{line}\n").as_bytes());
    }

    pub(super) fn reach(&self, stage: Stage) {
        self.report(&Report::Reached(stage));
    }

    fn open(&self, build: &Build) -> Result<Image> {
        match &build.file {
            Some(file) => Image::open(&build.id, file.as_ref(), &build.siblings),
            None => Image::built_in(&build.id, entry_point::<Cpu>()),
        }
    }

    /// Starts another instance, and never unloads it: it shares its mapping with others.
    pub(super) fn start_for_good(&self, build: &Build) -> Result<ManuallyDrop<Arc<Instance>>> {
        let instance = ManuallyDrop::new(Arc::new(Instance::create(self.open(build)?)?));
        start(&instance, build).map(|()| instance)
    }

    /// Returns the candidate's slowdown, if it was timed.
    fn run(&self) -> Result<Option<f64>> {
        let Request { id, candidate, serving, is_alone, .. } = &self.request;
        if let Some(build) = serving.as_ref().filter(|_| !is_alone).and_then(|it| it.build.as_ref())
        {
            self.reach(Stage::MappingServing);
            // An image that is only dropped stays mapped.
            drop(self.open(build));
        }
        self.reach(Stage::Loading);
        let instance = Arc::new(Instance::create(self.open(candidate)?)?);
        self.reach(Stage::Starting);
        start(&instance, candidate)?;
        candidate.ops.check_table(instance.has_named_ops())?;
        let mut findings = match candidate.ops.is_op_plugin() {
            true => self.try_op_plugin(&instance)?,
            false => self.try_devices(&instance)?,
        };
        findings.libraries =
            loaded_modules().into_iter().skip(1).map(|it| it.path.into()).collect();
        let hands_over = self.request.overlaps && instance.has_handover();
        self.reach(Stage::Unloading);
        drop(instance);

        if hands_over && !findings.passed.is_empty() {
            self.reach(Stage::Swapping);
            let (old, next) = (self.start_for_good(candidate)?, self.start_for_good(candidate)?);
            let mut devices = old.devices()?.into_iter();
            if let Some(device) = devices.find(|it| findings.passed.contains(&it.facts.stable_id)) {
                Examinee { id, instance: &old, device: &device }.rehearse_swap(&next)?;
            }
        }
        let passed = findings.passed.clone();
        self.report(&Report::Found(findings));
        self.time(&passed)
    }

    fn try_devices(&self, instance: &Arc<Instance>) -> Result<Findings> {
        let (mut findings, mut fit, devices) =
            (Findings::default(), Vec::new(), instance.devices()?);
        for device in &devices {
            self.reach(Stage::KnownAnswers);
            let examinee = Examinee { id: &self.request.id, instance, device };
            match examinee.check_known_answers() {
                Ok(_) => fit.push(examinee),
                Err(error) if *error.code() == Code::WRONG_ANSWER => return Err(error),
                Err(error) => findings.errors.push((device.facts.stable_id.clone(), error.into())),
            }
        }
        for &examinee in &fit {
            let facts = &examinee.device.facts;
            let mut passed =
                devices.iter().filter(|it| findings.passed.contains(&it.facts.stable_id));
            let is_new_model = passed.all(|other| other.facts.name != facts.name);
            let ran = self.run_cases(examinee, is_new_model, &mut findings);
            match ran.and_then(|()| {
                if is_new_model { self.try_own_ops(examinee, &mut findings) } else { Ok(()) }
            }) {
                Ok(()) => findings.passed.push(facts.stable_id.clone()),
                Err(error)
                    if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OutOfMemory) =>
                {
                    findings.errors.push((facts.stable_id.clone(), error.into()));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(findings)
    }

    /// The program's shapes go first, with half of the budget. The suite has the rest, on one device
    /// of each model.
    fn run_cases(
        &self,
        examinee: Examinee,
        is_new_model: bool,
        findings: &mut Findings,
    ) -> Result<()> {
        let (Request { budget, runs_suite, .. }, facts) = (&self.request, &examinee.device.facts);
        if budget.is_zero() {
            return Ok(());
        }
        let start = Instant::now();
        let in_use: Vec<_> =
            self.shapes_on(&facts.stable_id).iter().map(|&(case, _)| case).collect();
        let suspects = self.request.suspects.iter().filter(|case| !in_use.contains(case));
        let shapes = in_use.iter().chain(suspects).map(|case| case.shrunk_to(LARGEST_SHAPE));
        findings.omitted += examinee.run_cases(shapes, &in_use, |case| {
            self.reach(Stage::Case(case.to_string()));
            start.elapsed() < *budget / 2
        })?;
        if *runs_suite && is_new_model {
            findings.omitted += self.run_suite(examinee, start + *budget)?;
        }
        Ok(())
    }

    /// Two threads, each with a stream, take the cases in turn. That halves the time, and has the
    /// build work on two streams at once. Of two failures, the earlier case's is returned.
    fn run_suite(&self, examinee: Examinee, deadline: Instant) -> Result<Omitted> {
        let (suite, next) =
            (claimed_cases(&examinee.device.facts.capabilities), AtomicUsize::new(0));
        let work = || {
            let (mut index, mut group) = (0, None);
            let cases = std::iter::from_fn(|| {
                index = next.fetch_add(1, Relaxed);
                suite.get(index).copied()
            });
            let ran = examinee.run_cases(cases, &[], |case| {
                let (op, input) = (case.op(), case.types.0);
                if group.replace((op.clone(), input)) != Some((op.clone(), input)) {
                    self.reach(Stage::Case(format!("{op} of {input}")));
                }
                Instant::now() < deadline
            });
            next.store(suite.len(), Relaxed);
            (index, ran)
        };
        let mut runs = thread::scope(|scope| {
            // With no thread to be had, this one takes every case.
            let other = thread::Builder::new().spawn_scoped(scope, work);
            let mut runs = vec![work()];
            runs.extend(other.map(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic))));
            runs
        });
        runs.sort_by_key(|(index, _)| *index);
        let mut omitted = Omitted::default();
        for (_, ran) in runs {
            omitted += ran?;
        }
        Ok(omitted)
    }

    fn shapes_on(&self, stable_id: &str) -> &[(Case, u64)] {
        let mut devices = self.request.serving.iter().flat_map(|serving| &serving.devices);
        devices.find(|it| it.stable_id == stable_id).map_or(&[], |device| &device.shapes)
    }

    /// Times both builds on the shapes in use, on the devices that have `passed`.
    fn time(&self, passed: &[String]) -> Result<Option<f64>> {
        let Request { id, candidate, serving, budget, slowdown, .. } = &self.request;
        let used: Vec<_> = passed.iter().filter(|it| !self.shapes_on(it).is_empty()).collect();
        let serving =
            serving.as_ref().filter(|it| it.is_timed && !used.is_empty() && !budget.is_zero());
        let Some(serving) = serving.and_then(|serving| serving.build.as_ref()) else {
            return Ok(None);
        };
        // Here the serving build would run on the candidate's libraries, and its time would mean nothing.
        let conflicts =
            serving.file.iter().flat_map(|it| conflicts(id, it.as_ref(), &serving.siblings));
        if conflicts.into_iter().any(|conflict| conflict.foreign.is_some()) {
            return Ok(None);
        }
        self.reach(Stage::TimingServing);
        let old = self.start_for_good(serving)?;
        let old_devices = old.devices()?;
        self.reach(Stage::TimingCandidate);
        let new = self.start_for_good(candidate)?;
        let mut total = Times::default();
        for device in new.devices()?.iter().filter(|it| used.contains(&&it.facts.stable_id)) {
            let stable_id = &device.facts.stable_id;
            let Some(same) = old_devices.iter().find(|it| it.facts.stable_id == *stable_id) else {
                continue;
            };
            let builds = [
                Examinee { id, instance: &old, device: same },
                Examinee { id, instance: &new, device },
            ];
            let reach = |stage| self.reach(stage);
            timing::add_times(
                builds,
                self.shapes_on(stable_id),
                (*budget, *slowdown),
                &reach,
                &mut total,
            )?;
        }
        Ok(total.slowdown())
    }
}

fn start(instance: &Instance, build: &Build) -> Result<()> {
    instance.initialize(&build.config, &Cancel::default())?;
    instance.start(&Cancel::default())
}
