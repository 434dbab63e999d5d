//! A proxy's named ops. A call is one request, which is answered when the work has ended.
//!
//! An operand in a block is used in place. Any other is copied through a range of this proxy's own.

use std::sync::Arc;

use super::{Proxy, Using};
use crate::backend::frame::{Frame, PlanTerms, Space};
use crate::backend::handles::{Place, PlanHandle};
use crate::backend::isolation::heap::{Block, BlockRange, Need};
use crate::backend::isolation::life::Call;
use crate::backend::isolation::pages::no_memory;
use crate::backend::isolation::wire::message::Request;
use crate::definition::Role;
use crate::error::{Code, Error, Result};

/// Each copied operand starts at a multiple of this.
const ALIGNMENT: usize = 64;
/// At most this many ranges for copies are kept between calls.
const MOST_KEPT: usize = 4;

impl Using<'_> {
    /// A new worker gets each plan when the plan is first needed.
    fn make_plan(&self, number: u64, terms: &PlanTerms) -> Result<()> {
        let mut plans = self.plans.lock();
        if !plans.contains(&number) {
            self.call::<()>(Request::Prepare(number, terms.clone()), self.step)?;
            plans.insert(number);
        }
        Ok(())
    }
}

impl Proxy {
    pub(crate) fn has_named_ops(&self) -> bool {
        self.state.lock().offers.has_named_ops
    }

    pub(crate) fn prepare(&self, terms: &PlanTerms) -> Result<PlanHandle> {
        if terms.space != Space::Host {
            let message = "an isolated plugin runs named ops only on the host's memory";
            return Err(Error::new(Code::UNSUPPORTED, message, "set its `isolation` to \"none\""));
        }
        let mut state = self.state.lock();
        state.ledger.last_plan += 1;
        let number = state.ledger.last_plan;
        drop(state);
        self.ask(|worker| worker.make_plan(number, terms))?;
        self.state.lock().ledger.plans.insert(number, Arc::new(terms.clone()));
        Ok(PlanHandle(number))
    }

    pub(super) fn release_plan(&self, PlanHandle(number): PlanHandle) -> Result<()> {
        let mut state = self.state.lock();
        state.ledger.plans.remove(&number);
        let worker = self.present(&mut state);
        drop(state);
        let Some(worker) = worker.filter(|worker| worker.plans.lock().remove(&number)) else {
            return Ok(());
        };
        worker.unless_dead(worker.call(Request::Release(number), worker.step))
    }

    /// Room for `size` bytes of copies. Its pages have usually been touched before.
    fn take_room(&self, size: usize) -> Result<BlockRange> {
        let kept = self.copy_rooms.lock().pop();
        if let Some(room) = kept.filter(|room| room.len() >= size) {
            return Ok(room);
        }
        let need = Need::of(size + size / 2, true);
        let grow = || self.heap.grow((None, None), need, Block::in_host);
        (self.heap.take(None, need).map_or_else(grow, Ok))
            .map_err(|error| no_memory("a call's operands cannot be copied", &error))
    }

    /// `owner` has the operands' buffers, if their backend is isolated too. It may be this proxy.
    pub(crate) fn run_plan<B: Copy + Into<Option<Place>>>(
        &self,
        PlanHandle(plan): PlanHandle,
        frame: &Frame<B>,
        owner: Option<&Self>,
    ) -> Result<()> {
        // Each operand is in a range of its owner's, or else at an offset in the room for copies.
        let mut copied = 0_usize;
        let operands = frame.located().map(|(operand, place, address)| {
            let bytes = operand.extent * operand.data_type.size();
            match place.and_then(|it| Some((owner?.range(it.buffer)?, it.offset))) {
                Some((range, offset)) => (Some(range), offset, (operand.role, address, bytes)),
                None => {
                    let offset = copied.next_multiple_of(ALIGNMENT);
                    copied = offset + bytes.max(1);
                    (None, offset, (operand.role, address, bytes))
                }
            }
        });
        let operands: Vec<_> = operands.collect();
        let room = (copied > 0).then(|| self.take_room(copied)).transpose()?;
        let copies = || {
            let copies = operands.iter().filter(|(range, ..)| range.is_none());
            copies.filter_map(|&(_, offset, (role, own, bytes))| {
                Some((role, own, room.as_ref()?.at(offset, bytes)?, bytes))
            })
        };
        // An output goes in too, since there may be gaps between its elements.
        for (_, own, copy, bytes) in copies() {
            // SAFETY: the caller has lent these bytes for the call, and the room is this call's alone.
            unsafe { copy.copy_from_nonoverlapping(own, bytes) };
        }

        let (worker, is_guest) = (self.worker()?, !owner.is_some_and(|it| std::ptr::eq(it, self)));
        let (terms, limit) = {
            let state = self.state.lock();
            (state.ledger.plans[&plan].clone(), state.limits.work)
        };
        worker.make_plan(plan, &terms)?;
        let mut places = Vec::new();
        for (range, offset, _) in &operands {
            let range = range.as_deref().or(room.as_ref()).expect("there is room for each copy");
            if is_guest && room.as_ref().is_none_or(|room| !Arc::ptr_eq(&room.block, &range.block))
            {
                worker.map_read_only(&range.block, worker.work)?;
            } else {
                worker.map(&range.block, Default::default(), worker.work)?;
            }
            places.push((range.block.number, range.offset() + offset));
        }
        let mut places = places.into_iter();
        let request = Request::Run(
            plan,
            frame.bound.with_starts(|| places.next().expect("each has a place")),
        );
        let how = Call { limit, ..Call::default() };
        let ran = if terms.is_unchecked {
            worker.call_for_program(request, how)
        } else {
            worker.call(request, how)
        };

        for (_, own, copy, bytes) in
            copies().filter(|(role, ..)| *role != Role::Input && ran.is_ok())
        {
            // SAFETY: as above, and the caller has lent a written operand's buffer exclusively.
            unsafe { own.copy_from_nonoverlapping(copy, bytes) };
        }
        let mut kept = self.copy_rooms.lock();
        if kept.len() < MOST_KEPT {
            kept.extend(room);
        }
        ran
    }
}
