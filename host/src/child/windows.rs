//! A child process on Windows.

use std::io::StdinLock;
use std::os::windows::io::AsRawHandle;
use std::ptr::null_mut;
use std::time::Duration;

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
