//! DLPack's capsules, of both kinds, in and out.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut, with_exposed_provenance_mut};

use hotbay::plugin_api::abi::{Tensor, TensorDevice};
use hotbay::{Code, DataType, Error};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::device::Space;
use crate::error::{Raise, exception, invalid, no_such_type};
use crate::view::{Axes, Layout, MOST_AXES, View, too_many_axes};

/// Later minor versions only add types and devices that hotbay lacks.
pub const VERSION: [u32; 2] = [1, 0];
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const EXTENSION: i32 = 12;
const CUDA_MANAGED: i32 = 13;

/// The space of the device that DLPack has these numbers for.
pub fn space((kind, index): (i32, i32)) -> PyResult<Space> {
    match kind {
        CPU | CUDA_HOST => Ok(Space::Host),
        CUDA | CUDA_MANAGED => Ok(Space::Cuda(index as u32)),
        _ => Err(exception(Error::new(
            Code::UNSUPPORTED,
            format!("the tensor is on a device of DLPack's type {kind}"),
            "move it to the CPU or to CUDA",
        ))),
    }
}

pub fn device(space: Space) -> (i32, i32) {
    match space {
        Space::Host => (CPU, 0),
        Space::Cuda(ordinal) => (CUDA, ordinal as i32),
        Space::Other => (EXTENSION, 0),
    }
}

type Deleter<T> = Option<unsafe extern "C" fn(*mut T)>;

/// `DLManagedTensor`.
#[repr(C)]
struct Plain {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Deleter<Self>,
}

/// `DLManagedTensorVersioned`. Under another major version, only the fields before `flags` are known.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Deleter<Self>,
    flags: u64,
    tensor: Tensor,
}

trait Managed: Sized + 'static {
    /// The capsule's name before and after a consumer has taken it.
    const NAMES: [&CStr; 2];

    /// # Safety
    ///
    /// `this` must be valid.
    unsafe fn deleter(this: *mut Self) -> Deleter<Self>;
}

macro_rules! managed {
    ($($type:ty: $names:expr;)*) => {$(
        impl Managed for $type {
            const NAMES: [&CStr; 2] = $names;

            unsafe fn deleter(this: *mut Self) -> Deleter<Self> {
                // SAFETY: the caller's promise.
                unsafe { (*this).deleter }
            }
        }
    )*};
}
managed! {
    Plain: [c"dltensor", c"used_dltensor"];
    Versioned: [c"dltensor_versioned", c"used_dltensor_versioned"];
}

/// A tensor whose deleter is this value's to call.
struct Taken<T: Managed>(*mut T);

// SAFETY: only its drop uses it. That happens on one of the program's threads; see `ForPython`.
unsafe impl<T: Managed> Send for Taken<T> {}
// SAFETY: as above.
unsafe impl<T: Managed> Sync for Taken<T> {}

impl<T: Managed> Taken<T> {
    /// Takes the capsule's tensor, if it has one of this kind that nobody has taken.
    fn from(capsule: *mut ffi::PyObject, _: Python) -> Option<Self> {
        let [fresh, used] = T::NAMES.map(CStr::as_ptr);
        // SAFETY: the GIL is held, any object may be asked, and the names are static.
        unsafe {
            (ffi::PyCapsule_IsValid(capsule, fresh) != 0).then(|| {
                let tensor = ffi::PyCapsule_GetPointer(capsule, fresh);
                ffi::PyCapsule_SetName(capsule, used);
                Self(tensor.cast())
            })
        }
    }
}

impl<T: Managed> Drop for Taken<T> {
    fn drop(&mut self) {
        // SAFETY: the tensor is valid until this one call of its deleter.
        unsafe { T::deleter(self.0).inspect(|delete| delete(self.0)) };
    }
}

pub fn take(capsule: &Bound<PyAny>) -> PyResult<View> {
    let help = "update the library that made the tensor, or hotbay";
    // SAFETY: by the specification, a capsule of that name points to that structure.
    unsafe {
        if let Some(taken) = Taken::<Versioned>::from(capsule.as_ptr(), capsule.py()) {
            let [major, _] = (*taken.0).version;
            if major != VERSION[0] {
                let message = format!("the tensor has version {major} of DLPack, not 1");
                return Err(exception(Error::new(Code::UNSUPPORTED, message, help)));
            }
            // Writing to a copy would lose the result.
            view((*taken.0).tensor, (*taken.0).flags & (READ_ONLY | IS_COPIED) != 0, taken)
        } else if let Some(taken) = Taken::<Plain>::from(capsule.as_ptr(), capsule.py()) {
            view((*taken.0).tensor, false, taken)
        } else {
            Err(exception(invalid("`__dlpack__` gave no capsule, or one that was used", help)))
        }
    }
}

/// # Safety
///
/// `tensor` must be the one that was `taken`.
unsafe fn view(tensor: Tensor, is_read_only: bool, taken: Taken<impl Managed>) -> PyResult<View> {
    let Tensor { data, device, ndim, dtype, shape, strides, byte_offset } = tensor;
    let data_type = *(DataType::ALL.iter().find(|it| it.tensor_type() == dtype))
        .ok_or_else(|| no_such_type(format_args!("DLPack's {dtype:?}")))?;
    let (rank, size) = (ndim as usize, data_type.size() as isize);
    if rank > MOST_AXES {
        return Err(exception(too_many_axes(rank)));
    }
    // SAFETY: each that is not null has an entry for each axis.
    let read = |sizes: *const i64| (0..rank).map(move |axis| unsafe { *sizes.add(axis) });
    let shape: Axes<_> = read(shape).map(|len| len as usize).collect();
    let strides: Option<Axes<_>> = (!strides.is_null())
        .then(|| read(strides).map(|step| (step as isize).saturating_mul(size)).collect());
    let layout = Layout::new(data_type, &shape, strides.as_deref()).or_raise()?;
    let space = space((device.device_type, device.device_id))?;
    let start = NonNull::new(data)
        .map_or(0, |data| (data.as_ptr().expose_provenance() as u64).wrapping_add(byte_offset));
    // SAFETY: the producer keeps the elements valid until its deleter is called.
    unsafe { View::at_address((space, start), layout, is_read_only, Box::new(taken)) }.or_raise()
}

/// What a tensor that was given out points into.
struct Given {
    _view: View,
    shape: Axes<i64>,
    strides: Axes<i64>,
}

/// A capsule of a view that is regular and at a fixed address. Without `is_copy`, it is of the older kind.
pub fn give(py: Python, view: View, is_copy: Option<bool>) -> PyResult<Bound<PyCapsule>> {
    // Each frees what `give` has boxed. A consumer may call it on any thread.
    macro_rules! deleter {
        ($type:ty) => {{
            unsafe extern "C" fn delete(this: *mut $type) {
                // SAFETY: both pointers came from boxes, and the consumer calls this once.
                drop(unsafe { Box::from_raw(Box::from_raw(this).context.cast::<Given>()) });
            }
            Some(delete)
        }};
    }
    let (kind, device_id) = device(view.fixed_in().expect("the caller has checked"));
    let (layout, is_read_only) = (&view.layout, view.storage.is_read_only());
    let data = if layout.count == 0 {
        null_mut()
    } else {
        with_exposed_provenance_mut(view.start as usize)
    };
    let (ndim, dtype) = (layout.shape.len() as i32, layout.data_type.tensor_type());
    let [shape, strides] =
        [&layout.shape, &layout.steps()].map(|it| it.iter().map(|&size| size as i64).collect());
    let given = Box::into_raw(Box::new(Given { _view: view, shape, strides }));
    // SAFETY: the box lives until the deleter is called.
    let (shape, strides) = unsafe { ((*given).shape.as_ptr(), (*given).strides.as_ptr()) };
    let device = TensorDevice { device_type: kind, device_id };
    let (tensor, context) =
        (Tensor { data, device, ndim, dtype, shape, strides, byte_offset: 0 }, given.cast());
    let Some(is_copy) = is_copy else {
        return capsule(py, Plain { tensor, context, deleter: deleter!(Plain) });
    };
    let flags = if is_read_only { READ_ONLY } else { 0 } | if is_copy { IS_COPIED } else { 0 };
    capsule(
        py,
        Versioned { version: VERSION, context, deleter: deleter!(Versioned), flags, tensor },
    )
}

fn capsule<T: Managed>(py: Python, managed: T) -> PyResult<Bound<PyCapsule>> {
    unsafe extern "C" fn delete_if_unused<T: Managed>(capsule: *mut ffi::PyObject) {
        // SAFETY: Python calls a capsule's destructor with the GIL.
        drop(Taken::<T>::from(capsule, unsafe { Python::assume_attached() }));
    }
    let pointer = NonNull::from(Box::leak(Box::new(managed))).cast();
    // SAFETY: the pointer is what the name says, and is valid until its deleter is called.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(
            py,
            pointer,
            T::NAMES[0],
            Some(delete_if_unused::<T>),
        )
    }
}
