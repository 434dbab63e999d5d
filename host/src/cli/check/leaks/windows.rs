//! What a process holds on Windows.

use std::io;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr::{null_mut, without_provenance};

use windows_sys::Win32::Foundation::INVALID_HANDLE_VALUE;
use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, TH32CS_SNAPTHREAD, THREADENTRY32, Thread32First, Thread32Next,
};
use windows_sys::Win32::System::Memory::{
    GetProcessHeaps, HeapLock, HeapUnlock, HeapWalk, MEM_FREE, MEMORY_BASIC_INFORMATION,
    PROCESS_HEAP_ENTRY, VirtualQuery,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessHandleCount};

use crate::check::report::Checked;

/// Bytes of heap, bytes of address space, threads and handles.
pub(super) fn process() -> Checked<[i64; 4]> {
    let mut handles = 0;
    // SAFETY: the pointer is to a local.
    unsafe { GetProcessHandleCount(GetCurrentProcess(), &mut handles) };
    Ok([heap_bytes(), address_space(), threads()?, handles.into()])
}

/// In all heaps: a C runtime may have its own.
fn heap_bytes() -> i64 {
    const IN_USE: u16 = 4;
    let (mut heaps, mut bytes) = ([null_mut(); 256], 0);
    // SAFETY: the array has that many places. Each heap is locked while it is walked, and nothing
    // is allocated meanwhile.
    unsafe {
        let count = GetProcessHeaps(heaps.len() as u32, heaps.as_mut_ptr());
        for &heap in heaps.get(..count as usize).unwrap_or_default() {
            if HeapLock(heap) == 0 {
                continue;
            }
            let mut entry = PROCESS_HEAP_ENTRY::default();
            while HeapWalk(heap, &mut entry) != 0 {
                if entry.wFlags & IN_USE != 0 {
                    bytes += i64::from(entry.cbData);
                }
            }
            HeapUnlock(heap);
        }
    }
    bytes
}

fn address_space() -> i64 {
    let (mut region, mut address, mut bytes) = (MEMORY_BASIC_INFORMATION::default(), 0, 0);
    let size = size_of_val(&region);
    // SAFETY: any address may be asked about, and the answer goes to a local of that size.
    while unsafe { VirtualQuery(without_provenance(address), &mut region, size) } != 0 {
        address += region.RegionSize;
        if region.State != MEM_FREE {
            bytes += region.RegionSize as i64;
        }
    }
    bytes
}

fn threads() -> io::Result<i64> {
    let mut thread =
        THREADENTRY32 { dwSize: size_of::<THREADENTRY32>() as u32, ..Default::default() };
    // SAFETY: the new handle has this one owner, and the entry is a local that states its size.
    unsafe {
        let snapshot = match CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0) {
            INVALID_HANDLE_VALUE => return Err(io::Error::last_os_error()),
            handle => OwnedHandle::from_raw_handle(handle),
        };
        let (mut count, mut found) = (0, Thread32First(snapshot.as_raw_handle(), &mut thread));
        while found != 0 {
            count += i64::from(thread.th32OwnerProcessID == std::process::id());
            found = Thread32Next(snapshot.as_raw_handle(), &mut thread);
        }
        Ok(count)
    }
}
