//! Tries a new file in a child process, so that a bad build can neither crash the host nor poison
//! its GPU context.
//!
//! The child reads one line of JSON from its standard input, and ends when that input does. It
//! appends its progress to a file, so nothing that the plugin prints can pass for a result.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use hotbay_plugin_api::{Cache, ErrorKind, SwapMode};
use serde::{Deserialize, Serialize};

use super::Staged;
use crate::catalog::{Candidate, Sibling};
use crate::child::last_words;
use crate::config::Settings;
use crate::error::{Code, Error, Result};
use crate::time_limit::TimeLimit;

/// Holds [`PROTOCOL`] in the child's environment.
const VARIABLE: &str = "HOTBAY_PROBE";
/// Raised whenever a request or a report changes: the child may be of another release.
const PROTOCOL: &str = "1";

/// A program that calls [`probe_hook`](crate::probe_hook).
#[derive(Clone, Debug, Default)]
pub(crate) struct ProbeCommand {
    /// By default, the one that is running.
    pub(crate) program: Option<PathBuf>,
    pub(crate) args: Vec<OsString>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ProbeRequest {
    pub(crate) id: String,
    pub(crate) file: PathBuf,
    pub(crate) siblings: Vec<Sibling>,
    pub(crate) config: String,
    /// Two generations of it may run side by side.
    pub(crate) overlaps: bool,
    progress: PathBuf,
}

/// How far the child has come.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Trial {
    Loading,
    Starting,
    Computing,
    Unloading,
    Swapping,
    Passed,
    Failed { code: Code, message: String, help: String, is_unavailable: bool },
}

impl Trial {
    pub(crate) fn failed(error: Error) -> Self {
        Self::Failed {
            code: error.code().clone(),
            message: error.message().to_owned(),
            help: error.help().to_owned(),
            is_unavailable: error.kind() == ErrorKind::Unavailable,
        }
    }
}

impl ProbeRequest {
    /// The request, if this process is a probe's child.
    pub(crate) fn receive() -> Option<io::Result<Self>> {
        if std::env::var_os(VARIABLE)? != PROTOCOL {
            return Some(Err(io::Error::other("the probe and the host are different releases")));
        }
        let mut line = String::new();
        Some(io::stdin().read_line(&mut line).and_then(|_| Ok(serde_json::from_str(&line)?)))
    }

    pub(crate) fn report(&self, trial: &Trial) -> io::Result<()> {
        let line = serde_json::to_string(trial)? + "\n";
        File::options().create(true).append(true).open(&self.progress)?.write_all(line.as_bytes())
    }
}

/// What a probe showed, if nothing against the file.
#[derive(Debug, PartialEq)]
pub(crate) enum Probe {
    /// Every device gave the known answers.
    Passed,
    /// It reported this error, and did no harm.
    Declined(Error),
}

impl ProbeCommand {
    pub(crate) fn probe(
        &self,
        staged: &Staged,
        candidate: &Candidate,
        settings: &Settings,
        limit: &TimeLimit,
    ) -> Result<Probe> {
        let plugin = &candidate.plugin;
        let siblings = format!("{:?}", plugin.siblings());
        let key = [
            env!("CARGO_PKG_VERSION"),
            plugin.sha256().unwrap_or(""),
            &siblings,
            &candidate.config,
        ]
        .map(str::as_bytes);
        let cache = Cache::open(settings.cache_dir.as_deref(), "probes");
        let cache =
            cache.inspect_err(|error| tracing::debug!("probes are not cached: {error}")).ok();
        if cache.as_ref().is_some_and(|cache| cache.get(&key).is_some()) {
            return Ok(Probe::Passed);
        }

        let request = ProbeRequest {
            id: plugin.manifest.id.clone(),
            file: staged.path().to_owned(),
            siblings: plugin.siblings().to_vec(),
            config: candidate.config.clone(),
            overlaps: plugin.manifest.swap == SwapMode::Overlap,
            progress: staged.scratch("progress"),
        };
        let output = staged.scratch("output");
        tracing::debug!(plugin = request.id, "probing {}", plugin.subject());
        let mut child = self.spawn(&request, &output).map_err(|error| self.unusable(&error))?;
        let mut status = None;
        let waited = limit.poll("its trial in a child process", || {
            // A program that reaps all its children leaves no status, but the child has ended.
            status = child.try_wait().transpose();
            status.is_some()
        });
        if waited.is_err() {
            let _ = child.kill();
            // One stuck in a driver may never end, and must not hold up the host.
            let _ = crate::sync::spawn("hotbay-reaper", move || drop(child.wait()));
        }
        let progress = fs::read_to_string(&request.progress).unwrap_or_default();
        let mut reports = progress.lines().rev().map(|line| serde_json::from_str(line).ok());
        let (trial, earlier) = (reports.next().flatten(), reports.next().flatten());
        let verdict = match (trial, waited) {
            (Some(Trial::Passed), _) => Ok(Probe::Passed),
            (Some(Trial::Failed { code, message, .. }), _)
                if [Code::WRONG_ANSWER, Code::PROBE_CRASHED].contains(&code) =>
            {
                Err(Error::new(code, message, "use another build, and tell its author"))
            }
            (Some(Trial::Failed { code, message, help, is_unavailable }), _) => {
                // Only the backend, as it starts, can say that it is not for this machine.
                let is_unavailable = is_unavailable && matches!(earlier, Some(Trial::Starting));
                let kind = if is_unavailable { ErrorKind::Unavailable } else { ErrorKind::Fault };
                Ok(Probe::Declined(Error::new(code, message, help).of_kind(kind)))
            }
            // A driver that hangs may come round, but a constructor that does will do so again.
            (Some(Trial::Loading), Err(error)) if *error.code() == Code::TIMEOUT => {
                Err(error.of_kind(ErrorKind::Invalid))
            }
            (_, Err(error)) => Err(error),
            (Some(trial), Ok(())) => Err(crashed(&trial, status.and_then(Result::ok), &output)),
            (None, Ok(())) => Err(self.unusable(&io::Error::other(format!(
                "it did not answer{}",
                last_words(&output).unwrap_or_default()
            )))),
        };
        let _ = fs::remove_file(&output);
        if let (Ok(Probe::Passed), Some(cache)) = (&verdict, cache)
            && let Err(error) = cache.put(&key, b"")
        {
            tracing::debug!("a probe was not cached: {error}");
        }
        verdict
    }

    fn program(&self) -> PathBuf {
        let own = || std::env::current_exe().ok().filter(|path| path.exists());
        // The link still works when the program's file has been upgraded under it.
        self.program.clone().or_else(own).unwrap_or_else(|| "/proc/self/exe".into())
    }

    fn spawn(&self, request: &ProbeRequest, output: &Path) -> io::Result<Child> {
        let line = serde_json::to_string(request)? + "\n";
        let output = File::create(output)?;
        let mut command = Command::new(self.program());
        command
            .args(&self.args)
            .env(VARIABLE, PROTOCOL)
            .stdin(Stdio::piped())
            .stdout(output.try_clone()?)
            .stderr(output);
        // Ctrl-C is for the host to handle; it must not look like a crash of the plugin.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        #[cfg(windows)]
        std::os::windows::process::CommandExt::creation_flags(
            &mut command,
            windows_sys::Win32::System::Threading::CREATE_NEW_PROCESS_GROUP,
        );
        let mut child = command.spawn()?;
        // A child that does not read has left no progress, which is reported as that.
        let _ = child.stdin.as_mut().map(|input| input.write_all(line.as_bytes()));
        Ok(child)
    }

    fn unusable(&self, cause: &io::Error) -> Error {
        let message = format!("the probe {} could not be run: {cause}", self.program().display());
        Error::new(
            Code::UNAVAILABLE,
            message,
            "the probe must be `hotbay`, or call `hotbay::probe_hook()` first in `main`",
        )
    }
}

fn crashed(trial: &Trial, status: Option<ExitStatus>, output: &Path) -> Error {
    let doing = format!("{trial:?}").to_lowercase();
    let status = status.map_or_else(String::new, |status| format!(" ({status})"));
    let message = format!(
        "it ended the process that tried it, while {doing}{status}{}",
        last_words(output).unwrap_or_default()
    );
    Error::new(Code::PROBE_CRASHED, message, "use another build, and tell its author")
}
