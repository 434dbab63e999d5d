//! The register: every resident of a bay, and the generation that they live on.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use hotbay_plugin_api::MemoryKind;
use slab::Slab;

use super::cells::{BufferCell, BufferHandles, KernelCell};
use super::device::Device;
use super::gate::{Door, Gate, Gated, not_running};
use super::history::History;
use super::key::Key;
use super::queue::Queue;
use super::serving::{Serving, ServingGuard};
use crate::backend::{BufferHandle, EventHandle, ForeignMemory, Handle, StreamHandle};
use crate::error::{Error, Result};
use crate::sync::AtomicU64;

#[derive(Default)]
pub(super) struct Register {
    pub(super) serving: Option<Arc<Serving>>,
    pub(super) phase: Phase,
    pub(super) buffers: Slab<BufferEntry>,
    pub(super) buffer_handles: BufferHandles,
    pub(super) kernels: Slab<Arc<KernelCell>>,
    pub(super) streams: Slab<StreamEntry>,
    pub(super) events: Slab<EventEntry>,
    /// For each swap that was abandoned inside a call to the serving generation, the number of the
    /// handle that the call uses. It turns to 0 when the call returns.
    pub(super) abandoned_calls: Vec<Arc<AtomicU64>>,
    /// The host has ended. The last resident unloads the backend, within this limit.
    pub(super) last_unloads: Option<Duration>,
}

/// The one source of whether a backend is running. Every door mirrors it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Phase {
    Running,
    /// A lifecycle call has the instance to itself.
    Changing,
    /// Residents can be destroyed, and nothing else can be done.
    #[default]
    Stopped,
}

/// It repeats what a handover needs of the cell, so that the pause walks one dense array.
pub(super) struct BufferEntry {
    pub(super) cell: Arc<BufferCell>,
    pub(super) size: usize,
    /// The device's index.
    pub(super) device: u32,
    pub(super) is_foreign: bool,
}

pub(super) struct StreamEntry {
    pub(super) queue: Arc<Queue>,
    pub(super) handle: StreamHandle,
}

pub(super) struct EventEntry {
    pub(super) device: Arc<Device>,
    pub(super) moment: Moment,
    pub(super) origin: Origin,
    /// A failure before the event that the backend would not report with it.
    pub(super) failure: Option<Error>,
}

/// Where an event was recorded. It tells the event's outcome while the backend cannot be asked.
pub(super) struct Origin {
    pub(super) history: Arc<History>,
    pub(super) number: u64,
    /// How many failures the stream had had by then.
    pub(super) failures: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Moment {
    Live(EventHandle),
    /// It happened in an earlier generation, at this time if the device could tell.
    Past(Option<Instant>),
}

impl Register {
    pub(super) fn running(&self) -> Result<&Arc<Serving>> {
        self.serving.as_ref().filter(|_| self.phase == Phase::Running).ok_or_else(not_running)
    }

    pub(super) fn guard(&self) -> Result<ServingGuard> {
        self.running().map(ServingGuard::new)
    }

    pub(super) fn add_buffer(
        &mut self,
        handle: BufferHandle,
        device: &Arc<Device>,
        (size, kind): (usize, MemoryKind),
        foreign: Option<Arc<ForeignMemory>>,
    ) -> Arc<BufferCell> {
        let (slot, is_foreign) = (self.buffers.vacant_entry(), foreign.is_some());
        self.buffer_handles.add(slot.key(), handle);
        let mut cell = BufferCell::new(slot.key(), &self.buffer_handles, device, size, kind);
        cell.foreign = foreign;
        device.meter.allocated(size as u64);
        slot.insert(BufferEntry {
            cell: Arc::new(cell),
            size,
            device: device.index as u32,
            is_foreign,
        })
        .cell
        .clone()
    }

    pub(super) fn residents(&self) -> usize {
        self.buffers.len() + self.kernels.len() + self.streams.len() + self.events.len()
    }

    /// Hands out the generation, with the limit for unloading it, once the host has ended and the
    /// last resident has gone.
    pub(super) fn take_ownerless(&mut self) -> Option<(Arc<Serving>, Duration)> {
        let limit = self.last_unloads.filter(|_| self.residents() == 0)?;
        Some((self.serving.take()?, limit))
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = &Arc<Queue>> {
        self.streams.iter().map(|(_, entry)| &entry.queue)
    }

    /// The resident's handle in the serving generation. An event of an earlier one has none.
    pub(super) fn handle(&self, key: Key) -> Option<Handle> {
        Some(match key {
            Key::Buffer(index) => Handle::Buffer(self.buffer_handles.get(index)),
            Key::Kernel(index) => Handle::Kernel((&*self.kernels[index]).into()),
            Key::Stream(index) => Handle::Stream(self.streams[index].handle),
            Key::Event(index) => match self.events[index].moment {
                Moment::Live(event) => Handle::Event(event),
                Moment::Past(_) => return None,
            },
        })
    }

    /// Whether a call that was abandoned may still be using the resident's handle.
    pub(super) fn is_in_abandoned_call(&self, key: Key) -> bool {
        let number = || self.handle(key).map(Handle::number);
        self.abandoned_calls.iter().any(|call| Some(call.load(SeqCst)) == number())
    }

    /// Forgets a resident. Returns its device, and its handle for the caller to destroy.
    pub(super) fn remove(&mut self, key: Key) -> (Arc<Device>, Option<Handle>) {
        let handle = self.handle(key);
        let device = match key {
            Key::Buffer(index) => {
                let cell = self.buffers.remove(index).cell;
                cell.device.meter.freed(cell.size as u64);
                cell.device.clone()
            }
            Key::Kernel(index) => self.kernels.remove(index).device.clone(),
            Key::Stream(index) => {
                let queue = self.streams.remove(index).queue;
                queue.device.meter.close_tally(&queue.tally);
                queue.device.clone()
            }
            Key::Event(index) => self.events.remove(index).device,
        };
        (device, handle)
    }
}

/// While its door is closed, no buffer, kernel or stream is added to the register or removed.
impl Gated for Gate<Register> {
    fn door(&self) -> &Door {
        &self.door
    }

    fn drain(&self, _: Duration) -> bool {
        drop(self.bypass());
        true
    }
}
