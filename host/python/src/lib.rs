//! `hotbay._core`, the native module of the Python package.
//!
//! It has all that could crash the interpreter or must be quick. The Python files beside it have the API that
//! users see. Nothing here trusts those files, so no call of this module is unsound, but for a kernel's
//! source and an op's indices.
#![cfg(all(unix, not(test)))]

// Each uses only those above it.
mod callback;

mod error;
mod per_process;
mod wait;

mod bell;
mod device;
mod release;

mod storage;
mod view;

mod buffer_protocol;
mod claims;
mod dlpack;

mod parameters;

mod call;
mod lend;

mod array;
mod tensor;

mod logs;
mod task;

mod host;
mod kernel;
mod named;
mod stream;

use pyo3::prelude::*;

/// Makes a forked child forget what its parent's threads were doing.
#[pyfunction]
fn after_fork() {
    claims::TABLE.reset();
    host::OPEN.reset();
    logs::QUEUE.reset();
    release::LEFT_BEHIND.reset();
}

/// The native part of hotbay. It is private.
// Locks that a fork could leave held are taken only with the GIL, so the module needs one.
#[pymodule(gil_used = true)]
mod _core {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        after_fork,
        array::Array,
        bell::Bell,
        device::Device,
        host::{Events, Host, close_hosts, count_hosts},
        kernel::{Kernel, compile},
        logs::{log_bell, take_logs},
        named::Op,
        stream::{Event, Stream},
        task::Task,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("Exporter", crate::array::exporter_type(module.py())?)
    }
}
