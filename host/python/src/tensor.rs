//! Takes a call's arguments from Python: tensors of any library, and numbers.
//!
//! A tensor is taken anew for each call. Its library may resize or move it between two.

use std::cell::Cell;

use hotbay::plugin_api::Scalar;
use hotbay::{DataType, Stream, bf16, f16};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::Array;
use crate::device::{Device, Space};
use crate::error::{Raise, exception, invalid};
use crate::view::View;
use crate::{buffer_protocol, dlpack};

/// A tensor, of which at least the place is known.
pub enum Found<'py> {
    Taken(View),
    /// Its library must first be told which stream will use it.
    OnCuda(Bound<'py, PyAny>, u32),
}

#[inline]
pub fn find<'py>(name: &str, object: &Bound<'py, PyAny>) -> PyResult<Found<'py>> {
    if let Ok(array) = object.cast::<Array>() {
        return Ok(Found::Taken(array.get().0.clone()));
    }
    // The buffer protocol is several times as quick as DLPack, for a library that has both.
    match buffer_protocol::take(object) {
        Some(Ok(view)) => Ok(Found::Taken(view)),
        refusal => find_by_dlpack(name, object, refusal.and_then(Result::err)),
    }
}

fn find_by_dlpack<'py>(
    name: &str,
    object: &Bound<'py, PyAny>,
    refusal: Option<PyErr>,
) -> PyResult<Found<'py>> {
    let py = object.py();
    let Some(device) = object.getattr_opt(intern!(py, "__dlpack_device__"))? else {
        let kind = object.get_type().name()?;
        let message =
            format!("`{name}` takes an array that has DLPack or the buffer protocol, not {kind}");
        return Err(refusal.unwrap_or_else(|| PyTypeError::new_err(message)));
    };
    match dlpack::space(device.call0()?.extract()?)? {
        Space::Cuda(ordinal) => Ok(Found::OnCuda(object.clone(), ordinal)),
        _ => {
            let is_own = |error: &PyErr| error.value(py).hasattr("help").unwrap_or(false);
            take(object, None)
                .map(Found::Taken)
                .map_err(|error| refusal.filter(is_own).unwrap_or(error))
        }
    }
}

fn take(object: &Bound<PyAny>, stream: Option<u64>) -> PyResult<View> {
    let (py, keywords) = (object.py(), PyDict::new(object.py()));
    let (method, version) = (intern!(py, "__dlpack__"), intern!(py, "max_version"));
    if let Some(stream) = stream {
        keywords.set_item(intern!(py, "stream"), stream)?;
    }
    keywords.set_item(version, <(u32, u32)>::from(dlpack::VERSION))?;
    let capsule = match object.call_method(method, (), Some(&keywords)) {
        // A library from before DLPack 1.0 lacks that keyword.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            keywords.del_item(version)?;
            object.call_method(method, (), Some(&keywords))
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

impl Found<'_> {
    /// Takes the tensor for work on `stream`, which then comes after the work that its library has queued.
    #[inline]
    pub fn take(self, name: &str, (device, stream): (&Device, &Stream)) -> PyResult<View> {
        match self {
            Self::Taken(view) => Ok(view),
            Self::OnCuda(object, ordinal) if device.0.space == Space::Cuda(ordinal) => {
                take_in_lease(&object, stream)
            }
            Self::OnCuda(_, ordinal) => Err(exception(invalid(
                format!(
                    "`{name}` is on CUDA's device {ordinal}, and the call is on {}",
                    device.0.accelerator.id()
                ),
                "move it, or make the call on its device",
            ))),
        }
    }
}

/// The driver's stream is valid only inside a lease, since a swap destroys it.
fn take_in_lease(object: &Bound<PyAny>, stream: &Stream) -> PyResult<View> {
    check_outside_lease()?;
    let (py, object) = (object.py(), object.as_unbound());
    let borrower = |lease: &hotbay::Lease| {
        IS_IN_LEASE.set(true);
        let view = Python::attach(|py| take(object.bind(py), Some(lease.stream())));
        IS_IN_LEASE.set(false);
        view
    };
    // SAFETY: DLPack lets the library only queue a wait on the stream, and the flag keeps it from calling back.
    py.detach(|| unsafe { stream.lease(&mut [], borrower) }).or_raise()?
}

/// A number as an element of this type. A float is rounded, and an integer must fit.
pub fn scalar(name: &str, number: &Bound<PyAny>, data_type: DataType) -> PyResult<Scalar> {
    macro_rules! whole {
        ($type:ty) => {
            <$type>::try_from(number.extract::<i128>()?).ok().map(Scalar::new)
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
