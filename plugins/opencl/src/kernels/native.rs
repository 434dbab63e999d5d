//! Whole kernels in OpenCL C.

use std::ptr::null_mut;

use hotbay_plugin_api::{Arg, Args, Error, KernelSource, Launch, Param, Result, Role, Span};
use opencl3::kernel as cl;
use opencl3::memory::{self, CL_BUFFER_CREATE_TYPE_REGION};
use opencl3::types::cl_buffer_region;

use crate::buffer::Buffer;
use crate::device::Device;
use crate::discovery::{Info, value};
use crate::driver::{Doing, Handle};
use crate::program::{Function, Value};
use crate::stream::Stream;

pub(crate) struct Native {
    function: Function,
    params: Vec<Param>,
    max_threads: usize,
    /// The block that the code demands, or zeros.
    required_block: [usize; 3],
    /// The room for a last, `__local` parameter, if it has one.
    max_shared_bytes: Option<u64>,
}

impl Native {
    pub(super) fn compile(device: &Device, source: &KernelSource, options: &str) -> Result<Self> {
        let code = std::str::from_utf8(&source.code)
            .map_err(|_| Error::compile("the kernel is not UTF-8", "give OpenCL C as text"))?;
        let program = device.build(code, &format!("-cl-kernel-arg-info {options}"))?;
        let function = program.function(&source.name)?;
        let takes_shared = check_signature(&function, source)?;
        let ask = |name| {
            cl::get_kernel_work_group_data(function.raw(), device.info.id.0, name)
                .doing("asking for a kernel's limits")
        };
        let declared: u64 = value(&ask(cl::CL_KERNEL_LOCAL_MEM_SIZE)?).unwrap_or(0);
        let Some(room) = device.info.local_memory.checked_sub(declared) else {
            let most = device.info.local_memory;
            let message = format!(
                "the kernel declares {declared} bytes of local memory, and this device has {most}"
            );
            return Err(Error::compile(message, "declare less"));
        };
        Ok(Self {
            params: source.params.clone(),
            max_threads: value(&ask(cl::CL_KERNEL_WORK_GROUP_SIZE)?).unwrap_or(1),
            required_block: value(&ask(cl::CL_KERNEL_COMPILE_WORK_GROUP_SIZE)?).unwrap_or_default(),
            max_shared_bytes: takes_shared.then_some(room),
            function,
        })
    }

    pub(super) fn launch(
        &self,
        stream: &Stream,
        launch: &Launch,
        args: Args<'_, Buffer>,
    ) -> Result<()> {
        let info = &stream.device.info;
        let block = launch.block.map(|side| side as usize);
        self.check_shape(info, block, launch.shared_bytes)?;
        let (mut values, mut ranges) = (Vec::with_capacity(args.len() + 1), Vec::new());
        for (arg, param) in args.zip(&self.params) {
            values.push(match arg {
                Arg::Scalar(scalar) => Value::Scalar(scalar),
                Arg::Buffer { len: 0, .. } => Value::Memory(null_mut()),
                Arg::Buffer { start: Span { buffer, offset: 0 }, .. } => {
                    Value::Memory(buffer.memory.raw())
                }
                Arg::Buffer { start, len } => {
                    ranges.push(sub_buffer(info, param, start, len)?);
                    Value::Memory(ranges[ranges.len() - 1].raw())
                }
            });
        }
        // OpenCL refuses a size of 0.
        values.extend(self.max_shared_bytes.map(|_| Value::Local(launch.shared_bytes.max(1))));
        let items = std::array::from_fn(|side| launch.grid[side] as usize * block[side]);
        // SAFETY: whoever compiled the kernel vouched for its code and its signature, and the host
        // has matched the arguments to that. The driver keeps the ranges until the work ends.
        unsafe { stream.launch(&self.function, (items, block), &values) }
    }

    /// The driver would refuse these too, but as a fault that counts against the device.
    fn check_shape(&self, device: &Info, block: [usize; 3], shared_bytes: usize) -> Result<()> {
        let Self { max_threads, required_block, .. } = *self;
        let (sides, room) = (device.max_group_sides, self.max_shared_bytes.unwrap_or(0));
        let less = "ask for no more than that";
        let (message, help) = if block.iter().zip(sides).any(|(&wanted, most)| wanted > most) {
            (format!("the block is {block:?}, and this device allows {sides:?}"), less)
        } else if block.iter().product::<usize>() > max_threads {
            (format!("the block is {block:?}, and this kernel allows {max_threads} threads"), less)
        } else if required_block != [0; 3] && block != required_block {
            (
                format!("the block is {block:?}, and this kernel requires {required_block:?}"),
                "use that",
            )
        } else if shared_bytes as u64 > room {
            let wanted = format!("a block has {shared_bytes} bytes of dynamic shared memory");
            let help = self
                .max_shared_bytes
                .map_or("end its parameters with a `__local` pointer", |_| less);
            (format!("{wanted}, and this kernel allows {room}"), help)
        } else {
            return Ok(());
        };
        Err(Error::invalid(message).with_help(help))
    }
}

/// Whether a `__local` parameter follows those of the signature. A scalar in a buffer's place would
/// crash the driver, so that is refused here.
fn check_signature(function: &Function, source: &KernelSource) -> Result<bool> {
    let (kernel, wanted) = (function.raw(), source.params.len());
    let count = cl::get_kernel_data(kernel, cl::CL_KERNEL_NUM_ARGS).doing("counting parameters")?;
    let count = value::<u32>(&count).unwrap_or(0) as usize;
    let space = |index: usize| {
        let answer =
            cl::get_kernel_arg_data(kernel, index as u32, cl::CL_KERNEL_ARG_ADDRESS_QUALIFIER);
        answer.doing("asking for a parameter's address space").map(|bytes| value::<u32>(&bytes))
    };
    let mismatch = |message| Err(Error::compile(message, "match the signature to the code"));
    let takes_shared =
        count == wanted + 1 && space(wanted)? == Some(cl::CL_KERNEL_ARG_ADDRESS_LOCAL);
    if count != wanted && !takes_shared {
        return mismatch(format!("the code has {count} parameters, and the signature {wanted}"));
    }
    for (index, Param { name, role, .. }) in source.params.iter().enumerate() {
        let (fits, sort) = match space(index)? {
            Some(cl::CL_KERNEL_ARG_ADDRESS_PRIVATE) => (*role == Role::Scalar, "a scalar"),
            Some(cl::CL_KERNEL_ARG_ADDRESS_LOCAL) => (false, "local memory"),
            _ => (*role != Role::Scalar, "a buffer"),
        };
        if !fits {
            return mismatch(format!("the code takes {sort} for the parameter `{name}`"));
        }
    }
    Ok(takes_shared)
}

/// The `len` elements at `start`, as a buffer of their own.
fn sub_buffer(device: &Info, param: &Param, start: Span<'_, Buffer>, len: usize) -> Result<Handle> {
    let (Param { name, data_type, .. }, alignment) = (param, device.alignment);
    if !start.offset.is_multiple_of(alignment) {
        let message = format!(
            "`{name}` starts {} bytes into its buffer, and this device needs a multiple of \
             {alignment}",
            start.offset
        );
        return Err(
            Error::invalid(message).with_help("pass the whole buffer, and the offset as a scalar")
        );
    }
    let region = cl_buffer_region { origin: start.offset, size: len * data_type.size() };
    let (whole, region) = (start.buffer.memory.raw(), (&raw const region).cast());
    // SAFETY: the buffer and the region live, and the result is ours to release.
    unsafe {
        let made = memory::create_sub_buffer(whole, 0, CL_BUFFER_CREATE_TYPE_REGION, region);
        Ok(Handle::new(made.doing("taking a range of a buffer")?, memory::release_mem_object))
    }
}
