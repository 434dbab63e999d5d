//! What a generation must pass before it serves: its trial, the checks in this process, and the
//! program's own check.

use std::time::{Duration, Instant};

use hotbay_cases::Case;
use hotbay_cpu_backend::Cpu;
use hotbay_plugin_api::{Backend, ErrorKind, OpMemory, catch_panic};

use super::named::OpVetting;
use super::{Generation, usable_devices};
use crate::backend::{ListedDevice, Op, Staged};
use crate::bay::is_stand_in;
use crate::compute::{Examinee, Guest, claimed_cases, unsupported_in_use};
use crate::config::Settings;
use crate::error::{Code, Error, Result};
use crate::observe::EventKind;
use crate::supervisor::shared::ProgramCheck;
use crate::time_limit::{TimeLimit, Watch};
use crate::trial::{Build, NamedTerms, Refusal, Serving, Trial, omission};

/// In the program's own process, a shape in use is shrunk to this [cost](Case::cost).
pub(in crate::supervisor) const LARGEST_SHAPE: usize = 1 << 22;

/// How thoroughly a generation is vetted.
#[derive(Clone)]
pub(in crate::supervisor) struct Terms {
    /// How long the cases may take on each device. With none, only the known answers are checked.
    pub(in crate::supervisor) budget: Duration,
    /// The generation that it would replace, unless that is the same build with the same config.
    pub(in crate::supervisor) serving: Option<Serving>,
    /// That generation is of another build.
    pub(in crate::supervisor) replaces_other_code: bool,
    /// It will not share a process with the generation that it would replace.
    pub(in crate::supervisor) is_alone: bool,
    /// The build served in this process until lately. It needs no trial, and only the known answers
    /// are checked again.
    pub(in crate::supervisor) has_served: bool,
    pub(in crate::supervisor) named: NamedTerms,
}

fn no_trial() -> Error {
    let message =
        "files are loaded with no trial in a child process, so a bad one can crash this program";
    let help = "call `hotbay::probe_hook()` first in `main`, or set `Builder::probe_command`";
    Error::new(Code::UNSUPPORTED, message, help)
}

impl Generation {
    /// What it takes to start it in another build's trial. Of the built-in backends, the child is sure to
    /// have only the CPU's.
    pub(in crate::supervisor) fn as_reference(&self) -> Option<Build> {
        let plugin = &self.candidate.plugin;
        let is_at_hand = plugin.path().is_some() || plugin.is_built_from(Cpu::MANIFEST);
        is_at_hand.then(|| Build::of(&self.candidate, self.staged.as_deref()))
    }

    /// Runs the trial, and keeps what it showed.
    pub(super) fn try_out(
        &mut self,
        staged: &Staged,
        settings: &Settings,
        limit: &TimeLimit,
    ) -> Result<()> {
        let Terms { budget, serving, is_alone, named, has_served: false, .. } = self.terms.clone()
        else {
            return Ok(());
        };
        let is_required = self.candidate.rollout.require_trial;
        let options = &self.shared.options;
        let Some(probe) = options.probe.as_ref().filter(|_| options.runs_trials) else {
            if is_required {
                let message = "`require_trial` is set, and the program has no way to run a trial";
                return Err(Error::new(Code::UNTRIED, message, no_trial().help())
                    .of_kind(ErrorKind::Invalid));
            }
            self.shared.untried.call_once(|| self.emit(EventKind::Warning { error: no_trial() }));
            self.warnings.push(no_trial());
            return Ok(());
        };
        let is_first = serving.is_none();
        let trial = Trial {
            candidate: &self.candidate,
            staged,
            settings,
            budget,
            is_last_resort: self.doubt.is_some(),
            is_alone,
            serving,
            named,
        };
        self.outcome = trial.run(probe, limit).map_err(|Refusal { error, is_flaw }| {
            self.failed_on_flaw = is_flaw;
            error
        })?;
        match (&self.outcome.untried, &self.outcome.declined) {
            // "No driver" says more than that there could be no trial without one.
            (_, Some(declined)) if is_required && (is_first || !declined.is_unavailable) => {
                Err(declined.error.clone())
            }
            (Some(untried), _) if is_required => {
                Err(untried.clone().followed_by("`require_trial` is set"))
            }
            _ => Ok(()),
        }
    }

    /// The work of the first start. Returns the devices that are fit to serve. The program is using
    /// those whose stable ids are `in_use`.
    pub(in crate::supervisor) fn start_and_check(
        &mut self,
        in_use: Vec<String>,
        limit: &TimeLimit,
    ) -> Result<Vec<ListedDevice>> {
        let (instance, candidate, crashes) =
            (self.guard(), self.candidate.clone(), self.crashes.clone());
        let mut vetting = Vetting {
            terms: self.terms.clone(),
            in_use,
            program_check: self.shared.options.check.clone().filter(|_| !self.terms.has_served),
            passed: self.outcome.passed.clone(),
            faulty: self.outcome.faulty.clone(),
            ops: Some(OpVetting {
                shared: self.shared.clone(),
                guest: Guest::new(&self.source.plugin, &candidate.plugin.ops, self.guard()),
                terms: self.terms.named.clone(),
                limit: limit.length,
            }),
            warnings: Vec::new(),
        };
        let (fit, vetting, metrics) = limit.run("starting", move |watch| {
            instance.start(watch.flag())?;
            if let Some(crashes) = crashes {
                crashes.end_at_exit();
            }
            let (mut fit, id) = (Vec::new(), &candidate.plugin.manifest.id);
            for device in usable_devices(&instance, &candidate)? {
                if vetting.is_fit(
                    Examinee { id, instance: instance.instance(), device: &device },
                    watch,
                )? {
                    fit.push(device);
                }
            }
            vetting.ops = None;
            Ok((fit, vetting, instance.metrics()))
        })?;
        let Vetting { passed, mut warnings, .. } = vetting;
        if fit.is_empty() {
            return Err(warnings.remove(0));
        }
        self.outcome.passed = passed;
        let of_isolation =
            self.instance().isolation_warning(if self.is_op_plugin() { &[] } else { &fit });
        let of_trial = self.outcome.untried.iter().chain(&self.outcome.warnings).cloned();
        let subject = self.candidate.plugin.subject();
        warnings.extend(of_trial.chain(of_isolation).map(|warning| warning.about(&subject)));
        for warning in warnings {
            self.warn(warning);
        }
        if let (true, Ok(metrics)) = (self.is_shown, metrics) {
            self.show_metrics(metrics);
        }
        Ok(fit)
    }

    /// Fails if a device has an op, but not for a shape that the program uses. An op that it lacks
    /// altogether is for the swap to find, with everything else that the program relies on.
    pub(in crate::supervisor) fn check_support(
        &self,
        listing: &[ListedDevice],
        limit: &TimeLimit,
    ) -> Result<()> {
        let mut shapes = Vec::new();
        for served in self.terms.serving.iter().flat_map(|serving| &serving.devices) {
            if let Some(device) = listing.iter().find(|it| it.facts.stable_id == served.stable_id) {
                shapes.extend(served.shapes.iter().map(|&(case, _)| (device.handle, case)));
            }
        }
        if shapes.is_empty() {
            return Ok(());
        }
        let instance = self.guard();
        let checked = limit.run("asking what it supports", move |_| {
            let is_lost = |(device, case): &&(_, Case)| {
                let op = Op::of_case(case, Default::default());
                let (kind, types) = op.signature();
                !instance.supports_op(*device, op) && instance.supports(*device, kind, types)
            };
            shapes.iter().find(is_lost).map_or(Ok(()), |(_, case)| Err(unsupported_in_use(case)))
        });
        checked.map_err(|error| error.about(self.candidate.plugin.subject()))
    }
}

/// The checks that are made in this process, on each device of a started generation.
struct Vetting {
    terms: Terms,
    in_use: Vec<String>,
    program_check: Option<ProgramCheck>,
    passed: Vec<String>,
    faulty: Vec<(String, Error)>,
    /// It has a guard on the generation, so it is dropped when the checks have ended.
    ops: Option<OpVetting>,
    warnings: Vec<Error>,
}

impl Vetting {
    /// An error refuses the generation. A device that is only left out gives a warning.
    fn is_fit(&mut self, examinee: Examinee, watch: &Watch) -> Result<bool> {
        let facts = &examinee.device.facts;
        let (is_needed, has_passed) =
            (self.in_use.contains(&facts.stable_id), self.passed.contains(&facts.stable_id));
        if is_stand_in(facts) {
            return self.check_ops(examinee, has_passed, false, watch).map(|()| true);
        }
        let checked = match self.faulty.iter().find(|(id, _)| *id == facts.stable_id) {
            // What faulted in the child could take this process's context with it.
            Some((_, fault)) => Err(fault.clone()),
            // Checking a GPU makes a context, which an idle one is spared if the trial has checked it.
            None if has_passed && !is_needed => Ok(()),
            None => examinee.check_known_answers().map(drop),
        };
        match checked {
            Err(error) if is_needed || *error.code() == Code::WRONG_ANSWER => return Err(error),
            Err(error) => {
                self.warnings.push(error.about(format_args!("device {}", facts.ordinal)));
                return Ok(false);
            }
            Ok(()) => {}
        }
        let mut serving = self.terms.serving.iter().flat_map(|serving| &serving.devices);
        // With no trial to go by, the cases run here: better before the swap than after it.
        if let Some(served) = serving.find(|it| it.stable_id == facts.stable_id)
            && !(has_passed || self.terms.has_served || self.terms.budget.is_zero())
        {
            let in_use: Vec<_> = served.shapes.iter().map(|&(case, _)| case).collect();
            let shapes = in_use.iter().map(|case| case.shrunk_to(LARGEST_SHAPE));
            let (cases, start) = (shapes.chain(claimed_cases(&facts.capabilities)), Instant::now());
            let omitted = examinee.run_cases(cases, &in_use, |_| {
                watch.proceed().is_ok() && start.elapsed() < self.terms.budget
            })?;
            self.warnings.extend(omission(omitted));
            self.passed.push(facts.stable_id.clone());
        }
        self.check_ops(examinee, has_passed, is_needed, watch).map(|()| true)
    }

    /// Checks the named ops on one device, and then runs the program's check with them at hand.
    fn check_ops(
        &mut self,
        own: Examinee,
        has_passed: bool,
        is_needed: bool,
        watch: &Watch,
    ) -> Result<()> {
        let ops = self.ops.as_ref().expect("the checks have not ended");
        let (offering, Terms { budget, has_served, serving, named, .. }) =
            (&ops.guest.offering, &self.terms);
        let has_ops = !offering.definitions.is_empty();
        let runs_examples =
            has_ops && (!has_passed || is_needed || offering.memory == Some(OpMemory::Host));
        if !runs_examples && self.program_check.is_none() {
            return Ok(());
        }
        let is_replacing =
            serving.is_some() || !named.shapes.is_empty() || !named.compared_with.is_empty();
        ops.on_ground(own, |party| {
            if runs_examples {
                party.check_examples(&|_| drop(watch.proceed()))?;
            }
            if has_ops && is_replacing && !(has_passed || *has_served || budget.is_zero()) {
                self.warnings.extend(ops.examine(party, *budget)?);
            }
            let Some(check) = &self.program_check else { return Ok(()) };
            watch.proceed()?;
            // The check is of the candidate, so its ops come first, whatever their rank will be.
            let others = ops.others();
            let guests: Vec<_> = [&ops.guest].into_iter().chain(&others).collect();
            party.ground.with_guests(&guests, |context| run_program_check(check, context))
        })
    }
}

fn run_program_check(check: &ProgramCheck, context: &crate::compute::Context) -> Result<()> {
    let refused = |reason: &dyn std::fmt::Display| {
        let message =
            format!("the program's check refused {}: {reason}", context.accelerator().id());
        Error::new(Code::REFUSED, message, "use another build, or mend the check")
    };
    match catch_panic(|| Ok(check(context))) {
        Ok(Ok(())) => Ok(()),
        Err(panic) => Err(refused(&panic)),
        // A call of the check's that failed keeps its code, so a lack of memory is retried.
        Ok(Err(error)) => Err(match error.downcast::<Error>() {
            Ok(error) => error.about("in the program's check"),
            Err(other) => refused(&other),
        }),
    }
}
