//! The program that the host starts as a child, for a trial or as an isolated backend's worker.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

/// In a child's environment, it names the protocol that the host will speak.
pub(crate) const VARIABLE: &str = "HOTBAY_PROBE";

/// A program that calls [`probe_hook`](crate::probe_hook).
#[derive(Clone, Debug, Default)]
pub(crate) struct ProbeCommand {
    /// By default, the one that is running.
    pub(crate) program: Option<PathBuf>,
    pub(crate) args: Vec<OsString>,
}

impl ProbeCommand {
    pub(crate) fn program(&self) -> PathBuf {
        // The link leads to the running program even when its file has been upgraded under it.
        let own = || std::env::current_exe().ok().filter(|path| path.exists());
        self.program.clone().or_else(own).unwrap_or_else(|| Path::new("/proc/self/exe").into())
    }

    /// The child is in a process group of its own. Ctrl-C is for the host to handle, and must not
    /// look like a crash of the plugin.
    pub(crate) fn command(&self, protocol: &str) -> Command {
        let mut command = Command::new(self.program());
        command.args(&self.args).env(VARIABLE, protocol);
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        #[cfg(windows)]
        std::os::windows::process::CommandExt::creation_flags(
            &mut command,
            windows_sys::Win32::System::Threading::CREATE_NEW_PROCESS_GROUP,
        );
        command
    }
}
