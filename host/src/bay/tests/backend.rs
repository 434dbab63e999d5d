//! A backend over the simulated device. The host reaches it through the real tables of the ABI.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::time::Duration;

use hotbay_plugin_api::{
    AllocRequest, Allocation, Backend, Cancel, DeviceFacts, DeviceKind, Devices, Error, Handover,
    HostAddress, Interfaces, Memory, MemoryKind, Offer, Ownership, Progress, Result, Span, Streams,
};

use super::world::{Generation, Queue, Step, World, below, let_device_run, world};
use crate::sync::sleep;

const HANDOVER_CALLS: [&str; 3] = ["describe", "adopt", "commit"];

/// It holds the number of its generation.
pub(super) struct Simulated(usize);

/// A stream, an event or a buffer: a place in the world, which its generation counts.
pub(super) struct Handle {
    generation: usize,
    index: usize,
    /// For a buffer: dropping it frees the memory.
    owns: bool,
}

impl Drop for Handle {
    fn drop(&mut self) {
        world(|world| {
            let own = &mut world.generations[self.generation];
            own.handles -= 1;
            let is_alone = !own.is_destroyed && !own.calls.contains(&"stop");
            world.require(is_alone, "a handle was destroyed during a stop, or after the end");
            if self.owns {
                let was_live = world.memory[self.index].take().is_some();
                world.require(was_live, "memory was freed twice");
            }
        });
    }
}

impl Simulated {
    fn handle(&self, world: &mut World, index: usize, owns: bool) -> Handle {
        world.generations[self.0].handles += 1;
        Handle { generation: self.0, index, owns }
    }

    /// Checks the ABI's rules on states and threads, lets other threads and the device run in the
    /// middle of the call, and then does its `work`.
    fn call<R>(&self, name: &'static str, work: impl FnOnce(&mut World) -> R) -> R {
        let hangs = world(|world| {
            world.generations[self.0].calls.push(name);
            self.check_rules(world);
            let hangs = world.hang_at.take_if(|at| *at == name).is_some();
            world.has_hung |= hangs;
            hangs
        });
        for _ in 0..if hangs { 1 + below(60) } else { 1 } {
            sleep(if hangs { Duration::from_millis(100) } else { Duration::ZERO });
        }
        let_device_run(usize::from(below(4) == 0));
        world(|world| {
            self.check_rules(world);
            let calls = &mut world.generations[self.0].calls;
            calls.swap_remove(calls.iter().position(|call| *call == name).unwrap());
            work(world)
        })
    }

    fn check_rules(&self, world: &mut World) {
        let Generation { calls, is_running, .. } = &world.generations[self.0];
        let (calls, is_running) = (calls.clone(), *is_running);
        let is_lifecycle = calls.contains(&"start") || calls.contains(&"stop");
        world.require(
            if is_lifecycle { calls.len() == 1 } else { is_running },
            format!("{calls:?}"),
        );
        let handovers = calls.iter().filter(|call| HANDOVER_CALLS.contains(call)).count();
        // The gates reopen beside a call that has been abandoned.
        if handovers > 0 && !world.has_hung {
            let is_alone = handovers == 1 && !calls.contains(&"host_address");
            let is_at_rest = is_alone && !world.has_work(self.0);
            world.require(is_at_rest, format!("a handover overlapped other work: {calls:?}"));
        }
    }

    fn queue(&self, name: &'static str, stream: &Handle, step: Step) -> Result<()> {
        self.call(name, |world| {
            world.require(stream.generation == self.0, "a stream of another generation was used");
            world.queues[stream.index].steps.push_back(step);
        });
        Ok(())
    }

    fn range(&self, span: Span<'_, Handle>, bytes: usize) -> (usize, std::ops::Range<usize>) {
        let is_own = span.buffer.generation == self.0;
        world(|world| world.require(is_own, "a buffer of another generation was used"));
        (span.buffer.index, span.offset / 4..(span.offset + bytes) / 4)
    }
}

fn ended(has_failed: bool) -> Result<Progress> {
    if has_failed { Err(Error::fault("a fill was poisoned")) } else { Ok(Progress::Done) }
}

impl Backend for Simulated {
    const MANIFEST: &'static str = "";
    const INTERFACES: Interfaces<Self> = Interfaces::new().handover();
    type Config = bool;

    fn initialize(declines_handover: bool, _: &Cancel) -> Result<Self> {
        world(|world| {
            world.generations.push(Generation { declines_handover, ..Generation::default() });
            Ok(Self(world.generations.len() - 1))
        })
    }

    fn start(&self, _: &Cancel) -> Result<()> {
        self.call("start", |world| world.generations[self.0].is_running = true);
        Ok(())
    }

    fn stop(&self, _: &Cancel) -> Result<()> {
        self.call("stop", |world| {
            world.require(!world.has_work(self.0), "it was stopped with work queued");
            world.generations[self.0].is_running = false;
        });
        Ok(())
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        world(|world| {
            let own = &mut world.generations[self.0];
            own.is_destroyed = true;
            let is_clear = own.handles == 0 && own.calls.is_empty();
            world.require(is_clear, "it was destroyed with a handle or a call left");
        });
    }
}

impl Devices for Simulated {
    fn devices(&self) -> Result<Vec<DeviceFacts>> {
        let mut facts = DeviceFacts::new(0, "simulated", "simulated", DeviceKind::Other);
        facts.capabilities.pinned_memory = true;
        Ok(vec![facts])
    }
}

impl Streams for Simulated {
    type Stream = Handle;
    type Event = Handle;

    fn create_stream(&self, _: u32) -> Result<Handle> {
        self.call("create_stream", |world| {
            world.queues.push(Queue {
                generation: self.0,
                steps: VecDeque::new(),
                has_failed: false,
            });
            Ok(self.handle(world, world.queues.len() - 1, false))
        })
    }

    fn wait_stream(&self, stream: &mut Handle, timeout: Duration) -> Result<Progress> {
        let_device_run(if timeout.is_zero() { 0 } else { below(3) });
        self.call("wait_stream", |world| {
            let queue = &mut world.queues[stream.index];
            if !queue.steps.is_empty() {
                return Ok(Progress::Pending);
            }
            ended(std::mem::take(&mut queue.has_failed))
        })
    }

    fn record(&self, stream: &mut Handle) -> Result<Handle> {
        let event = world(|world| {
            world.events.push(None);
            self.handle(world, world.events.len() - 1, false)
        });
        self.queue("record", stream, Step::Signal(event.index)).map(|()| event)
    }

    fn order_after(&self, stream: &mut Handle, event: &Handle) -> Result<()> {
        world(|world| {
            world.cross_stream_waits += 1;
            world.require(event.generation == self.0, "an event of another generation was used");
        });
        self.queue("order_after", stream, Step::After(event.index))
    }

    fn wait_event(&self, event: &Handle, timeout: Duration) -> Result<Progress> {
        let_device_run(if timeout.is_zero() { 0 } else { below(3) });
        self.call("wait_event", |world| {
            world.events[event.index].map_or(Ok(Progress::Pending), ended)
        })
    }
}

impl Memory for Simulated {
    type Buffer = Handle;

    fn alloc(&self, request: AllocRequest) -> Result<Handle> {
        self.call("alloc", |world| {
            world.memory.push(Some(vec![0; request.size / 4]));
            Ok(self.handle(world, world.memory.len() - 1, true))
        })
    }

    fn host_address(&self, buffer: &Handle) -> Result<HostAddress> {
        self.call("host_address", |world| {
            let first = NonNull::from(world.elements((buffer.index, 0..0))).cast();
            // SAFETY: the vector never grows, and the allocator aligns it to at least 8 bytes.
            Ok(unsafe { HostAddress::new(first) })
        })
    }

    fn upload(&self, stream: &mut Handle, from: &[u8], to: Span<'_, Handle>) -> Result<()> {
        let to = self.range(to, from.len());
        self.call("upload", |world| {
            world
                .require(world.queues[stream.index].steps.is_empty(), "an upload on a busy stream");
            bytemuck::cast_slice_mut(world.elements(to)).copy_from_slice(from);
        });
        Ok(())
    }

    fn download(&self, stream: &mut Handle, from: Span<'_, Handle>, to: &mut [u8]) -> Result<()> {
        let from = self.range(from, to.len());
        self.call("download", |world| {
            world.require(
                world.queues[stream.index].steps.is_empty(),
                "a download on a busy stream",
            );
            to.copy_from_slice(bytemuck::cast_slice(world.elements(from)));
        });
        Ok(())
    }

    fn copy(
        &self,
        stream: &mut Handle,
        from: Span<'_, Handle>,
        to: Span<'_, Handle>,
        size: usize,
    ) -> Result<()> {
        self.queue(
            "copy",
            stream,
            Step::Copy { from: self.range(from, size), to: self.range(to, size) },
        )
    }

    fn fill(
        &self,
        stream: &mut Handle,
        to: Span<'_, Handle>,
        pattern: &[u8],
        count: usize,
    ) -> Result<()> {
        let value = bytemuck::pod_read_unaligned(pattern);
        self.queue("fill", stream, Step::Fill { to: self.range(to, 4 * count), value })
    }
}

// SAFETY: a description names the buffer's own place in the world, and only an owner frees it.
unsafe impl Handover for Simulated {
    fn describe(&self, buffer: &Handle) -> Result<Allocation> {
        // The host must keep the handle alive for as long as this call lasts.
        let size = self.call("describe", |world| world.memory[buffer.index].as_ref().map(Vec::len));
        world(|world| world.require(size.is_some(), "a buffer was freed while it was described"));
        let size = 4 * size.unwrap_or_default();
        // SAFETY: only this backend adopts it, and that takes the address for a place.
        Ok(unsafe { Allocation::new("simulated", buffer.index as u64, size, MemoryKind::Device) })
    }

    fn adopt(&self, _: u32, offer: Offer<'_>) -> Result<Handle> {
        self.call("adopt", |world| match world.generations[self.0].declines_handover {
            true => Err(Error::unsupported("it declines")),
            false => Ok(self.handle(world, offer.address() as usize, false)),
        })
    }

    fn commit(&self, buffer: &mut Handle, ownership: Ownership) {
        // A hang is placed by the name, so the two generations' commits have different ones.
        if ownership.is_ours() {
            self.call("claim", |_| ());
        }
        self.call("commit", |_| buffer.owns = ownership.is_ours());
    }
}
