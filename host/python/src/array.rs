//! The native part of `hotbay.Array`.

use std::cell::Cell;
use std::ffi::c_int;

use hotbay::plugin_api::bytemuck;
use hotbay::{DataType, bf16, f16};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyType};

use crate::buffer_protocol::{self, RawBuffer};
use crate::device::{Device, Space};
use crate::error::{Raise, exception, invalid, named, no_such_type};
use crate::storage::Storage;
use crate::view::{Layout, View};
use crate::{dlpack, lend};

/// Elements on a device, in the package's own memory, or during a call in another library's.
#[pyclass(frozen, subclass, module = "hotbay._core")]
pub struct Array(pub View);

thread_local! {
    /// The view on its way from [`wrap`] to the constructor. As an argument it would need a Python object of
    /// its own and a copy, which show in a small call.
    static UNWRAPPED: Cell<Option<View>> = const { Cell::new(None) };
}

/// Makes the array that users see, whose class adds to this one.
pub fn wrap(py: Python, view: View) -> PyResult<Bound<PyAny>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let class = CLASS.import(py, "hotbay._array", "Array")?;
    // A finalizer that makes an array of its own may run before another's constructor has begun.
    let outer = UNWRAPPED.replace(Some(view));
    let array = class.call0();
    UNWRAPPED.set(outer);
    array
}

impl Array {
    fn space(&self) -> Space {
        match &*self.0.storage {
            Storage::Resident(_, device) => device.0.space,
            Storage::Fixed { space, .. } => *space,
        }
    }

    /// Refuses another library's tensor in a form that no array of the package's has, and that cannot be lent on.
    fn own(&self) -> PyResult<&View> {
        match self.0.fixed_in() {
            Some(space) if space != Space::Host || !self.0.is_regular() => {
                Err(PyBufferError::new_err("the tensor is not hotbay's"))
            }
            _ => Ok(&self.0),
        }
    }
}

#[pymethods]
impl Array {
    #[new]
    #[pyo3(signature = (other = None))]
    fn new(other: Option<&Self>) -> PyResult<Self> {
        let view = other.map(|it| it.0.clone()).or_else(|| UNWRAPPED.take());
        view.map(Self).ok_or_else(|| PyTypeError::new_err("only streams and ops make arrays"))
    }

    #[staticmethod]
    fn _in_host(dtype: &str, shape: Vec<usize>) -> PyResult<Self> {
        Layout::new(named("type", dtype)?, &shape, None)
            .and_then(View::in_host)
            .map(Self)
            .or_raise()
    }

    /// Its type, its shape, and its strides in elements.
    fn _layout(&self) -> (&'static str, Vec<usize>, Vec<usize>) {
        let layout = &self.0.layout;
        (layout.data_type.name(), layout.shape.to_vec(), layout.steps().to_vec())
    }

    fn _is_dense(&self) -> bool {
        self.0.layout.is_dense
    }

    fn _is_read_only(&self) -> bool {
        self.0.storage.is_read_only()
    }

    fn _device(&self) -> Option<Device> {
        match &*self.0.storage {
            Storage::Resident(_, device) => Some(device.clone()),
            Storage::Fixed { .. } => None,
        }
    }

    fn _dlpack_device(&self) -> (i32, i32) {
        dlpack::device(self.space())
    }

    fn _view(&self, offset: usize, shape: Vec<usize>, steps: Option<Vec<usize>>) -> PyResult<Self> {
        self.0.within(offset, &shape, steps.as_deref()).map(Self).or_raise()
    }

    fn _freeze(&self, py: Python) -> PyResult<()> {
        lend::freeze(py, &self.0)
    }

    pub fn _download(&self, py: Python) -> PyResult<Self> {
        lend::download(py, self.own()?, None).map(Self)
    }

    /// The one element of an array that has no other.
    fn _item(&self, py: Python) -> PyResult<Py<PyAny>> {
        let copy = lend::download(py, self.own()?, None)?;
        // SAFETY: nothing else has the copy.
        let bytes = unsafe { &*copy.host_bytes() };
        macro_rules! read {
            ($type:ty) => {
                bytemuck::try_pod_read_unaligned::<$type>(bytes).map_err(|_| {
                    exception(invalid(
                        format!("the array has {} elements, not one", copy.layout.count),
                        "index it, or use NumPy",
                    ))
                })?
            };
        }
        match copy.layout.data_type {
            DataType::F16 => read!(f16).to_f64().into_py_any(py),
            DataType::Bf16 => read!(bf16).to_f64().into_py_any(py),
            DataType::F32 => read!(f32).into_py_any(py),
            DataType::F64 => read!(f64).into_py_any(py),
            DataType::I8 => read!(i8).into_py_any(py),
            DataType::I16 => read!(i16).into_py_any(py),
            DataType::I32 => read!(i32).into_py_any(py),
            DataType::I64 => read!(i64).into_py_any(py),
            DataType::U8 => read!(u8).into_py_any(py),
            DataType::U16 => read!(u16).into_py_any(py),
            DataType::U32 => read!(u32).into_py_any(py),
            DataType::U64 => read!(u64).into_py_any(py),
            other => Err(no_such_type(format_args!("{other}"))),
        }
    }

    /// Returns nothing if the elements cannot be lent in place.
    fn _capsule<'py>(
        &self,
        py: Python<'py>,
        is_versioned: bool,
        is_copy: bool,
    ) -> PyResult<Option<Bound<'py, PyCapsule>>> {
        let lent = lend::in_place(py, self.own()?)?;
        lent.map(|view| dlpack::give(py, view, is_versioned.then_some(is_copy))).transpose()
    }
}

unsafe extern "C" fn get_buffer(
    object: *mut ffi::PyObject,
    to: *mut RawBuffer,
    flags: c_int,
) -> c_int {
    let get = |py: Python| {
        // SAFETY: Python passes a live object.
        let object = unsafe { Bound::from_borrowed_ptr(py, object) };
        let give = || {
            let array = object.cast::<Array>()?.get();
            let lent = match array.space() {
                Space::Host => lend::in_place(py, array.own()?)?,
                _ => None,
            };
            let refusal =
                || PyBufferError::new_err("the array is not in the host's memory; download it");
            buffer_protocol::give(lent.ok_or_else(refusal)?, flags)
        };
        // SAFETY: Python passes room for a buffer, whose owner must be a new reference, or null after a failure.
        unsafe {
            match give() {
                Ok(buffer) => {
                    to.write(buffer);
                    (*to).owner = object.into_ptr();
                    0
                }
                Err(error) => {
                    (*to).owner = std::ptr::null_mut();
                    error.restore(py);
                    -1
                }
            }
        }
    };
    // SAFETY: the caller has the GIL. The usual check would refuse that while the interpreter exits.
    unsafe { Python::attach_unchecked(get) }
}

/// A class with no state, from which a subclass of [`Array`] inherits the buffer protocol.
pub fn exporter_type(py: Python) -> PyResult<Bound<PyAny>> {
    let slot = |slot, pfunc| ffi::PyType_Slot { slot, pfunc };
    let mut slots = [
        slot(buffer_protocol::GET_SLOT, get_buffer as *mut _),
        slot(buffer_protocol::RELEASE_SLOT, buffer_protocol::release as *mut _),
        slot(0, std::ptr::null_mut()),
    ];
    let mut spec = ffi::PyType_Spec {
        name: c"hotbay._core.Exporter".as_ptr(),
        basicsize: 0,
        itemsize: 0,
        flags: (ffi::Py_TPFLAGS_DEFAULT | ffi::Py_TPFLAGS_BASETYPE) as _,
        slots: slots.as_mut_ptr(),
    };
    // SAFETY: each function has its slot's signature, the list is ended, and the name is static.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyType_FromSpec(&raw mut spec)) }
}
