//! Calls Python code from this module.
//!
//! Before version 3.14, an exiting interpreter ends a daemon thread by unwinding its stack, at the moment when the
//! thread wants the GIL. That must not reach this module's frames, whose drops need the GIL. So the thread is parked
//! for good, as later versions do themselves.

use std::ptr::null_mut;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

unsafe extern "C-unwind" {
    fn PyObject_Call(
        callable: *mut PyObject,
        arguments: *mut PyObject,
        keywords: *mut PyObject,
    ) -> *mut PyObject;
}

struct ParkIfUnwinding;

impl Drop for ParkIfUnwinding {
    fn drop(&mut self) {
        loop {
            std::thread::park();
        }
    }
}

pub fn call<'py>(
    callable: &Bound<'py, PyAny>,
    arguments: impl IntoPyObject<
        'py,
        Target = PyTuple,
        Output = Bound<'py, PyTuple>,
        Error: Into<PyErr>,
    >,
    keywords: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = callable.py();
    let arguments = arguments.into_pyobject(py).map_err(Into::into)?;
    let (guard, keywords) = (ParkIfUnwinding, keywords.map_or(null_mut(), Bound::as_ptr));
    // SAFETY: the GIL is held, and the three are a live object, a tuple, and a dictionary or null.
    let result = unsafe { PyObject_Call(callable.as_ptr(), arguments.as_ptr(), keywords) };
    std::mem::forget(guard);
    // SAFETY: the result is a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(py, result) }
}

/// A Python function, which is imported at its first call.
pub struct Function {
    place: (&'static str, &'static str),
    found: PyOnceLock<Py<PyAny>>,
}

impl Function {
    pub const fn new(module: &'static str, name: &'static str) -> Self {
        Self { place: (module, name), found: PyOnceLock::new() }
    }

    pub fn get<'py>(&'static self, py: Python<'py>) -> PyResult<&'py Bound<'py, PyAny>> {
        self.found.import(py, self.place.0, self.place.1)
    }
}
