//! Standard output on Windows.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::windows::io::{AsHandle, AsRawHandle};

use windows_sys::Win32::System::Console::{STD_OUTPUT_HANDLE, SetStdHandle};

unsafe extern "C" {
    fn _dup2(from: c_int, to: c_int) -> c_int;
}

/// Takes standard output for the command alone. What a plugin prints goes to standard error.
pub(super) fn claim_stdout() -> Option<File> {
    let own = io::stdout().as_handle().try_clone_to_owned().ok()?;
    // SAFETY: these only change what standard output refers to: in the C runtime that a plugin may
    // share with the command, and for any that is loaded later.
    unsafe {
        _dup2(2, 1);
        SetStdHandle(STD_OUTPUT_HANDLE, io::stderr().as_raw_handle());
    }
    Some(own.into())
}

/// A pipe cannot be asked whether it has room. A second Ctrl-C ends a command that is held up.
pub(super) fn wait_for_reader(_: &File) -> io::Result<()> {
    Ok(())
}
