//! How the host's threads get Python's attention without entering it: they make a socket readable.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use pyo3::prelude::*;

struct Shared {
    reader: UnixStream,
    writer: UnixStream,
    /// The socket has one unread byte while this is not empty.
    rung: Mutex<Vec<u64>>,
}

/// A descriptor that is readable from when the bell is rung until it is answered.
#[pyclass(frozen, module = "hotbay._core")]
#[derive(Clone)]
pub struct Bell(Arc<Shared>);

#[pymethods]
impl Bell {
    #[new]
    pub fn new() -> std::io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Self(Arc::new(Shared { reader, writer, rung: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    /// Returns the tokens that it was rung with.
    pub fn answer(&self) -> Vec<u64> {
        let mut rung = self.0.rung.lock();
        let _ = (&self.0.reader).read(&mut [0]);
        std::mem::take(&mut rung)
    }
}

impl Bell {
    pub fn ring(&self, token: u64) {
        let mut rung = self.0.rung.lock();
        if rung.is_empty() {
            let _ = (&self.0.writer).write(&[0]);
        }
        if rung.last() != Some(&token) {
            rung.push(token);
        }
    }

    pub fn waker(&self, token: u64) -> Waker {
        struct Ringer(Bell, u64);
        impl Wake for Ringer {
            fn wake(self: Arc<Self>) {
                self.0.ring(self.1);
            }
        }
        Arc::new(Ringer(self.clone(), token)).into()
    }
}
