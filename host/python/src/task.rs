//! One of the host's futures, which Python waits for on a thread or on an event loop.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use hotbay::{Code, Error, Result};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::bell::Bell;
use crate::error::{Raise, exception, invalid};
use crate::release;
use crate::wait::{self, SLICE};

type Answer = Box<dyn FnOnce(Python) -> PyResult<Py<PyAny>> + Send>;
type Pending = Pin<Box<dyn Future<Output = Result<Answer>> + Send>>;

/// Dropping it cancels the work, which loses nothing.
#[pyclass(frozen, module = "hotbay._core")]
pub struct Task(Mutex<Option<Pending>>);

impl Task {
    /// `convert` runs with the GIL, on the thread that takes the result.
    pub fn new<T: Send + 'static, R: for<'py> IntoPyObject<'py>>(
        future: impl Future<Output = Result<T>> + Send + 'static,
        convert: impl FnOnce(T) -> R + Send + 'static,
    ) -> Self {
        let answer = |value| Box::new(move |py: Python| convert(value).into_py_any(py)) as Answer;
        Self(Mutex::new(Some(Box::pin(async move { future.await.map(answer) }))))
    }

    /// The future is taken out meanwhile, so that the lock is held only with the GIL.
    fn take(&self) -> PyResult<Pending> {
        let pending = self.0.lock().take();
        pending.ok_or_else(|| exception(invalid("the wait has ended", "begin another")))
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[pymethods]
impl Task {
    /// Returns the result, or cancels the work after `timeout` seconds.
    #[pyo3(signature = (timeout = None))]
    pub fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let limit = wait::limit(timeout);
        let (mut pending, since) = (self.take()?, Instant::now());
        let waker = Waker::from(Arc::new(Unparker(thread::current())));
        let answer = wait::until(py, || {
            if let Poll::Ready(answer) = pending.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Some(answer);
            }
            let Some(left) = limit.checked_sub(since.elapsed()) else {
                let message = format!("the wait did not end within {limit:.3?}");
                return Some(Err(Error::new(Code::TIMEOUT, message, "wait again, with more time")));
            };
            thread::park_timeout(left.min(SLICE));
            None
        });
        py.detach(|| drop(pending));
        release::collect(py);
        answer?.or_raise()?(py)
    }

    /// Returns the result in a tuple. If there is none yet, the bell will be rung with the token.
    fn poll(&self, py: Python, bell: &Bell, token: u64) -> PyResult<Option<(Py<PyAny>,)>> {
        let mut pending = self.take()?;
        match pending.as_mut().poll(&mut Context::from_waker(&bell.waker(token))) {
            Poll::Ready(answer) => {
                py.detach(|| drop(pending));
                Ok(Some((answer.or_raise()?(py)?,)))
            }
            Poll::Pending => {
                *self.0.lock() = Some(pending);
                Ok(None)
            }
        }
    }

    fn cancel(&self, py: Python) {
        let pending = self.0.lock().take();
        py.detach(|| drop(pending));
    }
}
