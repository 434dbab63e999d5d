//! The *minder* is the thread that watches a proxy's worker, and starts another when it has died.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use hotbay_plugin_api::abi;
use parking_lot::MutexGuard;

use super::devices::KnownDevice;
use super::{Proxy, Role, Stage, State, Using};
use crate::backend::isolation::death::{Cause, Manner};
use crate::backend::isolation::life::{Call, Life};
use crate::backend::isolation::watchdog::Watchdog;
use crate::backend::isolation::wire::message::{Load, Request};
use crate::backend::services::is_logged;
use crate::backend::worker_terms::Notice;
use crate::error::{Code, Result};
use crate::sync::no_thread;
use crate::time_limit::{Cancel, cancelled};

/// This many deaths in a row are followed by a new worker at once.
const PROMPT_RESTARTS: u32 = 3;
/// The next wait is `retry_seconds` divided by this. It then doubles, at most this often.
const FIRST_WAIT_DIVISOR: u32 = 128;
const MOST_DOUBLINGS: u32 = 9;

/// How long to wait before the next worker, after this many have ended young.
fn back_off(deaths: u32, retry: Duration) -> Duration {
    let doublings = deaths.checked_sub(PROMPT_RESTARTS + 1);
    doublings
        .map_or(Duration::ZERO, |it| retry / FIRST_WAIT_DIVISOR * (1 << it.min(MOST_DOUBLINGS)))
}

impl Proxy {
    /// Starts a worker, which becomes the `starting` one, and has it load the plugin.
    pub(super) fn launch(self: &Arc<Self>, flag: Option<&Cancel>) -> Result<Using<'_>> {
        let (own, step) = (Arc::downgrade(self), self.state.lock().limits.step);
        let on_death = move || {
            if let Some(own) = own.upgrade() {
                let _state = own.state.lock();
                own.changed.notify_all();
            }
        };
        let (life, lifeline) =
            Life::begin(&self.id, (self.launcher)()?, step, on_death).map_err(no_thread)?;
        let mut state = self.state.lock();
        state.starting = Some(life.clone());
        let (worker, file, is_wanted) =
            (self.using(&mut state, life), state.file.clone(), state.wants_worker());
        drop(state);
        if !is_wanted {
            return Err(cancelled("starting a worker"));
        }
        let load = Load {
            id: self.id.clone(),
            file: file.as_ref().map(|file| file.path()),
            siblings: file.map(|file| file.staged.siblings().to_vec()).unwrap_or_default(),
            log_levels: (abi::LOG_ERROR..=abi::LOG_TRACE)
                .filter(|&level| is_logged(level))
                .collect(),
        };
        let how = Call { descriptor: Some(lifeline.as_fd()), flag, ..worker.step };
        let offers = worker.call(Request::Load(load), how)?;
        self.state.lock().offers = offers;
        Ok(worker)
    }

    /// Ends the `starting` worker, if there is one.
    pub(super) fn abandon_start(&self) {
        let starting = self.state.lock().starting.clone();
        if let Some(life) = starting {
            life.end(Cause::Dismissed);
        }
        let mut state = self.state.lock();
        state.starting = None;
        self.changed.notify_all();
        let _ = self.release_orphans(state);
    }

    /// Brings a new worker to where the last one was, and lets calls in.
    fn restart(self: &Arc<Self>) -> Result<()> {
        let worker = self.launch(None)?;
        let state = self.state.lock();
        let (stage, config) = (state.stage, state.config.clone());
        drop(state);
        if stage != Stage::Loaded {
            worker.call_for_attachment(Request::Initialize(config), worker.step)?;
        }
        if stage == Stage::Running {
            worker.call::<()>(Request::Start, worker.step)?;
            worker.furnish()?;
        }
        let mut state = worker.record()?;
        if state.stage != stage || !state.wants_worker() {
            return Err(cancelled("starting a worker"));
        }
        (state.life, state.failure) = (state.starting.take(), None);
        for (.., saved) in state.ledger.in_worker() {
            *saved = None;
        }
        self.changed.notify_all();
        Ok(())
    }

    /// Returns the worker once it has died, or nothing once the proxy is closed.
    fn watch(&self) -> Option<(MutexGuard<'_, State>, Arc<Life>)> {
        let (mut state, mut watchdog) = (self.state.lock(), Watchdog::default());
        while state.role != Role::Closed {
            if let Some(life) = state.life.take_if(|life| life.is_dead()) {
                return Some((state, life));
            }
            if state.can_release_orphans() {
                let _ = self.release_orphans(state);
                state = self.state.lock();
            } else if let (Some(limit), Some(life)) = (state.limits.work, &state.life) {
                watchdog.look(life, limit, state.devices.iter().any(KnownDevice::adopts));
                self.changed.wait_for(&mut state, limit / 4);
            } else {
                self.changed.wait(&mut state);
            }
        }
        None
    }

    pub(super) fn mind(self: &Arc<Self>) {
        let mut deaths = 0;
        while let Some((mut state, life)) = self.watch() {
            let (found, death) = (Instant::now(), life.death().expect("it has died"));
            deaths = if life.since.elapsed() >= state.limits.retry { 0 } else { deaths };
            if let Some(file) = state.file.as_ref().filter(|_| death.manner == Manner::Failed) {
                file.staged.note_crash();
            }
            state.ledger.lose_workers_memory(&death.error);
            self.has_lost.store(!state.ledger.lost.is_empty(), Release);
            if state.role == Role::Candidate && death.manner == Manner::Failed {
                state.failure = Some(death.error.clone());
            }
            self.changed.notify_all();
            // A candidate that has failed stays dead, unless it has just been chosen to serve.
            self.changed.wait_while(&mut state, |it| {
                it.role == Role::Candidate && death.manner == Manner::Failed
            });
            let is_told = state.role == Role::Serving && death.manner != Manner::Dismissed;
            drop(state);
            if is_told {
                (self.notify)(Notice::Crashed(death.error.clone()));
            }
            let _ = self.release_spares(None);
            deaths += u32::from(death.manner != Manner::Dismissed);
            drop(life);
            if self.replace_worker(&mut deaths) && is_told {
                let state = self.state.lock();
                let buffers_lost = state.ledger.lost.len();
                let buffers_kept = state.ledger.buffers_in_use() - buffers_lost;
                drop(state);
                (self.notify)(Notice::Recovered {
                    took: found.elapsed(),
                    buffers_kept,
                    buffers_lost,
                });
            }
        }
    }

    /// Tries until a new worker serves, and returns false if the proxy is closed first.
    fn replace_worker(self: &Arc<Self>, deaths: &mut u32) -> bool {
        let before = *deaths;
        loop {
            let (since, mut state) = (Instant::now(), self.state.lock());
            while !state.wants_worker() || !std::mem::take(&mut state.is_hurried) {
                let due = since + back_off(*deaths, state.limits.retry);
                match state.role {
                    Role::Closed => return false,
                    Role::Paused | Role::Retired => self.changed.wait(&mut state),
                    _ if due <= Instant::now() => break,
                    _ => drop(self.changed.wait_until(&mut state, due)),
                }
            }
            drop(state);
            let Err(error) = self.restart() else { return true };
            let starting = self.state.lock().starting.clone();
            let manner = starting.and_then(|life| life.death().map(|death| death.manner));
            self.abandon_start();
            if *error.code() == Code::CANCELLED || manner == Some(Manner::Dismissed) {
                continue;
            }
            *deaths += 1;
            let mut state = self.state.lock();
            // Calls wait out a death, for as long as the next try is likely to succeed.
            if manner.is_none() || *deaths - before >= PROMPT_RESTARTS {
                state.failure = Some(error.clone().about("no new worker could be started"));
                self.changed.notify_all();
            }
            let is_told = state.role == Role::Serving;
            drop(state);
            if is_told {
                (self.notify)(if manner.is_some() {
                    Notice::Crashed(error)
                } else {
                    Notice::RestartFailed(error)
                });
            }
        }
    }
}

impl State {
    fn wants_worker(&self) -> bool {
        matches!(self.role, Role::Candidate | Role::Serving)
    }
}
