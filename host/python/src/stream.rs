//! The native part of `hotbay.Stream`: memory, transfers, built-in ops and events.

use hotbay::binding::{self, BuiltIn};
use hotbay::{Matmul, Result, StreamEvent};
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::{Call, Needs, Placed};
use crate::claims::{Access, Use};
use crate::device::Device;
use crate::error::{Raise, exception, invalid, named};
use crate::release::{self, Detached};
use crate::task::Task;
use crate::view::{Layout, View};
use crate::wait::{self, SLICE};
use crate::{lend, tensor};

#[pyclass(frozen, module = "hotbay._core")]
pub struct Stream {
    inner: Detached<hotbay::Stream>,
    pub device: Device,
    /// It is one of the device's spare streams, borrowed for one call.
    is_spare: bool,
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_spare {
            self.device.return_spare(self.inner.clone());
        }
    }
}

impl Stream {
    pub fn inner(&self) -> &hotbay::Stream {
        &self.inner
    }

    pub fn with<T>(
        &self,
        work: impl FnOnce(&Device, &hotbay::Stream) -> PyResult<T>,
    ) -> PyResult<T> {
        tensor::check_outside_lease()?;
        work(&self.device, &self.inner)
    }

    fn ask<T: Send>(
        &self,
        py: Python,
        ask: impl FnOnce(&hotbay::Stream) -> Result<T> + Send,
    ) -> PyResult<T> {
        self.with(|_, stream| py.detach(|| ask(stream)).or_raise())
    }

    /// Runs a built-in op, whose last operand is written.
    fn built_in(
        &self,
        py: Python,
        (operands, access): (&[(&str, &Array)], Access),
        needs: Needs,
        op: impl Fn(&Placed) -> BuiltIn + Sync,
    ) -> PyResult<()> {
        let mut uses: Vec<_> = operands
            .iter()
            .map(|(name, it)| Use { name, view: &it.0, access: Access::Read })
            .collect();
        uses.last_mut().expect("every op has an output").access = access;
        self.with(|device, stream| {
            Call { device, stream, uses: &uses, needs }.run(py, |placed| {
                let all = (0..uses.len()).map(|index| placed.elements(index));
                binding::run(stream, op(placed), &all.collect::<Result<Vec<_>>>()?)
            })
        })
    }
}

/// How a batch of matrices lies in memory, if a product can take it so.
struct Matrices {
    is_transposed: bool,
    leading: usize,
    stride: usize,
}

fn matrices(layout: &Layout) -> Option<Matrices> {
    let (&[.., rows, cols], &[ref outer @ .., down, across]) =
        (&layout.shape[..], &layout.steps()[..])
    else {
        return None;
    };
    let stride = outer.first().copied().unwrap_or(0);
    // The step of an axis with one element means nothing.
    let lies = |(lines, step): (usize, usize), (len, along): (usize, usize)| {
        let leading = if lines > 1 { step } else { len };
        ((len <= 1 || along == 1) && leading >= len).then_some(leading)
    };
    let found = |is_transposed| move |leading| Matrices { is_transposed, leading, stride };
    (lies((rows, down), (cols, across)).map(found(false)))
        .or_else(|| lies((cols, across), (rows, down)).map(found(true)))
}

#[pymethods]
impl Stream {
    #[new]
    fn new(py: Python, device: &Device) -> PyResult<Self> {
        Ok(Self {
            inner: Detached::new(device.create_stream(py)?),
            device: device.clone(),
            is_spare: false,
        })
    }

    /// The stream for one call that names none.
    #[staticmethod]
    fn for_call(py: Python, device: &Device, only_queues: bool) -> PyResult<Self> {
        let inner = if only_queues { device.queue(py) } else { device.take_spare(py) }?;
        Ok(Self { inner: Detached::new(inner), device: device.clone(), is_spare: !only_queues })
    }

    /// Takes any library's tensor, for one call.
    fn take(&self, name: &str, object: &Bound<PyAny>, is_written: bool) -> PyResult<Array> {
        let mut tensor = tensor::Tensor::default();
        tensor.find(name, object, is_written)?;
        self.with(|device, stream| tensor.take_for(name, object, (device, stream)))?;
        Ok(Array(tensor.view.expect("both steps are done")))
    }

    fn allocate(
        &self,
        py: Python,
        dtype: &str,
        shape: Vec<usize>,
        is_zeroed: bool,
    ) -> PyResult<Array> {
        let layout = Layout::new(named("type", dtype)?, &shape, None).or_raise()?;
        self.ask(py, |stream| View::on_device((&self.device, stream), layout, is_zeroed)).map(Array)
    }

    fn download(&self, py: Python, array: &Array) -> PyResult<Array> {
        match array.0.fixed_in() {
            Some(_) => array._download(py),
            None => self.with(|_, stream| lend::download(py, &array.0, Some(stream))).map(Array),
        }
    }

    fn copy(&self, py: Python, source: &Array, out: &Array) -> PyResult<()> {
        let [from, to] = [source, out].map(|it| (it.0.layout.data_type, &it.0.layout.shape));
        if from != to {
            let message =
                format!("`source` is {}{:?}, and `out` is {}{:?}", from.0, from.1, to.0, to.1);
            return Err(exception(invalid(message, "give both one type and shape")));
        }
        let uses = &[
            Use { name: "source", view: &source.0, access: Access::Read },
            Use { name: "out", view: &out.0, access: Access::Write },
        ];
        let needs = Needs { takes_addresses: true, ..Needs::DENSE };
        self.with(|device, stream| {
            Call { device, stream, uses, needs }.run(py, |placed| {
                let (from, to) = (placed.view(0), placed.view(1));
                // SAFETY: both are valid and claimed, and `out` is writable.
                unsafe {
                    match (from.fixed_in(), to.fixed_in()) {
                        (Some(_), Some(_)) => to.copy_from(from),
                        (Some(_), None) => stream
                            .write(&*from.host_bytes(), binding::for_writing(placed.bytes(1)?))?,
                        (None, Some(_)) => stream.read(placed.bytes(0)?, &mut *to.host_bytes())?,
                        (None, None) => {
                            stream.copy(placed.bytes(0)?, binding::for_writing(placed.bytes(1)?))?
                        }
                    }
                }
                Ok(())
            })
        })
    }

    fn fill(&self, out: &Array, value: &Bound<PyAny>) -> PyResult<()> {
        let op = BuiltIn::Fill(tensor::scalar("value", value, out.0.layout.data_type)?);
        self.built_in(value.py(), (&[("out", out)], Access::Write), Needs::DENSE, |_| op)
    }

    fn axpy(&self, alpha: &Bound<PyAny>, x: &Array, y: &Array) -> PyResult<()> {
        let op = BuiltIn::Axpy(tensor::scalar("alpha", alpha, y.0.layout.data_type)?);
        self.built_in(alpha.py(), (&[("x", x), ("y", y)], Access::Update), Needs::DENSE, |_| op)
    }

    fn combine(
        &self,
        py: Python,
        is_product: bool,
        a: &Array,
        b: &Array,
        out: &Array,
    ) -> PyResult<()> {
        let op = if is_product { BuiltIn::Mul } else { BuiltIn::Add };
        self.built_in(
            py,
            (&[("a", a), ("b", b), ("out", out)], Access::Write),
            Needs::DENSE,
            |_| op,
        )
    }

    fn reduce(&self, py: Python, is_max: bool, x: &Array, out: &Array) -> PyResult<()> {
        let op = if is_max { BuiltIn::Max } else { BuiltIn::Sum };
        self.built_in(py, (&[("x", x), ("out", out)], Access::Write), Needs::DENSE, |_| op)
    }

    /// `sizes` are the batch, `m`, `k` and `n`. The host checks them against the operands' reach.
    fn matmul(
        &self,
        py: Python,
        operands: [Bound<Array>; 3],
        sizes: [usize; 4],
        scales: [f64; 2],
    ) -> PyResult<()> {
        let ([a, b, out], [batch, m, k, n], [alpha, beta]) =
            (operands.each_ref().map(Bound::get), sizes, scales);
        if [a, b, out].iter().any(|it| !matches!(it.0.layout.shape.len(), 2 | 3)) {
            return Err(exception(invalid(
                "a product takes two or three axes",
                "reshape its operands",
            )));
        }
        let fits = |index, layout: &Layout| {
            matrices(layout).is_some_and(|it| index < 2 || !it.is_transposed)
        };
        let access = if beta == 0.0 { Access::Write } else { Access::Update };
        let operands = &[("a", a), ("b", b), ("out", out)];
        self.built_in(py, (operands, access), Needs { fits, ..Needs::DENSE }, |placed| {
            let [a, b, c] = [0, 1, 2].map(|it| matrices(&placed.view(it).layout).expect("it fits"));
            let shape = Matmul::new(m, k, n).batch(batch).alpha(alpha).beta(beta);
            let shape = shape
                .leading(a.leading, b.leading, c.leading)
                .strides(a.stride, b.stride, c.stride);
            let shape = if a.is_transposed { shape.transpose_a() } else { shape };
            BuiltIn::Matmul(if b.is_transposed { shape.transpose_b() } else { shape })
        })
    }

    /// Waits briefly, which is quicker than a task for short work. Returns whether the work has ended.
    fn synchronize_briefly(&self, py: Python, timeout: Option<f64>) -> PyResult<bool> {
        let limit = wait::limit(timeout).min(SLICE);
        let has_ended = self.ask(py, |stream| {
            let is_idle = binding::is_idle_within(stream, limit);
            is_idle.then(|| stream.synchronize()).transpose().map(|_| is_idle)
        });
        release::collect(py);
        has_ended
    }

    fn synchronize(&self, py: Python) -> PyResult<Task> {
        let task = self.ask(py, |stream| Ok(stream.synchronize_async()))?;
        Ok(Task::new(task, |()| None::<u8>))
    }

    fn is_idle(&self, py: Python) -> PyResult<bool> {
        self.ask(py, hotbay::Stream::is_idle)
    }

    fn record(&self, py: Python) -> PyResult<Event> {
        Ok(Event(Detached::new(self.ask(py, hotbay::Stream::record)?)))
    }

    fn wait_for(&self, py: Python, event: &Event) -> PyResult<()> {
        self.ask(py, |stream| stream.wait_for(&event.0))
    }
}

#[pyclass(frozen, module = "hotbay._core")]
pub struct Event(Detached<StreamEvent>);

#[pymethods]
impl Event {
    fn is_done(&self, py: Python) -> PyResult<bool> {
        py.detach(|| self.0.is_done()).or_raise()
    }

    fn wait(&self, py: Python) -> Task {
        Task::new(py.detach(|| self.0.wait_async()), |()| None::<u8>)
    }

    fn seconds_since(&self, py: Python, earlier: &Self) -> PyResult<f64> {
        Ok(py.detach(|| self.0.elapsed_since(&earlier.0)).or_raise()?.as_secs_f64())
    }
}
