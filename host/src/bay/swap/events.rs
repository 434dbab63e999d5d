//! Events in a swap. Every one has happened, since every stream has drained, so the host keeps
//! their outcomes and their times itself.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::attempt::{Attempt, NO_HANDLE};
use crate::backend::{EventHandle, Handle};
use crate::bay::Bay;
use crate::bay::events::Clock;
use crate::bay::register::{Moment, Register};
use crate::error::{Error, Result};
use crate::time_limit::Watch;

pub(super) struct SettledEvents(Vec<Settled>);

/// All that a program can still ask of an event.
struct Settled {
    index: usize,
    handle: EventHandle,
    time: Option<Instant>,
    failure: Option<Error>,
}

impl SettledEvents {
    pub(super) fn prepare(bay: &Bay, attempt: &Attempt, watch: &Watch) -> Result<Self> {
        let register = bay.register.bypass();
        let live = register.events.iter().filter_map(|(index, entry)| match entry.moment {
            Moment::Live(handle) => Some((index, handle, entry.device.clone())),
            Moment::Past(_) => None,
        });
        let live: Vec<_> = live.collect();
        drop(register);

        let mut clocks = HashMap::new();
        let settled = live.into_iter().map(|(index, handle, device)| {
            let clock: &Option<Clock> = clocks.entry(device.index).or_insert_with(|| {
                let is_timed =
                    device.facts().capabilities.profiling && !attempt.old.instance.is_down();
                let device = attempt.old.handle_of(&device).ok().filter(|_| is_timed)?;
                attempt.call_old(NO_HANDLE, watch, |old| Clock::read(old, device)).ok()
            });
            attempt.call_old(handle.0, watch, |old| {
                let failure = old.wait_event(handle, Duration::ZERO).err();
                let time = clock.as_ref().and_then(|clock| clock.time_of(old, handle));
                Ok(Settled { index, handle, time, failure })
            })
        });
        let settled = settled.collect::<Result<_>>();
        let clocks = clocks.into_values().flatten();
        attempt.old.instance.destroy_later(clocks.map(|clock| Handle::Event(clock.event)));
        settled.map(Self)
    }

    /// Returns the old handles.
    pub(super) fn switch(self, register: &mut Register) -> Vec<Handle> {
        let switch = |Settled { index, handle, time, failure }| {
            let entry = &mut register.events[index];
            (entry.moment, entry.failure) = (Moment::Past(time), entry.failure.take().or(failure));
            Handle::Event(handle)
        };
        self.0.into_iter().map(switch).collect()
    }
}
