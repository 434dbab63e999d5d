//! Takes a call's arguments from Python: tensors of any library, and numbers.
//!
//! A tensor is taken anew for each call. Its library may resize or move it between two.

use std::cell::Cell;

use hotbay::plugin_api::Scalar;
use hotbay::{DataType, Stream, bf16, f16};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt};

use crate::array::Array;
use crate::callback::Function;
use crate::device::{Device, Space};
use crate::error::{Raise, exception, invalid};
use crate::view::View;
use crate::{buffer_protocol, callback, dlpack};

/// One tensor of a call. A tensor on CUDA is taken in two steps, since its library must be told which stream will
/// use it, and the stream may depend on where the tensors are.
#[derive(Default)]
pub struct Tensor {
    pub view: Option<View>,
    /// The ordinal of its device, between the two steps.
    pub on_cuda: Option<u32>,
}

impl Tensor {
    #[inline(always)]
    pub fn find(&mut self, name: &str, object: &Bound<PyAny>, is_written: bool) -> PyResult<()> {
        if let Ok(array) = object.cast::<Array>() {
            self.view = Some(array.get().0.clone());
            return Ok(());
        }
        // The buffer protocol is several times as quick as DLPack, for a library that has both.
        match buffer_protocol::take(object) {
            Some(Ok(view)) => self.view = Some(view),
            refusal => {
                self.find_by_dlpack(name, object, is_written, refusal.and_then(Result::err))?
            }
        }
        Ok(())
    }

    fn find_by_dlpack(
        &mut self,
        name: &str,
        object: &Bound<PyAny>,
        is_written: bool,
        refusal: Option<PyErr>,
    ) -> PyResult<()> {
        let py = object.py();
        let Some(device) = object.getattr_opt(intern!(py, "__dlpack_device__"))? else {
            let kind = object.get_type().name()?;
            let message = format!(
                "`{name}` takes an array that has DLPack or the buffer protocol, not {kind}"
            );
            return Err(refusal.unwrap_or_else(|| PyTypeError::new_err(message)));
        };
        static PREPARE: Function = Function::new("hotbay._quirks", "prepare");
        callback::call(PREPARE.get(py)?, (name, object, is_written), None)?;
        if let Space::Cuda(ordinal) = dlpack::space(callback::call(&device, (), None)?.extract()?)?
        {
            self.on_cuda = Some(ordinal);
            return Ok(());
        }
        // If both ways fail, hotbay's own refusal has the better help.
        let refusal = refusal.filter(|error| error.value(py).hasattr("help").unwrap_or(false));
        self.view = Some(take(object, None).map_err(|error| refusal.unwrap_or(error))?);
        Ok(())
    }

    /// The second step. Work on `stream` then comes after what the tensor's library has queued.
    #[inline]
    pub fn take_for(
        &mut self,
        name: &str,
        object: &Bound<PyAny>,
        (device, stream): (&Device, &Stream),
    ) -> PyResult<()> {
        let Some(ordinal) = self.on_cuda.take() else { return Ok(()) };
        if device.0.space != Space::Cuda(ordinal) {
            let id = device.0.accelerator.id();
            let message =
                format!("`{name}` is on CUDA's device {ordinal}, and the call is on {id}");
            return Err(exception(invalid(message, "move it, or make the call on its device")));
        }
        self.view = Some(take_in_lease(object, stream)?);
        Ok(())
    }
}

fn take(object: &Bound<PyAny>, stream: Option<u64>) -> PyResult<View> {
    let (py, keywords) = (object.py(), PyDict::new(object.py()));
    let (method, version) =
        (object.getattr(intern!(py, "__dlpack__"))?, intern!(py, "max_version"));
    if let Some(stream) = stream {
        keywords.set_item(intern!(py, "stream"), stream)?;
    }
    keywords.set_item(version, <(u32, u32)>::from(dlpack::VERSION))?;
    let capsule = match callback::call(&method, (), Some(&keywords)) {
        // A library from before DLPack 1.0 lacks that keyword.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            keywords.del_item(version)?;
            callback::call(&method, (), Some(&keywords))
        }
        capsule => capsule,
    };
    dlpack::take(&capsule?)
}

thread_local!(static IS_IN_LEASE: Cell<bool> = const { Cell::new(false) });

/// Fails while another library's `__dlpack__` runs inside a stream's gate, where a call could wait for itself.
#[inline]
pub fn check_outside_lease() -> PyResult<()> {
    if IS_IN_LEASE.get() {
        let message = "hotbay was called from the `__dlpack__` of a tensor that it is taking";
        return Err(exception(invalid(message, "make that call before")));
    }
    Ok(())
}

/// The driver's stream is valid only inside a lease, since a swap destroys it.
fn take_in_lease(object: &Bound<PyAny>, stream: &Stream) -> PyResult<View> {
    check_outside_lease()?;
    let (py, object) = (object.py(), object.as_unbound());
    let borrower = |lease: &hotbay::Lease| {
        IS_IN_LEASE.set(true);
        let view = Python::try_attach(|py| take(object.bind(py), Some(lease.stream())));
        IS_IN_LEASE.set(false);
        view.unwrap_or_else(|| Err(PyRuntimeError::new_err("Python is exiting")))
    };
    // SAFETY: DLPack lets the library only queue a wait on the stream, and the flag keeps it from calling back.
    py.detach(|| unsafe { stream.lease(&mut [], borrower) }).or_raise()?
}

/// Python's own `int` or `float` for any number. Converting may run the program's code, which could resize a tensor,
/// so a call does this before it takes any.
#[inline]
pub fn plain_number<'py>(number: &Bound<'py, PyAny>, is_real: bool) -> PyResult<Bound<'py, PyAny>> {
    static CONVERT: Function = Function::new("hotbay._types", "plain_number");
    if number.is_exact_instance_of::<PyInt>() || is_real && number.is_exact_instance_of::<PyFloat>()
    {
        return Ok(number.clone());
    }
    callback::call(CONVERT.get(number.py())?, (number, is_real), None)
}

/// A number as an element of this type. A float is rounded, and an integer must fit.
pub fn scalar(name: &str, number: &Bound<PyAny>, data_type: DataType) -> PyResult<Scalar> {
    let number = plain_number(number, data_type.is_float())?;
    macro_rules! whole {
        ($type:ty) => {
            number.extract::<$type>().ok().map(Scalar::new)
        };
    }
    let fitted = match data_type {
        DataType::F16 => Some(Scalar::new(f16::from_f64(number.extract()?))),
        DataType::Bf16 => Some(Scalar::new(bf16::from_f64(number.extract()?))),
        DataType::F32 => Some(Scalar::new(number.extract::<f32>()?)),
        DataType::F64 => Some(Scalar::new(number.extract::<f64>()?)),
        DataType::I8 => whole!(i8),
        DataType::I16 => whole!(i16),
        DataType::I32 => whole!(i32),
        DataType::I64 => whole!(i64),
        DataType::U8 => whole!(u8),
        DataType::U16 => whole!(u16),
        DataType::U32 => whole!(u32),
        DataType::U64 => whole!(u64),
        _ => None,
    };
    let message = || format!("`{name}` is {number}, which does not fit in {data_type}");
    fitted.ok_or_else(|| exception(invalid(message(), "pass a number within that type's range")))
}
