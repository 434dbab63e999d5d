//! The modules that glibc's loader lists.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::Module;

/// The program comes first.
pub(crate) fn loaded_modules() -> Vec<Module> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader describes a module that it keeps loaded for the call, and `all` is the
        // vector below.
        let (info, name, headers, all) = unsafe {
            let info = &*info;
            let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            (info, CStr::from_ptr(info.dlpi_name), headers, &mut *all.cast::<Vec<Module>>())
        };
        let segments = || headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let start = segments().map(|it| it.p_vaddr).min().unwrap_or(0);
        let end = segments().map(|it| it.p_vaddr + it.p_memsz).max().unwrap_or(0);
        let [start, end] = [start, end].map(|offset| info.dlpi_addr.wrapping_add(offset) as usize);
        all.push(Module { path: OsStr::from_bytes(name.to_bytes()).into(), addresses: start..end });
        0
    }
    let mut all = Vec::<Module>::new();
    // SAFETY: the callback has the signature that the loader expects, and `all` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
    all
}

/// The library that the loader would give to a file that needs `name`, if it is loaded already. This
/// waits while any thread is loading a library.
pub(crate) fn loaded_as(name: &str) -> Option<PathBuf> {
    /// The start of the loader's `struct link_map`.
    #[repr(C)]
    struct LinkMap {
        base: usize,
        name: *const c_char,
    }
    // The loader takes a name with a slash for a path, which no other library can stand in for.
    let name = CString::new(name).ok().filter(|_| !name.contains('/'))?;
    // SAFETY: with RTLD_NOLOAD no code runs. The handle keeps the library's entry alive while it is read.
    unsafe {
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return None;
        }
        let mut entry = std::ptr::null::<LinkMap>();
        libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut entry).cast());
        let path = entry.as_ref().map(|entry| CStr::from_ptr(entry.name).to_bytes());
        let path = path.map(|path| OsStr::from_bytes(path).into());
        libc::dlclose(handle);
        path
    }
}
