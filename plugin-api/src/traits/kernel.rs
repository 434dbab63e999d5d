//! Code that the program supplies.

use std::marker::PhantomData;

use super::{Memory, Span};
use crate::{DataType, KernelSource, Result, Scalar, abi, glue};

/// Compiles and runs kernels. [`portable`](crate::portable) turns a portable kernel into C.
pub trait Kernels: Memory {
    /// Compiled code. It is dropped only when no queued work uses it.
    type Kernel: Send + Sync + 'static;

    /// Builds a kernel. Code that does not compile is [`Error::compile`](crate::Error::compile),
    /// with the compiler's words.
    fn compile(&self, device: u32, source: &KernelSource) -> Result<Self::Kernel>;

    /// Queues a run. The arguments match the source's parameters, in order.
    fn launch(
        &self,
        stream: &mut Self::Stream,
        kernel: &Self::Kernel,
        launch: &Launch,
        args: Args<'_, Self::Buffer>,
    ) -> Result<()>;
}

/// How much of a kernel to run.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Launch {
    /// For a map or a reduction: rows, never 0.
    pub rows: usize,
    /// For a map or a reduction: elements in each row. Only a reduction's may be 0.
    pub cols: usize,
    /// For a native kernel: blocks in each dimension, none 0.
    pub grid: [u32; 3],
    /// For a native kernel: threads of a block in each dimension, none 0.
    pub block: [u32; 3],
    /// For a native kernel: bytes of dynamic shared memory for each block.
    pub shared_bytes: usize,
}

/// One argument of a launch.
#[derive(Debug)]
pub enum Arg<'a, B> {
    /// A value.
    Scalar(Scalar),
    /// A range of a buffer.
    Buffer {
        /// Where it starts.
        start: Span<'a, B>,
        /// Elements in it.
        len: usize,
    },
}

/// The arguments of a launch, in order.
#[derive(Debug)]
pub struct Args<'a, B> {
    raw: std::slice::Iter<'a, abi::Argument>,
    buffers: PhantomData<&'a B>,
}

impl<'a, B> Args<'a, B> {
    /// Returns `None` if an argument's type is unknown.
    ///
    /// # Safety
    ///
    /// Every buffer in `raw` must be the handle of a `B` that lives for `'a`.
    pub(crate) unsafe fn new(raw: &'a [abi::Argument]) -> Option<Self> {
        (raw.iter().all(|arg| DataType::from_code(arg.data_type).is_some()))
            .then(|| Self { raw: raw.iter(), buffers: PhantomData })
    }
}

impl<'a, B> Iterator for Args<'a, B> {
    type Item = Arg<'a, B>;

    fn next(&mut self) -> Option<Self::Item> {
        let raw = self.raw.next()?;
        if raw.data.buffer == 0 {
            let data_type = DataType::from_code(raw.data_type)?;
            return Some(Arg::Scalar(Scalar::from_bits(data_type, raw.scalar)));
        }
        // SAFETY: `new` was promised live handles.
        let start = unsafe { glue::span(raw.data) }.ok()?;
        Some(Arg::Buffer { start, len: raw.len as usize })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.raw.size_hint()
    }
}

impl<B> ExactSizeIterator for Args<'_, B> {}
