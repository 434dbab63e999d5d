//! Builds OpenCL C, and passes its kernels their arguments.

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use hotbay_plugin_api::driver::lock;
use hotbay_plugin_api::{Error, Result, Scalar};
use opencl3::error_codes as codes;
use opencl3::kernel::{create_kernel, release_kernel, set_kernel_arg};
use opencl3::program as cl;
use opencl3::types::{cl_kernel, cl_mem};

use crate::discovery;
use crate::driver::{Doing, Handle, Raw, failure};

pub(crate) struct Program(Handle);

impl Program {
    pub(crate) fn build(context: Raw, Raw(id): Raw, source: &str, options: &str) -> Result<Self> {
        let c_string = |text| {
            CString::new(text)
                .map_err(|_| Error::compile("the kernel holds a NUL byte", "remove it"))
        };
        // OpenCL takes a length of 0 to mean a C string, and cl3 passes more than one text wrongly.
        let (source, options) = (c_string(format!("{source}\n"))?, c_string(options.to_owned())?);
        let made = cl::create_program_with_source(context.0, &[&source.to_string_lossy()]);
        // SAFETY: the new program is ours to release.
        let program = unsafe { Handle::new(made.doing("making a program")?, cl::release_program) };
        match cl::build_program(program.raw(), &[id], &options, None, null_mut()) {
            Ok(()) => Ok(Self(program)),
            Err(codes::CL_BUILD_PROGRAM_FAILURE) => {
                let log = cl::get_program_build_data(program.raw(), id, cl::CL_PROGRAM_BUILD_LOG);
                let log = discovery::text(&log.unwrap_or_default());
                Err(Error::compile(
                    format!("the kernel does not compile:\n{log}"),
                    "correct its code",
                ))
            }
            Err(codes::CL_INVALID_BUILD_OPTIONS) => Err(Error::compile(
                format!("the compiler refuses the options {options:?}"),
                "correct the setting `build_options`",
            )),
            Err(status) => Err(failure("building a program", status)),
        }
    }

    /// The kernel called `name`, which keeps the program alive.
    pub(crate) fn function(&self, name: &str) -> Result<Function> {
        let named = CString::new(name).map_err(|_| codes::CL_INVALID_KERNEL_NAME);
        match named.and_then(|name| create_kernel(self.0.raw(), &name)) {
            // SAFETY: the new kernel is ours to release.
            Ok(kernel) => Ok(Function(Mutex::new(unsafe { Handle::new(kernel, release_kernel) }))),
            Err(codes::CL_INVALID_KERNEL_NAME) => Err(Error::compile(
                format!("the code has no kernel called `{name}`"),
                "name a function that is declared `__kernel`",
            )),
            Err(status) => Err(failure("making a kernel", status)),
        }
    }
}

/// One argument, as the driver takes it.
#[derive(Clone, Copy)]
pub(crate) enum Value {
    Scalar(Scalar),
    /// A buffer, or null.
    Memory(cl_mem),
    /// So many bytes of local memory.
    Local(usize),
}

impl Value {
    /// An `i64`.
    pub(crate) fn count(count: usize) -> Self {
        Self::Scalar(Scalar::new(count as i64))
    }
}

/// A kernel. Its arguments are part of it, so setting them and queueing it take a lock.
pub(crate) struct Function(Mutex<Handle>);

impl Function {
    /// For queries, which need no lock. It is valid while `self` is.
    pub(crate) fn raw(&self) -> cl_kernel {
        lock(&self.0).raw()
    }

    /// Sets the arguments, and keeps them so while `enqueue` queues the kernel.
    ///
    /// # Safety
    ///
    /// `values` must fit the parameters, and their buffers must live.
    pub(crate) unsafe fn with_arguments(
        &self,
        values: &[Value],
        enqueue: impl FnOnce(cl_kernel) -> Result<()>,
    ) -> Result<()> {
        let kernel = lock(&self.0);
        for (index, value) in (0..).zip(values) {
            let bits;
            let (size, start) = match value {
                Value::Scalar(scalar) => {
                    bits = scalar.bits();
                    (scalar.data_type().size(), (&raw const bits).cast())
                }
                Value::Memory(memory) => (size_of::<cl_mem>(), std::ptr::from_ref(memory).cast()),
                Value::Local(size) => (*size, null()),
            };
            // SAFETY: the caller's promise. The driver copies the `size` bytes at `start`.
            match unsafe { set_kernel_arg(kernel.raw(), index, size, start) } {
                Err(codes::CL_INVALID_ARG_SIZE) => {
                    let message =
                        format!("the kernel's parameter {index} does not have {size} bytes");
                    return Err(
                        Error::invalid(message).with_help("match the signature to the code")
                    );
                }
                set => set.doing("passing an argument")?,
            }
        }
        enqueue(kernel.raw())
    }
}
