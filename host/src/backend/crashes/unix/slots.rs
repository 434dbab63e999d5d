//! The table of builds that the signal handler reads. It is all atomics, since a handler can take no
//! lock.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicUsize, Ordering::SeqCst};

/// How many builds can be watched at once.
pub(super) const MOST_BUILDS: usize = 128;
/// How many of the libraries that a build links are known as its own.
const MOST_LIBRARIES: usize = 16;

/// A range of addresses that the handler can read while another thread sets it.
pub(super) struct Span(AtomicUsize, AtomicUsize);

impl Span {
    const fn empty() -> Self {
        Self(AtomicUsize::new(0), AtomicUsize::new(0))
    }

    pub(super) fn set(&self, addresses: Range<usize>) {
        self.1.store(0, SeqCst);
        self.0.store(addresses.start, SeqCst);
        self.1.store(addresses.end, SeqCst);
    }

    pub(super) fn has(&self, address: usize) -> bool {
        address < self.1.load(SeqCst) && address >= self.0.load(SeqCst)
    }
}

/// What the handler knows of one build.
pub(super) struct Slot {
    pub(super) is_taken: AtomicBool,
    /// The descriptor of the build's mark, or -1 if no crash is to be marked.
    pub(super) mark: AtomicI32,
    /// When the mark was set, in seconds of the monotonic clock; 0 if it is not set.
    pub(super) marked_at: AtomicI64,
    pub(super) code: Span,
    pub(super) libraries: [Span; MOST_LIBRARIES],
    /// The thread that is loading the build, whose addresses are not known until it has.
    pub(super) loader: AtomicI32,
}

pub(super) static SLOTS: [Slot; MOST_BUILDS] = [const {
    Slot {
        is_taken: AtomicBool::new(false),
        mark: AtomicI32::new(-1),
        marked_at: AtomicI64::new(0),
        code: Span::empty(),
        libraries: [const { Span::empty() }; MOST_LIBRARIES],
        loader: AtomicI32::new(0),
    }
}; MOST_BUILDS];

/// The number of threads that are writing a mark. No descriptor is closed meanwhile.
pub(super) static WRITERS: AtomicUsize = AtomicUsize::new(0);
/// The process that the slots are about. A forked child has copies of them.
pub(super) static OWNER: AtomicI32 = AtomicI32::new(0);

impl Slot {
    /// Sets the mark to a signal's number, or clears it with 0.
    pub(super) fn write(&self, signal: c_int) {
        WRITERS.fetch_add(1, SeqCst);
        self.marked_at.store(if signal == 0 { 0 } else { seconds() }, SeqCst);
        // SAFETY: the descriptor is the mark's, which stays open while there is a writer, or is -1.
        unsafe { libc::pwrite(self.mark.load(SeqCst), [signal as u8].as_ptr().cast(), 1, 0) };
        WRITERS.fetch_sub(1, SeqCst);
    }
}

pub(super) fn thread_id() -> c_int {
    // SAFETY: `gettid` has no precondition.
    unsafe { libc::syscall(libc::SYS_gettid) as c_int }
}

/// Never 0.
pub(super) fn seconds() -> i64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec + 1
}
