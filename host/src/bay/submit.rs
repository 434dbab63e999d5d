//! The one path by which work enters a stream: order it, number it, queue it and log it.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::Bay;
use super::cells::{Command, KernelCell, Region};
use super::device::Device;
use super::history::{Checkpoint, History};
use super::marks::Entry;
use super::queue::{Inside, Progress, Queue, SLICE};
use super::shapes::fingerprint;
use super::usage::Usage;
use crate::backend::{Op, Repeat, Touch};
use crate::error::Result;
use crate::observe::TIMED_EVERY;
use crate::sync::MutexGuard;

/// A stream takes this many commands that have not ended. Then its callers wait, at most one
/// segment later.
const QUEUE_LIMIT: u64 = if cfg!(test) { 4 } else { 65_536 };
/// A wait at a checkpoint holds no gate. Its slices only bound how long a stop waits for it.
pub(super) const CHECKPOINT_SLICE: Duration = Duration::from_millis(10);
/// The weight of work that may take any length of time.
pub(super) const UNBOUNDED: usize = usize::MAX;

/// Anything that takes a number on a stream.
pub(super) trait Work<'a> {
    fn for_each_touch(&self, visit: impl FnMut(Touch<Region<'a>>));

    fn weight(&self) -> usize;

    fn kernel(&self) -> Option<&'a KernelCell> {
        None
    }
}

impl<'a> Work<'a> for Command<'a> {
    #[inline(always)]
    fn for_each_touch(&self, visit: impl FnMut(Touch<Region<'a>>)) {
        Command::for_each_touch(self, visit);
    }

    #[inline(always)]
    fn weight(&self) -> usize {
        match self.kernel() {
            Some(kernel) => Command::weight(self).max(1).saturating_mul(kernel.weight_factor),
            None => Command::weight(self),
        }
    }

    #[inline(always)]
    fn kernel(&self) -> Option<&'a KernelCell> {
        if let Command::Launch { kernel, .. } = self { Some(kernel) } else { None }
    }
}

/// Work that no [`Command`] describes: an upload, a lease, a reuse, an event, or a wait for one.
pub(super) struct OtherWork<'a, 'b> {
    pub(super) touches: &'b [Touch<Region<'a>>],
    pub(super) weight: usize,
}

impl<'a> Work<'a> for OtherWork<'a, '_> {
    fn for_each_touch(&self, visit: impl FnMut(Touch<Region<'a>>)) {
        self.touches.iter().copied().for_each(visit);
    }

    fn weight(&self) -> usize {
        self.weight
    }
}

/// One resident that some work uses.
struct Use<'a> {
    usage: &'a Usage,
    device: &'a Device,
    writes: bool,
}

#[inline(always)]
fn for_each_use<'a>(work: &impl Work<'a>, mut visit: impl FnMut(Use<'a>)) {
    if let Some(kernel) = work.kernel() {
        visit(Use { usage: &kernel.usage, device: &kernel.device, writes: false });
    }
    work.for_each_touch(
        #[inline(always)]
        |Touch { start: Region { cell, .. }, access, .. }| {
            visit(Use { usage: &cell.usage, device: &cell.device, writes: access.writes() });
        },
    );
}

impl Bay {
    /// Queues a command, after all earlier commands on any stream that conflict with it.
    #[inline(always)]
    pub(crate) fn submit(&self, queue: &Arc<Queue>, command: &Command<'_>) -> Result<()> {
        let mut inside = self.admit(queue, command)?;
        if command.is_empty() {
            return queue.tally.count(|| Ok(()));
        }
        // The log is written first, so that its stores overlap the backend's work.
        let logged = inside.open.log.len();
        log(&mut inside.open.log, command);
        if let Command::Launch { .. } = command {
            queue.history.note_program_code(inside.submitted);
        }
        let submitted = queue.tally.sample(
            #[inline(always)]
            || inside.instance.submit(inside.handle, command),
            #[inline(always)]
            |submitted, _| {
                if let (Ok(()), Command::Op(op)) = (submitted, command) {
                    note_shape(&queue.device, *op, TIMED_EVERY);
                }
            },
        );
        if let Err(error) = submitted {
            // A call that fails has written nothing.
            inside.open.log.truncate(logged);
            queue.history.count_failure(&error);
            return Err(error);
        }
        if let Command::Op(op) = command {
            queue.device.needs.note_op(op.signature());
            if queue.device.shapes.is_new(op) {
                note_shape(&queue.device, *op, 1);
            }
        }
        Ok(())
    }

    /// Passes the gate with `work` ordered, numbered, and recorded as a use of its residents.
    #[inline(always)]
    pub(super) fn admit<'q, 'a>(
        &self,
        queue: &'q Arc<Queue>,
        work: &impl Work<'a>,
    ) -> Result<MutexGuard<'q, Inside>> {
        self.process.check()?;
        let mut inside = queue.gate.enter().map_err(|error| self.refuse(&queue.device, error))?;
        let (weight, number) = (work.weight(), inside.submitted + 1);
        let has_room = inside.take_room(weight);
        let mut is_ready = has_room && !queue.history.is_failing();
        for_each_use(
            work,
            #[inline(always)]
            |it| is_ready = is_ready && it.usage.try_claim(&inside, it.writes, number),
        );
        if !is_ready {
            let mut uses = SmallVec::<[_; 8]>::new();
            for_each_use(work, |it| uses.push(it));
            inside = self.prepare(queue, inside, &uses, weight, has_room)?;
        }
        inside.count_command();
        Ok(inside)
    }

    /// The slow half of [`admit`](Self::admit), for work that needs a checkpoint before it, or that
    /// uses something which another stream used last.
    #[cold]
    fn prepare<'q>(
        &self,
        queue: &'q Arc<Queue>,
        mut inside: MutexGuard<'q, Inside>,
        uses: &[Use<'_>],
        weight: usize,
        has_room: bool,
    ) -> Result<MutexGuard<'q, Inside>> {
        // The quick half may have recorded a number that this work will not get, so every use that
        // needs no ordering goes back to the latest number that exists.
        let mut conflicts = SmallVec::new();
        let mut owned = Ok(());
        for Use { usage, device, writes } in uses {
            if !usage.try_claim(&inside, *writes, inside.submitted) {
                owned = owned.and_then(|()| queue.device.check_owns(device, "buffer"));
                usage.add_conflicts(*writes, &mut conflicts);
            }
        }
        owned.map_err(|error| self.refuse(&queue.device, error))?;
        conflicts.retain(|(other, _)| !Arc::ptr_eq(other, queue));

        // Other streams' gates are taken, and long waits are made, only outside this gate.
        let mut after = SmallVec::<[_; 2]>::new();
        loop {
            if queue.history.is_failing() {
                queue.poll_idle(&mut inside, Duration::ZERO);
            }
            // Work that redoes what failed must not fail for the same reason, with no word of it.
            let most_ahead = if queue.history.is_failing_unseen() { 0 } else { QUEUE_LIMIT - 1 };
            let oldest = inside.submitted.saturating_sub(most_ahead);
            if conflicts.is_empty() && most_ahead > 0 && queue.history.settled() >= oldest {
                break;
            }
            drop(inside);
            let entered = (|| {
                for (other, number) in conflicts.drain(..) {
                    let checkpoint = checkpoint_after(&other, number)?;
                    after.extend(checkpoint.map(|checkpoint| (other.history.clone(), checkpoint)));
                }
                while let Some(checkpoint) = checkpoint_after(queue, oldest)? {
                    checkpoint.wait(CHECKPOINT_SLICE);
                }
                queue.gate.enter()
            })();
            inside = entered.map_err(|error| self.refuse(&queue.device, error))?;
        }

        after.retain(|(other, checkpoint)| other.settled() < checkpoint.number);
        // A wait for another stream may be long, so the work before it gets a checkpoint too.
        if !after.is_empty() || !has_room {
            // If no event can be had, waiters fall back on the end of the queue.
            let _ = queue.checkpoint(&mut inside);
            queue.history.settle();
            inside.take_room(weight);
        }
        order_after(&mut inside, &after).map_err(|error| self.refuse(&queue.device, error))?;
        let number = inside.submitted + 1;
        for Use { usage, writes, .. } in uses {
            usage.claim(queue, &mut inside, *writes, number);
        }
        Ok(inside)
    }
}

#[cold]
#[inline(never)]
fn note_shape(device: &Device, op: Op<Region<'_>>, calls: u64) {
    let case = op.case(|region| region.offset);
    device.shapes.record(fingerprint(&op), calls, |known| *known == case, || case);
}

/// The checkpoint to wait for so as to come after a stream's command, unless that is settled.
fn checkpoint_after(queue: &Queue, number: u64) -> Result<Option<Arc<Checkpoint>>> {
    loop {
        queue.gate.door.check_running()?;
        match queue.progress(number, SLICE) {
            Progress::Settled => return Ok(None),
            Progress::Before(checkpoint) => return Ok(Some(checkpoint)),
            Progress::Unknown => {}
        }
    }
}

/// Holds the stream's next command back until other streams have reached these checkpoints.
fn order_after(inside: &mut Inside, after: &[(Arc<History>, Arc<Checkpoint>)]) -> Result<()> {
    for (other, checkpoint) in after {
        if let Some(event) = checkpoint.pending_event() {
            let ordered = inside.instance.order_after(inside.handle, event);
            // No command will follow, but the stream may hold the waits that went before.
            ordered.inspect_err(|_| inside.count_command())?;
        }
        inside.open.after.push((other.clone(), checkpoint.number));
    }
    Ok(())
}

/// Logs what the latest command reads and writes, so that a failure can be traced to the bytes.
#[inline(always)]
pub(super) fn log<'a>(log: &mut Vec<Entry>, work: &impl Work<'a>) {
    let mut starts_command = true;
    work.for_each_touch(
        #[inline(always)]
        |Touch { start: Region { cell, offset }, access, bytes, repeats }| {
            log.push(Entry::Run { starts_command, access, buffer: cell.index, offset, bytes });
            starts_command = false;
            if repeats != [Repeat::ONCE; 2] {
                log.extend(repeats.map(Entry::Repeat));
            }
        },
    );
}
