//! Tells when one of the host's own calls into a plugin has left the program's callers stuck.

use std::time::Duration;

use slab::Slab;

use crate::sync::{Instant, Mutex};

/// The calls in progress that callers wait behind, and that cannot be abandoned.
pub(super) struct Stalls(Mutex<State>);

struct State {
    /// How long such a call may take.
    limit: Duration,
    /// When each call should have returned if the plugin were quick.
    calls: Slab<Instant>,
}

/// A call that is being watched, until this is dropped.
pub(super) struct Stall<'a>(&'a Stalls, usize);

impl Stalls {
    pub(super) fn new() -> Self {
        Self(Mutex::new(State { limit: Duration::MAX, calls: Slab::new() }))
    }

    pub(super) fn set_limit(&self, limit: Duration) {
        self.0.lock().limit = limit;
    }

    /// `expected` is how long the call was asked to wait.
    pub(super) fn watch(&self, expected: Duration) -> Stall<'_> {
        Stall(self, self.0.lock().calls.insert(Instant::now() + expected))
    }

    pub(super) fn is_any_overdue(&self) -> bool {
        let state = self.0.lock();
        state.calls.iter().any(|(_, due)| due.elapsed() >= state.limit)
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        self.0.0.lock().calls.remove(self.1);
    }
}
