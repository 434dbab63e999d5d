//! Finds the C compiler as a shell would.

use std::env;
use std::ffi::OsString;
use std::path::{self, Path, PathBuf};

use hotbay_plugin_api::Result;

use super::{no_compiler, system};

/// Finds the compiler that the config names. The default, `cc`, stands for GCC or Clang where
/// nothing has that name, as is usual on Windows.
pub(crate) fn locate(name: &Path) -> Result<PathBuf> {
    let others: &[&str] = if name == Path::new("cc") { &["gcc", "clang"] } else { &[] };
    let (folders, here) = (search_path(None), env::current_dir().unwrap_or_default());
    std::iter::once(name)
        .chain(others.iter().map(Path::new))
        .find_map(|name| which::which_in(name, Some(&folders), &here).ok())
        .ok_or_else(|| no_compiler(format!("the C compiler `{}` was not found", name.display())))
}

/// `PATH`, made to mean the same in any current folder. For a `compiler` that has been found, it also
/// leads to the assembler and the linker.
pub(super) fn search_path(compiler: Option<&Path>) -> OsString {
    let listed = env::var_os("PATH");
    let usual = system::USUAL_FOLDERS.iter().filter(|_| listed.is_none() || compiler.is_some());
    // An empty entry is the current folder.
    let folders = (listed.iter().flat_map(env::split_paths))
        .filter_map(|folder| path::absolute(Path::new(".").join(folder)).ok())
        .chain(compiler.and_then(Path::parent).map(Path::to_owned))
        .chain(usual.map(PathBuf::from));
    env::join_paths(folders).unwrap_or_else(|_| listed.unwrap_or_default())
}
