//! Queued work that ends when the test says so.

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use hotbay::{KernelSource, Stream, args};

use crate::watchdog::Watchdog;

/// Holds a stream's queue still until it is dropped, so that no test depends on timing. It takes
/// one of the CPU backend's workers meanwhile.
///
/// If a call waits for the brake, the brake lets go after [`PATIENCE`](crate::PATIENCE) and fails
/// the test.
pub struct Brake(#[expect(dead_code)] Watchdog);

impl Brake {
    /// Queues one kernel on `stream`, which writes a buffer of its own that is dropped at once.
    #[track_caller]
    pub fn on(stream: &Stream) -> Self {
        let body = "extern int usleep(unsigned);
            while (!__atomic_load_n((u32 *)flag, __ATOMIC_ACQUIRE)) usleep(200);
            out = 0";
        let source = KernelSource::map(body).scalar::<u64>("flag").output::<u8>("out");
        // SAFETY: the body writes only its own element, and the flag that it reads is never freed.
        let kernel = unsafe { stream.context().compile(&source) }.unwrap();
        let flag = Arc::new(AtomicU32::new(0));
        let address = Arc::into_raw(flag.clone()) as u64;
        let what = format!("the brake from {}", Location::caller());
        let brake = Self(Watchdog::new(what, move || flag.store(1, SeqCst)));
        stream.run(&kernel, 1, args![address, &mut stream.alloc::<u8>(1).unwrap()]).unwrap();
        brake
    }
}
