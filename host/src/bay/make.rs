//! Makes buffers, kernels and streams on the running generation, and registers them.
//!
//! The plugin is called outside every gate, so a slow allocation or compilation delays no swap.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hotbay_plugin_api::{ErrorKind, Form, KernelSource, MemoryKind};

use super::Bay;
use super::cells::{BufferCell, KernelCell};
use super::device::Device;
use super::gate::Gate;
use super::history::History;
use super::needs::Feature;
use super::queue::Queue;
use super::register::{Register, StreamEntry};
use crate::backend::{DeviceHandle, ForeignMemory, Handle, Instance};
use crate::error::{Code, Error, Result};
use crate::time_limit::TimeLimit;

/// How long an allocation that failed waits for dropped buffers to make room.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(10);

impl Bay {
    pub(crate) fn make_buffer(
        self: &Arc<Self>,
        device: &Arc<Device>,
        size: usize,
        kind: MemoryKind,
        zeroed: bool,
    ) -> Result<Arc<BufferCell>> {
        self.process.check()?;
        if kind != MemoryKind::Device {
            if !device.facts().has_memory(kind) {
                let message = format!("{} has no {kind} memory", device.id());
                let error = Error::new(Code::UNSUPPORTED, message, "use device memory");
                return Err(self.refuse(device, error));
            }
            let is_pinned = kind == MemoryKind::Pinned;
            device.needs.note(if is_pinned {
                Feature::PinnedMemory
            } else {
                Feature::UnifiedMemory
            });
        }
        let attempt = || {
            let alloc = |instance: &Instance, device| instance.alloc(device, size, kind, zeroed);
            self.make(device, None, alloc, Handle::Buffer, |register, handle| {
                register.add_buffer(handle, device, (size, kind), None)
            })
        };
        device.counted_call(self.with_room(attempt))
    }

    /// Makes a buffer over the program's own memory. "Unsupported" means that the device cannot use it,
    /// and counts as no failure.
    pub(crate) fn import_buffer(
        self: &Arc<Self>,
        device: &Arc<Device>,
        memory: &Arc<ForeignMemory>,
    ) -> Result<Arc<BufferCell>> {
        self.process.check()?;
        let import = |instance: &Instance, device| instance.import(device, memory, false);
        let add = |register: &mut Register, handle| {
            register.add_buffer(
                handle,
                device,
                (memory.size, MemoryKind::Device),
                Some(memory.clone()),
            )
        };
        match self.with_room(|| self.make(device, None, import, Handle::Buffer, add)) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Err(error),
            made => device.counted_call(made),
        }
    }

    /// Makes an `attempt` that needs the device's memory, and repeats it while what the program has
    /// dropped with work queued may be all that stands in the way.
    fn with_room<T>(self: &Arc<Self>, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let is_full = |made: &Result<_>| {
            made.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
        };
        self.empty_bin();
        let mut destroyed = self.destroyed.load(SeqCst);
        let mut made = attempt();
        if is_full(&made) {
            let _ = TimeLimit::new(WAIT_FOR_ROOM).poll("", || {
                let is_last_chance = self.sweep();
                let now = self.destroyed.load(SeqCst);
                if std::mem::replace(&mut destroyed, now) != now {
                    made = attempt();
                }
                is_last_chance || !is_full(&made)
            });
        }
        made
    }

    pub(crate) fn make_kernel(
        self: &Arc<Self>,
        device: &Arc<Device>,
        source: &KernelSource,
    ) -> Result<Arc<KernelCell>> {
        self.process.check()?;
        let compile = |instance: &Instance, device| instance.compile(device, source);
        let gate = Some(&self.new_kernels);
        let add = |register: &mut Register, handle| {
            if source.form != Form::NATIVE {
                device.needs.note(Feature::PortableKernels);
            }
            let slot = register.kernels.vacant_entry();
            let cell = KernelCell::new(slot.key(), handle, device, source.clone());
            slot.insert(Arc::new(cell)).clone()
        };
        let made = self.with_room(|| self.make(device, gate, compile, Handle::Kernel, add));
        // The program's source may be what the compiler failed on.
        device.meter.count_call();
        made.inspect_err(|error| device.count_provoked_failure(error))
    }

    pub(crate) fn make_stream(self: &Arc<Self>, device: &Arc<Device>) -> Result<Arc<Queue>> {
        self.process.check()?;
        let add = |register: &mut Register, handle| {
            let instance = register.running().expect("`make` has checked").instance.clone();
            if self.is_private {
                instance.trust(handle);
            }
            let history = History::new(device.clone(), self.marks.clone(), self.bin.clone());
            let (slot, stalls) = (register.streams.vacant_entry(), self.stalls.clone());
            let queue =
                Arc::new(Queue::new(slot.key(), (instance, handle), device, history, stalls));
            slot.insert(StreamEntry { queue, handle }).queue.clone()
        };
        let attempt = || self.make(device, None, Instance::create_stream, Handle::Stream, add);
        device.counted_call(self.with_room(attempt))
    }

    /// Has the backend `create` something, and then `add`s it to the register, through `gate` if
    /// there is one. If a swap comes between the two, it is made again on the new generation.
    fn make<H: Copy, R>(
        &self,
        device: &Device,
        gate: Option<&Gate<()>>,
        create: impl Fn(&Instance, DeviceHandle) -> Result<H>,
        as_handle: fn(H) -> Handle,
        add: impl FnOnce(&mut Register, H) -> R,
    ) -> Result<R> {
        loop {
            let serving = self.register.enter()?.guard()?;
            let made = serving.handle_of(device).and_then(|device| create(&serving, device));
            if let Ok(_passed) = gate.map(Gate::enter).transpose()
                && let Ok(mut register) = self.register.enter()
                && register.running().is_ok_and(|now| Arc::ptr_eq(now, &serving.serving))
            {
                return made.map(|handle| add(&mut register, handle));
            }
            // That generation is about to stop, and destroys its leftovers first.
            serving.destroy_later(made.map(as_handle));
        }
    }
}
