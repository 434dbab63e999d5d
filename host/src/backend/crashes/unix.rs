//! Watches a build for crashes on Linux.

#[path = "unix/handler.rs"]
mod handler;
#[path = "unix/slots.rs"]
mod slots;

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;

use crate::catalog::{Candidate, needed_libraries};
use crate::config::Settings;
use crate::error::{Code, Error, Result};
use crate::modules::loaded_modules;
use crate::process::Process;
use crate::quarantine::{CrashMark, Quarantine};
use handler::install;
use slots::{MOST_BUILDS, OWNER, SLOTS, Slot, WRITERS, seconds, thread_id};

/// A process that is alive this many seconds after a mark has recovered from the signal.
const SURVIVAL_SECONDS: i64 = 5;

unsafe extern "C" {
    fn __cxa_atexit(
        run: extern "C" fn(*mut c_void),
        with: *mut c_void,
        owner: *mut c_void,
    ) -> c_int;
    fn __cxa_finalize(owner: *mut c_void);
}

/// While it lives, a crash that one build causes marks that build's file.
pub(crate) struct CrashWatch {
    slot: &'static Slot,
    process: Process,
    mark: CrashMark,
}

impl CrashWatch {
    /// Returns `None` on a system where no crash is remembered.
    pub(crate) fn new(candidate: &Candidate, settings: &Settings) -> Result<Option<Self>> {
        let mark = Quarantine::of(settings)?.prepare_crash_mark(candidate)?;
        install();
        let pid = std::process::id().cast_signed();
        if OWNER.swap(pid, SeqCst) != pid {
            // The builds that a forked child has inherited are its parent's to answer for.
            SLOTS.iter().for_each(|slot| slot.mark.store(-1, SeqCst));
        }
        let slot =
            SLOTS.iter().find(|slot| !slot.is_taken.swap(true, SeqCst)).ok_or_else(|| {
                let message = format!("more than {MOST_BUILDS} builds are loaded");
                Error::new(Code::UNAVAILABLE, message, "load fewer plugins")
            })?;
        slot.marked_at.store(0, SeqCst);
        slot.mark.store(mark.file().as_raw_fd(), SeqCst);
        Ok(Some(Self { slot, process: Process::current(), mark }))
    }

    /// The build now runs as `candidate`, with another config.
    pub(crate) fn follow(&self, candidate: &Candidate) {
        if let Err(error) = self.mark.describe(candidate) {
            tracing::warn!("a crash will not be remembered: {error}");
        }
    }

    /// Runs `load`, which maps the build from `file`, and then finds out where the build is.
    pub(crate) fn while_loading<T>(&self, file: &Path, load: impl FnOnce() -> T) -> T {
        self.slot.loader.store(thread_id(), SeqCst);
        let loaded = load();
        let (needed, mut libraries) = (needed_libraries(file), self.slot.libraries.iter());
        for module in loaded_modules() {
            if module.path == file {
                self.slot.code.set(module.addresses);
            } else if needed.iter().any(|name| module.path.ends_with(name))
                && let Some(library) = libraries.next()
            {
                library.set(module.addresses);
            }
        }
        self.slot.loader.store(0, SeqCst);
        loaded
    }

    /// Ends the watch when the program exits. A build's destructors then run under its threads, and
    /// a crash is no fault of the build's. Exit handlers run in reverse order, so call this once the
    /// build has started and has registered its own.
    pub(crate) fn end_at_exit(&self) {
        extern "C" fn stop_marking(slot: *mut c_void) {
            // SAFETY: the argument is the static slot that was registered below.
            unsafe { &*slot.cast::<Slot>() }.mark.store(-1, SeqCst);
        }
        // SAFETY: the function and its argument last as long as the process, or until `drop`.
        unsafe { __cxa_atexit(stop_marking, self.key(), self.key()) };
    }

    /// Takes back a mark that the process has outlived, as when an earlier handler jumped away.
    pub(crate) fn forget_survived(&self) {
        let marked_at = self.slot.marked_at.load(SeqCst);
        if marked_at != 0 && seconds() - marked_at >= SURVIVAL_SECONDS {
            self.slot.write(0);
        }
    }

    fn key(&self) -> *mut c_void {
        std::ptr::from_ref(self.slot).cast_mut().cast()
    }
}

impl Drop for CrashWatch {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        // SAFETY: this runs and forgets only the exit handler that has this slot as its owner.
        unsafe { __cxa_finalize(self.key()) };
        self.slot.mark.store(-1, SeqCst);
        while WRITERS.load(SeqCst) > 0 {
            std::thread::yield_now();
        }
        for span in self.slot.libraries.iter().chain([&self.slot.code]) {
            span.set(0..0);
        }
        self.slot.is_taken.store(false, SeqCst);
    }
}
