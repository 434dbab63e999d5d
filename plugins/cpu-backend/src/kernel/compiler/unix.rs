//! How a kernel is compiled and loaded on Linux.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

pub(super) fn flags(_program: &Path, vector_math: bool) -> Vec<&'static str> {
    if vector_math { vec!["-fPIC", "-lmvec", "-lm"] } else { vec!["-fPIC", "-lm"] }
}

/// Keeps the terminal's Ctrl-C from the compiler.
pub(super) fn shield(command: &mut Command) {
    command.process_group(0);
}

pub(super) fn loadable(path: &Path) -> &Path {
    path
}
