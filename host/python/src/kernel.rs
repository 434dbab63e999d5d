//! Portable kernels.

use hotbay::{KernelSource, Role, binding};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::{Call, Needs};
use crate::claims::{Access, Use};
use crate::device::Device;
use crate::error::named;
use crate::release::Detached;
use crate::stream::Stream;
use crate::task::Task;
use crate::tensor;

#[pyclass(frozen, module = "hotbay._core")]
pub struct Kernel(Detached<hotbay::Kernel>);

/// Each of `params` is a name, a role and a type.
#[pyfunction]
pub fn compile(
    py: Python,
    device: &Device,
    body: &str,
    params: Vec<(String, String, String)>,
    reduction: Option<&str>,
) -> PyResult<Task> {
    let mut source = match reduction {
        Some(reduction) => KernelSource::reduce(named("reduction", reduction)?, body),
        None => KernelSource::map(body),
    };
    for (name, role, dtype) in params {
        source = source.param(name, named("type", &dtype)?, named("role", &role.replace('-', ""))?);
    }
    let context = device.context(py)?;
    // SAFETY: the manual tells the program that it answers for its kernels' source, as a Rust program does.
    let task = py.detach(|| unsafe { context.compile_async(&source) });
    Ok(Task::new(task, |kernel| Kernel(Detached::new(kernel))))
}

#[pymethods]
impl Kernel {
    /// `arguments` has an array or a number for each parameter.
    fn run(
        &self,
        py: Python,
        on: &Stream,
        extent: (usize, usize),
        arguments: Vec<Bound<PyAny>>,
    ) -> PyResult<()> {
        let params = &self.0.source().params;
        if arguments.len() != params.len() {
            return Err(PyTypeError::new_err(format!(
                "the kernel takes {} arguments",
                params.len()
            )));
        }
        let (mut uses, mut scalars) = (Vec::new(), Vec::new());
        for (param, argument) in params.iter().zip(&arguments) {
            let access = match param.role {
                Role::Scalar => {
                    scalars.push(Some(tensor::scalar(&param.name, argument, param.data_type)?));
                    continue;
                }
                Role::Output => Access::Write,
                Role::InOut => Access::Update,
                _ => Access::Read,
            };
            uses.push(Use { name: &param.name, view: &argument.cast::<Array>()?.get().0, access });
            scalars.push(None);
        }
        on.with(|device, stream| {
            Call { device, stream, uses: &uses, needs: Needs::DENSE }.run(py, |placed| {
                let mut arrays = uses.iter().enumerate();
                let all = scalars.iter().map(|scalar| match *scalar {
                    Some(value) => Ok(binding::scalar(value)),
                    None => {
                        let (index, operand) = arrays.next().expect("each has a use");
                        Ok(placed.elements(index)?.plain(operand.writes()))
                    }
                });
                stream.run(&self.0, extent, &mut all.collect::<hotbay::Result<Vec<_>>>()?)
            })
        })
    }
}
