//! The host's side of a trial: it starts the child, and follows it to its end.
//!
//! Nothing passes through a file, so neither a full disk nor a flood of output affects a trial.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use super::protocol::{Findings, PROTOCOL, Report, Request, Stage};
use crate::child::{LAST_OUTPUT, Tail, was_killed};
use crate::error::{Code, Error, Result};
use crate::probe::ProbeCommand;
use crate::sync::{Instant, spawn};
use crate::time_limit::TimeLimit;

/// How often the clock and the child are looked at while no report comes.
const TICK: Duration = Duration::from_millis(10);
/// A longer line is no report.
const LONGEST_REPORT: u64 = 1 << 20;

/// How one child fared.
pub(super) struct Run {
    /// The last stage that it began.
    pub(super) stage: Stage,
    pub(super) findings: Option<Findings>,
    pub(super) ending: Ending,
}

pub(super) enum Ending {
    /// With the candidate's slowdown, if it was timed.
    Finished(Option<f64>),
    /// It reported this error.
    Failed(Error),
    /// It crashed or exited.
    Died(Error),
    /// Something outside it ended it.
    Killed(Error),
    /// A stage outlasted its limit.
    Late(Error),
}

impl ProbeCommand {
    /// An error means that there was no trial, or that it was cancelled.
    pub(super) fn run(&self, request: &Request, limit: &TimeLimit) -> Result<Run> {
        let unable = |cause: &dyn std::fmt::Display| {
            let message =
                format!("its trial in {} could not start: {cause}", self.program().display());
            Error::new(Code::UNTRIED, message, "see that this user can start that program")
        };
        let line = serde_json::to_string(request).map_err(|error| unable(&error))? + "\n";
        let mut child = self.spawn().map_err(|error| unable(&error))?;
        let run = listen(&mut child, line).map_err(|error| unable(&error)).and_then(
            |(reports, output)| self.follow(&mut child, &reports, &output, request, limit),
        );
        if matches!(child.try_wait(), Ok(None)) {
            let _ = child.kill();
            // One stuck in a driver may never end, and must not hold up the host.
            if TimeLimit::new(LAST_OUTPUT)
                .poll("", || !matches!(child.try_wait(), Ok(None)))
                .is_err()
            {
                let _ = spawn("hotbay-reaper", move || drop(child.wait()));
            }
        }
        run
    }

    fn spawn(&self) -> io::Result<Child> {
        let mut command = self.command(PROTOCOL);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
    }

    fn follow(
        &self,
        child: &mut Child,
        reports: &Receiver<Report>,
        output: &Tail,
        request: &Request,
        limit: &TimeLimit,
    ) -> Result<Run> {
        let (mut stage, mut findings, mut since) = (Stage::Spawned, None, Instant::now());
        // When the child was seen to have ended, and how. A program that reaps all its children
        // leaves no status.
        let mut ended: Option<(Instant, Option<ExitStatus>)> = None;
        let ending = loop {
            limit.check_cancels("its trial in a child process")?;
            let is_closed = match reports.recv_timeout(TICK) {
                Ok(Report::Reached(next)) => {
                    (stage, since) = (next, Instant::now());
                    continue;
                }
                Ok(Report::Found(found)) => {
                    findings = Some(found);
                    continue;
                }
                Ok(Report::Finished(slowdown)) => break Ending::Finished(slowdown),
                Ok(Report::Failed(error)) => break Ending::Failed(error.into()),
                Err(error) => error == RecvTimeoutError::Disconnected,
            };
            ended = ended.or_else(|| Some((Instant::now(), child.try_wait().transpose()?.ok())));
            match ended {
                // Its last reports may still be on their way.
                Some((when, _)) if !is_closed && when.elapsed() < LAST_OUTPUT => continue,
                Some((_, status)) => break self.ending_of(&stage, status, output)?,
                None if is_closed => std::thread::sleep(TICK / 10),
                None => {}
            }
            // A group of cases may go on until the budget is used up.
            let extra =
                if matches!(stage, Stage::Case(_)) { request.budget } else { Duration::ZERO };
            let stage_limit = TimeLimit::new(limit.length.saturating_add(extra));
            if let Err(late) =
                stage_limit.check(since, &format!("its trial in a child process, while {stage},"))
            {
                break Ending::Late(late);
            }
        };
        Ok(Run { stage, findings, ending })
    }

    /// For a child that has ended with no verdict.
    fn ending_of(
        &self,
        stage: &Stage,
        status: Option<ExitStatus>,
        output: &Tail,
    ) -> Result<Ending> {
        let how = status.map_or_else(String::new, |status| format!(" ({status})"));
        if status.is_some_and(was_killed) {
            let message = format!("its trial was killed from outside{how}, while {stage}");
            let help = "see what kills it: the system's log shows if memory ran out";
            return Ok(Ending::Killed(Error::new(Code::UNTRIED, message, help)));
        }
        let words = output.last_words();
        if *stage == Stage::Spawned {
            let message =
                format!("the probe {} did not answer{how}{words}", self.program().display());
            let help = "the probe must be `hotbay`, or call `hotbay::probe_hook()` first in `main`";
            return Err(Error::new(Code::UNAVAILABLE, message, help));
        }
        let message = format!("it ended the process that tried it, while {stage}{how}{words}");
        let help = "use another build, and tell its author";
        Ok(Ending::Died(Error::new(Code::PROBE_CRASHED, message, help)))
    }
}

/// Sends the request and reads the child's two outputs, on other threads. The child's input stays
/// open for as long as it reports, since it ends when that input does.
fn listen(child: &mut Child, request: String) -> io::Result<(Receiver<Report>, Tail)> {
    let (Some(mut input), Some(lines), Some(errors)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        unreachable!("all three are pipes");
    };
    let (sender, reports) = mpsc::channel();
    let relay = move || {
        // A child that does not read gives no report, which is found as that.
        let _ = input.write_all(request.as_bytes());
        let (mut lines, mut line) = (BufReader::new(lines), Vec::new());
        while lines
            .by_ref()
            .take(LONGEST_REPORT)
            .read_until(b'\n', &mut line)
            .is_ok_and(|len| len > 0)
        {
            // The program may print something before it comes to the hook.
            if serde_json::from_slice(&line).is_ok_and(|report| sender.send(report).is_err()) {
                return;
            }
            line.clear();
        }
    };
    spawn("hotbay-trial", relay).map_err(io::Error::other)?;
    Ok((reports, Tail::of(errors)?))
}
