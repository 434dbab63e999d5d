//! The worker: it holds one instance, and serves the host's calls and lanes.
//!
//! One thread at a time reads the socket. That thread serves the message itself, after making sure
//! that another is ready to read the next. So a slow call holds up no other, and an idle worker has
//! only sleeping threads.

// Each uses only those above it.
mod link;
mod process;
mod quiet;

mod memory;
mod streams;

mod plans;

mod attendant;
mod calls;
mod placing;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use hotbay_cpu_backend::Cpu;
use hotbay_plugin_api::entry_point;
use parking_lot::{Mutex, RwLock};

use super::wire::message::{Load, Offers, Request, ToWorker};
use super::wire::{PROTOCOL, PROTOCOL_PREFIX};
use crate::backend::handles::KernelHandle;
use crate::backend::image::Image;
use crate::backend::libraries::conflicts;
use crate::backend::local::Local;
use crate::backend::services::{LOG_RELAY, LogRelay};
use crate::child::exit_at_once;
use crate::error::{Error, Result};
use crate::time_limit::Cancel;
use link::Answer;
use memory::Memory;
use plans::Plans;
use quiet::Quiet;
use streams::Streams;

/// A thread ends when it finds this many others with nothing to do.
const MOST_IDLE_THREADS: usize = 4;

struct Worker {
    local: Local,
    /// About the plugin's libraries. The host gets them with the plugin's own warnings.
    warnings: Vec<Error>,
    memory: Memory,
    streams: Streams,
    kernels: RwLock<HashMap<u64, KernelHandle>>,
    plans: Plans,
    quiet: Quiet,
    /// Held by the thread that reads the socket.
    reading: Mutex<()>,
    /// The flag that cancels each call in progress, by the call's number.
    calls: Mutex<HashMap<u64, Cancel>>,
    idle_threads: AtomicUsize,
}

/// Never returns if a host has started this process as a worker.
pub(crate) fn serve_if_worker(protocol: &OsStr) {
    if protocol.as_bytes().starts_with(PROTOCOL_PREFIX.as_bytes()) {
        let Err(error) = serve(protocol);
        eprintln!("{error}");
        exit_at_once(1);
    }
}

fn serve(protocol: &OsStr) -> io::Result<std::convert::Infallible> {
    if protocol != PROTOCOL {
        return Err(io::Error::other("the worker and the host are different releases"));
    }
    link::open(process::take_socket()?);
    let (ToWorker::Call(call, Request::Load(load)), attachment) = link::receive() else {
        return Err(io::Error::other("the host's first message is not a load"));
    };
    process::set_up(attachment.descriptor.ok_or_else(link::no_descriptor)?)?;
    match Worker::load(load) {
        Ok(worker) => {
            let local = &worker.local;
            let offers = Offers {
                has_import: local.has_import(),
                has_shared_memory: local.has_shared_memory(),
                has_named_ops: local.has_named_ops(),
            };
            link::reply(call, Ok(Answer::of(offers)));
            Box::leak(Box::new(worker)).serve_messages();
        }
        Err(error) => link::reply(call, Err(error)),
    }
    // The host ends the process.
    link::park()
}

impl Worker {
    fn load(Load { id, file, siblings, log_levels }: Load) -> Result<Self> {
        LOG_RELAY.get_or_init(|| LogRelay { levels: log_levels, send: link::log });
        let image = match &file {
            Some(file) => Image::open(&id, file.as_ref(), &siblings)?,
            None => Image::built_in(&id, entry_point::<Cpu>())?,
        };
        let conflicts = file.iter().flat_map(|file| conflicts(&id, file.as_ref(), &siblings));
        Ok(Self {
            warnings: conflicts.map(|conflict| conflict.error).collect(),
            local: Local::create(image)?,
            memory: Memory::default(),
            streams: Streams::default(),
            kernels: RwLock::default(),
            plans: Plans::default(),
            quiet: Quiet::default(),
            reading: Mutex::default(),
            calls: Mutex::default(),
            idle_threads: AtomicUsize::new(1),
        })
    }

    /// The calling thread must have been counted as idle.
    fn serve_messages(&'static self) {
        loop {
            let reading = self.reading.lock();
            match link::receive() {
                (ToWorker::Cancel(call), _) => {
                    if let Some(flag) = self.calls.lock().get(&call) {
                        flag.raise();
                    }
                    continue;
                }
                (ToWorker::Call(call, request), attachment) => {
                    let flag = self.calls.lock().entry(call).or_default().clone();
                    self.hand_on(reading);
                    let answer = self.answer(request, attachment, &flag);
                    self.calls.lock().remove(&call);
                    link::reply(call, answer);
                }
                (ToWorker::Attend(point), _) => {
                    self.hand_on(reading);
                    self.attend(point);
                }
                // Nobody waits for this, so it is done before a lifecycle step can be read.
                (ToWorker::Forget(points), _) => {
                    self.streams.forget(&points);
                    continue;
                }
            }
            let join = |idle| (idle < MOST_IDLE_THREADS).then_some(idle + 1);
            if self.idle_threads.fetch_update(SeqCst, SeqCst, join).is_err() {
                return;
            }
        }
    }

    /// Leaves the socket to another thread. If none can be started, the next message waits for this
    /// thread.
    fn hand_on(&'static self, reading: parking_lot::MutexGuard<()>) {
        drop(reading);
        if self.idle_threads.fetch_sub(1, SeqCst) == 1 {
            self.idle_threads.fetch_add(1, SeqCst);
            if process::spawn("hotbay-worker", || self.serve_messages()).is_err() {
                self.idle_threads.fetch_sub(1, SeqCst);
            }
        }
    }
}
