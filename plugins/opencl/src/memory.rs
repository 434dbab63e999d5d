//! Allocation, the copies to, from and within buffers, and their handover.

use std::ptr::null;
use std::sync::atomic::Ordering::Relaxed;

use hotbay_plugin_api::driver::MaybeOwned;
use hotbay_plugin_api::{
    AllocRequest, Allocation, Error, Handover, Memory, MemoryKind, Offer, Ownership, Result, Span,
};
use opencl3::command_queue as queue;
use opencl3::types::{CL_BLOCKING, cl_command_queue, cl_event};

use crate::backend::OpenCl;
use crate::buffer::{Buffer, MemoryObject};
use crate::driver::{Answer, Raw};
use crate::ledger::Command;
use crate::stream::Stream;

const DEALLOCATOR: &str = "clReleaseMemObject";

fn fill(
    on: cl_command_queue,
    to: Span<'_, Buffer>,
    pattern: &[u8],
    count: usize,
) -> Answer<cl_event> {
    let (memory, start, width) = (to.buffer.memory.raw(), pattern.as_ptr().cast(), pattern.len());
    // SAFETY: the queue and the buffer live. The driver checks the range, and copies the pattern.
    unsafe {
        queue::enqueue_fill_buffer(on, memory, start, width, to.offset, width * count, 0, null())
    }
}

impl Memory for OpenCl {
    type Buffer = Buffer;

    fn alloc(&self, request: AllocRequest) -> Result<Buffer> {
        if request.kind != MemoryKind::Device {
            return Err(Error::unsupported(format!(
                "the OpenCL backend has no {} memory",
                request.kind
            ))
            .with_help("allocate device memory, and upload and download"));
        }
        let device = self.device(request.device)?;
        let buffer = Buffer::new(device, request.size)?;
        if request.zeroed {
            // Drivers fill faster with a wide pattern.
            let width = 1 << request.size.trailing_zeros().min(4);
            let start = Span { buffer: &buffer, offset: 0 };
            let zero = |on| fill(on, start, &[0; 16][..width], request.size / width);
            let zeroing = Command::queue("zeroing a buffer", device.queue()?, zero);
            device.watch(zeroing.and_then(|command| command.finish()))?;
        }
        Ok(buffer)
    }

    fn upload(&self, stream: &mut Stream, from: &[u8], to: Span<'_, Buffer>) -> Result<()> {
        let (memory, start, size) = (to.buffer.memory.raw(), from.as_ptr().cast(), from.len());
        if size > 0 {
            // SAFETY: the buffer lives, and a blocking write is done with `from` when it returns.
            stream.run("uploading", |on| unsafe {
                queue::enqueue_write_buffer(
                    on,
                    memory,
                    CL_BLOCKING,
                    to.offset,
                    size,
                    start,
                    0,
                    null(),
                )
            })?;
        }
        self.counts.uploaded.fetch_add(size as u64, Relaxed);
        Ok(())
    }

    fn download(&self, stream: &mut Stream, from: Span<'_, Buffer>, to: &mut [u8]) -> Result<()> {
        let (memory, start, size) = (from.buffer.memory.raw(), to.as_mut_ptr().cast(), to.len());
        if size > 0 {
            // SAFETY: the buffer lives, and a blocking read is done with `to` when it returns.
            stream.run("downloading", |on| unsafe {
                queue::enqueue_read_buffer(
                    on,
                    memory,
                    CL_BLOCKING,
                    from.offset,
                    size,
                    start,
                    0,
                    null(),
                )
            })?;
        }
        self.counts.downloaded.fetch_add(size as u64, Relaxed);
        Ok(())
    }

    fn copy(
        &self,
        stream: &mut Stream,
        from: Span<'_, Buffer>,
        to: Span<'_, Buffer>,
        size: usize,
    ) -> Result<()> {
        let (source, target) = (from.buffer.memory.raw(), to.buffer.memory.raw());
        // SAFETY: both buffers live, and the driver checks the ranges.
        stream.submit("copying", |on| unsafe {
            queue::enqueue_copy_buffer(on, source, target, from.offset, to.offset, size, 0, null())
        })?;
        self.counts.copied.fetch_add(size as u64, Relaxed);
        Ok(())
    }

    fn fill(
        &self,
        stream: &mut Stream,
        to: Span<'_, Buffer>,
        pattern: &[u8],
        count: usize,
    ) -> Result<()> {
        stream.submit("filling", |on| fill(on, to, pattern, count)).map(drop)
    }
}

// SAFETY: a buffer describes its own memory object, and releases it only while it is owned.
unsafe impl Handover for OpenCl {
    const TRACKS_LOANS: bool = false;

    fn describe(&self, buffer: &Buffer) -> Result<Allocation> {
        let Buffer { memory, size, device } = buffer;
        // SAFETY: the object is a whole buffer of `size` bytes, and `DEALLOCATOR` releases our one
        // reference to it.
        let whole =
            unsafe { Allocation::new(DEALLOCATOR, memory.bits(), *size, MemoryKind::Device) };
        Ok(whole.in_context(device.context()?.bits()))
    }

    fn adopt(&self, device: u32, offer: Offer<'_>) -> Result<Buffer> {
        let device = self.device(device)?;
        if (offer.deallocator(), offer.kind(), offer.context())
            != (DEALLOCATOR, MemoryKind::Device, device.context()?.bits())
        {
            return Err(Error::unsupported("the memory is no buffer of the device's kept context"));
        }
        let memory = MemoryObject(Raw::from_bits(offer.address()));
        Ok(Buffer::counted(device, MaybeOwned::borrowed(memory, &offer), offer.size()))
    }

    fn commit(&self, buffer: &mut Buffer, ownership: Ownership) {
        buffer.memory.commit(ownership);
    }
}
