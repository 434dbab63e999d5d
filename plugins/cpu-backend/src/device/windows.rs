//! The processor's name, from the registry, and the machine's memory.

use windows_sys::Win32::Foundation::ERROR_SUCCESS;
use windows_sys::Win32::System::Registry::{HKEY_LOCAL_MACHINE, RRF_RT_REG_SZ, RegGetValueW};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::w;

pub(super) fn model() -> Option<String> {
    let mut name = [0_u16; 256];
    let mut bytes = size_of_val(&name) as u32;
    // SAFETY: the names end in NUL, and `bytes` is the size of the buffer.
    let status = unsafe {
        RegGetValueW(
            HKEY_LOCAL_MACHINE,
            w!("HARDWARE\\DESCRIPTION\\System\\CentralProcessor\\0"),
            w!("ProcessorNameString"),
            RRF_RT_REG_SZ,
            std::ptr::null_mut(),
            name.as_mut_ptr().cast(),
            &mut bytes,
        )
    };
    let name = String::from_utf16_lossy(name.split(|&unit| unit == 0).next()?);
    (status == ERROR_SUCCESS).then(|| name.trim().to_owned()).filter(|name| !name.is_empty())
}

pub(super) fn total_memory() -> Option<u64> {
    memory().map(|memory| memory.ullTotalPhys)
}

/// Windows does not overcommit, so what the process may still commit is a limit too.
pub(super) fn available_memory() -> Option<u64> {
    memory().map(|memory| memory.ullAvailPhys.min(memory.ullAvailPageFile))
}

fn memory() -> Option<MEMORYSTATUSEX> {
    let mut memory =
        MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the pointer is to a local that states its own size.
    (unsafe { GlobalMemoryStatusEx(&mut memory) } != 0).then_some(memory)
}
