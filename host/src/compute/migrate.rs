//! Moves everything that a program holds from one generation to the next.
//!
//! All that can fail happens before the commit, and touches only the new generation.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use hotbay_plugin_api::{ErrorKind, abi};
use parking_lot::MutexGuard;

use super::bay::{Access, Bay, Registry, Serving};
use super::buffer::BufferCell;
use super::device::Device;
use super::event::{Clock, Moment};
use super::gate::SLICE;
use super::kernel::KernelCell;
use super::ops;
use super::queue::Queue;
use super::transfer::PIECE;
use crate::backend::{Instance, ListedDevice};
use crate::budget::Budget;
use crate::error::{Code, Error, Result};
use crate::observe::Swap;

/// Compiling with the gates closed stalls the program, so a swap that finds a new kernel opens
/// them and compiles first. After this many rounds it stalls rather than starve.
const OPEN_ROUNDS: usize = 4;

/// Handles of one instance that nothing else refers to. Dropping them destroys them.
pub(crate) struct Leftovers {
    instance: Arc<Instance>,
    buffers: Vec<abi::Buffer>,
    kernels: Vec<abi::Kernel>,
    streams: Vec<abi::Stream>,
    events: Vec<abi::Event>,
}

impl Leftovers {
    fn new(instance: &Arc<Instance>) -> Self {
        Self {
            instance: instance.clone(),
            buffers: Vec::new(),
            kernels: Vec::new(),
            streams: Vec::new(),
            events: Vec::new(),
        }
    }
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        type Destroy = fn(&Instance, u64) -> Result<()>;
        let sorts: [(_, Destroy); 4] = [
            (&self.events, Instance::destroy_event),
            (&self.streams, Instance::destroy_stream),
            (&self.kernels, Instance::destroy_kernel),
            (&self.buffers, Instance::free),
        ];
        for (handles, destroy) in sorts {
            if let Some(error) = handles
                .iter()
                .fold(None, |first, &raw| first.or(destroy(&self.instance, raw).err()))
            {
                tracing::warn!("a generation did not release a handle: {error}");
            }
        }
    }
}

/// The next generation, and what has been made on it ahead of the swap.
pub(crate) struct Prepared {
    listed: Vec<ListedDevice>,
    /// By the address of the cell, which is held so that the address stays its own.
    kernels: HashMap<usize, (Arc<KernelCell>, abi::Kernel)>,
    /// Idle streams, and the devices that they are on.
    streams: Vec<(abi::Device, abi::Stream)>,
    /// Destroyed if the swap fails, or goes without them.
    unused: Leftovers,
}

impl Drop for Prepared {
    fn drop(&mut self) {
        self.unused.kernels.extend(self.kernels.values().map(|(_, raw)| raw));
        self.unused.streams.extend(self.streams.iter().map(|(_, raw)| raw));
    }
}

/// A swap that has been committed.
pub(crate) struct Moved {
    pub(crate) swap: Swap,
    pub(crate) old: Arc<Serving>,
    /// To be dropped once `old` is quiet.
    pub(crate) leftovers: Leftovers,
}

fn address(cell: &Arc<KernelCell>) -> usize {
    Arc::as_ptr(cell).addr()
}

fn lacks(what: String) -> Error {
    let help = "use a build that has it, or restart the program";
    Error::new(
        Code::MISSING_CAPABILITY,
        format!("it lacks {what}, which the program is using"),
        help,
    )
}

impl Prepared {
    pub(crate) fn new(instance: &Arc<Instance>, listed: Vec<ListedDevice>) -> Self {
        Self {
            listed,
            kernels: HashMap::new(),
            streams: Vec::new(),
            unused: Leftovers::new(instance),
        }
    }

    fn next(&self) -> &Arc<Instance> {
        &self.unused.instance
    }

    fn find(&self, device: &Device) -> Result<&ListedDevice> {
        let facts = device.facts();
        let found = self.listed.iter().find(|listed| listed.facts.stable_id == facts.stable_id);
        found.ok_or_else(|| lacks(format!("the device {}", device.id())))
    }

    fn check_fit(&self, old: &Serving, devices: &[Arc<Device>]) -> Result<()> {
        devices.iter().filter(|device| device.is_in_use()).try_for_each(|device| {
            let (next, ListedDevice { handle, facts }) = (self.next(), self.find(device)?);
            let before = old.handle_of(device)?;
            // Asked of a plain case, a backend may deny an op that it has run on other shapes.
            let loss = device.first_loss(facts, next.has_native(), |op, input, output| {
                ops::supports(next, *handle, op, input, output)
                    || !ops::supports(&old.instance, before, op, input, output)
            });
            loss.map_or(Ok(()), |what| Err(lacks(format!("{what} on {}", device.id()))))
        })
    }

    fn compile(&mut self, cell: &Arc<KernelCell>) -> Result<()> {
        if !self.kernels.contains_key(&address(cell)) {
            let compiled = self.next().compile(self.find(&cell.device)?.handle, &cell.source);
            let raw = compiled.map_err(|error| error.about("rebuilding a kernel in use"))?;
            self.kernels.insert(address(cell), (cell.clone(), raw));
        }
        Ok(())
    }

    /// Has as many streams ready on each device as `wanted` lists it.
    fn make_streams(&mut self, wanted: &[abi::Device]) -> Result<()> {
        let mut spare = HashMap::<_, usize>::new();
        self.streams.iter().for_each(|(device, _)| *spare.entry(*device).or_default() += 1);
        for &device in wanted {
            match spare.get_mut(&device).filter(|count| **count > 0) {
                Some(count) => *count -= 1,
                None => self.streams.push((device, self.unused.instance.create_stream(device)?)),
            }
        }
        Ok(())
    }

    /// Does the slow part of a swap while the old generation goes on serving.
    pub(crate) fn catch_up(&mut self, bay: &Bay) -> Result<()> {
        let devices = bay.all_devices();
        self.check_fit(&*bay.serving()?, &devices)?;
        let kernels: Vec<_> =
            bay.control.lock().kernels.iter().map(|(_, cell)| cell.clone()).collect();
        kernels.iter().try_for_each(|cell| self.compile(cell))?;
        let mut wanted = Vec::new();
        for device in devices.iter().filter(|device| device.is_in_use()) {
            wanted.extend(std::iter::repeat_n(
                self.find(device)?.handle,
                device.meter.open_tallies(),
            ));
        }
        self.make_streams(&wanted)
    }

    /// Closes the gates and moves everything over. On failure nothing has changed.
    pub(crate) fn take_over(mut self, bay: &Bay, budget: &Budget) -> Result<Moved> {
        for round in 0.. {
            let (moved, pause) = bay.closed(budget, |registry, queues| {
                let is_new = |cell| !self.kernels.contains_key(&address(cell));
                if round < OPEN_ROUNDS && registry.kernels.iter().any(|(_, cell)| is_new(cell)) {
                    return Ok(None);
                }
                self.move_all(bay, registry, queues).map(Some)
            })?;
            match moved? {
                Some(moved) => return Ok(Moved { swap: Swap { pause, ..moved.swap }, ..moved }),
                None => self.catch_up(bay)?,
            }
        }
        unreachable!("a round past the open ones always decides")
    }

    fn move_all(
        &mut self,
        bay: &Bay,
        registry: &mut Registry,
        queues: &mut [MutexGuard<'_, Queue>],
    ) -> Result<Moved> {
        let (old, next) = (registry.open()?.clone(), self.next().clone());
        self.check_fit(&old, &bay.all_devices())?;
        registry.kernels.iter().try_for_each(|(_, cell)| self.compile(cell))?;
        let wanted: Vec<_> = queues
            .iter()
            .map(|queue| Ok(self.find(&queue.device)?.handle))
            .collect::<Result<_>>()?;
        self.make_streams(&wanted)?;
        let buffers = self.move_buffers(&old, registry)?;
        let events = settle_events(&old, registry);

        // The commit. Nothing from here on can fail.
        old.instance.commit(&buffers.lent, false);
        next.commit(&buffers.adopted, true);
        let mut leftovers = Leftovers::new(&old.instance);
        leftovers.buffers = std::mem::take(&mut self.unused.buffers);
        for ((_, cell), raw) in registry.buffers.iter().zip(&mut leftovers.buffers) {
            let new = std::mem::replace(raw, cell.raw.load(Relaxed));
            cell.raw.store(new, Relaxed);
        }
        for (_, cell) in &registry.kernels {
            let (_, raw) = self.kernels.remove(&address(cell)).expect("it was compiled above");
            leftovers.kernels.push(cell.raw.swap(raw, Relaxed));
        }
        for (queue, device) in queues.iter_mut().zip(wanted) {
            let index = self
                .streams
                .iter()
                .rposition(|stream| stream.0 == device)
                .expect("it was made above");
            leftovers
                .streams
                .push(std::mem::replace(&mut queue.raw, self.streams.swap_remove(index).1));
            queue.instance = next.clone();
        }
        for Settled { key, raw, time, failure } in events {
            let entry = &mut registry.events[key];
            (entry.moment, entry.failure) = (Moment::Past(time), entry.failure.take().or(failure));
            leftovers.events.push(raw);
        }
        registry.access = Access::Open(bay.dock(next, std::mem::take(&mut self.listed)));
        let swap = Swap {
            buffers: registry.buffers.len(),
            bytes_copied: buffers.bytes_copied,
            ..Swap::default()
        };
        Ok(Moved { swap, old, leftovers })
    }

    /// Leaves each buffer's new handle in `unused.buffers`, in the register's order.
    fn move_buffers(&mut self, old: &Serving, registry: &Registry) -> Result<MovedBuffers> {
        let count = registry.buffers.len();
        let mut moved = MovedBuffers {
            lent: Vec::with_capacity(count),
            adopted: Vec::with_capacity(count),
            bytes_copied: 0,
        };
        self.unused.buffers.reserve(count);
        let mut last: Option<(&Arc<Device>, abi::Device)> = None;
        for (_, cell) in &registry.buffers {
            let device = match last {
                Some((same, handle)) if Arc::ptr_eq(same, &cell.device) => handle,
                _ => last.insert((&cell.device, self.find(&cell.device)?.handle)).1,
            };
            let raw = cell.raw.load(Relaxed);
            match old.instance.lend(raw, cell.size, self.next(), device) {
                Ok(adopted) => {
                    self.unused.buffers.push(adopted);
                    moved.lent.push(raw);
                    moved.adopted.push(adopted);
                }
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    self.copy(old, cell, device)
                        .map_err(|error| error.about("copying a buffer"))?;
                    moved.bytes_copied += cell.size;
                }
                Err(error) => return Err(error.about("handing a buffer over")),
            }
        }
        Ok(moved)
    }

    /// Copies a buffer through host memory.
    fn copy(&mut self, old: &Serving, cell: &BufferCell, device: abi::Device) -> Result<()> {
        if cell.pins.load(Acquire) > 0 {
            let help = "drop the view, or use builds that can hand memory over";
            return Err(Error::new(Code::UNAVAILABLE, "the program has a view of it", help));
        }
        let next = self.next().clone();
        let copy = next.alloc(device, cell.size, cell.kind, false)?;
        self.unused.buffers.push(copy);
        let (mut reader, mut writer) = (Leftovers::new(&old.instance), Leftovers::new(&next));
        reader.streams.push(old.instance.create_stream(old.handle_of(&cell.device)?)?);
        writer.streams.push(next.create_stream(device)?);
        let mut bytes = vec![0; PIECE.min(cell.size as usize)];
        for offset in (0..cell.size).step_by(PIECE) {
            let bytes = &mut bytes[..PIECE.min((cell.size - offset) as usize)];
            let from = abi::BufferRef { buffer: cell.raw.load(Relaxed), offset };
            old.instance.download(reader.streams[0], from, bytes)?;
            next.upload(writer.streams[0], bytes, abi::BufferRef { buffer: copy, offset })?;
            while !next.wait_stream(writer.streams[0], SLICE)? {}
        }
        Ok(())
    }
}

struct MovedBuffers {
    /// The old and the new handles of those that were handed over.
    lent: Vec<abi::Buffer>,
    adopted: Vec<abi::Buffer>,
    bytes_copied: u64,
}

/// All that a program can still ask of an event.
struct Settled {
    key: usize,
    raw: abi::Event,
    time: Option<std::time::Instant>,
    failure: Option<Error>,
}

/// Every event has happened, since every stream has drained.
fn settle_events(old: &Serving, registry: &Registry) -> Vec<Settled> {
    let mut clocks = HashMap::new();
    let live = registry.events.iter().filter_map(|(key, entry)| {
        let Moment::Live(raw) = entry.moment else { return None };
        let clock = clocks.entry(Arc::as_ptr(&entry.device)).or_insert_with(|| {
            let device = old
                .handle_of(&entry.device)
                .ok()
                .filter(|_| entry.device.facts().capabilities.profiling)?;
            Clock::read(&old.instance, device).ok()
        });
        let failure = old.instance.wait_event(raw, Duration::ZERO).err();
        Some(Settled {
            key,
            raw,
            time: clock.as_ref().and_then(|clock| clock.time_of(raw)),
            failure,
        })
    });
    live.collect()
}
