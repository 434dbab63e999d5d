//! The native part of `hotbay.Op`. A call of a named op runs no Python of the package's, so that it is quick.

use std::sync::Arc;

use hotbay::serde_json::Value;
use hotbay::{Arg, Code, Error, NamedOp, binding};
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use smallvec::SmallVec;

use crate::call::{Call, Needs};
use crate::claims::{Access, Use};
use crate::device::{Device, Space};
use crate::error::{Raise, exception, from_json, to_json};
use crate::release::Detached;
use crate::storage::Storage;
use crate::stream::Stream;
use crate::tensor::{self, Found};
use crate::view::{Layout, View};
use crate::{array, host};

type Few<T> = SmallVec<[T; 6]>;

struct Param {
    name: String,
    /// The same, interned, as a keyword usually is.
    keyword: Py<PyString>,
    sort: Sort,
}

#[derive(Clone, Copy, PartialEq)]
enum Sort {
    Operand { access: Access, is_optional: bool },
    Integer,
    Real,
}

/// An output that is allocated if it is not given, and is returned.
const RESULT: Sort = Sort::Operand { access: Access::Write, is_optional: false };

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
    /// The operands, and then the scalars.
    params: Vec<Param>,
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

fn params(py: Python, definition: &Value, list: &str) -> Vec<Param> {
    let param = |entry: &Value| {
        let (name, is_optional) = (entry["name"].as_str().unwrap_or(""), entry["optional"] == true);
        let sort = match entry["role"].as_str() {
            Some("input") => Sort::Operand { access: Access::Read, is_optional },
            Some("output") => Sort::Operand { access: Access::Write, is_optional },
            Some(_) => Sort::Operand { access: Access::Update, is_optional },
            None if entry["type"] == "i64" => Sort::Integer,
            None => Sort::Real,
        };
        Param { name: name.to_owned(), keyword: PyString::intern(py, name).unbind(), sort }
    };
    definition[list].as_array().into_iter().flatten().map(param).collect()
}

impl Op {
    #[cold]
    fn misuse(&self, problem: std::fmt::Arguments) -> PyErr {
        let op = &self.home.op;
        PyTypeError::new_err(format!("{} {problem}; it is {}", op.name(), binding::signature(op)))
    }

    /// One argument for each parameter. Outputs go only by their names, and `None` is as good as left out.
    #[inline]
    fn arrange<'py>(
        &self,
        positional: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Few<Option<Bound<'py, PyAny>>>> {
        let (mut positional, mut given) = (positional.iter(), Few::new());
        for param in &self.params {
            let is_output = matches!(param.sort, Sort::Operand { access: Access::Write, .. });
            given.push(if is_output { None } else { positional.next() });
        }
        if positional.len() > 0 {
            return Err(
                self.misuse(format_args!("got too many arguments (outputs go by their names)"))
            );
        }
        for (keyword, value) in keywords.into_iter().flat_map(|it| it.iter()) {
            let place = self.params.iter().position(|it| keyword.is(&it.keyword)).or_else(|| {
                self.params.iter().position(|it| keyword.eq(&it.keyword).unwrap_or(false))
            });
            let place = place.ok_or_else(|| self.misuse(format_args!("has no `{keyword}`")))?;
            if given[place].replace(value).is_some() {
                return Err(self.misuse(format_args!("got `{keyword}` twice")));
            }
        }
        for (argument, Param { name, sort, .. }) in given.iter_mut().zip(&self.params) {
            argument.take_if(|it| it.is_none());
            let may_lack =
                *sort == RESULT || matches!(sort, Sort::Operand { is_optional: true, .. });
            if argument.is_none() && !may_lack {
                return Err(self.misuse(format_args!("needs `{name}`")));
            }
        }
        Ok(given)
    }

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
        found: &[Option<Found>],
    ) -> PyResult<Option<Arc<Target>>> {
        let on =
            |device: &Device| self.elsewhere(py, |it| it.is_same(device), || Ok(device.clone()));
        if let Some(stream) = stream {
            return on(&stream.device);
        }
        for found in found.iter().flatten() {
            match found {
                Found::Taken(view) => {
                    if let Storage::Resident(_, device) = &*view.storage {
                        return on(device);
                    }
                }
                &Found::OnCuda(_, ordinal) => {
                    let (space, help) = (Space::Cuda(ordinal), "`hotbay doctor` says why");
                    let message = || format!("the host has no device for CUDA's device {ordinal}");
                    let find = || {
                        host::device_for(py, &self.home.device, space)?
                            .ok_or_else(|| exception(Error::new(Code::NO_DEVICE, message(), help)))
                    };
                    return self.elsewhere(py, |it| it.0.space == space, find);
                }
            }
        }
        Ok(None)
    }

    /// Allocates each result that was not given: on the device if an operand is there, and else in the host's
    /// memory.
    #[inline(never)]
    fn allocate(
        &self,
        py: Python,
        (Target { op, device }, stream): (&Target, &hotbay::Stream),
        views: &mut [Option<View>],
    ) -> PyResult<()> {
        let layouts = views
            .iter()
            .map(|it| it.as_ref().map(|it| (it.layout.data_type, &it.layout.shape[..])));
        let shapes = op.shapes(&layouts.collect::<Few<_>>()).or_raise()?;
        let is_in_host = views.iter().flatten().all(|it| it.fixed_in() == Some(Space::Host));
        for ((view, shape), param) in views.iter_mut().zip(shapes).zip(&self.params) {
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

    #[inline]
    fn run(
        &self,
        py: Python,
        (Target { op, device }, stream): (&Target, &hotbay::Stream),
        views: &[Option<View>],
        numbers: &[Number],
    ) -> PyResult<()> {
        let mut uses = Few::new();
        for (view, Param { name, sort, .. }) in views.iter().zip(&self.params) {
            if let (Some(view), &Sort::Operand { access, .. }) = (view, sort) {
                uses.push(Use { name, view, access });
            }
        }
        let is_host = device.0.space == Space::Host;
        let needs = Needs { fits: |_, _| true, takes_addresses: is_host, waits: is_host };
        Call { device, stream, uses: &uses, needs }.run(py, |placed| {
            let (mut arguments, mut present) = (Few::new(), 0);
            for view in views {
                arguments.push(if view.is_some() { placed.operand(present)? } else { Arg::none() });
                present += usize::from(view.is_some());
            }
            for number in numbers {
                arguments.push(match *number {
                    Number::Integer(value) => value.into(),
                    Number::Real(value) => value.into(),
                });
            }
            stream.call(op, &mut arguments)
        })
    }

    #[inline]
    fn call<'py>(
        &self,
        stream: Option<&Stream>,
        positional: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        tensor::check_outside_lease()?;
        let (py, given) = (positional.py(), self.arrange(positional, keywords)?);
        let (mut found, mut numbers) = (Few::new(), Few::new());
        for (argument, Param { name, sort, .. }) in given.iter().zip(&self.params) {
            match (argument, sort) {
                (None, _) => found.push(None),
                (Some(it), Sort::Operand { .. }) => found.push(Some(tensor::find(name, it)?)),
                (Some(it), Sort::Integer) => numbers.push(Number::Integer(it.extract()?)),
                (Some(it), Sort::Real) => numbers.push(Number::Real(it.extract()?)),
            }
        }
        let (other, mut views) = (self.follow(py, stream, &found)?, Few::new());
        let target = other.as_deref().unwrap_or(&self.home);
        let device = stream.map_or(&target.device, |it| &it.device);
        if !device.is_same(&target.device) {
            let message =
                format!("the op is on {}, and the stream is not", target.device.0.accelerator.id());
            return Err(crate::error::invalid(message, "use a stream of that device")).or_raise();
        }
        device.with_stream(py, stream.and_then(Stream::own), |stream| {
            for (found, param) in found.drain(..).zip(&self.params) {
                views.push(found.map(|it| it.take(&param.name, (device, stream))).transpose()?);
            }
            if views.iter().zip(&self.params).any(|(view, it)| view.is_none() && it.sort == RESULT)
            {
                self.allocate(py, (target, stream), &mut views)?;
            }
            self.run(py, (target, stream), &views, &numbers)
        })?;

        let mut results = Few::new();
        for ((argument, view), _) in
            given.iter().zip(&mut views).zip(&self.params).filter(|it| it.1.sort == RESULT)
        {
            results.push(match argument {
                Some(argument) => argument.clone(),
                None => array::wrap(py, view.take().expect("it has been allocated"))?,
            });
        }
        match results.len() {
            0 => Ok(py.None().into_bound(py)),
            1 => Ok(results.remove(0)),
            _ => Ok(PyTuple::new(py, results)?.into_any()),
        }
    }
}

#[derive(Clone, Copy)]
enum Number {
    Integer(i64),
    Real(f64),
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
        let [mut params, scalars] =
            ["operands", "scalars"].map(|it| params(py, binding::definition(&home.op), it));
        params.extend(scalars);
        Ok(Self { home, others: follows.then(Mutex::default), attributes, is_unchecked, params })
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
