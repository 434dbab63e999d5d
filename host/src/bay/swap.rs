//! Moves every resident from the serving generation to the next.
//!
//! All residents follow one protocol. Each is *prepared* on the next generation, which can fail and
//! changes nothing. Then all are *switched* at once, which cannot fail. Last, their old handles are
//! *destroyed*, when the old generation stops. What was prepared in vain is destroyed likewise.
//!
//! The plugins are called on other threads, which the calling thread watches. So a call that hangs
//! is abandoned, and the calling thread reopens the gates.

mod attempt;
mod buffers;
mod events;
mod rebuilt;

use std::sync::Arc;
use std::time::Duration;

use super::Bay;
use super::closing::Closing;
use super::gate::Position;
use crate::backend::{Handle, Instance, ListedDevice};
use crate::error::Result;
use crate::observe::Swap;
use crate::time_limit::{TimeLimit, Watch};
use attempt::Attempt;
use buffers::MovedBuffers;
use events::SettledEvents;
use rebuilt::Rebuilt;

/// How an attempt with the gates closed ended, if it did not fail.
enum Ended {
    Switched(Swap),
    /// The program has made a kernel since the rebuild. None is compiled with the gates closed.
    NewKernel(Rebuilt),
}

/// A bay whose gates are closed ahead of a swap, and whose generation will not be asked about the
/// program's events. The gates open when the swap ends, or when this is dropped.
pub(crate) struct Held {
    closing: Arc<Closing>,
    events: Option<SettledEvents>,
    busy_streams: usize,
}

impl Held {
    /// For how long calls have been held so far.
    pub(crate) fn pause(&self) -> Duration {
        self.closing.pause()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // A swap that has taken the events has the doors too.
        if self.events.is_some() {
            self.closing.reopen();
        }
    }
}

impl Bay {
    /// Brings the bay to rest, for a swap whose next generation cannot start before the serving one
    /// has stopped. After a failure the gates are open, and `pause` says how long calls were held.
    pub(crate) fn hold(self: &Arc<Self>, drain: &TimeLimit, pause: &mut Duration) -> Result<Held> {
        let attempt = Attempt::new(self.serving()?, self.begin_closing()?);
        let (bay, own, length) = (self.clone(), attempt.clone(), drain.length);
        let limit = Self::closed_limit(drain);
        let held = limit.run("a call into a plugin during the pause", move |watch| {
            let busy_streams = bay.close(&own.closing, length, watch)?;
            let events = Some(SettledEvents::prepare(&bay, &own, watch)?);
            Ok(Held { closing: own.closing.clone(), events, busy_streams })
        });
        held.inspect_err(|_| *pause = attempt.recover(self, limit.length))
    }

    /// Has `next`, which is started and lists these devices, take over from the serving generation.
    ///
    /// `each_call` limits each call that rebuilds something, and `drain` the wait for queued work.
    /// On failure nothing has changed. Either way, the caller then stops the generation that does
    /// not serve. The pause is returned beside the outcome, since a swap that fails has one too.
    pub(crate) fn swap(
        self: &Arc<Self>,
        next: &Arc<Instance>,
        listing: Vec<ListedDevice>,
        mut held: Option<Held>,
        each_call: &TimeLimit,
        drain: &TimeLimit,
    ) -> (Result<Swap>, Duration) {
        let (mut rebuilt, mut pause) = (Rebuilt::new(next.guard(), listing), Duration::ZERO);
        let swapped = loop {
            let bay = self.clone();
            let caught_up = each_call.run("rebuilding a kernel or a stream", move |watch| {
                rebuilt.catch_up(&bay, watch).map(|()| rebuilt)
            });
            match caught_up
                .and_then(|rebuilt| self.attempt(rebuilt, held.take(), drain, &mut pause))
            {
                Ok(Ended::Switched(swap)) => break Ok(swap),
                Err(error) => break Err(error),
                Ok(Ended::NewKernel(so_far)) => {
                    // From now on only the callers that compile wait, so the next attempt decides.
                    self.new_kernels.door.set(Position::Closed);
                    drop(self.new_kernels.bypass());
                    rebuilt = so_far;
                }
            }
        };
        pause = pause.max(held.take().map(|held| held.pause()).unwrap_or_default());
        pause = pause.max(self.new_kernels.door.set(Position::Open));
        self.sweep_soon();
        (swapped.map(|swap| Swap { pause, ..swap }), pause)
    }

    /// Closes the gates and moves everything, on a thread of its own. It raises `pause` to the
    /// longest that a call was held meanwhile.
    fn attempt(
        self: &Arc<Self>,
        rebuilt: Rebuilt,
        mut held: Option<Held>,
        drain: &TimeLimit,
        pause: &mut Duration,
    ) -> Result<Ended> {
        let old = self.serving()?;
        let closing =
            held.as_ref().map_or_else(|| self.begin_closing(), |it| Ok(it.closing.clone()))?;
        let attempt = Attempt::new(old, closing);
        let settled = held.as_mut().and_then(|it| Some((it.events.take()?, it.busy_streams)));
        let (bay, own, length) = (self.clone(), attempt.clone(), drain.length);
        let limit = Self::closed_limit(drain);
        let ended = limit.run("a call into a plugin during the pause", move |watch| {
            let ended = bay.move_all(&own, (rebuilt, settled), length, watch);
            own.end();
            ended
        });
        *pause = attempt.recover(self, limit.length).max(*pause);
        ended
    }

    /// If the bay was held, `settled` has its events and its number of busy streams.
    fn move_all(
        self: &Arc<Self>,
        attempt: &Attempt,
        (mut rebuilt, settled): (Rebuilt, Option<(SettledEvents, usize)>),
        drain: Duration,
        watch: &Watch,
    ) -> Result<Ended> {
        let next = self.devices.serving(rebuilt.next.instance().clone(), &rebuilt.listing);
        let mut buffers = MovedBuffers::new(self, &rebuilt);
        let busy_streams = self.close(&attempt.closing, drain, watch)?;
        if !rebuilt.has_every_kernel(&self.register.bypass()) {
            return Ok(Ended::NewKernel(rebuilt));
        }

        // Prepare the rest. Only the next generation changes, and it only borrows.
        rebuilt.complete(self, attempt, watch)?;
        let (events, busy_streams) = match settled {
            Some(settled) => settled,
            None => (SettledEvents::prepare(self, attempt, watch)?, busy_streams),
        };
        buffers.prepare(self, attempt, watch)?;

        // The memory changes owners. After this, no plugin is called and nothing can fail.
        buffers.commit(self, attempt, watch)?;

        let mut register = self.register.bypass();
        let swap = Swap {
            buffers: register.buffers.len(),
            bytes_copied: buffers.bytes_copied,
            bytes_detached: buffers.bytes_detached,
            busy_streams,
            ..Swap::default()
        };
        let old_buffers = buffers.switch(self, &register);
        let mut old_handles = events.switch(&mut register);
        rebuilt.switch(&mut register, &mut old_handles);
        register.serving = Some(next.clone());
        register.abandoned_calls.clear();
        drop(register);
        let trimming = self.begin_freeing();
        attempt.closing.reopen();
        Self::trim_replaced(&attempt.old, trimming);

        self.devices.take_listing(&next, std::mem::take(&mut rebuilt.listing));
        let old_buffers = old_buffers.into_iter().map(Handle::Buffer);
        attempt.old.instance.destroy_later(old_handles.into_iter().chain(old_buffers));
        Ok(Ended::Switched(swap))
    }
}
