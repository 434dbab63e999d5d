//! What belongs to a plugin file as a whole, not to one instance: its log and its threads.

mod log;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(crate) mod threads;

use std::sync::OnceLock;

use crate::{Error, Progress, Result, abi};

/// The host's services, as given to the first instance.
struct Services {
    context: *mut (),
    log: Option<abi::LogService>,
    #[cfg_attr(not(all(target_os = "linux", target_env = "gnu")), expect(dead_code))]
    thread_exit: Option<abi::ThreadExitService>,
}

// SAFETY: the ABI lets any thread use a service and its context.
unsafe impl Send for Services {}
// SAFETY: as above.
unsafe impl Sync for Services {}

static SERVICES: OnceLock<Services> = OnceLock::new();

/// Connects this file's `tracing` records, panic messages and thread exits to the host.
///
/// # Safety
///
/// `host` must stay valid while the file is mapped.
pub(crate) unsafe fn attach(host: abi::Host) {
    // SAFETY: each name is paired with the type that the ABI gives it.
    let services = unsafe {
        Services {
            context: host.context,
            log: service(host, abi::LOG_SERVICE),
            thread_exit: service(host, abi::THREAD_EXIT_SERVICE),
        }
    };
    if SERVICES.set(services).is_ok() {
        log::install();
    }
}

/// # Safety
///
/// `host` must be valid, and `T` the table that goes by `name`.
pub(crate) unsafe fn service<T: Copy>(host: abi::Host, name: &str) -> Option<T> {
    let mut size = 0;
    // SAFETY: the caller's promise. The table is read only if it is there and has `T`'s size.
    unsafe {
        let table = (host.query)(host.context, abi::Bytes::new(name.as_bytes()), &mut size);
        (!table.is_null() && size == size_of::<T>() as u64).then(|| *table.cast::<T>())
    }
}

pub(crate) fn can_unload() -> Result<Progress> {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) && SERVICES.get().is_some() {
        return threads::can_unload();
    }
    Err(Error::unsupported("its thread-local destructors cannot be tracked on this platform"))
}
