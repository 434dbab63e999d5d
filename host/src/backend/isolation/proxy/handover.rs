//! A proxy's part in a swap, and in lending a file. No byte moves: each worker maps the same blocks.

use std::sync::Arc;
use std::time::Duration;

use hotbay_plugin_api::MemoryKind;

use super::{Proxy, Role, State, Using};
use crate::backend::foreign::{ForeignMemory, Owner};
use crate::backend::handles::{BufferHandle, DeviceHandle, Place};
use crate::backend::isolation::death::Cause;
use crate::backend::isolation::heap::Block;
use crate::backend::isolation::ledger::{Home, Loan, Record};
use crate::backend::isolation::life::Call;
use crate::backend::isolation::pages::no_memory;
use crate::backend::isolation::wire::message::{BufferShape, Request, Way};
use crate::error::{Code, Error, Result};

/// A worker that takes longer than this to give up its right to write is killed, since the gates are
/// closed meanwhile.
const PROTECTING: Duration = Duration::from_millis(500);

fn must_be_copied() -> Error {
    Error::new(Code::UNSUPPORTED, "the two builds cannot share this buffer", "copy it")
}

impl Using<'_> {
    /// The record that a borrowed buffer would have, if this device can use its memory.
    fn record_for(&self, device: DeviceHandle, loan: &Loan) -> Result<Option<Record>> {
        let (&Loan { size, kind, is_frozen, .. }, block) = (loan, &loan.range.block);
        let can_use = |way: &Way| match (*way, block.device()) {
            (Way::Share { granularity }, Some(_)) => block.size.is_multiple_of(granularity),
            // Only a file's ranges are aligned for no more than their own type.
            (Way::Adopt { .. }, _) if !loan.range.offset().is_multiple_of(8) => false,
            (way, home) => way.is_in_host() && home.is_none(),
        };
        let Some(way) = self.way(device, kind)?.filter(can_use) else { return Ok(None) };
        self.learn_pool_limit(device)?;
        self.proxy.heap.add(block);
        let home = Home::Block { range: loan.range.clone(), way, is_frozen };
        Ok(Some(Record { shape: BufferShape { device, size, kind }, home }))
    }

    fn follow(&self, loans: &[(DeviceHandle, Loan)]) -> Result<()> {
        let (mut keys, mut records) = (Vec::new(), Vec::new());
        for (device, loan) in loans {
            if let Some(record) = self.record_for(*device, loan)? {
                keys.push(loan.key());
                records.push(record);
            }
        }
        let numbers = self.add(records, |buffers| self.place(buffers, true))?;
        self.proxy.state.lock().ledger.followed.extend(keys.into_iter().zip(numbers));
        Ok(())
    }

    /// Saves the buffers that are in the worker's own memory.
    fn save(&self) -> Result<()> {
        let own: Vec<_> =
            self.record()?.ledger.in_worker().map(|(at, size, _)| (at, size)).collect();
        let mut saved = std::collections::HashMap::new();
        for (number, size) in own {
            let mut bytes = vec![0; size];
            self.download(Place { buffer: BufferHandle(number), offset: 0 }, &mut bytes)?;
            saved.insert(number, Arc::new(bytes));
        }
        for (number, _, place) in self.record()?.ledger.in_worker() {
            *place = saved.remove(&number);
        }
        Ok(())
    }
}

impl Proxy {
    /// Borrows the buffers that `old` has now, so that the pause has only the newer ones left to do.
    pub(crate) fn follow(&self, old: &Self) -> Result<()> {
        self.release_spares(None)?;
        let mut theirs = old.state.lock();
        theirs.is_hurried = true;
        old.changed.notify_all();
        let stable_ids: Vec<_> = theirs.devices.iter().map(|it| it.stable_id.clone()).collect();
        let lent = |(_, record): (_, &Record)| Some((record.shape.device, record.loan()?));
        let mut loans: Vec<_> = theirs.ledger.records().filter_map(lent).collect();
        drop(theirs);

        let ours = self.state.lock();
        let index_of = |id: &String| ours.devices.iter().position(|it| it.stable_id == *id);
        let indices: Vec<_> = stable_ids.iter().map(index_of).collect();
        loans.retain_mut(|(device, loan)| {
            let Some(index) = indices[device.0 as usize - 1] else { return false };
            *device = DeviceHandle(index as u64 + 1);
            !ours.ledger.followed.contains_key(&loan.key())
        });
        drop(ours);
        self.ask(|worker| worker.follow(&loans))?;
        self.ask(|worker| {
            let mapped = |block: &Arc<Block>| worker.blocks.lock().contains_key(&block.number);
            self.heap.blocks(None).into_iter().filter(mapped).try_for_each(|block| {
                worker.call(Request::Populate(block.number, block.pages_in_use()), worker.work)
            })
        })
    }

    /// Makes a frozen buffer over a part of a file. A worker can map no other memory of the program's.
    pub(crate) fn import(
        &self,
        device: DeviceHandle,
        memory: &ForeignMemory,
        is_existing: bool,
    ) -> Result<BufferHandle> {
        let Owner::File(mapping) = &memory.owner else {
            let message = "an isolated backend cannot reach the program's own memory";
            return Err(Error::new(Code::UNSUPPORTED, message, "upload the data instead"));
        };
        let block = match mapping.block.get() {
            Some(block) => block,
            None => {
                let file = mapping.file.try_clone();
                let block = file.and_then(|file| Block::of_file(file.into(), mapping.bytes.len()));
                let block =
                    block.map_err(|error| no_memory("the file cannot be shared", &error))?;
                mapping.block.get_or_init(|| Arc::new(block))
            }
        };
        let (start, size) = (memory.address as usize - mapping.bytes.as_ptr().addr(), memory.size);
        let range = Arc::new(block.part_of_file(start..start + size));
        let loan = Loan { range, size, kind: MemoryKind::Device, is_frozen: true };
        self.ask_with_room(|worker| {
            let record = worker.record_for(device, &loan)?.ok_or_else(must_be_copied)?;
            Ok(BufferHandle(
                worker.add(vec![record], |buffers| worker.place(buffers, is_existing))?[0],
            ))
        })
    }

    pub(crate) fn lend(&self, buffer: BufferHandle) -> Result<Loan> {
        self.state.lock().ledger.get(buffer.0).loan().ok_or_else(must_be_copied)
    }

    pub(crate) fn borrow(&self, device: DeviceHandle, loan: &Loan) -> Result<BufferHandle> {
        let mut state = self.state.lock();
        let followed = state.ledger.followed.get(&loan.key()).copied();
        let is_as_lent = |number: &u64| matches!(state.ledger.get(*number).home, Home::Block { is_frozen, .. } if is_frozen == loan.is_frozen);
        let mut number = followed.filter(is_as_lent);
        if number.is_none() {
            drop(state);
            number = Some(self.ask(|worker| {
                let record = worker.record_for(device, loan)?.ok_or_else(must_be_copied)?;
                match followed {
                    Some(number) => worker.replace(number, record).map(|()| number),
                    None => Ok(worker.add(vec![record], |buffers| worker.place(buffers, true))?[0]),
                }
            })?);
            state = self.state.lock();
        }
        state.ledger.followed.remove(&loan.key());
        Ok(BufferHandle(number.expect("it was followed, or has just been placed")))
    }

    /// Whichever generation is told that it owns the memory serves. The other loses its right to
    /// write to any block.
    pub(crate) fn commit(&self, _: &[BufferHandle], owned: bool) {
        let mut state = self.state.lock();
        let was_retired = state.role == Role::Retired;
        if !owned && state.role != Role::Closed {
            state.role = Role::Retired;
            self.changed.notify_all();
        }
        let starting = state.starting.clone().filter(|_| !owned);
        let worker = if !owned || was_retired { self.present(&mut state) } else { None };
        drop(state);
        if let Some(starting) = starting {
            starting.end(Cause::Dismissed);
        }
        let how = Call { limit: Some(PROTECTING), ..Call::default() };
        if let Some(worker) = worker
            && worker.call::<()>(Request::Protect { is_writable: owned }, how).is_err()
        {
            worker.end(Cause::Dismissed);
        }
        if owned {
            self.serve();
        }
    }

    /// From now on, every worker that ends is replaced.
    pub(crate) fn serve(&self) {
        let mut state = self.state.lock();
        if state.role != Role::Closed {
            (state.role, state.failure) = (Role::Serving, None);
        }
        // The program has freed these since they were followed. The minder releases them.
        let unclaimed = std::mem::take(&mut state.ledger.followed);
        state.orphan(unclaimed.into_values());
        self.changed.notify_all();
    }

    /// Ends the worker in good order, and keeps all that the next one needs.
    pub(crate) fn pause(&self) -> Result<()> {
        let mut state = self.state.lock();
        state.role = Role::Paused;
        // Health checks and allocations pass no gate, so some may be in progress.
        let (limit, is_busy) =
            (state.limits.step, |it: &mut State| it.users > 0 || it.starting.is_some());
        let is_stuck = self.changed.wait_while_for(&mut state, is_busy, limit).timed_out();
        let life = state.living().cloned().filter(|_| !is_stuck);
        let worker = life.map(|life| self.using(&mut state, life));
        drop(state);
        if is_stuck {
            self.serve();
            let message = format!("a call into the backend did not finish within {limit:?}");
            return Err(Error::new(Code::TIMEOUT, message, "allow more time (`timeout_seconds`)"));
        }
        let Some(worker) = worker else { return Ok(()) };
        worker.unless_dead(worker.save()).inspect_err(|_| self.serve())?;
        let protected = worker.call::<()>(Request::Protect { is_writable: false }, worker.step);
        if let Err(error) =
            protected.and_then(|()| worker.call::<()>(Request::Destroy, worker.step))
        {
            tracing::warn!("a backend did not stop cleanly: {error}");
        }
        let death = worker.end(Cause::Dismissed);
        if worker.is_dead() { Ok(()) } else { Err(death).inspect_err(|_| self.serve()) }
    }
}
