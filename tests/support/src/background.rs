//! Calls that may block, and futures, for tests that have no async runtime.

use std::fs;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake};
use std::thread::{self, JoinHandle, Thread};

use crate::wait_until;

/// A call on a thread of its own.
pub struct Background<T> {
    thread: JoinHandle<T>,
    /// The thread's `stat` file under `/proc`.
    stat: PathBuf,
}

impl<T: Send + 'static> Background<T> {
    /// Returns once the thread is about to make the call.
    pub fn start(call: impl FnOnce() -> T + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::channel();
        let thread = thread::spawn(move || {
            sender.send(fs::read_link("/proc/thread-self").unwrap()).unwrap();
            call()
        });
        Self { thread, stat: Path::new("/proc").join(receiver.recv().unwrap()).join("stat") }
    }

    /// Whether the call has returned.
    pub fn has_returned(&self) -> bool {
        self.thread.is_finished()
    }

    /// Waits until the call has returned or its thread is asleep, and says whether it is asleep.
    /// A thread that only lacks a processor is neither.
    #[track_caller]
    pub fn blocks(&self) -> bool {
        let is_asleep = || fs::read_to_string(&self.stat).is_ok_and(|stat| stat.contains(") S "));
        wait_until("a call returns or blocks", || self.has_returned() || is_asleep());
        !self.has_returned()
    }

    /// Waits for the call's result.
    #[track_caller]
    pub fn join(self) -> T {
        wait_until("a call returns", || self.has_returned());
        self.thread.join().unwrap()
    }
}

/// The least that is a runtime.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) =
        (Arc::new(Unpark(thread::current())).into(), pin!(future.into_future()));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}
