//! Compiled kernels, and launching them.

use std::fmt;
use std::sync::Arc;

use hotbay_plugin_api::{Form, KernelSource, Param, Role};
use smallvec::SmallVec;

use super::argument::{Arg, mismatch};
use super::context::Context;
use super::stream::Stream;
use crate::backend::LaunchSize;
use crate::bay::{Command, KernelCell};
use crate::error::{Error, Result};
use crate::task::Task;

/// Compiled code on a device, from [`Context::compile`]. Any stream of the device may run it.
pub struct Kernel {
    cell: Arc<KernelCell>,
    context: Context,
}

impl Drop for Kernel {
    fn drop(&mut self) {
        self.context.bay().release_kernel(&self.cell);
    }
}

impl Context {
    /// Compiles a kernel. The source is kept, to compile it again after a swap.
    ///
    /// # Safety
    ///
    /// The code is as powerful as C. For every launch that the program makes, it must read and
    /// write only inside its arguments, write only where its signature says, race with nothing
    /// and do nothing else that is undefined, such as dividing an integer by zero. A native
    /// kernel's parameters must be those of the signature.
    pub unsafe fn compile(&self, source: &KernelSource) -> Result<Kernel> {
        Kernel::new(self, source)
    }

    /// [`compile`](Self::compile), as a future.
    ///
    /// # Safety
    ///
    /// As for that function.
    pub unsafe fn compile_async(&self, source: &KernelSource) -> Task<Kernel> {
        let (context, source) = (self.clone(), source.clone());
        self.bay().compiling.spawn(move |_| Kernel::new(&context, &source))
    }
}

impl Kernel {
    fn new(context: &Context, source: &KernelSource) -> Result<Self> {
        let (bay, device) = (context.bay(), context.device());
        check_signature(source).map_err(|error| bay.refuse(device, error))?;
        Ok(Self { cell: bay.make_kernel(device, source)?, context: context.clone() })
    }

    /// What it was compiled from.
    pub fn source(&self) -> &KernelSource {
        &self.cell.source
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.source().name).field(&self.cell.device.id()).finish()
    }
}

fn check_signature(source: &KernelSource) -> Result<()> {
    if source.form == Form::NATIVE {
        return Ok(());
    }
    for (index, Param { name, .. }) in source.params.iter().enumerate() {
        let is_word = name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let is_taken = ["i", "row", "col", "cols"].contains(&name.as_str())
            || name.to_lowercase().starts_with("hb_");
        if !is_word || is_taken || source.params[..index].iter().any(|other| other.name == *name) {
            let help = "use distinct C names other than `i`, `row`, `col`, `cols` and `hb_...`";
            return Err(Error::invalid(format!("a parameter cannot be called {name:?}"), help));
        }
    }
    let written: Vec<_> = source.params.iter().filter(|param| param.role.writes()).collect();
    let (message, help) = match written[..] {
        [] => ("the kernel has no output".to_owned(), "declare what it writes with `output`"),
        _ if source.form != Form::REDUCE => return Ok(()),
        [Param { role: Role::Output, .. }] => return Ok(()),
        [Param { name, .. }] => (
            format!("a reduction has one output and nothing that is in-out, as `{name}` is"),
            "declare it with `output`",
        ),
        _ => (
            format!("a reduction has one output, and this one has {}", written.len()),
            "make a reduction for each",
        ),
    };
    Err(Error::invalid(message, help))
}

/// The elements that a portable kernel covers: a length, or `(rows, cols)`. A length is one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    rows: usize,
    cols: usize,
}

impl From<usize> for Extent {
    fn from(len: usize) -> Self {
        Self { rows: 1, cols: len }
    }
}

impl From<(usize, usize)> for Extent {
    fn from((rows, cols): (usize, usize)) -> Self {
        Self { rows, cols }
    }
}

/// The threads that a native kernel runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Grid {
    blocks: [u32; 3],
    threads: [u32; 3],
    shared_bytes: usize,
}

impl Grid {
    /// So many blocks in each dimension, each of so many threads.
    pub fn new(blocks: [u32; 3], threads: [u32; 3]) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }

    /// Gives each block this much dynamic shared memory.
    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }
}

impl Stream {
    /// Queues a portable kernel over `extent`. Each input and output has one element for each
    /// index, but a reduction's output has one for each row.
    pub fn run(
        &self,
        kernel: &Kernel,
        extent: impl Into<Extent>,
        args: &mut [Arg<'_>],
    ) -> Result<()> {
        let Extent { rows, cols } = extent.into();
        let (form, len) = (&kernel.source().form, rows.saturating_mul(cols));
        if *form == Form::NATIVE {
            return Err(
                self.refuse(Error::invalid("this kernel is native", "use `launch`, with a grid"))
            );
        }
        let (size, written) = if *form == Form::REDUCE {
            (LaunchSize::Reduce { rows, cols }, rows)
        } else {
            (LaunchSize::Map { rows, cols }, len)
        };
        self.start(kernel, size, args, |role| match role {
            Role::Table => None,
            role => Some(if role.writes() { written } else { len }),
        })
    }

    /// Queues a native kernel on `grid`. A grid with no threads does nothing.
    ///
    /// An `output` counts as wholly replaced. Declare a range that is only partly written `in_out`,
    /// so that the failure of the work that wrote the rest is not forgotten.
    pub fn launch(&self, kernel: &Kernel, grid: Grid, args: &mut [Arg<'_>]) -> Result<()> {
        if kernel.source().form != Form::NATIVE {
            return Err(
                self.refuse(Error::invalid("this kernel is portable", "use `run`, with an extent"))
            );
        }
        let Grid { blocks, threads, shared_bytes } = grid;
        self.start(kernel, LaunchSize::Native { blocks, threads, shared_bytes }, args, |_| None)
    }

    /// `len_of` gives the length that an argument in some role must have.
    fn start(
        &self,
        kernel: &Kernel,
        size: LaunchSize,
        args: &[Arg<'_>],
        len_of: impl Fn(Role) -> Option<usize>,
    ) -> Result<()> {
        let (kernel, mut arguments) = (&*kernel.cell, SmallVec::<[_; 12]>::new());
        let mut bind = || {
            self.context().device().check_owns(&kernel.device, "kernel")?;
            let (params, given) = (&kernel.source.params, args.len());
            if given != params.len() {
                let message = format!("the kernel takes {} arguments, not {given}", params.len());
                return Err(mismatch(message));
            }
            for (arg, param) in args.iter().zip(params) {
                arguments.push(arg.bind(param, len_of(param.role))?);
            }
            Ok(())
        };
        bind().map_err(|error| self.refuse(error))?;
        self.submit(&Command::Launch { kernel, size, arguments: &arguments })
    }
}
