//! A gate that many calls may be inside at once.

use std::sync::Arc;
use std::time::Duration;

use super::gate::{Door, Gate, Gated};
use crate::error::Result;
use crate::time_limit::TimeLimit;

/// For calls outside any stream that the ABI forbids during a handover. It counts its occupants.
#[derive(Default)]
pub(super) struct Room(Gate<usize>);

/// A call that is inside a [`Room`].
pub(super) struct Occupant(Arc<Room>);

impl Room {
    /// Waits while the door is closed.
    pub(super) fn enter(self: &Arc<Self>) -> Result<Occupant> {
        *self.0.enter()? += 1;
        Ok(Occupant(self.clone()))
    }

    /// [`enter`](Self::enter), for the host's own work, whose wait is no part of a swap's pause.
    pub(super) fn enter_quietly(self: &Arc<Self>) -> Result<Occupant> {
        let door = &self.0.door;
        TimeLimit::endless().poll("", || !door.is_closed() || door.check_running().is_err())?;
        self.enter()
    }
}

impl Drop for Occupant {
    fn drop(&mut self) {
        *self.0.0.bypass() -= 1;
    }
}

impl Gated for Room {
    fn door(&self) -> &Door {
        &self.0.door
    }

    fn drain(&self, timeout: Duration) -> bool {
        TimeLimit::new(timeout).poll("", || *self.0.bypass() == 0).is_ok()
    }
}
