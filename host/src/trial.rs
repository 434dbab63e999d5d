//! Tries a new file in a child process, so that a bad build can neither crash the host nor poison
//! its GPU context.

// Each uses only those above it.
mod protocol;
mod timing;

mod child;
mod memory;
mod named;
mod parent;

use std::time::Duration;

use hotbay_plugin_api::{ErrorKind, SwapMode};

pub(crate) use child::own_probe_command;
pub use child::probe_hook;
pub(crate) use protocol::{Build, NamedTerms, Serving, ServingDevice};

use crate::backend::Staged;
use crate::catalog::Candidate;
use crate::compute::Omitted;
use crate::config::Settings;
use crate::error::{Code, Error, Result};
use crate::probe::ProbeCommand;
use crate::time_limit::TimeLimit;
use memory::{Memory, Suspects};
use parent::{Ending, Run};
use protocol::{Findings, Request, Stage};

/// Without `max_slowdown`, a build that is this many times slower gives a warning.
const CLEARLY_SLOWER: f64 = 1.5;

/// The most shapes that are remembered against a build.
const MOST_SUSPECTS: usize = 256;

/// One build's trial.
pub(crate) struct Trial<'a> {
    pub(crate) candidate: &'a Candidate,
    pub(crate) staged: &'a Staged,
    pub(crate) settings: &'a Settings,
    /// How long the cases may take on each device. With none, only the known answers are checked.
    pub(crate) budget: Duration,
    /// Nothing else can serve, so only what release 1.0 refused is refused.
    pub(crate) is_last_resort: bool,
    /// The build and the serving one will be in different processes.
    pub(crate) is_alone: bool,
    /// The generation that the build would replace.
    pub(crate) serving: Option<Serving>,
    pub(crate) named: NamedTerms,
}

/// What a trial showed, if nothing that refuses the build.
#[derive(Clone, Default)]
pub(crate) struct Outcome {
    /// The stable ids of the devices that passed.
    pub(crate) passed: Vec<String>,
    /// Devices that faulted while others did not, by stable id. They are not to be used.
    pub(crate) faulty: Vec<(String, Error)>,
    pub(crate) declined: Option<Declined>,
    /// Why some device, or all of them, could not be tried.
    pub(crate) untried: Option<Error>,
    pub(crate) warnings: Vec<Error>,
}

/// A build's own error, when it did not start. That did no harm, and may not happen in the host.
#[derive(Clone)]
pub(crate) struct Declined {
    pub(crate) error: Error,
    /// The machine lacks something, such as a driver. Otherwise the build or its config is at fault.
    pub(crate) is_unavailable: bool,
}

/// Why a build did not pass.
pub(crate) struct Refusal {
    pub(crate) error: Error,
    /// It gave the known answers, and failed only on what came after. Release 1.0 would have loaded it.
    pub(crate) is_flaw: bool,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, is_flaw: false }
    }
}

fn untried(cause: &Error) -> Error {
    let message = format!("its trial could not be run: {cause}");
    Error::new(Code::UNTRIED, message, "let a second process use the device, and leave it memory")
}

/// The warning for named ops that could not be compared with a provider that serves.
pub(crate) fn uncompared(cause: &Error) -> Error {
    let message = format!("its named ops could not be compared with those that serve: {cause}");
    Error::new(Code::UNTRIED, message, "see that the program's results are still right")
}

/// The warning for cases that were left out, if any were.
pub(crate) fn omission(Omitted { for_time, for_memory, for_size }: Omitted) -> Option<Error> {
    let (count, cause, help) = match (for_time, for_memory, for_size) {
        (0, 0, 0) => return None,
        (0, 0, _) => {
            (for_size, "memory", "give the program a check of its own for such large operands")
        }
        (_, 0, _) => {
            (for_time + for_size, "time", "if the device is only slow, raise `trial_seconds`")
        }
        _ => (for_time + for_memory + for_size, "memory", "leave some of the device's memory free"),
    };
    let message = format!("{count} of the trial's cases were left out for lack of {cause}");
    Some(Error::new(Code::UNTRIED, message, help))
}

impl Trial<'_> {
    /// `limit` is for each stage.
    pub(crate) fn run(&self, probe: &ProbeCommand, limit: &TimeLimit) -> Result<Outcome, Refusal> {
        let memory = Memory::of(self.candidate, self.settings, self.budget);
        let (remembered, suspects) = memory.recall();
        // A start makes do with a trial that was cut short, so that it stays quick.
        let remembered =
            remembered.filter(|it| it.omitted == Omitted::default() || self.serving.is_none());
        let devices = self.serving.iter().flat_map(|serving| &serving.devices);
        let shapes: Vec<_> =
            devices.flat_map(|device| &device.shapes).map(|&(case, _)| case).collect();
        let mut named = self.named.clone();
        // A pass that is remembered says nothing of these.
        let is_usual = shapes.is_empty() && named.shapes.is_empty() && named.references.is_empty();
        let has_shapes = !(is_usual || self.budget.is_zero());
        if let Some(disagreement) =
            suspects.disagreement.clone().filter(|_| named.references.is_empty())
        {
            return Err(Error::from(disagreement).about("in an earlier trial").into());
        }
        let is_new =
            |(_, case, _): &&_| self.named.shapes.iter().all(|(_, known, _)| known != case);
        let op_suspects = suspects
            .op_shapes
            .iter()
            .filter(is_new)
            .map(|(sort, case, _)| (*sort, case.clone(), 0));
        named.shapes.splice(..0, op_suspects);
        let op_shapes = named.shapes.clone();
        if let Some(findings) = remembered.as_ref().filter(|_| !has_shapes) {
            return self.weigh(findings.clone(), None);
        }
        let request = Request {
            id: self.candidate.plugin.manifest.id.clone(),
            candidate: Build::of(self.candidate, Some(self.staged)),
            overlaps: self.candidate.plugin.manifest.swap == SwapMode::Overlap,
            is_alone: self.is_alone,
            serving: self.serving.clone(),
            budget: self.budget,
            runs_suite: remembered.is_none(),
            suspects: suspects.cases.clone(),
            named,
            slowdown: self.candidate.rollout.max_slowdown.unwrap_or(CLEARLY_SLOWER),
        };
        tracing::debug!(plugin = request.id, "trying {}", self.candidate.plugin.subject());
        let (run, mut warnings, not_compared) = run_to_a_verdict(probe, request, limit)?;
        if matches!(run.ending, Ending::Died(_)) {
            self.staged.note_crash();
        }
        match (&run.stage, &run.ending) {
            (Stage::Case(_), _) if shapes.iter().any(|it| !suspects.cases.contains(it)) => {
                let cases = shapes.into_iter().chain(suspects.cases).take(MOST_SUSPECTS).collect();
                memory.keep_suspects(Suspects { cases, ..suspects });
            }
            (
                Stage::NamedCase(_),
                Ending::Failed(error) | Ending::Died(error) | Ending::Late(error),
            ) if !op_shapes.is_empty() || *error.code() == Code::DISAGREES => {
                let disagreement = (*error.code() == Code::DISAGREES).then(|| error.clone().into());
                let op_shapes = op_shapes.into_iter().take(MOST_SUSPECTS).collect();
                memory.keep_suspects(Suspects { op_shapes, disagreement, ..suspects });
            }
            _ => {}
        }
        let mut outcome = self.judge(run, |findings| {
            if remembered.is_none() && findings.errors.is_empty() {
                memory.keep(findings, self.staged.root());
            }
        })?;
        outcome.warnings.append(&mut warnings);
        outcome.untried = outcome.untried.or(not_compared);
        Ok(outcome)
    }

    /// `remember` is given the findings, if the child came as far as to report them.
    fn judge(&self, run: Run, remember: impl FnOnce(&Findings)) -> Result<Outcome, Refusal> {
        let Run { stage, findings, ending } = run;
        let is_flaw = matches!(stage, Stage::Case(_));
        let refuse = |error| Err(Refusal { error, is_flaw });
        let slowdown = match ending {
            Ending::Finished(slowdown) => slowdown,
            Ending::Failed(error) | Ending::Died(error) | Ending::Late(error)
                if stage == Stage::TimingServing =>
            {
                tracing::debug!("the serving build could not be timed: {error}");
                None
            }
            Ending::Failed(error) | Ending::Died(error) | Ending::Late(error)
                if stage == Stage::Reference =>
            {
                return Ok(Outcome { untried: Some(untried(&error)), ..Outcome::default() });
            }
            // A driver that hangs may come round, but a constructor that does will do so again.
            Ending::Late(error) if stage == Stage::Loading => {
                return refuse(error.of_kind(ErrorKind::Invalid));
            }
            Ending::Died(error) | Ending::Late(error) => return refuse(error),
            Ending::Killed(error) => return Err(error.into()),
            // Release 1.0 let a build in whose second instance failed, if it said so and did no harm.
            Ending::Failed(error)
                if stage == Stage::Swapping
                    && error.kind() == ErrorKind::Fault
                    && *error.code() != Code::WRONG_ANSWER =>
            {
                return match self.is_last_resort {
                    true => Ok(Outcome::default()),
                    false => Err(Refusal { error, is_flaw: true }),
                };
            }
            Ending::Failed(error) => match (error.kind(), &stage) {
                (ErrorKind::Fault | ErrorKind::DeviceLost, _)
                | (_, Stage::Case(_) | Stage::NamedCase(_)) => {
                    return refuse(build_fault(error));
                }
                (_, Stage::TimingCandidate) => None,
                (kind, _) => {
                    let is_busy = matches!(kind, ErrorKind::Unavailable | ErrorKind::OutOfMemory);
                    // Only the backend, once it runs, can say that it is not for this machine.
                    let is_unavailable = is_busy && stage != Stage::Loading;
                    let untried = Some(untried(&error));
                    // With no code of its own, it has nothing to add to `untried`.
                    let is_plain = [Code::UNAVAILABLE, Code::OUT_OF_MEMORY].contains(error.code());
                    let declined = (!is_unavailable || !is_plain)
                        .then_some(Declined { error, is_unavailable });
                    return Ok(Outcome { untried, declined, ..Outcome::default() });
                }
            },
        };
        let findings = findings.unwrap_or_default();
        remember(&findings);
        self.weigh(findings, slowdown)
    }

    fn weigh(&self, findings: Findings, slowdown: Option<f64>) -> Result<Outcome, Refusal> {
        let mut outcome = Outcome { passed: findings.passed, ..Outcome::default() };
        outcome.warnings.extend(omission(findings.omitted));
        outcome.untried = findings.uncompared.map(|cause| uncompared(&cause.into()));
        let slowdown = slowdown.into_iter().chain(findings.op_slowdown).reduce(f64::max);
        for (device, error) in findings.errors {
            let error = Error::from(error);
            let mut serving = self.serving.iter().flat_map(|serving| &serving.devices);
            match error.kind() {
                ErrorKind::Unavailable | ErrorKind::OutOfMemory => {
                    outcome.untried = Some(untried(&error));
                }
                // The serving build shows that the device is not to blame.
                _ if serving.any(|it| it.stable_id == device && it.is_working) => {
                    return Err(build_fault(error).into());
                }
                _ => outcome.faulty.push((device, error)),
            }
        }
        if let ([], None, [(_, error), ..]) =
            (&outcome.passed[..], &outcome.untried, &outcome.faulty[..])
        {
            return Err(build_fault(error.clone()).into());
        }
        let most = self.candidate.rollout.max_slowdown;
        if let Some(slowdown) = slowdown.filter(|&it| it > most.unwrap_or(CLEARLY_SLOWER)) {
            let message = format!(
                "it takes {slowdown:.2} times as long as the serving build on the shapes in use"
            );
            match most {
                Some(most) => {
                    let help = format!("use a faster build, or raise `max_slowdown` from {most}");
                    return Err(Error::new(Code::TOO_SLOW, message, help).into());
                }
                None => {
                    let help = "roll it back, and set `max_slowdown` to refuse such builds";
                    outcome.warnings.push(Error::new(Code::TOO_SLOW, message, help));
                }
            }
        }
        Ok(outcome)
    }
}

/// Runs the child, and runs it again if it ended for a reason that is not the candidate's. Returns
/// warnings about the runs that did not count, and why the last compared no named op, if that is so.
fn run_to_a_verdict(
    probe: &ProbeCommand,
    mut request: Request,
    limit: &TimeLimit,
) -> Result<(Run, Vec<Error>, Option<Error>)> {
    let (mut warnings, mut not_compared) = (Vec::new(), None);
    loop {
        let run = probe.run(&request, limit)?;
        match (&run.ending, &mut request.serving) {
            (Ending::Killed(error), _) if warnings.is_empty() => {
                warnings.push(error.clone().followed_by("it was run again"));
            }
            (Ending::Died(_) | Ending::Late(_), Some(serving))
                if run.stage == Stage::MappingServing && serving.build.is_some() =>
            {
                serving.build = None;
            }
            (Ending::Failed(error) | Ending::Died(error) | Ending::Late(error), _)
                if run.stage == Stage::Reference && !request.named.references.is_empty() =>
            {
                not_compared = Some(uncompared(error));
                request.named.references.clear();
            }
            _ => return Ok((run, warnings, not_compared)),
        }
    }
}

/// A device that the trial's process lost is not lost to the host, so the backend's help is untrue.
fn build_fault(error: Error) -> Error {
    if error.kind() != ErrorKind::DeviceLost {
        return error;
    }
    let (code, message) = (error.code().clone(), format!("in its trial, {error}"));
    Error::new(code, message, "use another build, and tell its author")
        .of_kind(ErrorKind::DeviceLost)
}
