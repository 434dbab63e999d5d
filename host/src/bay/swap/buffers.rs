//! Buffers in a swap. The next generation borrows each buffer's memory if it can, and else gets a
//! copy.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use hotbay_plugin_api::ErrorKind;

use super::attempt::Attempt;
use super::rebuilt::Rebuilt;
use crate::backend::{
    BufferHandle, CallGuard, Description, DeviceHandle, Handle, Instance, Place, StreamHandle,
};
use crate::bay::Bay;
use crate::bay::cells::BufferCell;
use crate::bay::direct::PIECE;
use crate::bay::queue::SLICE;
use crate::bay::register::Register;
use crate::error::{Code, Error, Result};
use crate::time_limit::{Watch, cancelled};

/// No plugin is called under the register's lock, so its buffers are read this many at a time.
const BATCH: usize = 64;

pub(super) struct MovedBuffers {
    next: CallGuard,
    /// The next generation's handle for each of the bay's devices.
    devices: Vec<Result<DeviceHandle>>,
    /// The next generation's handle for each buffer, in the register's order.
    handles: Vec<BufferHandle>,
    /// The old and the new handles of the buffers that are borrowed.
    lent: Vec<BufferHandle>,
    adopted: Vec<BufferHandle>,
    pub(super) bytes_copied: u64,
    /// Those of them that were the program's own until now.
    pub(super) bytes_detached: u64,
    /// The buffers that were made over the program's memory, and whether each has now been copied.
    foreign: Vec<(Arc<BufferCell>, bool)>,
    /// The bytes that a worker of the old generation took with it, by their buffer's place.
    lost: Vec<(u32, Range<usize>, Error)>,
}

impl Drop for MovedBuffers {
    fn drop(&mut self) {
        self.next.destroy_later(self.handles.drain(..).map(Handle::Buffer));
    }
}

impl MovedBuffers {
    /// Fills its lists once with the present handles, before the gates close. The pause then meets
    /// no fresh page, and finds the register in this processor's cache.
    pub(super) fn new(bay: &Bay, rebuilt: &Rebuilt) -> Self {
        let register = bay.register.bypass();
        let mut present = Vec::with_capacity(register.buffers.len());
        present
            .extend(register.buffers.iter().map(|(index, _)| register.buffer_handles.get(index)));
        drop(register);
        let mut lists = std::hint::black_box([present.clone(), present.clone(), present]);
        lists.iter_mut().for_each(Vec::clear);
        let [handles, lent, adopted] = lists;
        let devices = bay.all_devices();
        let on_next: Vec<_> =
            devices.iter().map(|it| rebuilt.find(it).map(|it| it.handle)).collect();
        Self {
            next: rebuilt.next.instance().guard(),
            devices: on_next,
            handles,
            lent,
            adopted,
            bytes_copied: 0,
            bytes_detached: 0,
            foreign: Vec::new(),
            lost: Vec::new(),
        }
    }

    pub(super) fn prepare(&mut self, bay: &Bay, attempt: &Attempt, watch: &Watch) -> Result<()> {
        let register = bay.register.bypass();
        let (count, places) = (register.buffers.len(), register.buffers.capacity());
        // The ABI allows no handover beside a health check's work or another handover call, and
        // either may be stuck. An isolated generation lends with no call to its backend.
        let is_quiet = register.abandoned_calls.iter().all(|call| call.load(SeqCst) == 0)
            && bay.checks.is_empty();
        let old = &attempt.old.instance;
        let can_lend = self.next.can_borrow_from(old) && (is_quiet || old.is_isolated());
        drop(register);

        let (mut batch, mut description) = (Vec::with_capacity(BATCH), Description::default());
        for first in (0..places).step_by(BATCH) {
            if self.handles.len() == count {
                break;
            }
            let register = bay.register.bypass();
            batch.extend((first..first + BATCH).filter_map(|index| {
                let entry = register.buffers.get(index)?;
                Some((
                    index,
                    register.buffer_handles.get(index),
                    entry.size,
                    entry.device as usize,
                    entry.is_foreign,
                ))
            }));
            drop(register);
            for (index, handle, size, device, is_foreign) in batch.drain(..) {
                let device = *self.devices[device].as_ref().map_err(Error::clone)?;
                let cell = || {
                    let cell = bay.register.bypass().buffers.get(index).map(|it| it.cell.clone());
                    cell.ok_or_else(|| cancelled("the swap"))
                };
                // Two workers share a mapped file as they share any block.
                if is_foreign && !(can_lend && old.is_isolated() && cell()?.is_in_place()) {
                    self.import(attempt, cell()?, device, watch)?;
                    continue;
                }
                let borrowed = can_lend.then(|| {
                    attempt.call_old(handle.0, watch, |old| {
                        old.describe(handle, size, &mut description)
                    })?;
                    watch.proceed()?;
                    self.next.adopt(device, &description)
                });
                match borrowed {
                    Some(Ok(adopted)) => {
                        self.handles.push(adopted);
                        self.lent.push(handle);
                        self.adopted.push(adopted);
                    }
                    Some(Err(error)) if error.kind() != ErrorKind::Unsupported => {
                        return Err(error.about("handing a buffer over"));
                    }
                    _ if is_foreign => self.import(attempt, cell()?, device, watch)?,
                    _ => {
                        let copied = self.copy(attempt, &*cell()?, device, watch);
                        copied.map_err(|error| error.about("copying a buffer"))?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Lends the program's own memory to the next generation. It is never handed over, since a commit
    /// would have that generation free it.
    fn import(
        &mut self,
        attempt: &Attempt,
        cell: Arc<BufferCell>,
        device: DeviceHandle,
        watch: &Watch,
    ) -> Result<()> {
        let memory = cell.foreign.as_ref().expect("the entry says so");
        watch.proceed()?;
        let is_detached = match self.next.import(device, memory, true) {
            Ok(imported) => {
                self.handles.push(imported);
                if cell.is_frozen.load(Acquire) {
                    self.next.freeze(imported)?;
                }
                false
            }
            Err(error) if error.kind() != ErrorKind::Unsupported => {
                return Err(error.about("importing a buffer"));
            }
            Err(_) if memory.is_constant => {
                self.copy(attempt, &cell, device, watch)
                    .map_err(|error| error.about("copying a buffer"))?;
                self.bytes_detached += if cell.is_in_place() { cell.size as u64 } else { 0 };
                true
            }
            Err(error) => {
                let message =
                    format!("it cannot use the memory that the program has imported ({error})");
                let help = "use a build that has `hotbay.import/1` and is not isolated, or drop those buffers";
                return Err(Error::new(Code::MISSING_CAPABILITY, message, help));
            }
        };
        self.foreign.push((cell, is_detached));
        Ok(())
    }

    /// Copies a buffer through host memory.
    fn copy(
        &mut self,
        attempt: &Attempt,
        cell: &BufferCell,
        device: DeviceHandle,
        watch: &Watch,
    ) -> Result<()> {
        // A view of the program's own memory does not move with the copy.
        if cell.pins.load(Acquire) > 0 && cell.foreign.is_none() {
            let help = "drop the view, or use builds that can hand memory over";
            return Err(Error::new(Code::UNAVAILABLE, "the program has a view of it", help));
        }
        watch.proceed()?;
        let (from, to) = (cell.handle(), self.next.alloc(device, cell.size, cell.kind, false)?);
        self.handles.push(to);
        let old_device = attempt.old.handle_of(&cell.device)?;
        let mut bytes = vec![0; PIECE.min(cell.size)];
        for offset in (0..cell.size).step_by(PIECE) {
            let bytes = &mut bytes[..PIECE.min(cell.size - offset)];
            attempt.call_old(from.0, watch, |old| {
                let from = Place { buffer: from, offset };
                old.salvage(from, bytes).unwrap_or_else(|| {
                    on_own_stream(old, old_device, |stream| old.download(stream, from, bytes))
                })
            })?;
            watch.proceed()?;
            on_own_stream(&self.next, device, |stream| {
                self.next.upload(stream, bytes, Place { buffer: to, offset })?;
                while !self.next.wait_stream(stream, SLICE)? {}
                Ok(())
            })?;
        }
        if let Some((ranges, error)) = attempt.old.instance.lost(from) {
            self.lost.extend(ranges.into_iter().map(|bytes| (cell.index, bytes, error.clone())));
        }
        if cell.is_frozen.load(Acquire) {
            self.next.freeze(to)?;
        }
        self.bytes_copied += cell.size as u64;
        Ok(())
    }

    /// Makes the next generation the owner of what it has borrowed.
    pub(super) fn commit(&mut self, bay: &Bay, attempt: &Attempt, watch: &Watch) -> Result<()> {
        // Copies in a worker's own memory are gone if that worker has died since.
        let mut copies = self.handles.iter().filter(|_| self.bytes_copied > 0);
        if let Some((_, error)) = copies.find_map(|&handle| self.next.lost(handle)) {
            return Err(error.about("copying a buffer"));
        }
        let lent = Arc::new(std::mem::take(&mut self.lent));
        attempt.commit(bay, lent, (&self.next, &self.adopted), watch)
    }

    /// Points every buffer at the next generation, and returns the old handles.
    pub(super) fn switch(&mut self, bay: &Bay, register: &Register) -> Vec<BufferHandle> {
        for (buffer, bytes, error) in self.lost.drain(..) {
            bay.marks.add(buffer, bytes, error);
        }
        for (cell, is_detached) in &self.foreign {
            cell.is_detached.store(*is_detached, Relaxed);
        }
        let mut handles = std::mem::take(&mut self.handles);
        for ((index, _), handle) in register.buffers.iter().zip(&mut handles) {
            *handle = register.buffer_handles.replace(index, *handle);
        }
        handles
    }
}

/// Makes a stream for `work`, which leaves it idle, and destroys it afterwards.
fn on_own_stream(
    instance: &Instance,
    device: DeviceHandle,
    work: impl FnOnce(StreamHandle) -> Result<()>,
) -> Result<()> {
    let stream = instance.create_stream(device)?;
    work(stream).and(instance.destroy(Handle::Stream(stream)))
}
