//! A wait with a timeout, for drivers whose own waits have none.

use std::time::{Duration, Instant};

use crate::{Progress, Result};

/// For this long the thread keeps its processor, since giving way may cost it a whole time slice.
const SPINNING: Duration = Duration::from_micros(50);
/// Until then it gives way to other threads, which on a CPU device may be doing the work, but it
/// does not sleep. Linux stretches the shortest sleep to about 80 µs, which a short wait would show.
const AWAKE: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(20);

/// Makes a wait with a timeout from a driver's query. It calls `look` at least once, and until it
/// answers anything but [`Progress::Pending`]. It sleeps between looks only after a millisecond.
pub fn poll(timeout: Duration, mut look: impl FnMut() -> Result<Progress>) -> Result<Progress> {
    let mut start = None;
    while look()? == Progress::Pending {
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited >= timeout => return Ok(Progress::Pending),
            waited if waited < SPINNING => std::hint::spin_loop(),
            waited if waited < AWAKE => std::thread::yield_now(),
            _ => std::thread::sleep(NAP),
        }
    }
    Ok(Progress::Done)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    /// How often this thread has gone to sleep. Being preempted, or giving way, does not count.
    fn sleeps() -> i64 {
        // SAFETY: zeros are a valid `rusage`, and the pointer is to a local.
        unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
            usage.ru_nvcsw
        }
    }

    #[test]
    fn only_a_long_wait_sleeps() {
        let sleeps_in = |timeout| {
            let before = sleeps();
            assert_eq!(poll(timeout, || Ok(Progress::Pending)), Ok(Progress::Pending));
            sleeps() - before
        };
        // A page fault can put the thread to sleep too, so the best of several tries counts.
        assert_eq!((0..5).map(|_| sleeps_in(Duration::from_millis(1))).min(), Some(0));
        assert!((0..100).any(|_| sleeps_in(Duration::from_millis(5)) > 0));
    }
}
