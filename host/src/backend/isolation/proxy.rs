//! The *proxy* stands in for an instance that lives in one worker after another.

// Each adds methods to `Proxy`, and uses only those above it.
mod devices;
mod release;

mod memory;

mod furnish;
mod plans;
mod transfers;

mod handover;
mod recovery;
mod streams;

mod lifecycle;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::death::Manner;
use super::heap::{BlockRange, Heap};
use super::huge_pages::HugePages;
use super::launch::Launcher;
use super::ledger::Ledger;
use super::life::{Call, Life};
use super::plugin_file::PluginFile;
use super::wire::message::Offers;
use crate::backend::worker_terms::{Limits, Notice};
use crate::error::{Code, Error, Result};
use devices::KnownDevice;
use release::Orphans;

/// A call is made again after a death, until this many workers have failed under it.
const MOST_FAILURES_IN_A_CALL: u32 = 2;

pub(crate) struct Proxy {
    id: String,
    launcher: Launcher,
    notify: Box<dyn Fn(Notice) + Send + Sync>,
    /// No worker is called under its lock.
    state: Mutex<State>,
    changed: Condvar,
    heap: Heap,
    huge_pages: Arc<HugePages>,
    /// Hashes of the commands that the backend is known to take, each in the place that it names.
    known_shapes: Box<[AtomicU64]>,
    /// Whether the ledger has any lost bytes. It spares a command the lock.
    has_lost: AtomicBool,
    /// Ranges through which named ops get copies of operands, while no call is using them.
    copy_rooms: Mutex<Vec<BlockRange>>,
}

struct State {
    role: Role,
    stage: Stage,
    /// The config that the backend was last given.
    config: String,
    limits: Limits,
    file: Option<Arc<PluginFile>>,
    offers: Offers,
    /// The host's handle for a device is its place here, plus one.
    devices: Vec<KnownDevice>,
    ledger: Ledger,

    /// The worker that takes calls. It may have just died.
    life: Option<Arc<Life>>,
    /// The worker that is being readied to take over.
    starting: Option<Arc<Life>>,
    orphans: Orphans,
    /// Why calls should not wait for the next worker.
    failure: Option<Error>,
    /// A swap needs the streams to move, so the next worker starts with no wait.
    is_hurried: bool,
    /// The number of [`Using`]s.
    users: usize,
    minder: Option<std::thread::JoinHandle<()>>,
}

/// What the generation is to the program, which decides what follows a worker's death.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// It is being checked. A worker that was killed is replaced, and one that failed is not.
    Candidate,
    Serving,
    /// Its worker is ended to make way for another build's. Calls wait.
    Paused,
    /// Another generation has its buffers, so it gets no new worker.
    Retired,
    Closed,
}

/// How far a new worker must be brought.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Loaded,
    /// It has not been started, or has been stopped.
    Initialized,
    Running,
}

impl State {
    fn living(&self) -> Option<&Arc<Life>> {
        self.life.as_ref().filter(|life| !life.is_dead())
    }

    /// For a lifecycle step or a health check.
    fn step(&self) -> Call<'static> {
        Call { limit: Some(self.limits.step), ..Call::default() }
    }

    /// For any other call, which may have to wait for queued work.
    fn work(&self) -> Call<'static> {
        Call { limit: self.limits.work.map(|work| work.max(self.limits.step)), ..Call::default() }
    }
}

/// The right to call a worker. A pause, and the end, wait until none is left. Dropping it locks
/// the state.
struct Using<'a> {
    proxy: &'a Proxy,
    life: Arc<Life>,
    step: Call<'static>,
    work: Call<'static>,
}

impl Deref for Using<'_> {
    type Target = Arc<Life>;

    fn deref(&self) -> &Arc<Life> {
        &self.life
    }
}

impl Drop for Using<'_> {
    fn drop(&mut self) {
        let mut state = self.proxy.state.lock();
        state.users -= 1;
        if matches!(state.role, Role::Paused | Role::Closed) {
            self.proxy.changed.notify_all();
        }
    }
}

impl<'a> Using<'a> {
    /// Locks the state, to record what this worker has just done. It fails if the worker has died,
    /// since the next one may have been readied from the state as it was.
    fn record(&self) -> Result<MutexGuard<'a, State>> {
        let state = self.proxy.state.lock();
        self.death().map_or(Ok(state), |death| Err(death.error.clone()))
    }
}

impl Proxy {
    fn using(&self, state: &mut State, life: Arc<Life>) -> Using<'_> {
        state.users += 1;
        Using { proxy: self, life, step: state.step(), work: state.work() }
    }

    /// The worker that takes calls, if there is one now.
    fn present(&self, state: &mut State) -> Option<Using<'_>> {
        let life = state.living().filter(|_| state.role != Role::Paused)?.clone();
        Some(self.using(state, life))
    }

    /// The worker that takes calls. If it is being replaced, this waits for the next.
    fn worker(&self) -> Result<Using<'_>> {
        let (mut state, mut since) = (self.state.lock(), None);
        loop {
            if let Some(worker) = self.present(&mut state) {
                return Ok(worker);
            }
            let unavailable =
                |message: String, help| Err(Error::new(Code::UNAVAILABLE, message, help));
            match (state.role, &state.failure) {
                (Role::Retired | Role::Closed, _) => {
                    return unavailable(
                        format!("this generation of \"{}\" has ended", self.id),
                        "ask again",
                    );
                }
                // The swap that has paused it has limits of its own.
                (Role::Paused, _) => {
                    self.changed.wait(&mut state);
                    since = None;
                }
                (_, Some(failure)) => return Err(failure.clone()),
                (_, None) => {
                    let (since, limit) =
                        (*since.get_or_insert_with(Instant::now), state.limits.step);
                    if self.changed.wait_until(&mut state, since + limit).timed_out() {
                        let message = format!("\"{}\" has had no worker for {limit:?}", self.id);
                        return unavailable(
                            message,
                            "see the `crashed` events for why its workers end",
                        );
                    }
                }
            }
        }
    }

    /// Makes an `attempt` that can be repeated, and repeats it if the worker dies meanwhile.
    fn ask<T>(&self, mut attempt: impl FnMut(&Using) -> Result<T>) -> Result<T> {
        let (since, mut failures) = (Instant::now(), 0);
        loop {
            let worker = self.worker()?;
            let outcome = attempt(&worker);
            let Some(death) = worker.death().filter(|_| outcome.is_err()) else { return outcome };
            failures += u32::from(death.manner != Manner::Killed);
            if failures == MOST_FAILURES_IN_A_CALL || worker.step.limit < Some(since.elapsed()) {
                return Err(death.error.clone());
            }
        }
    }

    /// The id of the worker's process, unless it is being replaced.
    pub(crate) fn pid(&self) -> Option<u32> {
        self.state.lock().living().map(|life| life.pid)
    }

    /// Whether a call would have to wait for a worker.
    pub(crate) fn is_down(&self) -> bool {
        let state = self.state.lock();
        state.role == Role::Paused || state.living().is_none()
    }

    pub(crate) fn set_limits(&self, limits: Limits) {
        self.state.lock().limits = limits;
        self.changed.notify_all();
    }
}
