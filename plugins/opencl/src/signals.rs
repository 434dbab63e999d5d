//! Keeps the program's signal handlers from a driver that installs its own as it starts.
//!
//! PoCL has LLVM take most signals, among them `SIGUSR1`, `SIGINT` and `SIGTERM`.

/// Runs `start`, which may load drivers, and then undoes what they did to the signals.
#[cfg(not(target_os = "linux"))]
pub(crate) fn preserved<T>(start: impl FnOnce() -> T) -> T {
    start()
}

#[cfg(target_os = "linux")]
pub(crate) use linux::preserved;

#[cfg(target_os = "linux")]
mod linux {
    use std::ffi::{c_int, c_void};
    use std::ptr::{null, null_mut};
    use std::sync::{Mutex, mpsc};
    use std::time::Duration;
    use std::{mem, thread};

    use hotbay_plugin_api::driver::lock;

    /// The program may be setting its own handlers just then, so they are looked at this often.
    const INTERVAL: Duration = Duration::from_micros(250);

    /// The actions that each standard signal has been seen to have, the latest last.
    struct History(Vec<(c_int, libc::sigaction)>);

    impl History {
        fn look(&mut self) {
            for signal in 1..32 {
                // SAFETY: zeros are a valid `sigaction`, and the call only reads the signal's action.
                let action = unsafe {
                    let mut action: libc::sigaction = mem::zeroed();
                    libc::sigaction(signal, null(), &mut action);
                    action
                };
                if self.of(signal).next().is_none_or(|it| it.sa_sigaction != action.sa_sigaction) {
                    self.0.push((signal, action));
                }
            }
        }

        /// The latest comes first.
        fn of(&self, signal: c_int) -> impl Iterator<Item = &libc::sigaction> {
            self.0.iter().rev().filter(move |(own, _)| *own == signal).map(|(_, action)| action)
        }
    }

    /// The address ranges of all code that is loaded.
    fn loaded_code() -> Vec<std::ops::Range<usize>> {
        unsafe extern "C" fn add(
            info: *mut libc::dl_phdr_info,
            _: usize,
            all: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader describes a library that it keeps loaded for the call, and `all` is
            // the vector below.
            unsafe {
                let (info, all) = (&*info, &mut *all.cast::<Vec<std::ops::Range<usize>>>());
                let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
                all.extend(headers.iter().filter(|it| it.p_type == libc::PT_LOAD).map(|it| {
                    let start = info.dlpi_addr.wrapping_add(it.p_vaddr) as usize;
                    start..start + it.p_memsz as usize
                }));
            }
            0
        }
        let mut all = Vec::new();
        // SAFETY: the callback has the signature that the loader expects, and `all` outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
        all
    }

    /// Runs `start`, which may load drivers, and then undoes what they did to the signals.
    pub(crate) fn preserved<T>(start: impl FnOnce() -> T) -> T {
        let (earlier_code, history) = (loaded_code(), Mutex::new(History(Vec::new())));
        let look = || lock(&history).look();
        look();
        let (running, has_ended) = mpsc::channel::<()>();
        let watch = move || {
            while has_ended.recv_timeout(INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                look();
            }
        };
        let result = thread::scope(|scope| {
            // With no thread to be had, the first look serves.
            let watcher = thread::Builder::new().spawn_scoped(scope, watch);
            let result = start();
            drop(running);
            drop(watcher.map(|watcher| watcher.join()));
            result
        });
        look();

        let is_programs = |action: &&libc::sigaction| {
            [libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
                || earlier_code.iter().any(|code| code.contains(&action.sa_sigaction))
        };
        let history = lock(&history);
        for signal in 1..32 {
            let is_taken = history.of(signal).next().is_some_and(|latest| !is_programs(&latest));
            // PoCL's own handler lets a kernel survive a division by zero, as OpenCL demands.
            let is_missed = |it: &&libc::sigaction| {
                is_taken && (signal != libc::SIGFPE || it.sa_sigaction != libc::SIG_DFL)
            };
            if let Some(action) = history.of(signal).find(is_programs).filter(is_missed) {
                // SAFETY: the program had this very action a moment ago.
                unsafe { libc::sigaction(signal, action, null_mut()) };
            }
        }
        result
    }
}
