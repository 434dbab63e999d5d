//! Waiting without the GIL, in a way that Ctrl-C ends.

use std::panic::resume_unwind;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use pyo3::prelude::*;

/// The longest that a wait goes without running Python's signal handlers.
pub const SLICE: Duration = Duration::from_millis(20);

/// A timeout in seconds, as Python gives it.
pub fn limit(timeout: Option<f64>) -> Duration {
    timeout.and_then(|it| Duration::try_from_secs_f64(it.max(0.0)).ok()).unwrap_or(Duration::MAX)
}

/// Repeats `attempt` until it has an answer. Each should give up after about a [`SLICE`].
#[inline]
pub fn until<T: Send>(py: Python, mut attempt: impl FnMut() -> Option<T> + Send) -> PyResult<T> {
    loop {
        match py.detach(&mut attempt) {
            Some(answer) => return Ok(answer),
            None => py.check_signals()?,
        }
    }
}

/// Waits for work that has no time limit. It runs on a thread of its own, and goes on if the wait is
/// interrupted.
pub fn for_thread<T: Send + 'static>(
    py: Python,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = channel();
    let thread = std::thread::Builder::new().name("hotbay-wait".to_owned());
    let thread = thread.spawn(move || drop(sender.send(work())))?;
    let answer = until(py, move || match receiver.recv_timeout(SLICE) {
        Err(RecvTimeoutError::Timeout) => None,
        answer => Some(answer.ok()),
    })?;
    py.detach(|| thread.join()).unwrap_or_else(|panic| resume_unwind(panic));
    Ok(answer.expect("the thread has answered"))
}
