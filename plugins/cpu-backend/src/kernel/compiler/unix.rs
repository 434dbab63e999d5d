//! How a kernel is compiled and loaded on Linux.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::{fs, io};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// Where a shell looks if there is no `PATH`, and where a compiler's own tools usually are.
pub(super) const USUAL_FOLDERS: &[&str] = &["/usr/local/bin", "/usr/bin", "/bin"];

/// Runs its arguments, and writes their exit status to a file: a program that ignores or reaps its
/// children gets none from the system. If its input ends first, as it does when the program is
/// killed, it kills the whole group.
const WRAPPER: &str = r#"
    exec 3<&0 </dev/null
    { read -r _ <&3; kill -s KILL 0; } &
    "$@" 3<&-
    echo $? >status
    exec 2>/dev/null
    kill -s KILL $!; wait
"#;

pub(super) fn flags(_program: &Path, vector_math: bool) -> Vec<&'static str> {
    if vector_math { vec!["-fPIC", "-lmvec", "-lm"] } else { vec!["-fPIC", "-lm"] }
}

/// It has a process group of its own, which keeps the terminal's Ctrl-C from it.
pub(super) fn command(program: &Path) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", WRAPPER, "sh"]).arg(program).stdin(Stdio::piped()).process_group(0);
    command
}

/// Whether the compiler that has ended in `scratch` succeeded.
pub(super) fn has_succeeded(scratch: &Path, _: Option<ExitStatus>) -> io::Result<bool> {
    match fs::read_to_string(scratch.join("status")).unwrap_or_default().trim().parse::<u8>() {
        Ok(status @ 0..128) => Ok(status == 0),
        _ => Err(io::Error::other("it was killed")),
    }
}

/// Kills a compiler that has not ended, and whatever it has started.
pub(super) fn kill(compiler: &mut Child) {
    // SAFETY: the call takes no pointer, and the group is that of a child that is still running.
    unsafe { libc::killpg(compiler.id() as libc::pid_t, libc::SIGKILL) };
}

/// Every name is bound now, so that one that is missing is an error and not a crash in the first run.
///
/// # Safety
///
/// This runs the file's constructors.
pub(super) unsafe fn open(path: PathBuf) -> Result<libloading::Library, libloading::Error> {
    // SAFETY: the caller's promise.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map(Into::into)
}
