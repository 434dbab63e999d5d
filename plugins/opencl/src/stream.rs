//! Streams, which are in-order command queues, and events, which are markers in them.

mod ledger;

use std::ptr::null;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hotbay_plugin_api::driver::poll;
use hotbay_plugin_api::{Error, Native, Progress, Result, Streams};
use opencl3::command_queue as cl;
use opencl3::event::{CL_PROFILING_COMMAND_END, get_event_profiling_data};
use opencl3::types::{cl_command_queue, cl_event};

pub(crate) use ledger::Command;
use ledger::{Ledger, Work};

use crate::device::Device;
use crate::driver::{Answer, Doing, Handle};
use crate::memory::Buffer;
use crate::{OpenCl, discovery, lock};

pub(crate) struct Stream {
    queue: Handle,
    /// Events share it, until a wait reports its failure and the stream starts another.
    ledger: Arc<Mutex<Ledger>>,
    /// For the partial results of a reduction; made when first needed.
    pub(crate) partials: Option<Buffer>,
    pub(crate) device: Arc<Device>,
}

pub(crate) struct Event {
    marker: Arc<Command>,
    /// The marker's number in the ledger.
    number: u64,
    ledger: Arc<Mutex<Ledger>>,
}

pub(crate) fn create_queue(device: &Device) -> Result<Handle> {
    let (context, id) = (device.context()?, device.info.id);
    // SAFETY: the context is the device's, and the new queue is ours to release.
    unsafe {
        let queue = cl::create_command_queue(context.0, id.0, cl::CL_QUEUE_PROFILING_ENABLE);
        Ok(Handle::new(queue.doing("making a queue")?, cl::release_command_queue))
    }
}

impl Stream {
    /// Has `enqueue` queue one command and return its event, and sends the command on its way.
    pub(crate) fn submit(
        &self,
        doing: &'static str,
        enqueue: impl FnOnce(cl_command_queue) -> Answer<cl_event>,
    ) -> Result<Event> {
        let marker = Arc::new(Command::queue(doing, &self.queue, enqueue)?);
        let number = lock(&self.ledger).add(Arc::clone(&marker));
        // A driver may hold work back until a flush, and then a poll would never see it end.
        cl::flush(self.queue.raw()).doing(doing)?;
        Ok(Event { marker, number, ledger: Arc::clone(&self.ledger) })
    }

    /// Runs one command to its end. The stream is idle.
    pub(crate) fn run(
        &self,
        doing: &'static str,
        enqueue: impl FnOnce(cl_command_queue) -> Answer<cl_event>,
    ) -> Result<()> {
        Command::queue(doing, &self.queue, enqueue)?.finish()
    }

    fn mark(&self) -> Result<Event> {
        // SAFETY: the queue lives, and the list of events is empty.
        self.submit("marking a stream", |queue| unsafe {
            cl::enqueue_marker_with_wait_list(queue, 0, null())
        })
    }
}

impl Streams for OpenCl {
    type Stream = Stream;
    type Event = Event;

    fn create_stream(&self, device: u32) -> Result<Stream> {
        let device = Arc::clone(self.device(device)?);
        Ok(Stream { queue: create_queue(&device)?, ledger: Arc::default(), partials: None, device })
    }

    fn wait_stream(&self, stream: &mut Stream, timeout: Duration) -> Result<Progress> {
        poll(timeout, || lock(&stream.ledger).progress(u64::MAX))
            .inspect_err(|_| stream.ledger = Arc::default())
    }

    fn record(&self, stream: &mut Stream) -> Result<Event> {
        stream.mark()
    }

    fn order_after(&self, stream: &mut Stream, event: &Event) -> Result<()> {
        // A failed event would fail this stream's work too, and an ended one holds nothing back.
        if event.marker.outcome().is_some() {
            return Ok(());
        }
        let marker = event.marker.raw();
        // SAFETY: both live, in the device's context. The driver keeps the event while it waits.
        let barrier = |queue| unsafe { cl::enqueue_barrier_with_wait_list(queue, 1, &marker) };
        stream.submit("waiting for another stream", barrier).map(drop)
    }

    fn wait_event(&self, event: &Event, timeout: Duration) -> Result<Progress> {
        poll(timeout, || lock(&event.ledger).progress(event.number))
    }

    fn elapsed(&self, from: &Event, to: &Event) -> Result<i64> {
        let time = |event: &Event| {
            let answer = get_event_profiling_data(event.marker.raw(), CL_PROFILING_COMMAND_END);
            discovery::value::<u64>(&answer.doing("timing an event")?)
                .ok_or_else(|| Error::unsupported("the driver did not time the event"))
        };
        Ok(time(to)?.wrapping_sub(time(from)?) as i64)
    }
}

impl Native for OpenCl {
    fn enter(&self, stream: &mut Stream) -> Result<u64> {
        Ok(stream.queue.bits())
    }

    fn address(&self, buffer: &Buffer) -> Result<u64> {
        Ok(buffer.memory.bits())
    }

    /// The marker makes the stream's waits cover what the borrower queued.
    fn leave(&self, stream: &mut Stream) -> Result<()> {
        stream.mark().map(drop)
    }
}
