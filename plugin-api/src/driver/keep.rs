//! Both sides of `hotbay.keep/1`.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

use super::lock;
use crate::{Result, abi, image};

/// The service, for a host to offer. Its function ignores the context.
pub static KEEP: abi::KeepService = abi::KeepService { keep: serve };

struct Attached(*mut (), abi::KeepService);

// SAFETY: the ABI lets any thread use a service and its context.
unsafe impl Send for Attached {}
// SAFETY: as above.
unsafe impl Sync for Attached {}

/// Empty in a backend that is compiled into the program, whose [`KEEP`] is the host's own.
static HOST: OnceLock<Attached> = OnceLock::new();

/// # Safety
///
/// `host` must stay valid while the file is mapped.
pub(crate) unsafe fn attach(host: abi::Host) {
    // SAFETY: the caller's promise, and the ABI gives this name this type.
    if let Some(service) = unsafe { image::service(host, abi::KEEP_SERVICE) } {
        HOST.get_or_init(|| Attached(host.context, service));
    }
}

unsafe extern "C" fn serve(_: *mut (), name: abi::Bytes, handle: u64) -> u64 {
    static KEPT: Mutex<BTreeMap<Vec<u8>, u64>> = Mutex::new(BTreeMap::new());
    // SAFETY: by the ABI's contract the name is live for the call.
    let name = unsafe { name.as_slice() };
    let mut kept = lock(&KEPT);
    match handle {
        0 => kept.get(name).copied().unwrap_or(0),
        _ => *kept.entry(name.to_vec()).or_insert(handle),
    }
}

/// The one handle that every generation in the process gets for `name`.
///
/// Where memory belongs to a context and the driver has no primary one, keep the context here, so
/// that the next generation can adopt the memory. Start `name` with the driver's own.
///
/// The first call has `make` the handle, never 0, which then lives until the process ends. If
/// another thread gets there meanwhile, the spare one goes to `release`.
pub fn keep(
    name: &str,
    make: impl FnOnce() -> Result<u64>,
    release: impl FnOnce(u64),
) -> Result<u64> {
    let (context, service) = HOST.get().map_or((std::ptr::null_mut(), KEEP), |to| (to.0, to.1));
    // SAFETY: the service is valid while this code is mapped, and the name is live for the call.
    let ask = |handle| unsafe { (service.keep)(context, abi::Bytes::new(name.as_bytes()), handle) };
    match ask(0) {
        0 => {
            let made = make()?;
            let kept = ask(made);
            if kept != made {
                release(made);
            }
            Ok(kept)
        }
        kept => Ok(kept),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn the_first_handle_stays_and_a_rival_is_released() {
        let spare = |handle| panic!("{handle} was released");
        assert!(keep("test", || Err(Error::fault("no luck")), spare).is_err());
        let mut released = None;
        let overtaken = || keep("test", || Ok(1), spare).map(|_| 2);
        assert_eq!(keep("test", overtaken, |handle| released = Some(handle)), Ok(1));
        assert_eq!(released, Some(2));
        assert_eq!(keep("test", || unreachable!(), spare), Ok(1));
        assert_eq!(keep("another test", || Ok(3), spare), Ok(3));
    }
}
