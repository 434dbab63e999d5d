//! Makes buffers, in the host's blocks where the device can use those, and freezes them.

use std::sync::Arc;

use hotbay_plugin_api::MemoryKind;

use super::{Proxy, Using};
use crate::backend::handles::{BufferHandle, DeviceHandle};
use crate::backend::isolation::death::Cause;
use crate::backend::isolation::heap::{Block, BlockRange, Need};
use crate::backend::isolation::ledger::{Home, Record};
use crate::backend::isolation::life::Call;
use crate::backend::isolation::pages::no_memory;
use crate::backend::isolation::wire::message::{BufferShape, Placement, Request, Way};
use crate::error::{Code, Error, Result};

/// A buffer of this size shares no page with another, so that freezing it moves nothing.
const OWN_PAGES_FROM: usize = 64 << 10;
/// No device has this much memory. Sizes below it cannot overflow when they are rounded up.
const ABSURD_SIZE: usize = 1 << 60;
/// The most buffers in one request.
const PLACED_AT_ONCE: usize = 1024;

/// The system lets a file in memory be of any size, and ends a process that touches too much of it.
fn check_size(size: usize, is_in_host: bool) -> Result<()> {
    let machine = rustix::system::sysinfo();
    let all = (machine.totalram + machine.totalswap) as usize * machine.mem_unit as usize;
    if size >= if is_in_host { all } else { ABSURD_SIZE } {
        let message = format!("{size} bytes are more than the machine has");
        return Err(Error::new(Code::OUT_OF_MEMORY, message, "allocate less"));
    }
    Ok(())
}

impl Using<'_> {
    /// Finds room for a buffer that the device will use in this `way`.
    fn find_room(&self, shape: BufferShape, way: Way, is_frozen: bool) -> Result<BlockRange> {
        let (heap, BufferShape { device, size, kind }) = (&self.proxy.heap, shape);
        check_size(size, way.is_in_host())?;
        if let Way::Share { granularity } = way {
            let stable_id = self.proxy.state.lock().device(device).stable_id.clone();
            let (home, need) = (Some(stable_id.as_str()), Need::of(size, false));
            let create = |size| {
                let request = Request::CreateBlock(self.device(device)?, size);
                let file = self.call_for_attachment(request, self.work)?.1.descriptor;
                let none = || no_memory("a block cannot be kept", &rustix::io::Errno::MFILE.into());
                Ok(Block::on_device(&stable_id, file.ok_or_else(none)?, size))
            };
            return heap
                .take(home, need)
                .map_or_else(|| heap.grow((home, Some(granularity)), need, create), Ok);
        }
        let need =
            Need::of(size, is_frozen || kind == MemoryKind::Pinned || size >= OWN_PAGES_FROM);
        let grow = || heap.grow((None, None), need, Block::in_host);
        (heap.take(None, need).map_or_else(grow, Ok))
            .map_err(|error| no_memory(&format!("{size} bytes cannot be allocated"), &error))
    }

    /// Placing any buffer runs the plugin's code, so every frozen one is protected before the first.
    fn protect_frozen(&self, buffers: &[(u64, Record)]) -> Result<()> {
        let mut ranges = Vec::new();
        for (_, Record { shape, home }) in buffers {
            if let Home::Block { range, way, is_frozen: true } = home
                && way.is_in_host()
            {
                self.map(&range.block, self.device(shape.device)?, self.work)?;
                ranges.push((range.block.number, range.offset()..range.offset() + shape.size));
            }
        }
        if ranges.is_empty() { Ok(()) } else { self.call(Request::Freeze(ranges), self.work) }
    }

    /// Gives the worker those of these buffers that are in blocks.
    pub(super) fn place(&self, buffers: &[(u64, Record)], is_existing: bool) -> Result<()> {
        self.protect_frozen(buffers)?;
        for some in buffers.chunks(PLACED_AT_ONCE) {
            let mut placements = Vec::new();
            for (buffer, Record { shape, home }) in some {
                let &Home::Block { ref range, way, is_frozen } = home else { continue };
                let shape = BufferShape { device: self.device(shape.device)?, ..*shape };
                self.map(&range.block, shape.device, self.work)?;
                let (buffer, block, offset) = (*buffer, range.block.number, range.offset());
                placements.push(Placement {
                    buffer,
                    shape,
                    block,
                    offset,
                    way,
                    is_existing,
                    is_frozen,
                });
            }
            let waits_for_work = placements.iter().any(|it| matches!(it.way, Way::Adopt { .. }));
            self.call::<()>(Request::Place(placements), Call { waits_for_work, ..self.work })?;
        }
        Ok(())
    }

    /// Numbers these buffers, has `give` give them to the worker, and enters them in the ledger.
    pub(super) fn add(
        &self,
        records: Vec<Record>,
        give: impl FnOnce(&[(u64, Record)]) -> Result<()>,
    ) -> Result<Vec<u64>> {
        let mut state = self.proxy.state.lock();
        let buffers: Vec<_> = records.into_iter().map(|it| (state.ledger.reserve(), it)).collect();
        drop(state);
        let numbers: Vec<_> = buffers.iter().map(|(number, _)| *number).collect();
        let (mut state, added) = match give(&buffers).and_then(|()| self.record()) {
            Ok(state) => (state, Ok(())),
            Err(error) => (self.proxy.state.lock(), Err(error)),
        };
        for (number, record) in buffers {
            state.ledger.set(number, Some(record));
        }
        if added.is_err() {
            // The worker may have taken some of them.
            state.orphan(numbers.iter().copied());
            let _ = self.proxy.release_orphans(state);
        }
        added.map(|()| numbers)
    }

    fn alloc(&self, shape: BufferShape, zeroed: bool) -> Result<u64> {
        let Some(way) = self.way(shape.device, shape.kind)? else {
            if shape.kind != MemoryKind::Device {
                let message =
                    format!("this backend has no {} memory while it is isolated", shape.kind);
                return Err(Error::new(Code::UNSUPPORTED, message, "use device memory"));
            }
            let record = Record { shape, home: Home::Worker { saved: None } };
            let shape = BufferShape { device: self.device(shape.device)?, ..shape };
            let alloc = |buffer| self.call(Request::Alloc { buffer, shape, zeroed }, self.work);
            return Ok(self.add(vec![record], |buffers| alloc(buffers[0].0))?[0]);
        };
        self.learn_pool_limit(shape.device)?;
        let range = Arc::new(self.find_room(shape, way, false)?);
        let record =
            Record { shape, home: Home::Block { range: range.clone(), way, is_frozen: false } };
        // `range` is let go inside, so that a failure leaves no block mapped for its sake.
        let numbers = self.add(vec![record], move |buffers| {
            self.place(buffers, false)?;
            // This touches memory, so the backend must first have counted it against its limit.
            self.proxy.huge_pages.want(&range, !zeroed);
            // SAFETY: nobody has the buffer yet.
            if zeroed && !unsafe { range.zero(true) } {
                self.call::<()>(Request::Zero(buffers[0].0), self.work)?;
            }
            Ok(())
        })?;
        Ok(numbers[0])
    }

    fn freeze(&self, number: u64) -> Result<()> {
        let Record { shape, home } = self.proxy.state.lock().ledger.get(number).clone();
        // A device's pages are too large to give one to each buffer.
        let Home::Block { mut range, way, is_frozen: false } = home else { return Ok(()) };
        let Some(from) = range.at(0, shape.size) else { return Ok(()) };
        if !range.has_own_pages() {
            let own = self.find_room(shape, way, true)?;
            let to = own.at(0, shape.size).expect("it is in the host's memory, as the other is");
            // SAFETY: each range is alive and has this size, and no work or view uses either.
            unsafe { to.copy_from_nonoverlapping(from, shape.size) };
            range = Arc::new(own);
        }
        self.replace(number, Record { shape, home: Home::Block { range, way, is_frozen: true } })
    }

    /// Gives a buffer that no queued work uses another record.
    pub(super) fn replace(&self, number: u64, record: Record) -> Result<()> {
        if let Some(loan) = record.loan() {
            self.map(&loan.range.block, self.device(record.shape.device)?, self.work)?;
        }
        let buffer = [(number, record)];
        // A worker that has failed half way no longer has the buffer that the ledger says it has.
        let half_way = |error| self.end(Cause::DroppedBuffer(error));
        self.place(&buffer, true).map_err(half_way)?;
        let [(_, record)] = buffer;
        let earlier = self.record()?.ledger.set(number, Some(record));
        drop(earlier);
        Ok(())
    }
}

impl Proxy {
    pub(crate) fn alloc(
        &self,
        device: DeviceHandle,
        size: usize,
        kind: MemoryKind,
        zeroed: bool,
    ) -> Result<BufferHandle> {
        let shape = BufferShape { device, size, kind };
        let spare = self.state.lock().ledger.take_spare(shape).map(BufferHandle);
        if let Some(spare) = spare {
            let zero = if zeroed { self.zero(spare) } else { Ok(()) };
            return zero.map(|()| spare).inspect_err(|_| drop(self.free(spare)));
        }
        self.ask_with_room(|worker| worker.alloc(shape, zeroed)).map(BufferHandle)
    }

    fn zero(&self, spare: BufferHandle) -> Result<()> {
        // SAFETY: nobody has the buffer yet.
        if self.range(spare).is_some_and(|range| unsafe { range.zero(false) }) {
            return Ok(());
        }
        self.ask(|worker| worker.call(Request::Zero(spare.0), worker.work))
    }

    pub(super) fn range(&self, buffer: BufferHandle) -> Option<Arc<BlockRange>> {
        self.state.lock().ledger.get(buffer.0).loan().map(|loan| loan.range)
    }

    pub(crate) fn host_address(&self, buffer: BufferHandle) -> Result<u64> {
        let address = self.range(buffer).and_then(|range| range.at(0, 0));
        address.map(|address| address.expose_provenance() as u64).ok_or_else(|| {
            let message = "this buffer is not in the host's memory";
            Error::new(Code::UNSUPPORTED, message, "download it instead")
        })
    }

    pub(crate) fn freeze(&self, buffer: BufferHandle) -> Result<()> {
        self.ask(|worker| worker.freeze(buffer.0))
    }
}
