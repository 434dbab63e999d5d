//! The calls through which the program touches a buffer's bytes itself: transfers, views and
//! leases. Here is where a failure reaches whoever reads its data.

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use super::Bay;
use super::cells::{BufferCell, Region};
use super::needs::Feature;
use super::queue::{Inside, Queue};
use super::submit::{OtherWork, UNBOUNDED, log};
use crate::backend::{Access, Instance, StreamHandle, Touch};
use crate::error::Result;

/// Bytes moved in one pass through a gate, so that a swap never waits long for a transfer.
pub(super) const PIECE: usize = 8 << 20;

/// Keeps a buffer's memory where the host sees it. A swap that would copy the buffer fails.
pub(crate) struct Pin<'a> {
    cell: &'a BufferCell,
    pub(crate) address: u64,
}

impl Drop for Pin<'_> {
    fn drop(&mut self) {
        self.cell.remove_pin();
    }
}

/// Leaves the backend's native interface, even if the borrower panics.
pub(super) struct Entered<'a> {
    instance: &'a Instance,
    stream: StreamHandle,
    /// The driver's stream, or 0 if the backend has none.
    pub(super) native: u64,
}

impl<'a> Entered<'a> {
    pub(super) fn new(instance: &'a Instance, stream: StreamHandle) -> Result<Self> {
        Ok(Self { native: instance.enter(stream)?, instance, stream })
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.instance.leave(self.stream) {
            tracing::warn!("a lease did not end cleanly: {error}");
        }
    }
}

impl Bay {
    /// Waits for the commands that conflict with a transfer on `queue`.
    pub(super) fn wait_to_transfer(
        &self,
        queue: &Queue,
        cell: &BufferCell,
        writes: bool,
    ) -> Result<()> {
        self.process.check()?;
        (queue.device.check_owns(&cell.device, "buffer"))
            .and_then(|()| self.wait_for_users(&cell.usage, writes))
            .map_err(|error| self.refuse(&queue.device, error))
    }

    pub(crate) fn upload(
        self: &Arc<Self>,
        queue: &Arc<Queue>,
        from: &[u8],
        to: Region<'_>,
    ) -> Result<()> {
        self.wait_to_transfer(queue, to.cell, true)?;
        for (index, piece) in from.chunks(PIECE).enumerate() {
            let (to, mut inside) = (to.skip(index * PIECE), self.enter_idle(queue)?);
            // The backend is done with the caller's memory on return, but maybe not with the
            // device's. So an upload is a command like any other.
            let number = inside.submitted + 1;
            to.cell.usage.claim(queue, &mut inside, true, number);
            inside.count_command();
            // A checkpoint follows, so that the data does not share the next command's fate.
            inside.take_room(UNBOUNDED);
            let upload = || inside.instance.upload(inside.handle, piece, to.into());
            queue.device.counted(queue.tally.count(upload))?;
            let touches = &[Touch::dense(to, Access::Write, piece.len())];
            log(&mut inside.open.log, &OtherWork { touches, weight: 0 });
        }
        self.empty_bin();
        Ok(())
    }

    pub(crate) fn download(
        self: &Arc<Self>,
        queue: &Queue,
        from: Region<'_>,
        to: &mut [u8],
    ) -> Result<()> {
        self.wait_to_transfer(queue, from.cell, false)?;
        if to.is_empty() {
            return self.synchronize(queue, Duration::MAX);
        }
        let bytes = from.offset..from.offset + to.len();
        for (index, piece) in to.chunks_mut(PIECE).enumerate() {
            let (from, inside) = (from.skip(index * PIECE), self.enter_idle(queue)?);
            self.marks.check(from.cell.index, bytes.clone())?;
            let download = || inside.instance.download(inside.handle, from.into(), piece);
            queue.device.counted(queue.tally.count(download))?;
        }
        self.empty_bin();
        Ok(())
    }

    pub(crate) fn check_marks(&self, Region { cell, offset }: Region, len: usize) -> Result<()> {
        self.marks.check(cell.index, offset..offset + len)
    }

    /// Waits for the commands that conflict with a view, and finds the buffer in the host's memory.
    /// A view that `writes` takes the buffer's marks off.
    pub(crate) fn pin<'a>(&self, cell: &'a BufferCell, writes: bool) -> Result<Pin<'a>> {
        self.process.check()?;
        self.wait_for_users(&cell.usage, writes)?;
        if !writes {
            self.marks.check(cell.index, 0..cell.size)?;
        }
        let (_inside, serving) = (self.queries.enter()?, self.serving()?);
        let address = match &cell.foreign {
            Some(memory) => memory.address,
            None => cell.device.counted(serving.host_address(cell.handle()))?,
        };
        cell.add_pin();
        if writes {
            self.marks.clear(cell.index);
        }
        Ok(Pin { cell, address })
    }

    /// Waits for the commands that use a buffer, and then keeps an isolated backend from writing to it.
    /// Its first `len` bytes must not come from work that failed.
    pub(crate) fn freeze(&self, cell: &BufferCell, len: usize) -> Result<()> {
        self.process.check()?;
        self.wait_for_users(&cell.usage, true)?;
        self.marks.check(cell.index, 0..len)?;
        let (_inside, serving) = (self.queries.enter()?, self.serving()?);
        cell.is_frozen.store(true, Release);
        // A worker's small buffer moves to pages of its own.
        cell.address.forget();
        cell.device.counted_call(serving.freeze(cell.handle()))
    }

    /// Calls `borrower`, inside the gate, with the driver's stream and with the driver's handle for
    /// each of the touched buffers. What it queues on that stream counts as one command.
    pub(crate) fn lease<R>(
        &self,
        queue: &Arc<Queue>,
        touches: &[Touch<Region<'_>>],
        borrower: impl FnOnce(u64, Vec<u64>) -> R,
    ) -> Result<R> {
        self.process.check()?;
        // A borrower on the CPU reads at once, so it must first be known how its data came about.
        // On a GPU, its work is queued, and a failure that is not yet known marks what it writes.
        let is_immediate = queue.device.facts().kind != hotbay_plugin_api::DeviceKind::Gpu;
        for Touch { start: Region { cell, offset }, bytes, .. } in touches {
            if is_immediate {
                self.wait_to_transfer(queue, cell, false)?;
            }
            if std::ptr::eq(&*cell.device, &*queue.device) && cell.usage.conflicts(false).is_empty()
            {
                self.marks.check(cell.index, *offset..offset + bytes)?;
            }
        }
        let work = OtherWork { touches, weight: UNBOUNDED };
        let mut inside = self.admit(queue, &work)?;
        log(&mut inside.open.log, &work);
        queue.history.note_program_code(inside.submitted);
        let Inside { instance, handle, .. } = &*inside;
        queue.device.counted(queue.tally.count(|| {
            let entered = Entered::new(instance, *handle)?;
            queue.device.needs.note(Feature::Leases);
            let buffers = touches.iter().map(|it| instance.native_address(it.start.cell.handle()));
            Ok(borrower(entered.native, buffers.collect::<Result<_>>()?))
        }))
    }
}
