//! Allocation, the copies to, from and within buffers, and their handover.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use cust::sys;
use hotbay_plugin_api::{
    AllocRequest, Allocation, DataType, Error, Handover, HostAddress, Memory, MemoryKind, Offer,
    Ownership, Result, Span,
};

use crate::backend::Cuda;
use crate::buffer::{Buffer, address};
use crate::driver::{Checked, Origin, RawBlock, deallocator};
use crate::loops;
use crate::stream::Stream;

/// Copies between the caller's memory and a buffer, and waits.
///
/// # Safety
///
/// `size` bytes must be readable at `from` and writable at `to` until it returns.
unsafe fn transfer(stream: &Stream, what: &str, to: u64, from: u64, size: usize) -> Result<()> {
    stream.submit(format_args!("{what} of {size} bytes"), |raw| {
        // SAFETY: the caller's promise. The driver tells the host's addresses from the device's.
        stream.gpu.context.call(|| unsafe { sys::cuMemcpyAsync(to, from, size, raw) })
    })?;
    stream.queue.finish()
}

impl Memory for Cuda {
    type Buffer = Buffer;

    fn alloc(&self, request: AllocRequest) -> Result<Buffer> {
        let gpu = self.gpu(request.device)?;
        let buffer = Buffer::new(gpu.pool.take(request.kind, request.size)?, gpu);
        if request.zeroed {
            buffer.zero(request.size)?;
        }
        Ok(buffer)
    }

    fn trim_pool(&self, device: u32) -> Result<()> {
        if let Some(gpu) = self.device(device)?.if_used() {
            gpu.pool.release_spares();
        }
        Ok(())
    }

    fn pool_limit(&self, _: u32) -> Result<u64> {
        Ok(self.shared.pool_bytes().unwrap_or(u64::MAX))
    }

    fn host_address(&self, buffer: &Buffer) -> Result<HostAddress> {
        let start = NonNull::new(buffer.block.on_host().cast())
            .filter(|_| buffer.block.kind != MemoryKind::Device)
            .ok_or_else(|| {
                Error::unsupported("the host cannot view a GPU's own memory")
                    .with_help("download it, or allocate pinned or unified memory")
            })?;
        // SAFETY: the driver aligns both kinds for every type and maps them into the process, and
        // unified memory is claimed only where the host may touch it while kernels run.
        Ok(unsafe { HostAddress::new(start) })
    }

    fn upload(&self, stream: &mut Stream, from: &[u8], to: Span<'_, Buffer>) -> Result<()> {
        let start = from.as_ptr().expose_provenance() as u64;
        // SAFETY: `from` is borrowed for the call; see `address` for `to`.
        unsafe { transfer(stream, "upload", address(to), start, from.len()) }?;
        self.shared.uploaded.fetch_add(from.len() as u64, Relaxed);
        Ok(())
    }

    fn download(&self, stream: &mut Stream, from: Span<'_, Buffer>, to: &mut [u8]) -> Result<()> {
        let start = to.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: `to` is borrowed for the call; see `address` for `from`.
        unsafe { transfer(stream, "download", start, address(from), to.len()) }?;
        self.shared.downloaded.fetch_add(to.len() as u64, Relaxed);
        Ok(())
    }

    fn copy(
        &self,
        stream: &mut Stream,
        from: Span<'_, Buffer>,
        to: Span<'_, Buffer>,
        size: usize,
    ) -> Result<()> {
        stream.submit(format_args!("copy of {size} bytes"), |raw| {
            // SAFETY: see `address`.
            Ok(unsafe { sys::cuMemcpyAsync(address(to), address(from), size, raw) }.checked()?)
        })?;
        self.shared.copied.fetch_add(size as u64, Relaxed);
        Ok(())
    }

    fn fill(
        &self,
        stream: &mut Stream,
        to: Span<'_, Buffer>,
        pattern: &[u8],
        count: usize,
    ) -> Result<()> {
        let (to, size) = (address(to), pattern.len() * count);
        let mut unit = pattern;
        while let Some((left, right)) = unit.split_at_checked(unit.len() / 2)
            && left == right
        {
            unit = left;
        }
        if let Ok(wide) = unit.try_into() {
            // The driver has no fill of eight bytes.
            let kernel = &stream.gpu.built_ins(DataType::U64)?.fill;
            let slots = [to, u64::from_ne_bytes(wide), count as u64];
            // SAFETY: these are the parameters in `ops.cu`; see `address`.
            return unsafe { stream.launch(kernel, loops::each(count), &slots) };
        }
        stream.submit(format_args!("fill of {size} bytes"), |raw| {
            // SAFETY: see `address`. The place is aligned as the pattern's type is.
            let result = unsafe {
                match *unit {
                    [a] => sys::cuMemsetD8Async(to, a, size, raw),
                    [a, b] => sys::cuMemsetD16Async(to, u16::from_ne_bytes([a, b]), size / 2, raw),
                    [a, b, c, d] => {
                        sys::cuMemsetD32Async(to, u32::from_ne_bytes([a, b, c, d]), size / 4, raw)
                    }
                    _ => return Err(Error::invalid("a pattern has 1, 2, 4 or 8 bytes")),
                }
            };
            Ok(result.checked()?)
        })
    }
}

// SAFETY: a block describes itself, and is freed or pooled only while it is owned.
unsafe impl Handover for Cuda {
    const TRACKS_LOANS: bool = false;

    fn describe(&self, buffer: &Buffer) -> Result<Allocation> {
        let RawBlock { address, size, kind, origin: Origin::Driver, .. } = **buffer.block else {
            return Err(Error::unsupported("the memory is the host's"));
        };
        // SAFETY: a block is one whole allocation, which that function of the driver releases.
        let allocation = unsafe { Allocation::new(deallocator(kind), address, size, kind) };
        Ok(allocation.in_context(buffer.gpu.context.raw().addr() as u64))
    }

    fn adopt(&self, device: u32, offer: Offer<'_>) -> Result<Buffer> {
        let gpu = self.gpu(device)?;
        if offer.deallocator() != deallocator(offer.kind())
            || offer.context() != gpu.context.raw().addr() as u64
        {
            return Err(Error::unsupported("the memory is not from the device's primary context"));
        }
        let block = RawBlock::adopt(&gpu.context, &offer);
        gpu.pool.count(&block);
        Ok(Buffer::new(block, gpu))
    }

    fn commit(&self, buffer: &mut Buffer, ownership: Ownership) {
        buffer.block.commit(ownership);
    }
}
