//! How a kernel is compiled and loaded on Windows.

use std::io;
use std::os::windows::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use libloading::Library;
use windows_sys::Win32::System::Threading::CREATE_NO_WINDOW;

pub(super) const USUAL_FOLDERS: &[&str] = &[];

pub(super) fn flags(program: &Path, _vector_math: bool) -> Vec<&'static str> {
    // Some toolchains call Clang `gcc`, so the name does not tell.
    let said = command(program).arg("--version").output();
    if said.is_ok_and(|said| String::from_utf8_lossy(&said.stdout).contains("clang")) {
        return Vec::new();
    }
    // GCC spills AVX registers with aligned moves to a stack that it cannot align on Windows.
    // Its runtime DLL is beside the compiler, where the loader may not look.
    vec!["-Wa,-muse-unaligned-vector-move", "-static-libgcc"]
}

/// The console's Ctrl-C does not reach it, and it opens no window.
pub(super) fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).creation_flags(CREATE_NO_WINDOW);
    command
}

pub(super) fn has_succeeded(_scratch: &Path, status: Option<ExitStatus>) -> io::Result<bool> {
    Ok(status.is_some_and(|status| status.success()))
}

pub(super) fn kill(compiler: &mut Child) {
    let _ = compiler.kill();
}

/// # Safety
///
/// This runs the file's constructors.
pub(super) unsafe fn open(path: PathBuf) -> Result<Library, libloading::Error> {
    // The loader adds `.dll` to a name with no extension, as the cache's are, unless it ends in a dot.
    let dot = if path.extension().is_none() { "." } else { "" };
    let mut name = path.into_os_string();
    name.push(dot);
    // SAFETY: the caller's promise.
    unsafe { Library::new(name) }
}
