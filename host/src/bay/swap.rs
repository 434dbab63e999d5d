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

impl Bay {
    /// Has `next`, which is started and lists these devices, take over from the serving generation.
    ///
    /// `each_call` limits each call that rebuilds something, and `drain` the wait for queued work.
    /// On failure nothing has changed. Either way, the caller then stops the generation that does
    /// not serve. The pause is returned beside the outcome, since a swap that fails has one too.
    pub(crate) fn swap(
        self: &Arc<Self>,
        next: &Arc<Instance>,
        listing: Vec<ListedDevice>,
        each_call: &TimeLimit,
        drain: &TimeLimit,
    ) -> (Result<Swap>, Duration) {
        let (mut rebuilt, mut pause) = (Rebuilt::new(next.guard(), listing), Duration::ZERO);
        let swapped = loop {
            let bay = self.clone();
            let caught_up = each_call.run("rebuilding a kernel or a stream", move |watch| {
                rebuilt.catch_up(&bay, watch).map(|()| rebuilt)
            });
            match caught_up.and_then(|rebuilt| self.attempt(rebuilt, drain, &mut pause)) {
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
        pause = pause.max(self.new_kernels.door.set(Position::Open));
        self.sweep_soon();
        (swapped.map(|swap| Swap { pause, ..swap }), pause)
    }

    /// Closes the gates and moves everything, on a thread of its own. It raises `pause` to the
    /// longest that a call was held meanwhile.
    fn attempt(
        self: &Arc<Self>,
        rebuilt: Rebuilt,
        drain: &TimeLimit,
        pause: &mut Duration,
    ) -> Result<Ended> {
        let attempt = Attempt::new(self.serving()?, self.begin_closing()?);
        let (bay, own, length) = (self.clone(), attempt.clone(), drain.length);
        let limit = Self::closed_limit(drain);
        let ended = limit.run("a call into a plugin during the pause", move |watch| {
            let ended = bay.move_all(&own, rebuilt, length, watch);
            own.end();
            ended
        });
        *pause = attempt.recover(self, limit.length).max(*pause);
        ended
    }

    fn move_all(
        self: &Arc<Self>,
        attempt: &Attempt,
        mut rebuilt: Rebuilt,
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
        let events = SettledEvents::prepare(self, attempt, watch)?;
        buffers.prepare(self, attempt, watch)?;

        // The memory changes owners. After this, no plugin is called and nothing can fail.
        buffers.commit(self, attempt, watch)?;

        let mut register = self.register.bypass();
        let swap = Swap {
            buffers: register.buffers.len(),
            bytes_copied: buffers.bytes_copied,
            busy_streams,
            ..Swap::default()
        };
        let old_buffers = buffers.switch(&register);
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
