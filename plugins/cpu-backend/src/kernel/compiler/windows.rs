//! How a kernel is compiled and loaded on Windows.

use std::os::windows::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use windows_sys::Win32::System::Threading::CREATE_NO_WINDOW;

pub(super) fn flags(program: &Path, _vector_math: bool) -> Vec<&'static str> {
    // Some toolchains call Clang `gcc`, so the name does not tell.
    let mut command = Command::new(program);
    shield(command.arg("--version").stdin(Stdio::null()));
    if command.output().is_ok_and(|said| String::from_utf8_lossy(&said.stdout).contains("clang")) {
        return Vec::new();
    }
    // GCC spills AVX registers with aligned moves to a stack that it cannot align on Windows.
    // Its runtime DLL is beside the compiler, where the loader may not look.
    vec!["-Wa,-muse-unaligned-vector-move", "-static-libgcc"]
}

/// Keeps the console's Ctrl-C from the compiler, and opens no window for it.
pub(super) fn shield(command: &mut Command) {
    command.creation_flags(CREATE_NO_WINDOW);
}

/// The loader adds `.dll` to a name with no extension, as the cache's are, unless it ends in a dot.
pub(super) fn loadable(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    if path.extension().is_none() {
        name.push(".");
    }
    name.into()
}
