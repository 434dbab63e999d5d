//! A gate: a lock that calls pass through, with a door that a swap can close.
//!
//! A call looks at the door while it holds the lock. So a swap that has closed the door, and has
//! then held the lock once, knows that no call is inside and that none will enter. It need not keep
//! the lock, which is why another thread can reopen the door if the swap gets stuck in a plugin.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use crate::error::{Code, Error, Result};
use crate::sync::{AtomicU8, Condvar, Instant, Mutex, MutexGuard};

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub(super) enum Position {
    Open = 0,
    /// The door may soon stay closed for long. Calls still pass, but futures already wait, so that
    /// a task stops at its next `await` and no thread of an async runtime is held at the door.
    Announced = 1,
    Closed = 2,
}

/// Set beside the position while the backend is not running. Calls then fail and do not wait.
const REFUSING: u8 = 4;
const CLOSED: u8 = Position::Closed as u8;

#[derive(Default)]
pub(super) struct Door {
    /// A [`Position`] and [`REFUSING`]. It changes only under the lock below.
    flags: AtomicU8,
    /// When the call that has been held for longest began to wait.
    held_since: Mutex<Option<Instant>>,
    changed: Condvar,
}

impl Door {
    /// Moves the door. If that lets calls go, returns how long the earliest of them was held.
    pub(super) fn set(&self, position: Position) -> Duration {
        let mut held_since = self.held_since.lock();
        self.flags.store(self.flags.load(Acquire) & REFUSING | position as u8, Release);
        if position == Position::Closed {
            return Duration::ZERO;
        }
        let Some(since) = held_since.take() else { return Duration::ZERO };
        self.changed.notify_all();
        since.elapsed()
    }

    pub(super) fn set_refusing(&self, is_refusing: bool) {
        let _held_since = self.held_since.lock();
        let position = self.flags.load(Acquire) & !REFUSING;
        self.flags.store(if is_refusing { position | REFUSING } else { position }, Release);
        self.changed.notify_all();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.flags.load(Acquire) & CLOSED != 0
    }

    #[inline]
    pub(super) fn check_running(&self) -> Result<()> {
        if self.flags.load(Acquire) & REFUSING == 0 { Ok(()) } else { Err(not_running()) }
    }

    /// Whether a future that was otherwise ready at `since` must wait. If so, it counts as held.
    pub(super) fn holds_future(&self, since: Instant) -> bool {
        let holds = || !matches!(self.flags.load(Acquire), 0 | REFUSING..);
        if !holds() {
            return false;
        }
        let mut held_since = self.held_since.lock();
        let is_held = holds();
        if is_held {
            *held_since = Some(held_since.map_or(since, |earlier| earlier.min(since)));
        }
        is_held
    }

    /// Waits, as a call that arrived at `since`, until the door is not closed.
    fn wait(&self, since: Instant) -> Result<()> {
        let mut held_since = self.held_since.lock();
        while self.flags.load(Acquire) == CLOSED {
            *held_since = Some(held_since.map_or(since, |earlier| earlier.min(since)));
            self.changed.wait(&mut held_since);
        }
        self.check_running()
    }
}

#[cold]
pub(super) fn not_running() -> Error {
    let help = "start it again, or select another accelerator";
    Error::new(Code::UNAVAILABLE, "this accelerator's backend is not running", help)
}

/// It has cache lines of its own, so that calls through two gates share nothing.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Gate<T> {
    pub(super) door: Door,
    state: Mutex<T>,
}

impl<T> Gate<T> {
    pub(super) fn new(state: T) -> Self {
        Self { door: Door::default(), state: Mutex::new(state) }
    }

    /// Passes the gate to bring new work. It waits while the door is closed, and fails while the
    /// backend is not running.
    #[inline(always)]
    pub(super) fn enter(&self) -> Result<MutexGuard<'_, T>> {
        // A call that is refused must not queue for the lock behind one that is stuck inside.
        match self.state.try_lock() {
            Some(state) if self.admits() => return Ok(state),
            _ => {}
        }
        self.enter_later()
    }

    #[inline(always)]
    fn admits(&self) -> bool {
        self.door.flags.load(Acquire) < CLOSED
    }

    #[cold]
    fn enter_later(&self) -> Result<MutexGuard<'_, T>> {
        let since = Instant::now();
        loop {
            self.door.wait(since)?;
            let state = self.state.lock();
            if self.admits() {
                return Ok(state);
            }
        }
    }

    /// Takes the lock whatever the door says. The caller must bring no new work.
    pub(super) fn bypass(&self) -> MutexGuard<'_, T> {
        self.state.lock()
    }

    /// [`bypass`](Self::bypass), unless a call stays inside for all of `timeout`.
    #[inline]
    pub(super) fn bypass_within(&self, timeout: Duration) -> Option<MutexGuard<'_, T>> {
        self.state.try_lock().or_else(|| self.state.try_lock_for(timeout))
    }
}

/// Anything behind a gate that a swap must bring to rest.
pub(super) trait Gated: Send + Sync {
    fn door(&self) -> &Door;

    /// Waits up to `timeout` until no call is inside and no work is queued, and returns whether
    /// that is so. If the door is closed, it then stays so.
    fn drain(&self, timeout: Duration) -> bool;

    fn is_stream(&self) -> bool {
        false
    }
}
