//! Turns the host's errors into the package's exceptions.

use hotbay::{Code, Error, ErrorKind};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::callback;

#[cold]
pub fn exception(error: Error) -> PyErr {
    let class = match error.kind() {
        _ if *error.code() == Code::TIMEOUT => "TimedOutError",
        ErrorKind::Invalid => "InvalidError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::OutOfMemory => "OutOfMemoryError",
        ErrorKind::Unavailable => "UnavailableError",
        ErrorKind::DeviceLost => "DeviceLostError",
        _ => "FaultError",
    };
    let arguments = (error.message(), error.code().as_str(), error.help());
    Python::attach(|py| {
        static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
        let module = MODULE.get_or_try_init(py, || py.import("hotbay._errors").map(Bound::unbind));
        let made =
            module.and_then(|it| callback::call(&it.bind(py).getattr(class)?, arguments, None));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

#[cold]
pub fn invalid(message: impl Into<String>, help: &str) -> Error {
    Error::new(Code::INVALID_ARGUMENT, message, help)
}

pub trait Raise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> Raise<T> for hotbay::Result<T> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(exception)
    }
}

/// Reads one of the names that the host's JSON has for a value, such as `f32`.
pub fn named<T: serde::de::DeserializeOwned>(what: &str, name: &str) -> PyResult<T> {
    hotbay::serde_json::from_value(name.into())
        .map_err(|error| exception(invalid(format!("{name:?} is no {what}"), &error.to_string())))
}

pub fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> PyResult<T> {
    hotbay::serde_json::from_str(text)
        .map_err(|error| exception(invalid(error.to_string(), "correct the arguments")))
}

pub fn to_json(value: &impl serde::Serialize) -> String {
    hotbay::serde_json::to_string(value).expect("the host's reports are JSON")
}

#[cold]
pub fn no_such_type(what: std::fmt::Arguments) -> PyErr {
    let help = "convert it to f16, bf16, f32, f64 or integers of 8 to 64 bits, in this machine's byte order";
    exception(Error::new(Code::UNSUPPORTED, format!("hotbay has no type for {what}"), help))
}
