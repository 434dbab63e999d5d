//! A gate that many calls may be inside at once.

use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use super::gate::{Door, Gate, Gated};
use crate::error::Result;
use crate::sync::Instant;
use crate::time_limit::TimeLimit;

/// For calls outside any stream that the ABI forbids during a handover. For each occupant, it has
/// the time after which no swap waits for that occupant, if there is such a time.
#[derive(Default)]
pub(super) struct Room(Gate<Slab<Option<Instant>>>);

/// A call that is inside a [`Room`].
pub(super) struct Occupant(Arc<Room>, usize);

impl Room {
    /// Waits while the door is closed.
    pub(super) fn enter(self: &Arc<Self>) -> Result<Occupant> {
        Ok(Occupant(self.clone(), self.0.enter()?.insert(None)))
    }

    /// [`enter`](Self::enter), for the host's own work. Its wait is no part of a swap's pause, and
    /// after `limit` it counts as stuck.
    pub(super) fn enter_for(self: &Arc<Self>, limit: Duration) -> Result<Occupant> {
        let door = &self.0.door;
        TimeLimit::endless().poll("", || !door.is_closed() || door.check_running().is_err())?;
        Ok(Occupant(self.clone(), self.0.enter()?.insert(Some(Instant::now() + limit))))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.bypass().is_empty()
    }
}

impl Drop for Occupant {
    fn drop(&mut self) {
        self.0.0.bypass().remove(self.1);
    }
}

impl Gated for Room {
    fn door(&self) -> &Door {
        &self.0.door
    }

    fn drain(&self, timeout: Duration) -> bool {
        let is_stuck =
            |(_, due): (_, &Option<Instant>)| due.is_some_and(|due| due <= Instant::now());
        TimeLimit::new(timeout).poll("", || self.0.bypass().iter().all(is_stuck)).is_ok()
    }
}
