//! Files that exist only in memory, and their mappings. The host and its workers share both the
//! lanes and the buffers that way.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{NonNull, null_mut};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

use crate::error::{Code, Error};

/// The size of a huge page, where ordinary pages have 4 KiB.
pub(super) const HUGE_PAGE: usize = 2 << 20;

pub(super) fn page_size() -> usize {
    rustix::param::page_size()
}

/// The error for a failure of one of this module's functions.
pub(super) fn no_memory(what: &str, cause: &io::Error) -> Error {
    let help = "drop buffers and streams that are no longer needed, or raise the process's limits";
    Error::new(Code::OUT_OF_MEMORY, format!("{what}: {cause}"), help)
}

/// A file of `len` zeros, which takes memory only where it is touched. It is on no file system, so
/// the size of `/dev/shm` does not limit it. Its length is sealed, since a worker that shortened it
/// would make the host fault.
pub(super) fn memory_file(name: &str, len: usize) -> io::Result<OwnedFd> {
    // Passing this limit would raise a signal that ends the process.
    if getrlimit(Resource::Fsize).current.is_some_and(|most| len as u64 > most) {
        return Err(io::Error::other("it would pass the limit on a file's size (`ulimit -f`)"));
    }
    let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&file, len as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// All of a file, mapped.
pub(super) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it is only an address, and each use of the bytes says why it is sound.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// A [`memory_file`] of this length, for reading and writing. A large mapping starts at a multiple of [`HUGE_PAGE`], as huge
    /// pages require.
    pub(super) fn of(file: impl AsFd, len: usize) -> io::Result<Self> {
        let (len, access) = (len.next_multiple_of(page_size()), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the place, or it is within the reservation that is made here.
        // Only the unused parts of that reservation are unmapped.
        let start = unsafe {
            if len < HUGE_PAGE {
                mmap(null_mut(), len, access, MapFlags::SHARED, file, 0)?
            } else {
                let (room, flags) = (len + HUGE_PAGE, MapFlags::PRIVATE | MapFlags::NORESERVE);
                let reserved = mmap_anonymous(null_mut(), room, ProtFlags::empty(), flags)?;
                let before = reserved.addr().next_multiple_of(HUGE_PAGE) - reserved.addr();
                let start = reserved.byte_add(before);
                let mapped = mmap(start, len, access, MapFlags::SHARED | MapFlags::FIXED, file, 0);
                mapped.inspect_err(|_| _ = munmap(reserved, room))?;
                // Unmapping nothing is an error that does no harm.
                let _ = munmap(reserved, before);
                let _ = munmap(start.byte_add(len), HUGE_PAGE - before);
                start
            }
        };
        Ok(Self { start: NonNull::new(start.cast()).expect("nothing is mapped at 0"), len })
    }

    /// The first `len` bytes of any file, which can be read and not written.
    pub(super) fn read_only(file: impl AsFd, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the place.
        let start = unsafe { mmap(null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).expect("nothing is mapped at 0"), len })
    }

    /// The address of `len` bytes at `offset`, which must lie in the mapping.
    #[inline]
    pub(super) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "a range leaves its mapping");
        self.start.as_ptr().wrapping_add(offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: these are the mapping's own pages, and whoever uses them keeps it alive.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
