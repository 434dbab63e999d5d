//! The worker's end of the socket.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

use hotbay_plugin_api::{ErrorKind, abi};
use parking_lot::Mutex;
use serde_json::Value;

use crate::backend::isolation::wire::frame::{self, Attachment};
use crate::backend::isolation::wire::message::{FromWorker, ToWorker};
use crate::child::exit_at_once;
use crate::error::{Error, Result};

static SOCKET: OnceLock<UnixStream> = OnceLock::new();

/// What a call that succeeded sends back.
#[derive(Default)]
pub(super) struct Answer {
    value: Value,
    pub(super) attachment: Attachment,
}

impl Answer {
    pub(super) fn of(value: impl serde::Serialize) -> Self {
        let value = serde_json::to_value(value).expect("an answer is plain data");
        Self { value, attachment: Attachment::default() }
    }
}

pub(super) fn open(socket: UnixStream) {
    SOCKET.get_or_init(|| socket);
}

pub(super) fn no_descriptor() -> io::Error {
    io::Error::other("the worker has no file descriptor to spare (`ulimit -n`)")
}

/// A worker that cannot reach its host is of no use.
fn or_exit<T>(result: io::Result<T>) -> T {
    result.unwrap_or_else(|error| {
        if !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe) {
            eprintln!("the worker's socket has failed: {error}");
        }
        exit_at_once(1)
    })
}

pub(super) fn receive() -> (ToWorker, Attachment) {
    or_exit(frame::receive(SOCKET.wait(), u64::MAX))
}

fn send(message: &FromWorker, Attachment { bytes, descriptor }: &Attachment) {
    static SENDING: Mutex<()> = Mutex::new(());
    let _sending = SENDING.lock();
    or_exit(frame::send(SOCKET.wait(), message, bytes, descriptor.as_ref().map(AsFd::as_fd)));
}

pub(super) fn reply(call: u64, answer: Result<Answer>) {
    let (value, attachment) = match answer {
        Ok(Answer { value, attachment }) => (Ok(value), attachment),
        Err(error) => (Err(unless_lost(error).into()), Attachment::default()),
    };
    send(&FromWorker::Reply(call, value), &attachment);
}

pub(super) fn log(level: abi::LogLevel, message: &str) {
    send(&FromWorker::Log(level, message.to_owned()), &Attachment::default());
}

/// Passes an error on, unless it says that the device is lost. Only a new process cures that, so the
/// host is told, and this thread waits to be killed.
pub(super) fn unless_lost(error: Error) -> Error {
    if error.kind() == ErrorKind::DeviceLost {
        send(&FromWorker::DeviceLost(error.into()), &Attachment::default());
        park()
    }
    error
}

pub(super) fn park() -> ! {
    loop {
        std::thread::park();
    }
}
