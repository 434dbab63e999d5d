//! The modules that glibc's loader lists.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;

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
