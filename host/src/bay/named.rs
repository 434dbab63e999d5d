//! Runs a named op on a stream.
//!
//! On the host's memory the work ends within the call, so the call takes no number on its stream. It waits
//! for the stream to be idle and for the other users of its buffers, as a download does. Elsewhere the
//! provider queues work on the driver's stream, which counts as one command, as a lease does.

use std::sync::Arc;

use hotbay_plugin_api::{DeviceKind, ErrorKind};
use smallvec::SmallVec;

use super::Bay;
use super::cells::{BufferCell, Region};
use super::device::Device;
use super::direct::Entered;
use super::needs::Feature;
use super::provider::Plan;
use super::queue::{Inside, Queue, SLICE};
use super::registry::OpCell;
use super::submit::{OtherWork, UNBOUNDED, log};
use crate::backend::{Access, Frame, Place, Repeat, Space, Touch, UncheckedCall};
use crate::definition::{Bound, OpCase, Placed, Role};
use crate::error::{Code, Error, Result};
use crate::observe::TIMED_EVERY;
use crate::sync::MutexGuard;

/// On a GPU a call weighs this many times its operands' size, as a native kernel does.
const GPU_WEIGHT_FACTOR: usize = 16;

/// Where an operand starts: at an offset in a buffer, or with no buffer at an address in the host's memory.
/// Only the caller knows of the latter, so it is neither ordered nor marked.
#[derive(Clone, Copy)]
pub(crate) struct Start<'a> {
    cell: Option<&'a BufferCell>,
    offset: usize,
}

impl<'a> Start<'a> {
    #[inline(always)]
    pub(crate) fn at_address(address: usize) -> Self {
        Self { cell: None, offset: address }
    }

    fn region(self) -> Option<Region<'a>> {
        self.cell.map(|cell| Region { cell, offset: self.offset })
    }
}

impl<'a> From<Region<'a>> for Start<'a> {
    #[inline(always)]
    fn from(Region { cell, offset }: Region<'a>) -> Self {
        Self { cell: Some(cell), offset }
    }
}

impl From<Start<'_>> for Option<Place> {
    fn from(start: Start) -> Self {
        start.region().map(Place::from)
    }
}

/// One call, and the plan that is to take it.
pub(crate) struct Attempt<'a, 'f, 'b> {
    pub(crate) op: &'a OpCell,
    pub(crate) plan: &'a Plan,
    pub(crate) frame: &'a mut Frame<'f, Start<'b>>,
    /// A buffer that only this stream uses, and how many of its bytes the plan has asked for.
    pub(crate) workspace: Option<(Region<'a>, usize)>,
}

/// How a plan answered a call that did not fail.
pub(crate) enum Answer {
    Taken,
    /// It is not for this provider, which says why. Nothing was written.
    Declined(Error),
}

/// The bytes of an operand. Strides that two repeats cannot describe are taken to cover their gaps.
fn touch<'a>(bound: &Bound<Start<'a>>, operand: &Placed<Start<'a>>) -> Option<Touch<Region<'a>>> {
    let start = operand.start.region()?;
    let ((shape, strides), size) = (bound.axes(operand), operand.data_type.size());
    let access = match operand.role {
        Role::Input => Access::Read,
        Role::Output => Access::Write,
        Role::InOut => Access::Update,
    };
    let axes = shape.iter().zip(strides).filter(|&(&len, &stride)| len > 1 && stride > 0);
    let mut axes: SmallVec<[_; 8]> = axes
        .map(|(&len, &stride)| Repeat { count: len as usize, step: stride as usize * size })
        .collect();
    axes.sort_unstable_by_key(|axis| axis.step);
    let (mut touch, mut repeats) =
        (Touch::dense(start, access, size.min(operand.extent * size)), 0);
    for axis in axes.into_iter().filter(|_| operand.extent > 0) {
        match repeats {
            0 if axis.step == touch.bytes => touch.bytes *= axis.count,
            0 | 1 => (touch.repeats[repeats], repeats) = (axis, repeats + 1),
            _ => {
                let access = if access.writes() { Access::Update } else { access };
                return Some(Touch::dense(start, access, operand.extent * size));
            }
        }
    }
    Some(touch)
}

fn touches<'a>(bound: &Bound<Start<'a>>) -> SmallVec<[Touch<Region<'a>>; 8]> {
    bound.operands.iter().flatten().filter_map(|operand| touch(bound, operand)).collect()
}

#[inline(always)]
fn uses<'a, 'b>(bound: &'b Bound<Start<'a>>) -> impl Iterator<Item = (&'a BufferCell, bool)> + 'b {
    bound.operands.iter().flatten().filter_map(|it| Some((it.start.cell?, it.role != Role::Input)))
}

impl Bay {
    /// Offers a call that is not empty to one plan.
    #[inline(always)]
    pub(crate) fn call(&self, queue: &Arc<Queue>, attempt: Attempt) -> Result<Answer> {
        let (op, bound) = (attempt.op, attempt.frame.bound);
        if op.terms.space != Space::Host {
            return self.queue_call(queue, attempt);
        }
        let inside = self.enter_alone(queue, bound)?;
        if self.marks.are_none() {
            return self
                .run(queue, &inside, attempt)
                .inspect_err(|error| self.mark(bound, Some(error)));
        }
        self.call_among_marks(queue, &inside, attempt)
    }

    /// An op on the host reads at once, so it must not run on what failed work has left. That could be
    /// indices.
    #[cold]
    fn call_among_marks(&self, queue: &Queue, inside: &Inside, attempt: Attempt) -> Result<Answer> {
        let (bound, mut entries) = (attempt.frame.bound, Vec::new());
        log(&mut entries, &OtherWork { touches: &touches(bound), weight: 0 });
        self.marks.check_reads(&entries).map_err(|error| self.refuse(&queue.device, error))?;
        let answer = self.run(queue, inside, attempt);
        if !matches!(answer, Ok(Answer::Declined(_))) {
            self.mark(bound, answer.as_ref().err());
        }
        answer
    }

    /// Marks what a call has written if it failed, and otherwise clears those bytes.
    #[cold]
    fn mark(&self, bound: &Bound<Start>, failure: Option<&Error>) {
        let mut entries = Vec::new();
        log(&mut entries, &OtherWork { touches: &touches(bound), weight: 0 });
        self.marks.replay(&entries, failure);
    }

    /// Passes the gate when no queued work, on any stream, conflicts with the call.
    #[inline(always)]
    fn enter_alone<'q>(
        &self,
        queue: &'q Arc<Queue>,
        bound: &Bound<Start>,
    ) -> Result<MutexGuard<'q, Inside>> {
        let inside = self.enter_idle(queue)?;
        // The stream's latest command is settled, so a use under its number holds nobody up.
        if uses(bound).all(|(cell, writes)| cell.usage.try_claim(&inside, writes, inside.submitted))
        {
            return Ok(inside);
        }
        drop(inside);
        self.enter_after_others(queue, bound)
    }

    #[cold]
    fn enter_after_others<'q>(
        &self,
        queue: &'q Arc<Queue>,
        bound: &Bound<Start>,
    ) -> Result<MutexGuard<'q, Inside>> {
        uses(bound).try_for_each(|(cell, writes)| self.wait_to_transfer(queue, cell, writes))?;
        // The caller's borrows have kept any new conflict away.
        let mut inside = self.enter_idle(queue)?;
        let number = inside.submitted;
        for (cell, writes) in uses(bound) {
            cell.usage.claim(queue, &mut inside, writes, number);
        }
        Ok(inside)
    }

    fn queue_call(&self, queue: &Arc<Queue>, attempt: Attempt) -> Result<Answer> {
        let (op, plan, mut all) = (attempt.op, attempt.plan, SmallVec::<[_; 9]>::new());
        for touch in touches(attempt.frame.bound) {
            all.push(touch);
        }
        all.extend(attempt.workspace.map(|(start, size)| Touch::dense(start, Access::Write, size)));
        let operands = attempt.frame.bound.operands.iter().flatten();
        let weight = match queue.device.facts().kind {
            DeviceKind::Gpu => {
                operands.map(|it| it.extent * it.data_type.size() * GPU_WEIGHT_FACTOR).sum()
            }
            _ => UNBOUNDED,
        };
        let work = OtherWork { touches: &all, weight };
        let mut inside = self.admit(queue, &work)?;
        plan.note_use(queue, inside.submitted);
        if plan.provider.offering.is_op_plugin() || op.terms.is_unchecked {
            queue.history.note_program_code(inside.submitted);
        }
        let (bound, answer) = (attempt.frame.bound, self.run(queue, &inside, attempt));
        if !matches!(answer, Ok(Answer::Declined(_))) {
            log(&mut inside.open.log, &work);
        }
        drop(inside);
        // It may have queued part of its work. The mark comes last, so that settling that work leaves it.
        answer.inspect_err(|error| {
            while !queue.is_idle_within(SLICE) {}
            self.mark(bound, Some(error));
        })
    }

    /// Lends the operands to the plan, inside the gate.
    #[inline(always)]
    fn run(
        &self,
        queue: &Queue,
        inside: &Inside,
        Attempt { op, plan, frame, workspace }: Attempt,
    ) -> Result<Answer> {
        let (owner, provider, device) = (&inside.instance, &*plan.provider, &*queue.device);
        if !provider.offering.is_op_plugin() && !Arc::ptr_eq(provider.instance.instance(), owner) {
            return Ok(other_generation());
        }
        let entered = match op.terms.space {
            Space::Host => None,
            _ => Some(device.counted(Entered::new(owner, inside.handle))?),
        };
        device.needs.note(Feature::Leases);
        let workspace = match workspace {
            Some((start, size)) => (address(device, inside, entered.is_some(), start.cell)?, size),
            None => (0, 0),
        };
        frame.locate(
            entered.as_ref().map_or(0, |entered| entered.native),
            workspace,
            #[inline(always)]
            |&Placed { start: Start { cell, offset }, .. }| match cell {
                Some(cell) => Ok((address(device, inside, entered.is_some(), cell)?, offset)),
                None => Ok((0, offset)),
            },
        )?;

        let fingerprint = frame.bound.fingerprint(op.attributes.hash);
        let is_known = op.shapes.has_seen(fingerprint);

        let _unchecked = op.terms.is_unchecked.then(UncheckedCall::new);
        let mut took = None;
        let ran = queue.tally.sample(
            #[inline(always)]
            || provider.instance.run_plan(plan.handle, frame, owner, &self.ops.threads),
            #[inline(always)]
            |_, time| took = Some(time),
        );
        match ran {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                return Ok(Answer::Declined(error));
            }
            _ => plan.meter.count(queue.index, took),
        }
        if let Err(error) = ran {
            plan.count_failure(&error, device, op.terms.is_unchecked);
            return Err(error.about(format_args!("{} of \"{}\"", op.terms.op, provider.id)));
        }
        if took.is_some() || !is_known {
            note_shape(op, frame.bound, fingerprint, if took.is_some() { TIMED_EVERY } else { 1 });
        }
        Ok(Answer::Taken)
    }
}

/// The driver's handle for a buffer. The caller has entered the backend's native interface, unless the
/// buffer is in the host's memory.
#[inline(always)]
fn address(device: &Device, inside: &Inside, is_entered: bool, cell: &BufferCell) -> Result<u64> {
    match cell.address.on(&inside.instance) {
        Some(known) => Ok(known),
        None => device.counted(ask_address(inside, is_entered, cell)),
    }
}

#[inline(never)]
fn ask_address(
    Inside { instance, handle, .. }: &Inside,
    is_entered: bool,
    cell: &BufferCell,
) -> Result<u64> {
    if is_entered {
        return instance.native_address(cell.handle());
    }
    let _entered = Entered::new(instance, *handle)?;
    instance.native_address(cell.handle()).inspect(|&address| cell.address.set(instance, address))
}

#[cold]
fn other_generation() -> Answer {
    Answer::Declined(Error::new(
        Code::UNSUPPORTED,
        "the backend's serving build lacks it",
        "use a build that has it",
    ))
}

/// A shape that is known takes this call's scalars, so that a trial gets recent ones.
#[cold]
#[inline(never)]
fn note_shape(op: &OpCell, bound: &Bound<Start>, fingerprint: u64, calls: u64) {
    let signature = &op.definition.signature;
    let is_it = |(known, case): &mut (u64, OpCase)| {
        (*known == fingerprint).then(|| case.take_scalars(signature, &bound.scalars)).is_some()
    };
    op.shapes.record(fingerprint, calls, is_it, || {
        (fingerprint, OpCase::of(signature, &op.attributes, bound))
    });
}
