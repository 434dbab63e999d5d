//! The native part of `hotbay.Op`. A call on NumPy's arrays runs no Python code, so that it is quick.

use std::sync::Arc;

use hotbay::plugin_api::Scalar;
use hotbay::serde_json::Value;
use hotbay::{Arg, Code, DataType, Error, NamedOp, OperandShape, binding};
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::call::{Call, Needs};
use crate::claims::{Access, Use};
use crate::device::{Device, Space};
use crate::error::{Raise, exception, from_json, invalid, to_json};
use crate::parameters::{self, Param, PerParam, RESULT, Sort};
use crate::release::Detached;
use crate::storage::Storage;
use crate::stream::Stream;
use crate::tensor::{self, Tensor};
use crate::view::{Layout, View};
use crate::{array, host};

/// For each operand, whether the call gave it, and its shape.
type Shapes = Arc<[(bool, Option<OperandShape>)]>;

/// The op on one device.
struct Target {
    op: Detached<NamedOp>,
    device: Device,
}

#[pyclass(frozen, subclass, module = "hotbay._core")]
pub struct Op {
    home: Target,
    /// If the op follows its operands, the other devices that they have led it to.
    others: Option<Mutex<Vec<Arc<Target>>>>,
    attributes: Value,
    is_unchecked: bool,
    params: Vec<Param>,
    /// A loop that has its outputs allocated mostly asks for the same shapes again.
    latest_shapes: Mutex<Option<Shapes>>,
}

fn open(
    py: Python,
    device: &Device,
    name: &str,
    attributes: &Value,
    is_unchecked: bool,
) -> PyResult<Target> {
    let context = device.context(py)?;
    let op = py.detach(|| match is_unchecked {
        // SAFETY: by asking for it so, the program has promised to keep the indices in bounds.
        true => unsafe { context.op_unchecked(name, attributes.clone()) },
        false => context.op(name, attributes.clone()),
    });
    Ok(Target { op: Detached::new(op.or_raise()?), device: device.clone() })
}

impl Op {
    /// The op on the device that `is_it`, which `find` gives the first time.
    fn elsewhere(
        &self,
        py: Python,
        is_it: impl Fn(&Device) -> bool,
        find: impl FnOnce() -> PyResult<Device>,
    ) -> PyResult<Option<Arc<Target>>> {
        let Some(others) = self.others.as_ref().filter(|_| !is_it(&self.home.device)) else {
            return Ok(None);
        };
        if let Some(known) = others.lock().iter().find(|it| is_it(&it.device)) {
            return Ok(Some(known.clone()));
        }
        let device = find()?;
        let is_same_host = |a: &Device, b: &Device| {
            a.0.host.as_ref().zip(b.0.host.as_ref()).is_some_and(|(a, b)| Arc::ptr_eq(a, b))
        };
        if !is_same_host(&device, &self.home.device) {
            return Ok(None);
        }
        let target =
            Arc::new(open(py, &device, self.home.op.name(), &self.attributes, self.is_unchecked)?);
        others.lock().push(target.clone());
        Ok(Some(target))
    }

    /// The op on the device of the stream, or else of the first operand that is on one, if that is not its home.
    #[inline]
    fn follow(
        &self,
        py: Python,
        stream: Option<&Stream>,
        tensors: &[Tensor],
    ) -> PyResult<Option<Arc<Target>>> {
        let on =
            |device: &Device| self.elsewhere(py, |it| it.is_same(device), || Ok(device.clone()));
        if let Some(stream) = stream {
            return on(&stream.device);
        }
        for Tensor { view, on_cuda } in tensors {
            if let Some(Storage::Resident(_, device)) = view.as_ref().map(|it| &*it.storage) {
                return on(device);
            }
            if let &Some(ordinal) = on_cuda {
                let (space, help) = (Space::Cuda(ordinal), "`hotbay doctor` says why");
                let message = || format!("the host has no device for CUDA's device {ordinal}");
                let find = || {
                    host::device_for(py, &self.home.device, space)?
                        .ok_or_else(|| exception(Error::new(Code::NO_DEVICE, message(), help)))
                };
                return self.elsewhere(py, |it| it.0.space == space, find);
            }
        }
        Ok(None)
    }

    fn shapes(&self, op: &NamedOp, tensors: &[Tensor]) -> PyResult<Shapes> {
        let layouts = || {
            let views = tensors.iter().map(|it| it.view.as_ref());
            views.map(|it| it.map(|it| (it.layout.data_type, &it.layout.shape[..])))
        };
        let is_alike = |known: &Shapes| {
            layouts().zip(known.iter()).all(|(layout, (is_given, shape))| {
                layout
                    == shape.as_ref().filter(|_| *is_given).map(|it| (it.data_type, &it.shape[..]))
            })
        };
        if let Some(known) = self.latest_shapes.lock().clone().filter(is_alike) {
            return Ok(known);
        }
        let shapes = op.shapes(&layouts().collect::<Vec<_>>()).or_raise()?;
        let shapes: Shapes = layouts().map(|it| it.is_some()).zip(shapes).collect();
        Ok(self.latest_shapes.lock().insert(shapes).clone())
    }

    /// Allocates each result that was not given: on the device if an operand is there, and else in the host's
    /// memory.
    #[inline(never)]
    fn allocate(
        &self,
        py: Python,
        (Target { op, device }, stream): (&Target, &hotbay::Stream),
        tensors: &mut [Tensor],
    ) -> PyResult<()> {
        let shapes = self.shapes(op, tensors)?;
        let is_in_host =
            tensors.iter().flat_map(|it| &it.view).all(|it| it.fixed_in() == Some(Space::Host));
        for ((Tensor { view, .. }, (_, shape)), param) in
            tensors.iter_mut().zip(shapes.iter()).zip(&self.params)
        {
            if let (None, Some(shape), RESULT) = (&view, shape, param.sort) {
                let layout = Layout::new(shape.data_type, &shape.shape, None).or_raise()?;
                let made = match is_in_host {
                    true => View::in_host(layout),
                    false => py.detach(|| View::on_device((device, stream), layout, false)),
                };
                *view = Some(made.or_raise()?);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn run(
        &self,
        py: Python,
        (Target { op, device }, stream): (&Target, &hotbay::Stream),
        tensors: &[Tensor],
        numbers: &[Scalar],
    ) -> PyResult<()> {
        let mut uses = PerParam::new();
        for (Tensor { view, .. }, Param { name, sort, .. }) in tensors.iter().zip(&self.params) {
            if let (Some(view), &Sort::Operand { access, .. }) = (view, sort) {
                uses.push(Use { name, view, access });
            }
        }
        let is_host = device.0.space == Space::Host;
        let needs = Needs { fits: |_, _| true, takes_addresses: is_host, waits: is_host };
        Call { device, stream, uses: &uses, needs }.run(py, |placed| {
            let mut arguments = PerParam::new();
            let mut present = 0;
            for (index, tensor) in tensors.iter().enumerate() {
                arguments.push(Arg::none());
                if tensor.view.is_some() {
                    placed.set_operand(present, &mut arguments[index])?;
                    present += 1;
                }
            }
            arguments.extend(numbers.iter().map(|&number| binding::scalar(number)));
            stream.call(op, &mut arguments)
        })
    }

    /// Its lists are filled where they lie, since moving them would show in a small call.
    fn call<'py>(
        &self,
        stream: Option<&Stream>,
        positional: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        tensor::check_outside_lease()?;
        let (py, op) = (positional.py(), &self.home.op);
        let mut given = PerParam::new();
        parameters::arrange(&self.params, (positional, keywords), &mut given).map_err(
            |problem| {
                PyTypeError::new_err(format!(
                    "{} {problem}; it is {}",
                    op.name(),
                    binding::signature(op)
                ))
            },
        )?;
        let mut tensors = PerParam::new();
        let mut numbers = PerParam::new();
        for (argument, Param { name, sort, .. }) in given.iter().zip(&self.params) {
            let data_type = match sort {
                Sort::Operand { .. } => continue,
                Sort::Integer => DataType::I64,
                Sort::Real => DataType::F64,
            };
            let number = argument.as_ref().expect("no scalar is optional");
            numbers.push(tensor::scalar(name, number, data_type)?);
        }
        for (index, (argument, param)) in given.iter().zip(&self.params).enumerate() {
            let Sort::Operand { access, .. } = param.sort else { break };
            tensors.push(Tensor::default());
            if let Some(argument) = argument {
                tensors[index].find(&param.name, argument, access != Access::Read)?;
            }
        }
        let other = self.follow(py, stream, &tensors)?;
        let target = other.as_deref().unwrap_or(&self.home);
        let device = stream.map_or(&target.device, |it| &it.device);
        if stream.is_some() && !device.is_same(&target.device) {
            let message =
                format!("the op is on {}, and the stream is not", target.device.0.accelerator.id());
            return Err(exception(invalid(message, "use a stream of that device")));
        }
        let is_queued = || {
            let is_resident = |it: &View| it.fixed_in().is_none();
            tensors
                .iter()
                .all(|it| it.on_cuda.is_none() && it.view.as_ref().is_none_or(is_resident))
        };
        let queue = match stream {
            None if device.0.space != Space::Host && is_queued() => Some(device.queue(py)?),
            _ => None,
        };
        device.with_stream(py, stream.map(Stream::inner).or(queue.as_ref()), |stream| {
            let mut lacks_result = false;
            for ((tensor, argument), param) in tensors.iter_mut().zip(&given).zip(&self.params) {
                match argument {
                    Some(it) => tensor.take_for(&param.name, it, (device, stream))?,
                    None => lacks_result |= param.sort == RESULT,
                }
            }
            if lacks_result {
                self.allocate(py, (target, stream), &mut tensors)?;
            }
            self.run(py, (target, stream), &tensors, &numbers)
        })?;

        let mut results = PerParam::new();
        for ((argument, tensor), param) in given.iter_mut().zip(&mut tensors).zip(&self.params) {
            if param.sort == RESULT {
                results.push(match argument.take() {
                    Some(argument) => argument,
                    None => array::wrap(py, tensor.view.take().expect("it has been allocated"))?,
                });
            }
        }
        match results.len() {
            2.. => Ok(PyTuple::new(py, results)?.into_any()),
            _ => Ok(results.pop().unwrap_or_else(|| py.None().into_bound(py))),
        }
    }
}

#[pymethods]
impl Op {
    #[new]
    fn new(
        py: Python,
        device: &Device,
        name: &str,
        attributes: &str,
        is_unchecked: bool,
        follows: bool,
    ) -> PyResult<Self> {
        let attributes = from_json(attributes)?;
        let home = open(py, device, name, &attributes, is_unchecked)?;
        let params = parameters::of(py, binding::definition(&home.op));
        let latest_shapes = Mutex::default();
        Ok(Self {
            home,
            latest_shapes,
            others: follows.then(Mutex::default),
            attributes,
            is_unchecked,
            params,
        })
    }

    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.call(None, arguments, keywords)
    }

    fn _call_on<'py>(
        &self,
        stream: &Stream,
        arguments: &Bound<'py, PyTuple>,
        keywords: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.call(Some(stream), arguments, Some(keywords))
    }

    fn _definition(&self) -> String {
        to_json(binding::definition(&self.home.op))
    }

    fn _formulas(&self) -> String {
        to_json(&binding::formulas(&self.home.op))
    }

    fn _attributes(&self) -> String {
        to_json(&self.attributes)
    }

    fn _signature(&self) -> String {
        binding::signature(&self.home.op)
    }

    fn _providers(&self) -> Vec<String> {
        self.home.op.providers()
    }
}
