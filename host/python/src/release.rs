//! Who drops what: the host's handles are dropped without the GIL, and Python's memory only with it.

use std::any::Any;
use std::ops::Deref;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::per_process::PerProcess;

/// A handle whose drop may call a plugin or wait for a thread, and so releases the GIL.
pub struct Detached<T: Send>(Option<T>);

impl<T: Send> Detached<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        // Once the interpreter is gone, there is no GIL to release, and the field is dropped as usual.
        Python::try_attach(|py| py.detach(|| drop(self.0.take())));
    }
}

type Parcel = Box<dyn Any + Send>;

pub static LEFT_BEHIND: PerProcess<Mutex<Vec<Parcel>>> = PerProcess::new();

/// Something that only one of the program's threads may drop. Dropping this leaves it for [`collect`].
pub struct ForPython(Option<Parcel>);

impl ForPython {
    pub fn new(value: impl Any + Send) -> Self {
        Self(Some(Box::new(value)))
    }
}

impl Drop for ForPython {
    fn drop(&mut self) {
        LEFT_BEHIND.get().lock().extend(self.0.take());
    }
}

pub fn collect(_: Python) {
    let parcels = std::mem::take(&mut *LEFT_BEHIND.get().lock());
    drop(parcels);
}
