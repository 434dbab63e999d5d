//! Gates, and the protocol that closes them all at once.
//!
//! A gate is a lock and a flag. The lock alone makes a swap safe. The flag makes it finish: calls
//! wait outside a raised flag, so traffic cannot keep the lock, or keep a queue full.
//!
//! A flag that may stay up for long is announced first. From then on futures wait in place of the
//! calls that would follow them, so that no thread of an async runtime is held.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::budget::Budget;
use crate::error::Result;

/// How long a blocking wait stays inside a gate. Only a long wait takes a few of these at once.
pub(super) const SLICE: Duration = Duration::from_millis(1);
/// How long the first attempt to close may hold calls back.
const FIRST_PATIENCE: Duration = Duration::from_millis(3);
/// How long a task has, once a flag is announced, to reach its next wait.
const NOTICE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 10 });

const DOWN: u8 = 0;
const ANNOUNCED: u8 = 1;
const RAISED: u8 = 2;

/// On a cache line of its own, so that two streams' calls share nothing.
#[repr(align(128))]
pub(super) struct Gate<T> {
    state: Mutex<T>,
    flag: AtomicU8,
    outside: Mutex<()>,
    lowered: Condvar,
}

impl<T> Gate<T> {
    pub(super) fn new(state: T) -> Self {
        Self {
            state: Mutex::new(state),
            flag: AtomicU8::new(DOWN),
            outside: Mutex::new(()),
            lowered: Condvar::new(),
        }
    }

    /// Passes the gate, to bring new work.
    #[inline]
    pub(super) fn enter(&self) -> MutexGuard<'_, T> {
        if self.is_raised() {
            self.wait_outside();
        }
        self.state.lock()
    }

    #[inline]
    fn is_raised(&self) -> bool {
        self.flag.load(Relaxed) == RAISED
    }

    #[cold]
    fn wait_outside(&self) {
        self.lowered.wait_while(&mut self.outside.lock(), |()| self.is_raised());
    }

    /// Waits up to `timeout` until the flag is neither raised nor announced. Returns whether it is.
    pub(super) fn is_clear_within(&self, timeout: Duration) -> bool {
        let is_clear = || self.flag.load(Relaxed) == DOWN;
        if !is_clear() {
            self.lowered.wait_while_for(&mut self.outside.lock(), |()| !is_clear(), timeout);
        }
        is_clear()
    }

    /// Passes the gate whatever its flag, for bookkeeping that another gate's call may need.
    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        self.state.lock()
    }

    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.state.try_lock()
    }

    pub(super) fn try_lock_for(&self, timeout: Duration) -> Option<MutexGuard<'_, T>> {
        self.state.try_lock_for(timeout)
    }

    pub(super) fn get_mut(&mut self) -> &mut T {
        self.state.get_mut()
    }

    fn set_flag(&self, flag: u8) {
        let outside = self.outside.lock();
        self.flag.store(flag, Relaxed);
        drop(outside);
        self.lowered.notify_all();
    }
}

/// What is behind a stream's gate.
pub(super) trait Drain {
    /// Waits up to `timeout` for queued work. Returns whether none is left.
    fn drain(&mut self, timeout: Duration) -> bool;
}

/// Raised flags. Dropping them lowers them, so no failure or panic leaves a gate closed.
struct Flags<'a, C, S> {
    control: &'a Gate<C>,
    streams: Vec<Arc<Gate<S>>>,
}

impl<C, S> Flags<'_, C, S> {
    fn raise(&mut self, streams: Vec<Arc<Gate<S>>>) {
        streams.iter().for_each(|gate| gate.set_flag(RAISED));
        self.keep_only(streams);
    }

    /// Raises the flags of `streams` after giving notice of those that `is_new` picks.
    fn announce(&mut self, streams: Vec<Arc<Gate<S>>>, is_new: impl Fn(&Gate<S>) -> bool) {
        streams.iter().filter(|gate| is_new(gate)).for_each(|gate| gate.set_flag(ANNOUNCED));
        self.keep_only(streams.clone());
        std::thread::sleep(NOTICE);
        self.raise(streams);
    }

    fn keep_only(&mut self, kept: Vec<Arc<Gate<S>>>) {
        let addresses: std::collections::HashSet<_> = kept.iter().map(Arc::as_ptr).collect();
        let earlier = std::mem::replace(&mut self.streams, kept);
        earlier
            .iter()
            .filter(|gate| !addresses.contains(&Arc::as_ptr(gate)))
            .for_each(|gate| gate.set_flag(DOWN));
    }
}

impl<C, S> Drop for Flags<'_, C, S> {
    fn drop(&mut self) {
        self.control.set_flag(DOWN);
        self.streams.iter().for_each(|gate| gate.set_flag(DOWN));
    }
}

/// Runs `action` with every gate closed and every stream drained. Returns its result and how long
/// the last attempt held calls back.
///
/// An attempt gives up after a few milliseconds and reopens every gate but those of the streams
/// that were still busy. Once these have drained, the next attempt allows for work of that length.
/// So a call that never returns stalls other streams once, and briefly, while long work on many
/// streams cannot starve the swap.
pub(super) fn close<C, S: Drain, R>(
    control: &Gate<C>,
    streams_of: impl Fn(&C) -> Vec<Arc<Gate<S>>>,
    budget: &Budget,
    action: impl FnOnce(&mut C, &mut [MutexGuard<'_, S>]) -> R,
) -> Result<(R, Duration)> {
    let since = Instant::now();
    let mut flags = Flags { control, streams: Vec::new() };
    let mut patience = FIRST_PATIENCE;
    loop {
        let start = Instant::now();
        control.set_flag(RAISED);
        let streams = streams_of(&control.lock());
        flags.raise(streams.clone());
        let (mut held, mut busy) = (Vec::with_capacity(streams.len()), Vec::new());
        for gate in &streams {
            let left = || patience.saturating_sub(start.elapsed());
            match gate
                .state
                .try_lock_for(left())
                .and_then(|mut state| state.drain(left()).then_some(state))
            {
                Some(state) => held.push(state),
                None => busy.push(gate.clone()),
            }
        }
        if busy.is_empty() {
            let mut registry = control.lock();
            // A stream may have slipped past the control gate's flag. Then go round again.
            if streams_of(&registry).iter().map(Arc::as_ptr).eq(streams.iter().map(Arc::as_ptr)) {
                let result = action(&mut registry, &mut held);
                drop((registry, held, flags));
                return Ok((result, start.elapsed()));
            }
        }
        drop(held);
        control.set_flag(DOWN);
        let what = "waiting for work in flight";
        budget.check(since, what)?;
        flags.announce(busy, |_| true);
        for gate in &flags.streams {
            while !gate.state.try_lock_for(SLICE).is_some_and(|mut state| {
                let drained = state.drain(SLICE);
                MutexGuard::unlock_fair(state);
                drained
            }) {
                budget.check(since, what)?;
            }
        }
        patience =
            patience.max(start.elapsed() * 3 / 2).min(budget.limit.saturating_sub(since.elapsed()));
        let streams = streams_of(&control.lock());
        flags.announce(streams, |gate| !gate.is_raised());
    }
}

#[cfg(test)]
mod tests;
