//! The residents that are made anew on the next generation: kernels and streams.
//!
//! That can be slow, so it is done while the old generation serves.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::attempt::{Attempt, NO_HANDLE};
use crate::backend::{CallGuard, DeviceHandle, Handle, KernelHandle, ListedDevice, StreamHandle};
use crate::bay::Bay;
use crate::bay::cells::KernelCell;
use crate::bay::device::Device;
use crate::bay::register::Register;
use crate::bay::serving::Serving;
use crate::error::{Code, Error, Result};
use crate::time_limit::Watch;

/// The next generation, and what has been made on it ahead of the switch.
pub(super) struct Rebuilt {
    pub(super) next: CallGuard,
    pub(super) listing: Vec<ListedDevice>,
    /// By the address of the cell, which is held so that no other cell gets that address.
    kernels: HashMap<usize, (Arc<KernelCell>, KernelHandle)>,
    /// Idle streams, by the index of their device.
    streams: HashMap<usize, Vec<StreamHandle>>,
    /// For each device in use, its index and the number of its needs that are known to be met.
    checked_needs: Vec<(usize, u32)>,
}

impl Drop for Rebuilt {
    fn drop(&mut self) {
        let kernels = self.kernels.values().map(|(_, kernel)| Handle::Kernel(*kernel));
        let streams = self.streams.values().flatten().copied().map(Handle::Stream);
        self.next.destroy_later(kernels.chain(streams));
    }
}

fn address(cell: &Arc<KernelCell>) -> usize {
    Arc::as_ptr(cell).addr()
}

fn lacks(what: String) -> Error {
    let message = format!("it lacks {what}, which the program is using");
    Error::new(Code::MISSING_CAPABILITY, message, "use a build that has it, or restart the program")
}

impl Rebuilt {
    pub(super) fn new(next: CallGuard, listing: Vec<ListedDevice>) -> Self {
        let (kernels, streams, checked_needs) = Default::default();
        Self { next, listing, kernels, streams, checked_needs }
    }

    /// The device as the next generation lists it.
    pub(super) fn find(&self, device: &Device) -> Result<&ListedDevice> {
        let facts = device.facts();
        let found = self.listing.iter().find(|listed| listed.facts.stable_id == facts.stable_id);
        found.ok_or_else(|| lacks(format!("the device {}", device.id())))
    }

    /// Does the slow part of a swap, with every gate open.
    pub(super) fn catch_up(&mut self, bay: &Arc<Bay>, watch: &Watch) -> Result<()> {
        bay.sweep();
        let old = bay.serving()?;
        self.check_needs(bay, &old.serving)?;
        drop(old);
        // The second pass takes the kernels that were made during the first.
        for _ in 0..2 {
            let kernels: Vec<_> =
                bay.register.bypass().kernels.iter().map(|(_, cell)| cell.clone()).collect();
            for cell in kernels {
                if !self.kernels.contains_key(&address(&cell)) {
                    watch.proceed()?;
                    let compiled = self.next.compile(self.find(&cell.device)?.handle, &cell.source);
                    let kernel =
                        compiled.map_err(|error| error.about("rebuilding a kernel in use"))?;
                    self.kernels.insert(address(&cell), (cell, kernel));
                }
            }
        }
        self.make_streams(bay, watch)?;
        watch.proceed()?;
        self.next.follow(&*bay.serving()?).map_err(|error| error.about("handing a buffer over"))
    }

    pub(super) fn has_every_kernel(&self, register: &Register) -> bool {
        register.kernels.iter().all(|(_, cell)| self.kernels.contains_key(&address(cell)))
    }

    /// Covers what the program has done since [`catch_up`](Self::catch_up). The gates are closed.
    pub(super) fn complete(&mut self, bay: &Bay, attempt: &Attempt, watch: &Watch) -> Result<()> {
        attempt.call_old(NO_HANDLE, watch, |_| self.check_needs(bay, &attempt.old))?;
        self.make_streams(bay, watch)
    }

    /// Fails if the next generation lacks something that the program has used.
    fn check_needs(&mut self, bay: &Bay, old: &Serving) -> Result<()> {
        for device in bay.all_devices().iter().filter(|device| device.is_in_use()) {
            let needs = (device.index, device.needs.count());
            if self.checked_needs.contains(&needs) {
                continue;
            }
            let (ListedDevice { handle, facts }, before) =
                (self.find(device)?, old.handle_of(device)?);
            // Asked about the smallest case, a backend may deny an op that it has run on others.
            let keeps_op = |kind, types| {
                self.next.supports(*handle, kind, types)
                    || !(old.instance.is_down() || old.instance.supports(before, kind, types))
            };
            let capabilities = (&device.facts().capabilities, &facts.capabilities);
            if let Some(loss) =
                device.needs.first_loss(capabilities, self.next.has_native(), keeps_op)
            {
                return Err(lacks(format!("{loss} on {}", device.id())));
            }
            self.checked_needs.push(needs);
        }
        Ok(())
    }

    /// Has a stream ready for each that is in the register.
    fn make_streams(&mut self, bay: &Bay, watch: &Watch) -> Result<()> {
        let mut wanted = HashMap::<usize, (Arc<Device>, usize)>::new();
        for queue in bay.register.bypass().queues() {
            wanted.entry(queue.device.index).or_insert_with(|| (queue.device.clone(), 0)).1 += 1;
        }
        for (index, (device, count)) in wanted {
            let device: DeviceHandle = self.find(&device)?.handle;
            let ready = self.streams.entry(index).or_default();
            while ready.len() < count {
                watch.proceed()?;
                ready.push(self.next.create_stream(device)?);
            }
        }
        Ok(())
    }

    /// Points every kernel and stream at the next generation, and adds their old handles to `old`.
    pub(super) fn switch(&mut self, register: &mut Register, old: &mut Vec<Handle>) {
        for (_, cell) in &register.kernels {
            let (_, kernel) = self.kernels.remove(&address(cell)).expect("each was rebuilt");
            old.push(Handle::Kernel(KernelHandle(cell.handle.swap(kernel.0, Relaxed))));
        }
        for (_, entry) in &mut register.streams {
            let ready = self.streams.get_mut(&entry.queue.device.index);
            let stream = ready.and_then(Vec::pop).expect("each has a stream ready");
            old.push(Handle::Stream(std::mem::replace(&mut entry.handle, stream)));
            // This goes against the lock order, but only a call that passed the door takes the
            // register from inside a gate, and every door is closed.
            let mut inside = entry.queue.gate.bypass();
            (inside.instance, inside.handle) = (self.next.instance().clone(), stream);
        }
    }
}
