//! A hotbay backend with one device, which keeps its buffers in the host's memory and adds arrays
//! of f32. `cargo doc --open -p hotbay-plugin-api` has the contract of every method here.
//!
//! ```text
//! cargo build --release
//! hotbay check target/release/@LIBRARY@
//! hotbay install target/release/@LIBRARY@
//! ```

#![forbid(unsafe_code)]

use std::sync::Mutex;
use std::time::Duration;

use hotbay_plugin_api::{
    AllocRequest, Backend, BackendKind, Cancel, DataType, DeviceFacts, DeviceKind, Devices, Error,
    HostHandover, HostMemory, Interfaces, Memory, MemoryKind, Op, OpName, Ops, Progress, Result,
    Span, Streams,
};

hotbay_plugin_api::export!(Example);

/// One file may hold several instances, so all state lives here and none in statics.
struct Example {
    config: Config,
}

/// The host checks the settings against the schema in manifest.json, and fills in its defaults.
#[derive(serde::Deserialize)]
struct Config {
    max_buffer_bytes: usize,
}

impl Backend for Example {
    const MANIFEST: &'static str = include_str!("../manifest.json");
    const INTERFACES: Interfaces<Self> = Interfaces::new().ops().handover();
    type Config = Config;

    /// The place to open a driver. If the driver is absent, return `Error::unavailable`.
    fn initialize(config: Config, _: &Cancel) -> Result<Self> {
        Ok(Self { config })
    }
}

impl Devices for Example {
    fn devices(&self) -> Result<Vec<DeviceFacts>> {
        // A swap matches devices by the stable id, so keep it the same in every build.
        let stable_id = "@ID@-0";
        let mut device = DeviceFacts::new(0, stable_id, "@ID@ device", DeviceKind::Other);
        // `hotbay check` tests each claim. The manifest must make it too.
        let can = &mut device.capabilities;
        can.kinds = [BackendKind::new("@ID@")].into();
        can.data_types = [DataType::F32].into();
        can.ops = [OpName::ADD].into();
        Ok(vec![device])
    }
}

/// Every call here finishes its work before it returns. So a stream is always idle, an event has
/// always happened, and neither needs any state. A real device would queue the work instead.
impl Streams for Example {
    type Stream = ();
    type Event = ();

    fn create_stream(&self, _device: u32) -> Result<()> {
        Ok(())
    }

    fn wait_stream(&self, _: &mut (), _timeout: Duration) -> Result<Progress> {
        Ok(Progress::Done)
    }

    fn record(&self, _: &mut ()) -> Result<()> {
        Ok(())
    }

    fn order_after(&self, _: &mut (), _event: &()) -> Result<()> {
        Ok(())
    }

    fn wait_event(&self, _: &(), _timeout: Duration) -> Result<Progress> {
        Ok(Progress::Done)
    }
}

/// Calls share a buffer, so changing it takes a lock.
type Buffer = Mutex<HostMemory>;

/// Lends the `size` bytes at `place`, which the host has checked to lie inside the buffer.
fn with_bytes<R>(place: Span<'_, Buffer>, size: usize, work: impl FnOnce(&mut [u8]) -> R) -> R {
    work(&mut place.buffer.lock().unwrap().bytes_mut()[place.offset..][..size])
}

fn read_f32(from: Span<'_, Buffer>, len: usize) -> Vec<f32> {
    let decode = |bytes: &[u8]| f32::from_ne_bytes(bytes.try_into().unwrap());
    with_bytes(from, len * 4, |bytes| bytes.chunks(4).map(decode).collect())
}

fn write_f32(to: Span<'_, Buffer>, values: impl Iterator<Item = f32>) {
    let bytes: Vec<u8> = values.flat_map(f32::to_ne_bytes).collect();
    with_bytes(to, bytes.len(), |to| to.copy_from_slice(&bytes));
}

impl Memory for Example {
    type Buffer = Buffer;

    fn alloc(&self, request: AllocRequest) -> Result<Buffer> {
        if request.kind != MemoryKind::Device {
            return Err(Error::unsupported("there is only device memory"));
        }
        if request.size > self.config.max_buffer_bytes {
            return Err(Error::out_of_memory("there is too little memory")
                .with_help("allocate less, or raise max_buffer_bytes"));
        }
        HostMemory::new(&request).map(Mutex::new)
    }

    fn upload(&self, _: &mut (), from: &[u8], to: Span<'_, Buffer>) -> Result<()> {
        with_bytes(to, from.len(), |to| to.copy_from_slice(from));
        Ok(())
    }

    fn download(&self, _: &mut (), from: Span<'_, Buffer>, to: &mut [u8]) -> Result<()> {
        with_bytes(from, to.len(), |from| to.copy_from_slice(from));
        Ok(())
    }

    fn copy(
        &self,
        stream: &mut (),
        from: Span<'_, Buffer>,
        to: Span<'_, Buffer>,
        size: usize,
    ) -> Result<()> {
        // One lock at a time, so that two streams cannot deadlock.
        self.upload(stream, &with_bytes(from, size, |from| from.to_vec()), to)
    }

    fn fill(&self, _: &mut (), to: Span<'_, Buffer>, pattern: &[u8], count: usize) -> Result<()> {
        with_bytes(to, pattern.len() * count, |to| {
            for element in to.chunks_mut(pattern.len()) {
                element.copy_from_slice(pattern);
            }
        });
        Ok(())
    }
}

impl Ops for Example {
    fn supports(&self, _device: u32, op: &Op<()>) -> bool {
        matches!(op, Op::Add(_)) && op.types() == (DataType::F32, DataType::F32)
    }

    fn run(&self, _: &mut (), op: Op<Span<'_, Buffer>>) -> Result<()> {
        if !self.supports(0, &op.map(drop)) {
            return Err(op.unsupported());
        }
        match op {
            Op::Add(add) => {
                let (a, b) = (read_f32(add.a, add.len), read_f32(add.b, add.len));
                write_f32(add.out, a.iter().zip(b).map(|(a, b)| a + b));
            }
            _ => return Err(op.unsupported()),
        }
        Ok(())
    }
}

/// A swap keeps buffers where they are. Without this, the host would copy them.
impl HostHandover for Example {}
