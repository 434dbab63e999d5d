//! The modules that Windows lists.

use std::ffi::OsString;
use std::os::windows::ffi::OsStringExt;
use std::os::windows::io::{AsRawHandle, HandleOrInvalid, OwnedHandle};
use std::path::PathBuf;

use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, MODULEENTRY32W, Module32FirstW, Module32NextW, TH32CS_SNAPMODULE,
};

use super::Module;

/// The program comes first.
pub(crate) fn loaded_modules() -> Vec<Module> {
    // SAFETY: the call gives a new handle, or the invalid one.
    let snapshot =
        unsafe { HandleOrInvalid::from_raw_handle(CreateToolhelp32Snapshot(TH32CS_SNAPMODULE, 0)) };
    let Ok(snapshot) = OwnedHandle::try_from(snapshot) else { return Vec::new() };
    let mut entry =
        MODULEENTRY32W { dwSize: size_of::<MODULEENTRY32W>() as u32, ..Default::default() };
    let mut all = Vec::new();
    loop {
        let next = if all.is_empty() { Module32FirstW } else { Module32NextW };
        // SAFETY: the snapshot is open, and the entry says how large it is.
        if unsafe { next(snapshot.as_raw_handle(), &mut entry) } == 0 {
            return all;
        }
        let name = entry.szExePath.split(|&unit| unit == 0).next().unwrap_or_default();
        all.push(Module { path: OsString::from_wide(name).into() });
    }
}

/// The library that the loader would give to a file that needs `name`, if it is loaded already.
pub(crate) fn loaded_as(name: &str) -> Option<PathBuf> {
    let mut paths = loaded_modules().into_iter().map(|module| module.path);
    paths.find(|path| path.file_name().is_some_and(|file| file.eq_ignore_ascii_case(name)))
}
