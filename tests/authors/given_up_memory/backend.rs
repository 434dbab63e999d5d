//! A backend with no `unsafe`, which uses only the 1.0 API. It wipes each large block that it is
//! given to free, and keeps the block for a later allocation.

#![forbid(unsafe_code)]

use std::sync::Mutex;
use std::time::Duration;

use hotbay_plugin_api::driver::lock;
use hotbay_plugin_api::{
    AllocRequest, Backend, BackendKind, Cancel, DataType, DeviceFacts, DeviceKind, Devices,
    HostHandover, HostMemory, Interfaces, Memory, Progress, Result, Span, Streams,
};

/// Smaller blocks are dropped, so the host's known answers do not exercise the pool.
pub const POOLED_FROM: usize = 128 << 10;

type Buffer = Mutex<HostMemory>;

pub struct Pooling {
    config: Config,
    pool: Mutex<Vec<HostMemory>>,
    /// The bytes of the blocks that `download` took out of their buffers.
    taken: Mutex<Vec<&'static mut [u8]>>,
}

#[derive(serde::Deserialize)]
pub struct Config {
    /// A download puts a copy in the buffer, and keeps a reference to the original for good.
    #[serde(default)]
    takes_blocks: bool,
}

impl Backend for Pooling {
    const MANIFEST: &'static str = r#"{
        "abi": 1,
        "id": "acme",
        "version": "0.1.0",
        "capabilities": { "kinds": ["acme"], "data_types": ["f32", "u8"] }
    }"#;
    const INTERFACES: Interfaces<Self> = Interfaces::new().handover();
    type Config = Config;

    fn initialize(config: Config, _: &Cancel) -> Result<Self> {
        Ok(Self { config, pool: Mutex::default(), taken: Mutex::default() })
    }
}

impl Drop for Pooling {
    fn drop(&mut self) {
        for block in lock(&self.pool).iter_mut() {
            block.bytes_mut().fill(0);
        }
        for bytes in lock(&self.taken).iter_mut() {
            bytes.fill(0);
        }
    }
}

impl HostHandover for Pooling {}

impl Memory for Pooling {
    type Buffer = Buffer;

    fn alloc(&self, request: AllocRequest) -> Result<Buffer> {
        let mut pool = lock(&self.pool);
        match pool.iter().position(|block| block.size() == request.size) {
            Some(index) => Ok(Mutex::new(pool.swap_remove(index))),
            None => HostMemory::new(&request).map(Mutex::new),
        }
    }

    fn free(&self, buffer: Buffer) -> Result<()> {
        let mut block = buffer.into_inner().unwrap();
        let size = block.size();
        if size >= POOLED_FROM {
            block.bytes_mut()[..size].fill(0);
            lock(&self.pool).push(block);
        }
        Ok(())
    }

    fn upload(&self, _: &mut (), from: &[u8], to: Span<'_, Buffer>) -> Result<()> {
        lock(to.buffer).bytes_mut()[to.offset..][..from.len()].copy_from_slice(from);
        Ok(())
    }

    fn download(&self, _: &mut (), from: Span<'_, Buffer>, to: &mut [u8]) -> Result<()> {
        let mut block = lock(from.buffer);
        to.copy_from_slice(&block.bytes()[from.offset..][..to.len()]);
        if self.config.takes_blocks {
            let mut copy = HostMemory::new(&AllocRequest::new(0, block.size(), block.kind()))?;
            copy.bytes_mut().copy_from_slice(block.bytes());
            let original = Box::leak(Box::new(std::mem::replace(&mut *block, copy)));
            lock(&self.taken).push(original.bytes_mut());
        }
        Ok(())
    }

    fn copy(
        &self,
        stream: &mut (),
        from: Span<'_, Buffer>,
        to: Span<'_, Buffer>,
        size: usize,
    ) -> Result<()> {
        let mut bytes = vec![0; size];
        self.download(stream, from, &mut bytes)?;
        self.upload(stream, &bytes, to)
    }

    fn fill(&self, _: &mut (), to: Span<'_, Buffer>, pattern: &[u8], count: usize) -> Result<()> {
        self.upload(&mut (), &pattern.repeat(count), to)
    }
}

impl Devices for Pooling {
    fn devices(&self) -> Result<Vec<DeviceFacts>> {
        let mut device = DeviceFacts::new(0, "acme-0", "a pooling device", DeviceKind::Other);
        device.capabilities.kinds = [BackendKind::new("acme")].into();
        device.capabilities.data_types = [DataType::F32, DataType::U8].into();
        Ok(vec![device])
    }
}

impl Streams for Pooling {
    type Stream = ();
    type Event = ();

    fn create_stream(&self, _: u32) -> Result<()> {
        Ok(())
    }

    fn wait_stream(&self, _: &mut (), _: Duration) -> Result<Progress> {
        Ok(Progress::Done)
    }

    fn record(&self, _: &mut ()) -> Result<()> {
        Ok(())
    }

    fn order_after(&self, _: &mut (), _: &()) -> Result<()> {
        Ok(())
    }

    fn wait_event(&self, _: &(), _: Duration) -> Result<Progress> {
        Ok(Progress::Done)
    }
}
