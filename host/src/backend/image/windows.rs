//! Windows' loader.

use std::error::Error as _;
use std::io;
use std::path::Path;

use libloading::os::windows::{
    LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR, Library,
};
use windows_sys::Win32::Foundation::{
    ERROR_ACCESS_DENIED, ERROR_ACCESS_DISABLED_BY_POLICY, ERROR_DLL_INIT_FAILED,
    ERROR_MOD_NOT_FOUND, ERROR_MR_MID_NOT_FOUND, ERROR_NOACCESS, ERROR_PROC_NOT_FOUND,
    ERROR_STACK_OVERFLOW, ERROR_UNHANDLED_EXCEPTION,
};

use crate::catalog::{Sibling, needed_libraries};
use crate::error::{Code, Error, Result};

/// Nothing here tells when a library's threads and thread-local destructors are done.
pub(super) const ALWAYS_RETAINED: Option<&str> = Some("on Windows, no plugin is unloaded");

/// Its libraries come from its own folder, the program's or the system's, and never from the
/// current folder or PATH. The siblings were copied beside it.
///
/// # Safety
///
/// This runs the code of the file and of its siblings.
pub(super) unsafe fn open(path: &Path, _: &[&Sibling]) -> Result<libloading::Library> {
    let flags = LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS;
    // SAFETY: the caller's promise.
    let library = unsafe { Library::load_with_flags(path, flags) };
    library.map(Into::into).map_err(|error| load_error(&error, path))
}

pub(super) fn is_loaded(path: &Path) -> bool {
    Library::open_already_loaded(path).is_ok()
}

fn load_error(error: &libloading::Error, path: &Path) -> Error {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
    let words = cause.map_or_else(|| error.to_string(), io::Error::to_string);
    match cause.and_then(io::Error::raw_os_error).unwrap_or(0) as u32 {
        ERROR_MOD_NOT_FOUND => {
            let library = missing(path, &mut Vec::new()).unwrap_or_else(|| "a library".to_owned());
            let message = format!("it needs {library}, which was not found");
            Error::new(
                Code::MISSING_DEPENDENCY,
                message,
                "put it beside the plugin; PATH is not searched",
            )
        }
        ERROR_PROC_NOT_FOUND => Error::new(
            Code::MISSING_DEPENDENCY,
            format!("it needs another version of a library: {words}"),
            "install the version that the plugin was built for",
        ),
        // The loader catches a crash in DllMain, and gives these or the exception's own number.
        ERROR_DLL_INIT_FAILED
        | ERROR_NOACCESS
        | ERROR_STACK_OVERFLOW
        | ERROR_UNHANDLED_EXCEPTION
        | ERROR_MR_MID_NOT_FOUND
        | 0x8000_0000.. => Error::new(
            Code::PROBE_CRASHED,
            format!("its DllMain, or that of a library that it needs, crashed or failed: {words}"),
            "use another build, and tell its author",
        ),
        ERROR_ACCESS_DENIED | ERROR_ACCESS_DISABLED_BY_POLICY => Error::new(
            Code::STAGING_FAILED,
            format!("it may not be loaded from there: {words}"),
            "set `staging_dir` to a folder that allows execution",
        ),
        _ => Error::new(
            Code::MISSING_DEPENDENCY,
            format!("it cannot be loaded: {words}"),
            "check that the libraries that it needs are whole, and built for this processor",
        ),
    }
}

/// The first library that `file` or a sibling needs and the loader lacks. The loader does not say.
fn missing(file: &Path, seen: &mut Vec<String>) -> Option<String> {
    needed_libraries(file).into_iter().find_map(|name| {
        if seen.contains(&name) {
            return None;
        }
        seen.push(name.clone());
        let sibling = file.with_file_name(&name);
        if sibling.is_file() {
            return missing(&sibling, seen);
        }
        // SAFETY: the plugin needs this library, so loading the plugin would have run it. Like
        // any dependency, it is never unloaded.
        let found = unsafe { Library::load_with_flags(&name, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS) };
        found.map(std::mem::forget).is_err().then_some(name)
    })
}

/// No image is unmapped here, so nothing needs looking for.
pub(super) fn pointer_into(_: &Path) -> Option<String> {
    None
}
