//! Starts a worker's process, and finds out how it has ended.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::sync::Arc;

use rustix::process::{Pid, Signal, kill_process_group};

use super::wire::{PROTOCOL, lifeline};
use crate::child::{Echoed, Tail, was_killed};
use crate::error::{Code, Error, Result};
use crate::probe::ProbeCommand;

/// Gives the host's end of a new worker's socket, and the worker's process.
pub(super) type Launcher = Box<dyn Fn() -> Result<(UnixStream, WorkerProcess)> + Send + Sync>;

pub(super) struct WorkerProcess {
    pub(super) lifeline: Arc<OwnedFd>,
    /// The fuzzer's workers are threads, and have none.
    child: Option<(Child, Tail)>,
}

/// How a worker's process has ended.
pub(super) struct Exit {
    /// A clause that follows "the worker".
    pub(super) how: String,
    /// Another process or the system ended it, as far as can be told.
    pub(super) was_killed: bool,
    pub(super) last_words: String,
}

pub(super) fn launcher(probe: ProbeCommand) -> Launcher {
    Box::new(move || {
        launch(&probe).map_err(|cause| {
            let program = probe.program();
            let message = format!("the worker {} cannot be started: {cause}", program.display());
            let help = "check that program, and the limits on processes and open files";
            Error::new(Code::UNAVAILABLE, message, help)
        })
    })
}

fn launch(probe: &ProbeCommand) -> io::Result<(UnixStream, WorkerProcess)> {
    let mut process = WorkerProcess::without_child()?;
    let ((ours, theirs), (output, input)) = (UnixStream::pair()?, io::pipe()?);
    let tail = Tail::of(Echoed(output))?;
    let mut command = probe.command(PROTOCOL);
    command.stdin(OwnedFd::from(theirs)).stdout(input.try_clone()?).stderr(input);
    process.child = Some((command.spawn()?, tail));
    Ok((ours, process))
}

impl WorkerProcess {
    pub(super) fn without_child() -> io::Result<Self> {
        Ok(Self { lifeline: Arc::new(lifeline::create()?), child: None })
    }

    pub(super) fn pid(&self) -> u32 {
        self.child.as_ref().map_or(0, |(child, _)| child.id())
    }

    /// Kills the worker and whatever it has started, and returns once it can write no more.
    pub(super) fn end(&mut self) -> Exit {
        let (mut status, mut last_words) = (None, String::new());
        if let Some((mut child, tail)) = self.child.take() {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            // The plugin may have moved the worker to another group.
            if matches!(child.try_wait(), Ok(None)) {
                let _ = child.kill();
            }
            // If the program ignores `SIGCHLD`, this fails, though only once the worker has ended.
            (status, last_words) = (child.wait().ok(), tail.last_words());
        }
        let (how, was_killed) = match (status, lifeline::read_note(&self.lifeline)) {
            (Some(status), _) => (format!("ended ({status})"), was_killed(status)),
            (None, Some(lifeline::EXITED)) => ("called `exit`".to_owned(), false),
            (None, Some(signal)) => (format!("ended ({})", ExitStatus::from_raw(signal)), false),
            (None, None) => ("ended with no status, as when it is killed".to_owned(), true),
        };
        Exit { how, was_killed, last_words }
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        self.end();
    }
}
