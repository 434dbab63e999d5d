//! Turns a test that would wait for ever into one that fails.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};

use crate::PATIENCE;

/// Releases something that a test holds still: when dropped, or else after [`PATIENCE`]. In the
/// second case the test was waiting for the very thing that it held, and the drop fails it.
pub(crate) struct Watchdog {
    what: String,
    running: Option<(mpsc::Sender<()>, JoinHandle<bool>)>,
}

impl Watchdog {
    pub(crate) fn new(what: String, release: impl FnOnce() + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::channel();
        let thread = thread::spawn(move || {
            let ran_out = receiver.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout);
            release();
            ran_out
        });
        Self { what, running: Some((sender, thread)) }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let Some((sender, thread)) = self.running.take() else { return };
        drop(sender);
        let ran_out = thread.join().unwrap();
        assert!(!ran_out || thread::panicking(), "the test was stuck behind {}", self.what);
    }
}
