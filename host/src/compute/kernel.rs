//! Compiled kernels, and launching them.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hotbay_plugin_api::{DataType, Element, Form, KernelSource, Param, Role, Scalar, abi};
use smallvec::SmallVec;

use super::buffer::Region;
use super::device::{Device, Use};
use super::release::Key;
use super::usage::Usage;
use super::{Buffer, Context, Slice, SliceMut, Stream};
use crate::backend::Instance;
use crate::error::{Error, Result};

/// A kernel as the register has it.
pub(super) struct KernelCell {
    /// Changed only while every gate is closed.
    pub(super) raw: AtomicU64,
    usage: Usage,
    pub(super) device: Arc<Device>,
    pub(super) source: KernelSource,
}

/// Compiled code on a device, from [`Context::compile`]. Any stream of the device may run it.
pub struct Kernel {
    context: Context,
    cell: Arc<KernelCell>,
    key: usize,
}

impl Drop for Kernel {
    fn drop(&mut self) {
        self.context.bay().release_used(Key::Kernel(self.key), &self.cell.usage);
    }
}

impl Kernel {
    pub(super) fn new(context: &Context, source: &KernelSource) -> Result<Self> {
        let device = context.device();
        let compile = |instance: &Instance, device| {
            check_signature(source).and_then(|()| instance.compile(device, source))
        };
        context.bay().make(device, compile, Instance::destroy_kernel, |registry, _, raw| {
            if source.form != Form::NATIVE {
                device.note(Use::KERNELS);
            }
            let cell = Arc::new(KernelCell {
                raw: AtomicU64::new(raw),
                usage: Usage::new(),
                device: device.clone(),
                source: source.clone(),
            });
            Self { context: context.clone(), key: registry.kernels.insert(cell.clone()), cell }
        })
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
        let is_word = name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let is_taken = ["i", "row", "col", "cols"].contains(&name.as_str())
            || name.to_lowercase().starts_with("hb_");
        if !is_word || is_taken || source.params[..index].iter().any(|other| other.name == *name) {
            let help = "use distinct C names other than `i`, `row`, `col`, `cols` and `hb_...`";
            return Err(Error::invalid(format!("a parameter cannot be called {name:?}"), help));
        }
    }
    let written: Vec<_> =
        source.params.iter().map(|param| param.role).filter(|role| role.writes()).collect();
    if written.is_empty() || (source.form == Form::REDUCE && written != [Role::Output]) {
        let message = format!("the kernel writes to {} parameters", written.len());
        return Err(Error::invalid(
            message,
            "give a map at least one output, and a reduction exactly one",
        ));
    }
    Ok(())
}

/// One argument of a kernel: a scalar, `&Buffer`, `&mut Buffer` or a slice. See [`args!`](crate::args).
pub struct Arg<'a>(Value<'a>);

impl fmt::Debug for Arg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Value::Scalar(scalar) => scalar.fmt(f),
            Value::Range { data_type, len, .. } => write!(f, "[{data_type}; {len}]"),
        }
    }
}

enum Value<'a> {
    Scalar(Scalar),
    Range { region: Region<'a>, data_type: DataType, len: usize, writable: bool },
}

/// Lists a kernel's arguments, as in `args![2.0_f32, &x, &mut out]`.
#[macro_export]
macro_rules! args {
    ($($argument:expr),* $(,)?) => {
        &mut [$($crate::Arg::from($argument)),*]
    };
}

impl<'a> Arg<'a> {
    fn range<T: Element>(slice: Slice<'a, T>, writable: bool) -> Self {
        Self(Value::Range { region: slice.region, data_type: T::TYPE, len: slice.len(), writable })
    }

    /// The range, and whether it may be written, unless this is a scalar.
    pub(super) fn region(&self) -> Option<(Region<'a>, bool)> {
        if let Value::Range { region, writable, .. } = self.0 {
            Some((region, writable))
        } else {
            None
        }
    }

    /// Valid only inside a stream's gate.
    fn raw(&self) -> abi::Argument {
        match self.0 {
            Value::Scalar(scalar) => abi::Argument {
                data_type: scalar.data_type().code(),
                scalar: scalar.bits(),
                ..Default::default()
            },
            Value::Range { region, data_type, len, .. } => abi::Argument {
                data_type: data_type.code(),
                reserved: 0,
                scalar: 0,
                data: region.raw(),
                len: len as u64,
            },
        }
    }

    /// `wanted` is the length that the parameter must have, if any.
    fn check(&self, param: &Param, wanted: Option<usize>) -> Result<()> {
        let problem = match self.0 {
            Value::Scalar(_) if param.role != Role::Scalar => "a buffer, not a scalar".to_owned(),
            Value::Range { .. } if param.role == Role::Scalar => {
                "a scalar, not a buffer".to_owned()
            }
            Value::Scalar(scalar) if scalar.data_type() != param.data_type => {
                format!("{}, not {}", param.data_type, scalar.data_type())
            }
            Value::Range { data_type, .. } if data_type != param.data_type => {
                format!("{}, not {data_type}", param.data_type)
            }
            Value::Range { writable: false, .. } if param.role.writes() => {
                "`&mut`, since it is written".to_owned()
            }
            Value::Range { len, .. } if wanted.is_some_and(|wanted| wanted != len) => {
                format!("{} elements, not {len}", wanted.unwrap_or(0))
            }
            _ => return Ok(()),
        };
        Err(mismatch(format!("the parameter `{}` takes {problem}", param.name)))
    }
}

fn mismatch(message: String) -> Error {
    Error::invalid(message, "match the arguments to the kernel's signature, in order")
}

impl<T: Element> From<T> for Arg<'_> {
    fn from(value: T) -> Self {
        Self(Value::Scalar(Scalar::new(value)))
    }
}

impl<'a, T: Element> From<Slice<'a, T>> for Arg<'a> {
    fn from(slice: Slice<'a, T>) -> Self {
        Self::range(slice, false)
    }
}

impl<'a, T: Element> From<SliceMut<'a, T>> for Arg<'a> {
    fn from(slice: SliceMut<'a, T>) -> Self {
        Self::range(slice.0, true)
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for Arg<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self::range(buffer.into(), false)
    }
}

impl<'a, T: Element> From<&'a mut Buffer<T>> for Arg<'a> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Self::range(Slice::from(&*buffer), true)
    }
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
        let written = if *form == Form::REDUCE { rows } else { len };
        let launch = abi::Launch { rows: rows as u64, cols: cols as u64, ..Default::default() };
        self.start(kernel, (written > 0).then_some(&launch), args, |role| match role {
            Role::Table => None,
            role => Some(if role.writes() { written } else { len }),
        })
    }

    /// Queues a native kernel on `grid`. A grid with no threads does nothing.
    pub fn launch(&self, kernel: &Kernel, grid: Grid, args: &mut [Arg<'_>]) -> Result<()> {
        if kernel.source().form != Form::NATIVE {
            return Err(
                self.refuse(Error::invalid("this kernel is portable", "use `run`, with an extent"))
            );
        }
        let Grid { blocks, threads, shared_bytes } = grid;
        let launch = abi::Launch {
            grid: blocks,
            block: threads,
            shared_bytes: shared_bytes as u64,
            ..Default::default()
        };
        self.start(
            kernel,
            (!blocks.contains(&0) && !threads.contains(&0)).then_some(&launch),
            args,
            |_| None,
        )
    }

    /// With no `launch`, it only checks.
    fn start(
        &self,
        kernel: &Kernel,
        launch: Option<&abi::Launch>,
        args: &[Arg<'_>],
        len_of: impl Fn(Role) -> Option<usize>,
    ) -> Result<()> {
        let params = &kernel.source().params;
        let checked = self.context().check_owns(&kernel.context, "kernel").and_then(|()| {
            if args.len() != params.len() {
                return Err(mismatch(format!(
                    "the kernel takes {} arguments, not {}",
                    params.len(),
                    args.len()
                )));
            }
            args.iter()
                .zip(params)
                .try_for_each(|(arg, param)| arg.check(param, len_of(param.role)))
        });
        checked.map_err(|error| self.refuse(error))?;
        self.acquire_usage(&kernel.cell.usage, false)?;
        for (arg, param) in args.iter().zip(params) {
            arg.region().map_or(Ok(()), |(region, _)| self.acquire(region, param.role.writes()))?;
        }
        self.submit(|instance, stream| {
            let Some(launch) = launch else { return Ok(()) };
            let raw: SmallVec<[_; 12]> = args.iter().map(Arg::raw).collect();
            instance.launch(stream, kernel.cell.raw.load(Relaxed), launch, &raw)
        })
    }
}
