//! Kernels that the program supplies: portable ones, and OpenCL C.

mod native;
mod source;

use std::sync::Arc;

use hotbay_plugin_api::portable::Packer;
use hotbay_plugin_api::{Args, Form, KernelSource, Kernels, Language, Launch, Result};

use crate::backend::OpenCl;
use crate::buffer::{Buffer, place};
use crate::loops;
use crate::program::{Function, Value};
use crate::stream::Stream;
use native::Native;

pub(crate) enum Kernel {
    Portable { function: Arc<Function>, packer: Packer, reduces: bool },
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
            packer: Packer::new(source),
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
        let (function, packer, reduces) = match kernel {
            Kernel::Portable { function, packer, reduces } => (function, packer, *reduces),
            Kernel::Native(native) => return native.launch(stream, launch, args),
        };
        let mut values = packer.pack(args, Value::Scalar, place);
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
