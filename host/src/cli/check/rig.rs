//! A stream on a device, and arrays on it with guard bytes round them.

use hotbay::Capabilities;
use hotbay::plugin_api::abi;
use hotbay_cases::{FENCE, POISON, noise};

use super::report::{Checked, Reporter, ensure, skip};
use super::session::{Device, Plugin, Session, call, fetch};

/// Guard bytes on each side of an array, before its misalignment.
const GUARD: usize = 256;
/// An alignment that any fast path is content with.
pub const ALIGNED: usize = 256;
/// The parent ends a wait that lasts too long.
const WAIT_NS: u64 = 100_000_000;

/// Runs `checks` for each device of one running instance.
pub fn each_device(plugin: &Plugin, report: &Reporter, checks: impl Fn(&Bench)) -> Checked {
    let run = || {
        let session = Session::running(plugin)?;
        for device in session.devices()? {
            let id = format!("{}:{}", plugin.subject.manifest.id, device.facts.ordinal);
            checks(&Bench { session: &session, device, id, report });
        }
        Ok(())
    };
    plugin.settle(run())
}

pub struct Bench<'a> {
    session: &'a Session<'a>,
    device: Device,
    id: String,
    report: &'a Reporter,
}

impl Bench<'_> {
    /// Runs one check on a new stream.
    pub fn check(&self, name: &str, check: impl FnOnce(&Rig) -> Checked) {
        self.report.check(name, Some(&self.id), || {
            let found = Rig::new(self.session, self.device.clone()).and_then(|rig| check(&rig));
            self.session.plugin.settle(found)
        });
    }
}

/// One thread at a time may use it.
pub struct Rig<'a> {
    pub session: &'a Session<'a>,
    pub device: Device,
    pub stream: abi::Stream,
}

impl<'a> Rig<'a> {
    pub fn new(session: &'a Session<'a>, device: Device) -> Checked<Self> {
        let stream = fetch!(session, session.tables().device, stream_create, device.handle)?;
        Ok(Self { session, device, stream })
    }

    /// Another stream on the same device.
    pub fn beside(&self) -> Checked<Self> {
        Self::new(self.session, self.device.clone())
    }

    pub fn table(&self) -> &'a abi::DeviceTable {
        &self.session.tables().device
    }

    pub fn can(&self) -> &Capabilities {
        &self.device.facts.capabilities
    }

    /// Waits until the stream is idle, as it always is while the instance is stopped.
    pub fn sync(&self) -> Checked {
        while self.session.is_running()
            && !call!(self.session, self.table(), stream_wait, self.stream, WAIT_NS)
                .ok_or(abi::STATUS_PENDING)?
        {}
        Ok(())
    }

    pub fn alloc(&self, size: usize, kind: abi::MemoryKind, flags: u64) -> Checked<Buffer<'_>> {
        let handle = fetch!(
            self.session,
            self.table(),
            alloc,
            self.device.handle,
            size as u64,
            kind,
            flags
        )?;
        Ok(Buffer { rig: self, handle })
    }

    /// A buffer of just these bytes.
    pub fn holding(&self, bytes: &[u8]) -> Checked<Buffer<'_>> {
        let buffer = self.alloc(bytes.len(), abi::MEMORY_DEVICE, 0)?;
        self.upload(bytes, buffer.at(0)).map(|()| buffer)
    }

    pub fn upload(&self, bytes: &[u8], to: abi::BufferRef) -> Checked {
        self.sync()?;
        call!(self.session, self.table(), upload, self.stream, abi::Bytes::new(bytes), to).ok()
    }

    pub fn download(&self, from: abi::BufferRef, size: usize) -> Checked<Vec<u8>> {
        self.sync()?;
        // Not a fence: a download that runs on would bring one along.
        const BEYOND: [u8; GUARD] = [0x3c; GUARD];
        let mut bytes = vec![BEYOND[0]; size + GUARD];
        call!(
            self.session,
            self.table(),
            download,
            self.stream,
            from,
            bytes.as_mut_ptr(),
            size as u64
        )
        .ok()?;
        ensure!(bytes.split_off(size) == BEYOND, "`download` wrote more than {size} bytes");
        Ok(bytes)
    }

    pub fn copy(&self, from: abi::BufferRef, to: abi::BufferRef, size: usize) -> Checked {
        call!(self.session, self.table(), copy, self.stream, from, to, size as u64).ok()
    }

    pub fn fill(&self, to: abi::BufferRef, pattern: &[u8], count: usize) -> Checked {
        let pattern = abi::Bytes::new(pattern);
        call!(self.session, self.table(), fill, self.stream, to, pattern, count as u64).ok()
    }

    pub fn record(&self) -> Checked<Event<'a>> {
        let handle = fetch!(self.session, self.table(), event_record, self.stream)?;
        Ok(Event { session: self.session, handle })
    }

    /// An event from `hotbay.fence/1`. The check is skipped if the plugin makes none.
    pub fn record_fence(&self) -> Checked<Event<'a>> {
        let mut handle = 0;
        if let Some(table) = self.session.tables().fence
            && call!(self.session, table, record, self.stream, &raw mut handle)
                .ok_or(abi::STATUS_UNSUPPORTED)?
        {
            ensure!(handle != 0, "`record` stored 0");
            return Ok(Event { session: self.session, handle });
        }
        skip("it makes no fences")
    }

    pub fn wait_for(&self, event: &Event) -> Checked {
        call!(self.session, self.table(), stream_wait_event, self.stream, event.handle).ok()
    }

    /// An array to be read, whose offset in its buffer is aligned to `align` bytes. Below
    /// [`ALIGNED`], it is aligned to no more than that.
    pub fn input(&self, bytes: &[u8], align: usize) -> Checked<Array<'_>> {
        self.array(bytes, align, POISON)
    }

    /// [`input`](Self::input), for an array to be written.
    pub fn output(&self, bytes: &[u8], align: usize) -> Checked<Array<'_>> {
        self.array(bytes, align, FENCE)
    }

    fn array(&self, bytes: &[u8], align: usize, guard: u8) -> Checked<Array<'_>> {
        let offset = GUARD + align;
        let whole = [&vec![guard; offset], bytes, &[guard; GUARD]].concat();
        Ok(Array { buffer: self.holding(&whole)?, offset, size: bytes.len(), guard })
    }

    /// Does a little of everything that every device can do.
    pub fn exercise(&self, seed: u64) -> Checked {
        let mut bytes = noise(1000, seed);
        let (from, to) = (self.input(&bytes, 1)?, self.output(&[0; 1000], 1)?);
        self.copy(from.at(0), to.at(0), bytes.len())?;
        self.fill(to.at(10), &[7], 20)?;
        self.record()?.wait()?;
        bytes[10..30].fill(7);
        to.expect(&bytes)
    }
}

impl Drop for Rig<'_> {
    fn drop(&mut self) {
        let destroy = || call!(self.session, self.table(), stream_destroy, self.stream).ok();
        self.session.plugin.note(self.sync().and_then(|()| destroy()));
    }
}

/// Dropping it waits for its rig's stream. Work on any other stream must have ended.
pub struct Buffer<'a> {
    pub rig: &'a Rig<'a>,
    pub handle: abi::Buffer,
}

impl Buffer<'_> {
    pub fn at(&self, offset: usize) -> abi::BufferRef {
        abi::BufferRef { buffer: self.handle, offset: offset as u64 }
    }

    /// Fails unless it starts with these bytes.
    pub fn expect(&self, bytes: &[u8]) -> Checked {
        same_bytes(&self.rig.download(self.at(0), bytes.len())?, bytes)
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        let rig = self.rig;
        let free = || call!(rig.session, rig.table(), free, self.handle).ok();
        rig.session.plugin.note(rig.sync().and_then(|()| free()));
    }
}

pub struct Array<'a> {
    buffer: Buffer<'a>,
    offset: usize,
    size: usize,
    guard: u8,
}

impl Array<'_> {
    pub fn at(&self, offset: usize) -> abi::BufferRef {
        self.buffer.at(self.offset + offset)
    }

    /// Its bytes, if the guards are intact.
    pub fn read(&self) -> Checked<Vec<u8>> {
        let whole = self.buffer.rig.download(self.buffer.at(0), self.offset + self.size + GUARD)?;
        let (before, rest) = whole.split_at(self.offset);
        let (bytes, after) = rest.split_at(self.size);
        for (guard, side) in [(before, "before"), (after, "past the end of")] {
            let spoilt = guard.iter().filter(|&&byte| byte != self.guard).count();
            ensure!(spoilt == 0, "{spoilt} bytes were written {side} an array");
        }
        Ok(bytes.to_vec())
    }

    pub fn expect(&self, bytes: &[u8]) -> Checked {
        same_bytes(&self.read()?, bytes)
    }
}

pub fn same_bytes(got: &[u8], expected: &[u8]) -> Checked {
    let first =
        || got.iter().zip(expected).position(|(got, expected)| got != expected).unwrap_or(0);
    ensure!(
        got == expected,
        "byte {} of {} is {:#04x}, not {:#04x}",
        first(),
        got.len(),
        got[first()],
        expected[first()]
    );
    Ok(())
}

pub struct Event<'a> {
    session: &'a Session<'a>,
    pub handle: abi::Event,
}

impl Event<'_> {
    pub fn has_happened(&self, timeout_ns: u64) -> Checked<bool> {
        call!(self.session, self.session.tables().device, event_wait, self.handle, timeout_ns)
            .ok_or(abi::STATUS_PENDING)
    }

    pub fn wait(&self) -> Checked {
        while !self.has_happened(WAIT_NS)? {}
        Ok(())
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        let session = self.session;
        session
            .plugin
            .note(call!(session, session.tables().device, event_destroy, self.handle).ok());
    }
}
