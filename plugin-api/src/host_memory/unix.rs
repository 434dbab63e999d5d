//! Blocks from the C library and from `mmap`.

use std::ptr::null_mut;

use super::Source;

#[inline]
pub(super) fn deallocator(source: Source) -> &'static str {
    match source {
        Source::Heap => "free",
        Source::Pages => "munmap",
    }
}

pub(super) fn allocate(source: Source, size: usize) -> *mut u8 {
    const CACHE_LINE: usize = 64;
    match source {
        // The padding keeps two threads' small buffers off one cache line. Aligning them to
        // one would fragment the heap: glibc's `posix_memalign` cannot reuse what it freed.
        // SAFETY: `calloc` has no precondition.
        Source::Heap => unsafe { libc::calloc(size + CACHE_LINE, 1) }.cast(),
        // SAFETY: a new anonymous mapping disturbs nothing, and the advice covers only it.
        Source::Pages => unsafe {
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let start = libc::mmap(null_mut(), size, access, flags, -1, 0);
            if start == libc::MAP_FAILED {
                return null_mut();
            }
            // Huge pages make the first touch about ten times as fast.
            #[cfg(target_os = "linux")]
            libc::madvise(start, size, libc::MADV_HUGEPAGE);
            start.cast()
        },
    }
}

/// # Safety
///
/// The block must come from `source`, have this size, and never be used again.
pub(super) unsafe fn release(source: Source, start: *mut u8, size: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match source {
            Source::Heap => libc::free(start.cast()),
            Source::Pages => drop(libc::munmap(start.cast(), size)),
        }
    }
}
