//! One stream as the bay has it: its gate, what is behind the gate, and its history.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hotbay_plugin_api::DeviceKind;

use super::device::Device;
use super::gate::{Door, Gate, Gated};
use super::history::{Checkpoint, History, OpenSegment};
use super::reads::Reads;
use super::stalls::Stalls;
use crate::backend::{Instance, StreamHandle};
use crate::error::Result;
use crate::observe::Tally;
use crate::sync::AtomicBool;

/// The longest that a wait stays inside a gate. A longer wait goes on at a checkpoint, outside.
pub(super) const SLICE: Duration = Duration::from_millis(1);

/// A stream records a checkpoint before the command that would take its open segment past this
/// weight, in bytes moved by a CPU. That is about 100 µs of work, and is the most that a waiter
/// waits for beyond the command that it conflicts with.
const SEGMENT_WEIGHT: usize = 1 << 20;
/// Every command is given enough extra weight that a segment has no more than this many.
const SEGMENT_COMMANDS: usize = 64;
/// A GPU moves about 64 times as many bytes as a CPU in the same time.
const GPU_SPEED: usize = 64;

/// Gives each stream, and each era of a buffer, a number that no other in the process has.
pub(super) fn unique_number() -> u64 {
    static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

pub(crate) struct Queue {
    pub(super) gate: Gate<Inside>,
    /// Its place in the register.
    pub(super) index: usize,
    pub(super) history: Arc<History>,
    pub(super) device: Arc<Device>,
    /// Written only inside the gate.
    pub(super) tally: Arc<Tally>,
    /// The program has dropped the stream.
    pub(super) is_dropped: AtomicBool,
    /// The release poller has a job for this stream.
    pub(super) is_polled: AtomicBool,
    stalls: Arc<Stalls>,
}

/// What is behind a stream's gate.
pub(super) struct Inside {
    /// No other stream in the process has this number.
    pub(super) id: u64,
    pub(super) instance: Arc<Instance>,
    pub(super) handle: StreamHandle,
    /// The number of the latest command.
    pub(super) submitted: u64,
    /// The number of the last command before the latest checkpoint.
    sealed: u64,
    /// The backend has been given something since it last said that the stream was idle.
    is_dirty: bool,
    has_ended: bool,
    /// The weight that the open segment can still take.
    room: usize,
    /// The weight that is added to that of each command.
    base_weight: usize,
    pub(super) open: OpenSegment,
    pub(super) reads: Reads,
}

/// How far a stream is from having settled some command.
pub(super) enum Progress {
    Settled,
    /// It will be settled once this checkpoint has happened.
    Before(Arc<Checkpoint>),
    /// No checkpoint follows the command, and none could be recorded just now.
    Unknown,
}

impl Queue {
    pub(super) fn new(
        index: usize,
        (instance, handle): (Arc<Instance>, StreamHandle),
        device: &Arc<Device>,
        history: Arc<History>,
        stalls: Arc<Stalls>,
    ) -> Self {
        let speed = if device.facts().kind == DeviceKind::Gpu { GPU_SPEED } else { 1 };
        let inside = Inside {
            id: unique_number(),
            instance,
            handle,
            submitted: 0,
            sealed: 0,
            is_dirty: false,
            has_ended: false,
            room: speed * SEGMENT_WEIGHT,
            base_weight: speed * SEGMENT_WEIGHT / SEGMENT_COMMANDS,
            // With room for a whole segment of ops, no small call allocates.
            open: OpenSegment { log: Vec::with_capacity(3 * SEGMENT_COMMANDS), after: Vec::new() },
            reads: Reads::default(),
        };
        Self {
            gate: Gate::new(inside),
            index,
            history,
            device: device.clone(),
            tally: device.meter.open_tally(),
            is_dropped: AtomicBool::new(false),
            is_polled: AtomicBool::new(false),
            stalls,
        }
    }

    /// Waits up to `timeout` for the backend, and returns whether the stream is idle with every
    /// command settled.
    #[inline]
    pub(super) fn poll_idle(&self, inside: &mut Inside, timeout: Duration) -> bool {
        if inside.is_dirty {
            match inside.instance.wait_stream(inside.handle, timeout) {
                Ok(false) => return false,
                Ok(true)
                    if self.history.skip_to(&mut inside.open, inside.sealed, inside.submitted) => {}
                idle => self.history.found_idle(&mut inside.open, inside.submitted, idle.map(drop)),
            }
            inside.is_dirty = false;
            inside.begin_segment();
        } else if self.history.settled() < inside.submitted {
            self.history.settle();
        }
        self.history.settled() == inside.submitted
    }

    /// Whether the stream is known to be idle without asking its backend.
    #[inline(always)]
    pub(super) fn is_settled(&self, inside: &Inside) -> bool {
        !inside.is_dirty && self.history.settled() == inside.submitted
    }

    /// [`poll_idle`](Self::poll_idle), from outside. A call that stays inside the gate for all of
    /// `timeout` counts as work.
    pub(super) fn is_idle_within(&self, timeout: Duration) -> bool {
        let inside = self.gate.bypass_within(timeout);
        inside.is_some_and(|mut inside| self.poll_idle(&mut inside, timeout))
    }

    /// Ends the open segment: with no event if the stream is idle, and else at a new one.
    pub(super) fn checkpoint(&self, inside: &mut Inside) -> Result<()> {
        if inside.sealed < inside.submitted {
            self.poll_idle(inside, Duration::ZERO);
        }
        if inside.sealed < inside.submitted {
            let event = inside.instance.record_fence(inside.handle)?;
            let checkpoint = Checkpoint::at_event(inside.submitted, inside.instance.guard(), event);
            self.history.seal(&mut inside.open, checkpoint);
            inside.begin_segment();
        }
        Ok(())
    }

    /// Finds out how far the stream is from command `number`, and records a checkpoint if none
    /// follows that command. Only that takes the gate, for which it waits up to `timeout`.
    pub(super) fn progress(&self, number: u64, timeout: Duration) -> Progress {
        let look = || {
            if self.history.settled() < number {
                self.history.settle();
            }
            match self.history.checkpoint_after(number) {
                Some(checkpoint) => Progress::Before(checkpoint),
                None if self.history.settled() >= number => Progress::Settled,
                None => Progress::Unknown,
            }
        };
        if let known @ (Progress::Settled | Progress::Before(_)) = look() {
            return known;
        }
        if let Some(mut inside) = self.gate.bypass_within(timeout)
            && inside.sealed < number
            && self.checkpoint(&mut inside).is_err()
        {
            // With no event to be had, only the end of the whole queue can tell.
            self.poll_idle(&mut inside, timeout);
        }
        look()
    }
}

impl Inside {
    #[inline]
    fn begin_segment(&mut self) {
        (self.sealed, self.room) = (self.submitted, SEGMENT_COMMANDS * self.base_weight);
    }

    /// Takes the open segment's room for a command, if there is enough. If there is not, the
    /// command needs a checkpoint before it.
    #[inline(always)]
    pub(super) fn take_room(&mut self, weight: usize) -> bool {
        let left =
            self.room.checked_sub(weight).and_then(|left| left.checked_sub(self.base_weight));
        self.room = left.unwrap_or(0);
        left.is_some()
    }

    /// Gives the next number to a command that is about to go to the backend.
    #[inline(always)]
    pub(super) fn count_command(&mut self) {
        self.submitted += 1;
        self.is_dirty = true;
    }

    /// Frees the memory of a stream that is dropped and idle, since buffers may go on naming it as
    /// their writer. Returns true the first time.
    pub(super) fn end(&mut self) -> bool {
        (self.open, self.reads) = Default::default();
        !std::mem::replace(&mut self.has_ended, true)
    }
}

impl Gated for Queue {
    fn door(&self) -> &Door {
        &self.gate.door
    }

    fn drain(&self, timeout: Duration) -> bool {
        self.gate.bypass_within(timeout).is_some_and(|mut inside| {
            // If the backend hangs here, this thread keeps the stream's callers out.
            let _stall = inside.is_dirty.then(|| self.stalls.watch(timeout));
            self.poll_idle(&mut inside, timeout)
        })
    }

    fn is_stream(&self) -> bool {
        true
    }
}
