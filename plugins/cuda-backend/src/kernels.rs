//! Kernels that the program supplies: portable, CUDA C, PTX and cubin.

use std::sync::Arc;

use hotbay_plugin_api::portable::Packer;
use hotbay_plugin_api::{
    Args, Error, Form, KernelSource, Kernels, Language, Launch, Result, Scalar,
};

use crate::backend::{Cuda, Device};
use crate::buffer::{self, Buffer};
use crate::discovery::DeviceInfo;
use crate::driver::{self, Function, Module, Shape};
use crate::stream::Stream;
use crate::toolkit::nvrtc::Built;
use crate::{loops, portable};

/// A loaded kernel.
pub struct Kernel {
    function: Arc<Function>,
    packer: Packer,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A thread takes `pack` elements at a time, as does a reduction's.
    Map {
        pack: usize,
    },
    Reduce {
        pack: usize,
    },
    Native {
        max_threads: u32,
        max_shared_bytes: u32,
    },
}

impl Device {
    fn build(&self, source: &KernelSource) -> Result<Built> {
        let compiler = || self.compiler.as_ref().map_err(Error::clone);
        let precompiled = || Ok(Built { entry: source.name.clone(), image: source.code.clone() });
        let is = |language| source.form == Form::NATIVE && source.language == language;
        if is(Language::PTX) || is(Language::CUDA_C) {
            let text = std::str::from_utf8(&source.code).map_err(|_| {
                Error::compile("the kernel is not UTF-8", "give a binary as `cubin`")
            })?;
            if is(Language::PTX) {
                precompiled()
            } else {
                compiler()?.build_native(text, &source.name)
            }
        } else if is(Language::CUBIN) {
            if !driver::is_whole(&source.code) {
                let help = "give all of the file that `nvcc -cubin` or `nvcc -fatbin` wrote";
                return Err(Error::compile("the kernel is not a whole cubin", help));
            }
            precompiled()
        } else {
            // This refuses every other form and language.
            let text = portable::whole_file(source)?;
            compiler()?.build_portable(&text, portable::ENTRY)
        }
    }
}

impl Kernels for Cuda {
    type Kernel = Kernel;

    fn compile(&self, device: u32, source: &KernelSource) -> Result<Kernel> {
        let gpu = self.gpu(device)?;
        let load = || {
            let built = self.device(device)?.build(source)?;
            let load = || Module::load(&gpu.context, &built.image)?.function(&built.entry);
            let mut function = gpu.pool.with_room(load)?;
            function.name.clone_from(&source.name);
            Ok(function)
        };
        // A native kernel may have variables, which must start afresh.
        let function = if source.form == Form::NATIVE {
            load().map(Arc::new)
        } else {
            gpu.recent.get(source, load)
        }?;
        let kind = if source.form == Form::NATIVE {
            let shared = gpu.info.max_shared_memory_per_block;
            let max_shared_bytes = function.allow_shared_memory(shared)?;
            Kind::Native { max_threads: function.max_threads()?, max_shared_bytes }
        } else if source.form == Form::MAP {
            Kind::Map { pack: portable::pack(source) }
        } else {
            Kind::Reduce { pack: portable::pack(source) }
        };
        Ok(Kernel { function, packer: Packer::new(source), kind })
    }

    fn launch(
        &self,
        stream: &mut Stream,
        kernel: &Kernel,
        launch: &Launch,
        args: Args<'_, Buffer>,
    ) -> Result<()> {
        let Kernel { function, packer, kind } = kernel;
        let mut slots = packer.pack(args, Scalar::bits, |start| [buffer::address(start)]);
        let Launch { rows, cols, .. } = *launch;
        let shape = match *kind {
            Kind::Map { pack } => {
                let cols = cols as u64;
                slots.extend([rows as u64 * cols, cols, u64::MAX / cols.max(1)]);
                loops::each((rows * cols as usize).div_ceil(pack))
            }
            Kind::Reduce { pack } => {
                // SAFETY: as below.
                return unsafe { loops::reduce(stream, function, &slots, (rows, cols), pack) };
            }
            Kind::Native { max_threads, max_shared_bytes } => {
                shape(launch, &stream.gpu.info, max_threads, max_shared_bytes)?
            }
        };
        // SAFETY: whoever compiled the kernel vouched for its code and its signature. The host has
        // matched the arguments to that, and keeps them and the kernel until the work ends.
        unsafe { stream.launch(function, shape, &slots) }
    }
}

/// The driver would refuse these launches too, but only with "invalid argument".
fn shape(launch: &Launch, device: &DeviceInfo, threads: u32, shared: u32) -> Result<Shape> {
    let Launch { grid, block, shared_bytes, .. } = *launch;
    let refuse = |message| Err(Error::invalid(message).with_help("ask for no more than that"));
    for (what, wanted, most) in
        [("grid", grid, device.max_grid), ("block", block, device.max_block)]
    {
        if wanted.iter().zip(&most).any(|(wanted, most)| wanted > most) {
            return refuse(format!("the {what} is {wanted:?}, and this GPU allows {most:?}"));
        }
    }
    let wanted: u64 = block.map(u64::from).iter().product();
    if wanted > threads.into() {
        return refuse(format!("a block has {wanted} threads, and this kernel allows {threads}"));
    }
    if shared_bytes > shared as usize {
        let wanted = format!("a block has {shared_bytes} bytes of dynamic shared memory");
        return refuse(format!("{wanted}, and this kernel allows {shared}"));
    }
    Ok(Shape { grid, block, shared_bytes: shared_bytes as u32 })
}
