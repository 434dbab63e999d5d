//! glibc's loader.

use std::ffi::OsStr;
use std::path::Path;

use libloading::os::unix::Library;

use crate::catalog::Sibling;
use crate::error::{Code, Error, Result};

/// Why no image is ever unmapped here, if none is.
pub(super) const ALWAYS_RETAINED: Option<&str> = None;

/// # Safety
///
/// This runs the code of the file and of its siblings.
pub(super) unsafe fn open(path: &Path, siblings: &[Sibling]) -> Result<libloading::Library> {
    // Opened where they really are, siblings find their own neighbours for as long as they live.
    siblings.iter().for_each(|sibling| keep_for_good(&sibling.path));
    // Binding everything now turns a missing function into an error instead of a later crash.
    // SAFETY: the caller's promise.
    let library = unsafe { Library::open(Some(path), libc::RTLD_NOW | libc::RTLD_LOCAL) };
    let library = library.map_err(|error| load_error(&error, path))?;
    keep_dependencies(path);
    Ok(library.into())
}

/// A failure is left for the plugin's own load to report.
fn keep_for_good(library: &Path) {
    // SAFETY: the plugin needs this library, so loading the plugin would run it anyway.
    drop(unsafe { Library::open(Some(library), libc::RTLD_LAZY | libc::RTLD_NODELETE) });
}

fn find_loaded(name: &OsStr, flags: i32) -> bool {
    // SAFETY: with RTLD_NOLOAD nothing is loaded, so no code runs.
    unsafe { Library::open(Some(name), libc::RTLD_LAZY | libc::RTLD_NOLOAD | flags) }.is_ok()
}

/// A vendor's library has threads and callbacks that nobody can count, so it must stay.
fn keep_dependencies(plugin: &Path) {
    for name in crate::catalog::needed_libraries(plugin) {
        find_loaded(name.as_ref(), libc::RTLD_NODELETE);
    }
}

pub(super) fn is_loaded(path: &Path) -> bool {
    find_loaded(path.as_os_str(), 0)
}

fn load_error(error: &libloading::Error, copy: &Path) -> Error {
    let text = error.to_string().replace(&format!("{}: ", copy.display()), "");
    let help = "put it beside the plugin, or add its folder to LD_LIBRARY_PATH";
    if let Some((library, _)) = text.split_once(": cannot open shared object file") {
        Error::new(
            Code::MISSING_DEPENDENCY,
            format!("it needs {library}, which was not found"),
            help,
        )
    } else if text.contains("undefined symbol") || text.contains("version `") {
        let text = text.split(" (required by").next().unwrap_or_default();
        let message = format!("it needs another version of a library: {text}");
        Error::new(
            Code::MISSING_DEPENDENCY,
            message,
            "install the version that the plugin was built for",
        )
    } else if text.contains("failed to map segment") {
        Error::new(
            Code::STAGING_FAILED,
            text,
            "set `staging_dir` to a folder that allows execution",
        )
    } else {
        let help = "check the plugin and the libraries that it needs with `ldd`";
        Error::new(Code::MISSING_DEPENDENCY, format!("it cannot be loaded: {text}"), help)
    }
}
