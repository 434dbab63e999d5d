//! Tells a process from its forked child, where no thread, lock or driver of the parent works.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::error::{Code, Error, Result};

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which a value was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process(u32);

impl Default for Process {
    fn default() -> Self {
        Self::current()
    }
}

impl Process {
    pub(crate) fn current() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Relaxed);
            }
            static REGISTERED: std::sync::Once = std::sync::Once::new();
            REGISTERED.call_once(|| {
                // SAFETY: the handler only changes an atomic, which is safe after a fork.
                unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            });
        }
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(forked()) }
    }
}

#[cold]
fn forked() -> Error {
    let help = "start a new host in the child. A GPU's driver that the parent has started does not \
                work there: spawn the child instead of forking it, fork before starting a host, or \
                set `isolation` to \"process\"";
    Error::new(Code::UNAVAILABLE, "this handle was made before a fork", help)
}
