//! A proxy's streams and events. Each handle is the address of a box that it owns.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::Proxy;
use crate::backend::command::Command;
use crate::backend::handles::{
    BufferHandle, DeviceHandle, EventHandle, Handle, KernelHandle, Place, StreamHandle,
};
use crate::backend::isolation::ledger::Home;
use crate::backend::isolation::run::{Event, LONGEST_ENTRY, Run};
use crate::backend::isolation::wire::entry::Encoded;
use crate::backend::isolation::wire::message::Request;
use crate::error::{Code, Error, Result};

struct Stream {
    device: DeviceHandle,
    /// Its kernels are the host's own.
    is_trusted: bool,
    run: Run,
}

fn handle_of<T>(value: T) -> u64 {
    Box::into_raw(Box::new(value)).expose_provenance() as u64
}

fn pointer<T>(handle: u64) -> *mut T {
    std::ptr::with_exposed_provenance_mut(handle as usize)
}

fn no_lease() -> Error {
    let message =
        "an isolated backend lends only memory that is the host's, and no driver's handles";
    Error::new(Code::UNSUPPORTED, message, "use a kernel, or set `isolation` to \"none\"")
}

impl Proxy {
    #[inline(always)]
    fn stream(&self, stream: StreamHandle) -> MutexGuard<'_, Stream> {
        // SAFETY: an instance's callers pass only its live handles.
        unsafe { &*pointer::<Mutex<Stream>>(stream.0) }.lock()
    }

    fn event(&self, event: EventHandle) -> &Event {
        // SAFETY: as above.
        unsafe { &*pointer(event.0) }
    }

    fn begin_run(&self, device: DeviceHandle) -> Result<Run> {
        self.ask_with_room(|worker| Run::begin(worker, worker.device(device)?, worker.work))
    }

    /// The stream, ready for more entries. After a death, that may mean waiting for the next worker.
    #[inline(always)]
    fn ready(&self, stream: StreamHandle) -> Result<MutexGuard<'_, Stream>> {
        let mut stream = self.stream(stream);
        if stream.run.is_spent() {
            stream.run = self.begin_run(stream.device)?;
        }
        Ok(stream)
    }

    pub(crate) fn create_stream(&self, device: DeviceHandle) -> Result<StreamHandle> {
        let stream = Stream { device, is_trusted: false, run: self.begin_run(device)? };
        Ok(StreamHandle(handle_of(Mutex::new(stream))))
    }

    pub(crate) fn trust(&self, stream: StreamHandle) {
        self.stream(stream).is_trusted = true;
    }

    #[inline(never)]
    pub(crate) fn submit<B, K>(
        &self,
        stream: StreamHandle,
        command: Command<'_, B, K>,
    ) -> Result<()>
    where
        B: Copy + Into<Place>,
        K: Copy + Into<KernelHandle>,
    {
        let mut stream = self.ready(stream)?;
        let has_lost = self.has_lost();
        if has_lost {
            self.check_reads(&command)?;
        }
        let mut encoded = Encoded::of(&command);
        let is_launch = matches!(command, Command::Launch { .. }) && !stream.is_trusted;
        // An empty place in the table holds 0, which no shape is.
        let shape = encoded.shape().wrapping_add(stream.device.0 << 1) | 1;
        let known = &self.known_shapes[(shape >> 1) as usize & (self.known_shapes.len() - 1)];
        if known.load(Relaxed) == shape {
            stream.run.submit(&encoded.words, is_launch);
        } else {
            if encoded.words.len() > LONGEST_ENTRY {
                let message = "the launch has too many arguments for an isolated backend";
                return Err(Error::invalid(message, "pass some of them in a buffer"));
            }
            encoded.set_awaited();
            stream.run.submit(&encoded.words, is_launch);
            if stream.run.answer().transpose()?.is_some() {
                known.store(shape, Relaxed);
            }
        }
        if has_lost {
            self.note_writes(&command, stream.run.life());
        }
        Ok(())
    }

    #[inline(never)]
    pub(crate) fn wait_stream(&self, stream: StreamHandle, timeout: Duration) -> Result<bool> {
        self.stream(stream).run.wait(timeout)
    }

    pub(crate) fn order_after(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        self.ready(stream)?.run.order_after(self.event(event));
        Ok(())
    }

    pub(crate) fn record(&self, stream: StreamHandle) -> Result<EventHandle> {
        Ok(EventHandle(handle_of(self.ready(stream)?.run.record(true))))
    }

    /// A fence needs no worker, so it never waits for one.
    pub(crate) fn record_fence(&self, stream: StreamHandle) -> Result<EventHandle> {
        Ok(EventHandle(handle_of(self.stream(stream).run.record(false))))
    }

    pub(crate) fn wait_event(&self, event: EventHandle, timeout: Duration) -> Result<bool> {
        self.event(event).wait(timeout).transpose().map(|outcome| outcome.is_some())
    }

    pub(crate) fn elapsed(&self, from: EventHandle, to: EventHandle) -> Result<Duration> {
        let (from, to) = (self.event(from), self.event(to));
        let worker = self.present(&mut self.state.lock());
        let worker =
            worker.filter(|it| [from, to].iter().all(|event| Arc::ptr_eq(event.life(), it)));
        let (Some(worker), Some(from), Some(to)) = (worker, from.point(), to.point()) else {
            let message = "the time of an event ended with the worker that recorded it";
            return Err(Error::new(Code::BACKEND_CRASHED, message, "time the work again"));
        };
        worker.call(Request::Elapsed(from, to), worker.work).map(Duration::from_nanos)
    }

    /// The borrower works at once, so the stream's work must have ended. There is no driver's stream.
    pub(crate) fn enter(&self, stream: StreamHandle) -> Result<u64> {
        let stream = self.stream(stream);
        if !self.state.lock().device(stream.device).is_leasable() {
            return Err(no_lease());
        }
        stream.run.drain();
        Ok(0)
    }

    pub(crate) fn native_address(&self, buffer: BufferHandle) -> Result<u64> {
        let state = self.state.lock();
        let is_native =
            matches!(state.ledger.get(buffer.0).home, Home::Block { way, .. } if way.is_native());
        drop(state);
        if is_native { self.host_address(buffer) } else { Err(no_lease()) }
    }

    pub(crate) fn leave(&self, _: StreamHandle) -> Result<()> {
        Ok(())
    }

    pub(crate) fn destroy(&self, handle: Handle) -> Result<()> {
        match handle {
            Handle::Buffer(buffer) => self.free(buffer),
            Handle::Kernel(kernel) => self.destroy_kernel(kernel),
            Handle::Plan(plan) => self.release_plan(plan),
            Handle::Event(event) => {
                // SAFETY: the handle is live, and this is its last use.
                let event = unsafe { Box::from_raw(pointer::<Event>(event.0)) };
                if let Some(point) = event.point() {
                    event.life().forget_event(point);
                }
                Ok(())
            }
            Handle::Stream(stream) => {
                // SAFETY: as above.
                let run =
                    unsafe { Box::from_raw(pointer::<Mutex<Stream>>(stream.0)) }.into_inner().run;
                let (request, worker) = (run.end(), self.present(&mut self.state.lock()));
                let worker = worker.filter(|worker| Arc::ptr_eq(worker, run.life()));
                worker
                    .map_or(Ok(()), |worker| worker.unless_dead(worker.call(request, worker.work)))
            }
        }
    }
}
