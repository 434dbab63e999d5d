//! The backend's streams and events, and the native lease.

use std::sync::Arc;
use std::time::Duration;

use hotbay_plugin_api::driver::{lock, poll};
use hotbay_plugin_api::{Error, Native, Progress, Result, Streams};
use opencl3::command_queue as cl;
use opencl3::event::{CL_PROFILING_COMMAND_END, get_event_profiling_data};

use crate::backend::OpenCl;
use crate::buffer::Buffer;
use crate::discovery;
use crate::driver::Doing;
use crate::ledger::Work;
use crate::stream::{Event, Stream};

impl Streams for OpenCl {
    type Stream = Stream;
    type Event = Event;

    fn create_stream(&self, device: u32) -> Result<Stream> {
        Stream::new(self.device(device)?)
    }

    fn wait_stream(&self, stream: &mut Stream, timeout: Duration) -> Result<Progress> {
        let progress = poll(timeout, || lock(&stream.ledger).progress(u64::MAX));
        stream.device.watch(progress).inspect_err(|_| stream.ledger = Arc::default())
    }

    fn record(&self, stream: &mut Stream) -> Result<Event> {
        stream.mark_timed()
    }

    fn record_fence(&self, stream: &mut Stream) -> Result<Event> {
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
        event.device.watch(poll(timeout, || lock(&event.ledger).progress(event.number)))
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
