//! A *life* is one worker process as the host has it: calls on its socket, and its death.
//!
//! A life counts as dead only once its process has been seen to end. So whoever learns of a death
//! knows that the worker writes to no buffer any more.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use hotbay_plugin_api::ErrorKind;
use parking_lot::{Condvar, Mutex};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::death::{Cause, Death};
use super::heap::Block;
use super::launch::WorkerProcess;
use super::track::Track;
use super::wire::frame::{self, Attachment};
use super::wire::message::{FromWorker, LONGEST_REPORT, Point, Request, ToWorker};
use crate::backend::handles::DeviceHandle;
use crate::backend::services::write_log;
use crate::backend::sinks::{MOST_TEXT_BYTES, backend_error};
use crate::error::{Code, Error, Result, SentError};
use crate::time_limit::Cancel;

/// How often a call looks whether it has been cancelled.
const CANCEL_POLL: Duration = Duration::from_millis(10);
/// A step that can be cancelled is asked to give up at its limit, and has this long to do so.
const TIME_TO_GIVE_UP: Duration = Duration::from_secs(1);
/// A worker that has been killed and has not ended after this long is stuck in a driver.
const LONGEST_DYING: Duration = Duration::from_secs(30);
/// Timed events are forgotten this many at a time.
const FORGOTTEN_AT_ONCE: usize = 64;

type Reply = (Result<Value>, Attachment);

pub(super) struct Life {
    pub(super) pid: u32,
    pub(super) since: Instant,
    /// It is closed at the death, since events may keep a life for long after.
    socket: Mutex<Option<Arc<UnixStream>>>,
    sending: Mutex<()>,
    next_call: AtomicU64,
    waiting: Mutex<HashMap<u64, mpsc::SyncSender<Reply>>>,
    /// Why the host has killed it, if it has.
    cause: OnceLock<Cause>,
    death: OnceLock<Death>,
    /// It goes with `waiting`'s lock.
    died: Condvar,
    /// The number of calls in progress that the program's own source or indices could crash.
    risky_calls: AtomicUsize,
    forgotten: Mutex<Vec<Point>>,

    // What it has been given.
    pub(super) tracks: Mutex<HashMap<u64, Arc<Track>>>,
    /// Its handle for each of the host's.
    pub(super) devices: Mutex<HashMap<DeviceHandle, DeviceHandle>>,
    /// By their numbers.
    pub(super) blocks: Mutex<HashMap<u64, Weak<Block>>>,
    pub(super) plans: Mutex<HashSet<u64>>,
    /// It has all the buffers and kernels that earlier lives had.
    pub(super) is_furnished: AtomicBool,
}

/// What goes with a request, and how long its answer may take. Past that, the worker is killed.
#[derive(Clone, Copy, Default)]
pub(super) struct Call<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) descriptor: Option<BorrowedFd<'a>>,
    pub(super) limit: Option<Duration>,
    pub(super) flag: Option<&'a Cancel>,
    /// The answer comes after all queued work, so the limit starts anew while that makes progress.
    pub(super) waits_for_work: bool,
}

/// An error in the worker's words, within the bounds that a backend's errors have. A lost device is
/// the proxy's to deal with, so no caller hears of one.
pub(super) fn checked(error: SentError) -> Error {
    let error = Error::from(error);
    let kind = Some(error.kind()).filter(|kind| *kind != ErrorKind::DeviceLost);
    let [code, message, help] = [error.code().as_str(), error.message(), error.help()].map(bounded);
    backend_error(kind.unwrap_or(ErrorKind::Unavailable), code, message, help)
}

fn bounded(text: &str) -> &str {
    &text[..text.floor_char_boundary(MOST_TEXT_BYTES)]
}

impl Life {
    /// Begins to listen to a worker of the plugin `id`. Returns its lifeline too.
    pub(super) fn begin(
        id: &str,
        (socket, mut process): (UnixStream, WorkerProcess),
        send_limit: Duration,
        on_death: impl FnOnce() + Send + 'static,
    ) -> io::Result<(Arc<Self>, Arc<OwnedFd>)> {
        socket.set_write_timeout(Some(send_limit))?;
        let (socket, lifeline) = (Arc::new(socket), process.lifeline.clone());
        let life = Arc::new(Self {
            pid: process.pid(),
            since: Instant::now(),
            socket: Mutex::new(Some(socket.clone())),
            sending: Mutex::default(),
            next_call: AtomicU64::new(1),
            waiting: Mutex::default(),
            cause: OnceLock::new(),
            death: OnceLock::new(),
            died: Condvar::new(),
            risky_calls: AtomicUsize::new(0),
            forgotten: Mutex::default(),
            tracks: Mutex::default(),
            devices: Mutex::default(),
            blocks: Mutex::default(),
            plans: Mutex::default(),
            is_furnished: AtomicBool::new(false),
        });
        let (own, id) = (life.clone(), id.to_owned());
        std::thread::Builder::new().name("hotbay-listener".to_owned()).spawn(move || {
            own.listen(&id, &socket);
            let exit = process.end();
            drop((socket, process));
            let tracks = std::mem::take(&mut *own.tracks.lock());
            let is_provoked = own.risky_calls.load(SeqCst) > 0
                || tracks.values().any(|track| track.has_launch_in_flight());
            own.socket.lock().take();
            own.death.get_or_init(|| Death::new(&id, own.cause.get(), exit, is_provoked));
            own.waiting.lock().clear();
            own.died.notify_all();
            for track in tracks.values() {
                track.lane.wake();
            }
            on_death();
        })?;
        Ok((life, lifeline))
    }

    /// Returns when the worker has ended, or must be ended.
    fn listen(&self, id: &str, socket: &UnixStream) {
        while self.cause.get().is_none() {
            match frame::receive(socket, LONGEST_REPORT as u64) {
                Ok((FromWorker::Reply(call, value), attachment)) => {
                    let Some(caller) = self.waiting.lock().remove(&call) else {
                        return self.kill(Cause::garbage("a reply to no call"));
                    };
                    let _ = caller.send((value.map_err(checked), attachment));
                }
                Ok((FromWorker::Log(level, text), _)) => write_log(id, level, bounded(&text)),
                Ok((FromWorker::DeviceLost(error), _)) => {
                    self.kill(Cause::DeviceLost(checked(error)))
                }
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    self.kill(Cause::garbage(error));
                }
                Err(_) => return,
            }
        }
    }

    /// Has the worker killed, without waiting for that. The first cause stands.
    pub(super) fn kill(&self, cause: Cause) {
        self.cause.get_or_init(|| cause);
        self.hang_up();
    }

    fn hang_up(&self) {
        if let Some(socket) = &*self.socket.lock() {
            let _ = socket.shutdown(std::net::Shutdown::Both);
        }
    }

    /// [`kill`](Self::kill)s the worker, waits for its death, and returns the error that tells of it.
    pub(super) fn end(&self, cause: Cause) -> Error {
        self.kill(cause);
        self.wait_for_death()
    }

    /// For a caller that has found `what` in an answer.
    pub(super) fn garbage(&self, what: impl std::fmt::Display) -> Error {
        self.end(Cause::garbage(what))
    }

    fn wait_for_death(&self) -> Error {
        let is_alive = |_: &mut _| !self.is_dead();
        self.died.wait_while_for(&mut self.waiting.lock(), is_alive, LONGEST_DYING);
        self.death().map(|death| death.error.clone()).unwrap_or_else(|| {
            let message = format!("the worker {} was killed, and does not end", self.pid);
            Error::new(Code::TIMEOUT, message, "check the device and its driver")
        })
    }

    #[inline]
    pub(super) fn death(&self) -> Option<&Death> {
        self.death.get()
    }

    #[inline]
    pub(super) fn is_dead(&self) -> bool {
        self.death.get().is_some()
    }

    /// A worker that cannot be sent to is ended, which its waiters then learn.
    pub(super) fn send(&self, message: &ToWorker, Call { bytes, descriptor, .. }: Call) {
        let Some(socket) = self.socket.lock().clone() else { return };
        let _sending = self.sending.lock();
        match frame::send(&socket, message, bytes, descriptor) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.kill(Cause::Hung("stopped reading its messages".to_owned()));
            }
            Err(_) => self.hang_up(),
        }
    }

    /// If the worker dies first, the error is its death's.
    pub(super) fn call<T: DeserializeOwned>(&self, request: Request, how: Call) -> Result<T> {
        let (value, _) = self.call_for_attachment(request, how)?;
        serde_json::from_value(value).map_err(|_| self.garbage("an answer of the wrong form"))
    }

    pub(super) fn call_for_attachment(
        &self,
        request: Request,
        how: Call,
    ) -> Result<(Value, Attachment)> {
        let (caller, replies) = mpsc::sync_channel(1);
        let number = self.next_call.fetch_add(1, Relaxed);
        // A death is recorded before its waiters are let go, so none is missed.
        let mut waiting = self.waiting.lock();
        if let Some(death) = self.death() {
            return Err(death.error.clone());
        }
        waiting.insert(number, caller);
        drop(waiting);
        let (what, is_load) = (request.activity(), matches!(request, Request::Load(_)));
        self.send(&ToWorker::Call(number, request), how);

        let (mut since, limit, mut flag) =
            (Instant::now(), how.limit.unwrap_or(Duration::MAX), how.flag);
        let limit = if flag.is_some() { limit.saturating_add(TIME_TO_GIVE_UP) } else { limit };
        let progress = || how.waits_for_work.then(|| self.entries_done());
        let mut done = progress();
        loop {
            let left = limit.saturating_sub(since.elapsed());
            match replies.recv_timeout(if flag.is_some() { left.min(CANCEL_POLL) } else { left }) {
                Ok((value, attachment)) => return value.map(|value| (value, attachment)),
                Err(RecvTimeoutError::Disconnected) => return Err(self.wait_for_death()),
                Err(RecvTimeoutError::Timeout) if progress() != done => {
                    (since, done) = (Instant::now(), progress());
                }
                Err(RecvTimeoutError::Timeout) if since.elapsed() >= limit => {
                    return Err(self.end(Cause::Hung(format!("took over {limit:?} {what}"))));
                }
                Err(RecvTimeoutError::Timeout) => match flag.take_if(|flag| flag.is_raised()) {
                    // The loader cannot be asked to give up.
                    Some(_) if is_load => return Err(self.end(Cause::Dismissed)),
                    Some(_) => self.send(&ToWorker::Cancel(number), Call::default()),
                    None => {}
                },
            }
        }
    }

    fn entries_done(&self) -> u64 {
        self.tracks.lock().values().map(|track| track.done()).sum()
    }

    /// Makes a call that the program's own source or indices could crash.
    pub(super) fn call_for_program(&self, request: Request, how: Call) -> Result<()> {
        self.risky_calls.fetch_add(1, SeqCst);
        let outcome = self.call(request, how);
        self.risky_calls.fetch_sub(1, SeqCst);
        outcome
    }

    /// The worker's handle for one of the host's.
    pub(super) fn device(&self, device: DeviceHandle) -> Result<DeviceHandle> {
        self.devices.lock().get(&device).copied().ok_or_else(|| {
            let message = "the new worker does not find a device that the program is using";
            Error::new(Code::NO_DEVICE, message, "check the device and its driver")
        })
    }

    /// Has the worker map `block`, which is on `device` unless it is the host's memory.
    pub(super) fn map(&self, block: &Arc<Block>, device: DeviceHandle, how: Call) -> Result<()> {
        if block.is_file() {
            return self.map_read_only(block, how);
        }
        let (size, device) = (block.size, block.device().map(|_| device));
        self.map_by(block, Request::Map { block: block.number, size, device }, how)
    }

    pub(super) fn map_read_only(&self, block: &Arc<Block>, how: Call) -> Result<()> {
        self.map_by(block, Request::MapReadOnly { block: block.number, size: block.size }, how)
    }

    fn map_by(&self, block: &Arc<Block>, request: Request, how: Call) -> Result<()> {
        let mut blocks = self.blocks.lock();
        if let Entry::Vacant(place) = blocks.entry(block.number) {
            self.call::<()>(request, Call { descriptor: Some(block.file.as_fd()), ..how })?;
            place.insert(Arc::downgrade(block));
        }
        Ok(())
    }

    /// Has the worker unmap the blocks that the host has let go.
    pub(super) fn unmap_unused(&self, how: Call) -> Result<()> {
        let unused: Vec<_> =
            self.blocks.lock().extract_if(|_, it| it.strong_count() == 0).collect();
        unused.into_iter().try_for_each(|(number, _)| self.call(Request::Unmap(number), how))
    }

    pub(super) fn forget_event(&self, point: Point) {
        let mut forgotten = self.forgotten.lock();
        forgotten.push(point);
        if forgotten.len() >= FORGOTTEN_AT_ONCE {
            let points = std::mem::take(&mut *forgotten);
            drop(forgotten);
            self.send(&ToWorker::Forget(points), Call::default());
        }
    }
}
