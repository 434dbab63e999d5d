//! A child process on Windows.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, StdinLock};
use std::os::windows::io::{AsHandle, AsRawHandle};
use std::process::ExitStatus;
use std::ptr::null_mut;
use std::time::Duration;

use windows_sys::Win32::System::Console::{STD_OUTPUT_HANDLE, SetStdHandle};
use windows_sys::Win32::System::Diagnostics::Debug::{
    SEM_FAILCRITICALERRORS, SEM_NOGPFAULTERRORBOX, SetErrorMode,
};
use windows_sys::Win32::System::Pipes::PeekNamedPipe;
use windows_sys::Win32::System::Threading::{GetCurrentProcess, TerminateProcess};

/// A dialog that waits for a click would turn a crash into a hang.
pub(super) fn crash_quietly() {
    // SAFETY: this only sets flags of the process.
    unsafe { SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX) };
}

/// It polls. A blocked read would hold up every other call on the handle, and a plugin's C runtime
/// makes some as it loads.
pub(super) fn wait_for_end(input: StdinLock) {
    let pipe = input.as_raw_handle();
    // SAFETY: the handle is open, and nothing is asked for.
    while unsafe { PeekNamedPipe(pipe, null_mut(), 0, null_mut(), null_mut(), null_mut()) } != 0 {
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// Runs no exit handler, and needs no lock of the loader's.
pub(crate) fn exit_at_once(status: i32) -> ! {
    // SAFETY: a process may always end itself.
    unsafe { TerminateProcess(GetCurrentProcess(), status as u32) };
    std::process::abort()
}

unsafe extern "C" {
    fn _dup2(from: c_int, to: c_int) -> c_int;
}

/// Takes standard output for the caller alone. What a plugin prints goes to standard error.
pub(crate) fn claim_stdout() -> Option<File> {
    let own = io::stdout().as_handle().try_clone_to_owned().ok()?;
    // SAFETY: these only change what standard output refers to: in the C runtime that a plugin may
    // share with the program, and for any that is loaded later.
    unsafe {
        _dup2(2, 1);
        SetStdHandle(STD_OUTPUT_HANDLE, io::stderr().as_raw_handle());
    }
    Some(own.into())
}

/// Whether Ctrl-C or a closed console ended the child. Any other kill looks like an exit.
pub(crate) fn was_killed(status: ExitStatus) -> bool {
    const STATUS_CONTROL_C_EXIT: u32 = 0xC000_013A;
    status.code() == Some(STATUS_CONTROL_C_EXIT.cast_signed())
}
