//! glibc's loader.

#[path = "load_errors.rs"]
mod load_errors;

use std::ffi::{CStr, OsStr, c_char};
use std::path::Path;

use libloading::os::unix::Library;

use crate::catalog::Sibling;
use crate::error::Result;
use crate::modules::loaded_modules;

/// Why no image is ever unmapped here, if none is.
pub(super) const ALWAYS_RETAINED: Option<&str> = None;

/// `siblings` are those whose names no loaded library has.
///
/// # Safety
///
/// This runs the code of the file and of its siblings.
pub(super) unsafe fn open(path: &Path, siblings: &[&Sibling]) -> Result<libloading::Library> {
    // Opened where they really are, siblings find their own neighbours for as long as they live.
    for sibling in siblings.iter().filter(|it| it.is_linked && it.place.is_relative()) {
        keep_for_good(&sibling.bytes);
    }
    // Binding everything now turns a missing function into an error instead of a later crash.
    // SAFETY: the caller's promise.
    let library = unsafe { Library::open(Some(path), libc::RTLD_NOW | libc::RTLD_LOCAL) };
    let library = library.map_err(|error| load_errors::explain(&error.to_string(), path))?;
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

/// The start of glibc's `FILE`, whose layout its own macros have made part of its ABI.
#[repr(C)]
struct StreamHead {
    flags: i32,
    positions: [usize; 6],
    buffer: usize,
}

unsafe extern "C" {
    static environ: *const *const c_char;
    static program_invocation_name: usize;
    static program_invocation_short_name: usize;
    static stdin: *const StreamHead;
    static stdout: *const StreamHead;
    static stderr: *const StreamHead;
}

/// Names something of the whole process that points into the library at `path`. These are the
/// places where the C library keeps a caller's pointer, and shows it.
pub(super) fn pointer_into(path: &Path) -> Option<String> {
    let image = loaded_modules().into_iter().find(|module| module.path == path)?.addresses;
    // SAFETY: the environment is a list of C strings that ends with a null. Reading it is as safe as
    // `getenv`, since whoever changes it must exclude every reader.
    unsafe {
        let list = Some(environ).filter(|list| !list.is_null());
        let entries = list.into_iter().flat_map(|list| (0..).map(move |index| *list.add(index)));
        let mut entries = entries.take_while(|entry| !entry.is_null());
        if let Some(entry) = entries.find(|entry| image.contains(&entry.addr())) {
            let entry = CStr::from_ptr(entry).to_string_lossy();
            let name = entry.split('=').next().unwrap_or_default();
            return Some(format!("the environment variable {name}, which `putenv` set,"));
        }
    }
    let is_handled_there = |&signal: &i32| {
        // SAFETY: zeros are a valid `sigaction`, and the call only reads the signal's action.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            image.contains(&action.sa_sigaction)
        }
    };
    if let Some(signal) = (1..=libc::SIGRTMAX()).find(is_handled_there) {
        return Some(format!("the handler of signal {signal}"));
    }
    // SAFETY: the C library never frees its own standard streams, and only words are read.
    let others = unsafe {
        [
            ("the buffer of standard input", (*stdin).buffer),
            ("the buffer of standard output", (*stdout).buffer),
            ("the buffer of standard error", (*stderr).buffer),
            ("the program's name", program_invocation_name),
            ("the program's name", program_invocation_short_name),
        ]
    };
    others.into_iter().find(|(_, address)| image.contains(address)).map(|(what, _)| what.to_owned())
}
