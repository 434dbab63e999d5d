//! Queued work that ends when the test says so.

use std::fs;
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hotbay::{KernelSource, Stream, args};

use crate::hotbay_path;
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
        static NEXT: AtomicU64 = AtomicU64::new(0);
        // The kernel may run in a worker's process, so it watches a file.
        let folder = hotbay_path().with_file_name("test-brakes");
        let body = format!(
            r#"extern int usleep(unsigned), access(const char *, int);
            char path[4096];
            __builtin_snprintf(path, sizeof path, "%s/%llu", {folder:?}, (unsigned long long)number);
            while (access(path, 0) == 0) usleep(200);
            out = 0"#
        );
        let source = KernelSource::map(body).scalar::<u64>("number").output::<u8>("out");
        // SAFETY: the body writes only its own element.
        let kernel = unsafe { stream.context().compile(&source) }.unwrap();
        let number = u64::from(std::process::id()) << 32 | NEXT.fetch_add(1, Relaxed);
        let file = folder.join(number.to_string());
        fs::create_dir_all(folder).and_then(|()| fs::write(&file, "")).unwrap();
        let what = format!("the brake from {}", Location::caller());
        let brake = Self(Watchdog::new(what, move || fs::remove_file(file).unwrap()));
        stream.run(&kernel, 1, args![number, &mut stream.alloc::<u8>(1).unwrap()]).unwrap();
        brake
    }
}
