//! Kernels that the program supplies: portable ones, and OpenCL C.

mod native;
mod source;

use std::sync::Arc;

use hotbay_plugin_api::{Arg, Args, Form, KernelSource, Kernels, Language, Launch, Result, Role};

use crate::memory::Buffer;
use crate::program::{Function, Value};
use crate::stream::Stream;
use crate::{OpenCl, loops};
use native::Native;

pub(crate) enum Kernel {
    Portable { function: Arc<Function>, roles: Vec<Role>, reduces: bool },
    Native(Native),
}

impl Kernels for OpenCl {
    type Kernel = Kernel;

    fn compile(&self, device: u32, source: &KernelSource) -> Result<Kernel> {
        let device = self.device(device)?;
        if source.form == Form::NATIVE && source.language == Language::OPENCL_C {
            return Native::compile(device, source, &self.build_options).map(Kernel::Native);
        }
        Ok(Kernel::Portable {
            function: device.recent.get(source, || source::compile(device, source))?,
            roles: source.params.iter().map(|param| param.role).collect(),
            reduces: source.form == Form::REDUCE,
        })
    }

    fn launch(
        &self,
        stream: &mut Stream,
        kernel: &Kernel,
        launch: &Launch,
        args: Args<'_, Buffer>,
    ) -> Result<()> {
        let (function, roles, reduces) = match kernel {
            Kernel::Portable { function, roles, reduces } => (function, roles, *reduces),
            Kernel::Native(native) => return native.launch(stream, launch, args),
        };
        let mut values = Vec::with_capacity(3 * args.len() + 2);
        for (arg, &role) in args.zip(roles) {
            match arg {
                Arg::Scalar(scalar) => values.push(Value::Scalar(scalar)),
                Arg::Buffer { start, len } => {
                    values.extend(Value::place(start));
                    values.extend((role == Role::Table).then(|| Value::count(len)));
                }
            }
        }
        let Launch { rows, cols, .. } = *launch;
        // SAFETY: whoever compiled the kernel vouched for its body. The host has matched the
        // arguments to its signature, from which `source` made the parameters.
        unsafe {
            if reduces {
                return loops::reduce(stream, function, &values, (rows, cols));
            }
            values.extend([rows * cols, cols].map(Value::count));
            loops::each(stream, function, rows * cols, &values)
        }
    }
}
