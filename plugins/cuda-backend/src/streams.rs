//! The backend's streams and events, and the native lease.

use std::sync::Arc;
use std::time::Duration;

use hotbay_plugin_api::{Native, Progress, Result, Streams};

use crate::backend::Cuda;
use crate::buffer::Buffer;
use crate::driver::Event;
use crate::stream::Stream;

impl Streams for Cuda {
    type Stream = Stream;
    type Event = Event;

    fn create_stream(&self, device: u32) -> Result<Stream> {
        Stream::new(Arc::clone(self.gpu(device)?), self.config.stream_priority)
    }

    fn wait_stream(&self, stream: &mut Stream, timeout: Duration) -> Result<Progress> {
        stream.queue.wait(timeout)
    }

    fn record(&self, Stream { gpu, queue, .. }: &mut Stream) -> Result<Event> {
        gpu.pool.with_room(|| Event::record(&gpu.context, queue, None))
    }

    fn record_fence(&self, Stream { gpu, queue, .. }: &mut Stream) -> Result<Event> {
        gpu.pool.with_room(|| Event::record(&gpu.context, queue, Some(&gpu.fences)))
    }

    fn order_after(&self, stream: &mut Stream, event: &Event) -> Result<()> {
        event.hold_back(&stream.queue)
    }

    fn wait_event(&self, event: &Event, timeout: Duration) -> Result<Progress> {
        event.wait(timeout)
    }

    fn elapsed(&self, from: &Event, to: &Event) -> Result<i64> {
        from.nanoseconds_until(to)
    }
}

impl Native for Cuda {
    fn enter(&self, stream: &mut Stream) -> Result<u64> {
        stream.gpu.context.enter()?;
        Ok(stream.queue.raw().expose_provenance() as u64)
    }

    fn address(&self, buffer: &Buffer) -> Result<u64> {
        Ok(buffer.address())
    }

    fn leave(&self, stream: &mut Stream) -> Result<()> {
        stream.gpu.context.leave()
    }
}
