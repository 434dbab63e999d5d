//! Blocks from the process's heap and from `VirtualAlloc`. Not from `malloc`: each plugin may have
//! a C runtime of its own.

use std::ptr::null;

use windows_sys::Win32::System::Memory::{
    GetProcessHeap, HEAP_ZERO_MEMORY, HeapAlloc, HeapFree, MEM_COMMIT, MEM_RELEASE, MEM_RESERVE,
    PAGE_READWRITE, VirtualAlloc, VirtualFree,
};

use super::Source;

#[inline]
pub(super) fn deallocator(source: Source) -> &'static str {
    match source {
        Source::Heap => "HeapFree",
        Source::Pages => "VirtualFree",
    }
}

pub(super) fn allocate(source: Source, size: usize) -> *mut u8 {
    // The padding keeps two threads' small buffers off one cache line.
    const CACHE_LINE: usize = 64;
    // SAFETY: a new block disturbs nothing, and the process's heap is always there.
    let start = unsafe {
        match source {
            Source::Heap => HeapAlloc(GetProcessHeap(), HEAP_ZERO_MEMORY, size + CACHE_LINE),
            Source::Pages => VirtualAlloc(null(), size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE),
        }
    };
    start.cast()
}

/// # Safety
///
/// The block must come from `source`, and never be used again.
pub(super) unsafe fn release(source: Source, start: *mut u8, _size: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match source {
            Source::Heap => HeapFree(GetProcessHeap(), 0, start.cast()),
            Source::Pages => VirtualFree(start.cast(), 0, MEM_RELEASE),
        };
    }
}
