//! A device, with the streams for calls that name none.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use hotbay::{Accelerator, Context, OpMemory, Stream, binding};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::{Raise, to_json};
use crate::release::Detached;

/// Whose addresses some memory has.
#[derive(Clone, Copy, PartialEq)]
pub enum Space {
    Host,
    /// With the device's ordinal.
    Cuda(u32),
    /// Only its backend can reach it.
    Other,
}

impl Space {
    pub fn of(accelerator: &Accelerator) -> Self {
        match binding::memory(accelerator) {
            Some(OpMemory::Host) => Self::Host,
            Some(OpMemory::Cuda) => Self::Cuda(accelerator.facts().ordinal),
            _ => Self::Other,
        }
    }
}

pub struct Shared {
    pub accelerator: Accelerator,
    pub space: Space,
    context: OnceLock<Context>,
    /// For the calls that name no stream, and only queue their work.
    queue: Mutex<Option<Stream>>,
    /// Each other such call takes one out, and leaves it idle. So it waits for no work but its operands'.
    spare_streams: Mutex<Vec<Stream>>,
    /// It comes last, so that the host ends after the handles above.
    pub host: Option<Arc<dyn Any + Send + Sync>>,
}

/// One device. It keeps its host open.
#[pyclass(frozen, module = "hotbay._core")]
#[derive(Clone)]
pub struct Device(pub Arc<Detached<Shared>>);

impl Device {
    pub fn new(accelerator: Accelerator, host: Option<Arc<dyn Any + Send + Sync>>) -> Self {
        let (space, (context, queue, spare_streams)) =
            (Space::of(&accelerator), Default::default());
        Self(Arc::new(Detached::new(Shared {
            accelerator,
            space,
            context,
            queue,
            spare_streams,
            host,
        })))
    }

    /// Until a program has one, the host does not count the device as in use.
    pub fn context(&self, py: Python) -> PyResult<&Context> {
        if let Some(context) = self.0.context.get() {
            return Ok(context);
        }
        let context = py.detach(|| self.0.accelerator.create_context()).or_raise()?;
        Ok(self.0.context.get_or_init(|| context))
    }

    pub fn create_stream(&self, py: Python) -> PyResult<Stream> {
        let context = self.context(py)?;
        py.detach(|| context.create_stream()).or_raise()
    }

    pub fn queue(&self, py: Python) -> PyResult<Stream> {
        let known = self.0.queue.lock().clone();
        let stream = known.map_or_else(|| self.create_stream(py), Ok)?;
        *self.0.queue.lock() = Some(stream.clone());
        Ok(stream)
    }

    #[inline]
    pub fn take_spare(&self, py: Python) -> PyResult<Stream> {
        let spare = self.0.spare_streams.lock().pop();
        spare.map_or_else(|| self.create_stream(py), Ok)
    }

    #[inline]
    pub fn return_spare(&self, stream: Stream) {
        self.0.spare_streams.lock().push(stream);
    }

    /// Runs `work` with the `chosen` stream, or else with a spare one.
    #[inline]
    pub fn with_stream<T>(
        &self,
        py: Python,
        chosen: Option<&Stream>,
        work: impl FnOnce(&Stream) -> PyResult<T>,
    ) -> PyResult<T> {
        let stream = match chosen {
            Some(stream) => return work(stream),
            None => self.take_spare(py)?,
        };
        let outcome = work(&stream);
        self.return_spare(stream);
        outcome
    }

    pub fn drop_streams(&self, py: Python) {
        let streams =
            (self.0.queue.lock().take(), std::mem::take(&mut *self.0.spare_streams.lock()));
        py.detach(|| drop(streams));
    }
}

#[pymethods]
impl Device {
    fn id(&self) -> String {
        self.0.accelerator.id()
    }

    fn facts(&self) -> String {
        to_json(&*self.0.accelerator.facts())
    }

    fn health(&self) -> String {
        to_json(&self.0.accelerator.health())
    }

    fn has_host_memory(&self) -> bool {
        self.0.space == Space::Host
    }

    fn free_memory(&self, py: Python) -> PyResult<u64> {
        py.detach(|| self.0.accelerator.free_memory()).or_raise()
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.0.accelerator == other.0.accelerator
    }
}
