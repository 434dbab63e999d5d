//! Portable kernels: compiled by the system's C compiler, and run on the workers.

mod compiler;
mod source;

use std::ops::Range;

use hotbay_plugin_api::portable::{self, Packer};
use hotbay_plugin_api::{
    Args, Error, Form, HostMemory, KernelSource, Kernels, Launch, Result, Scalar,
};
use libloading::Library;

pub(crate) use compiler::{Compiler, locate};

use crate::Cpu;
use crate::memory::Place;
use crate::ops::reduce;
use crate::stream::Stream;

/// Elements that one worker takes at a time.
const PIECE: usize = 1 << 14;

/// Points to the values that a launch passes, which take eight bytes each.
type Slots = *const u64;

/// The functions that `loops.c` defines.
#[derive(Clone, Copy)]
enum Entry {
    Map(unsafe extern "C" fn(Slots, cols: i64, start: i64, end: i64)),
    Reduce {
        part: unsafe extern "C" fn(Slots, row: i64, cols: i64, start: i64, end: i64) -> u64,
        finish: unsafe extern "C" fn(Slots, row: i64, parts: *const u64, count: i64),
    },
}

/// A loaded kernel.
pub struct Kernel {
    entry: Entry,
    packer: Packer,
    /// The body may loop, so even one element may take long.
    loops: bool,
    _library: Library,
}

impl Kernels for Cpu {
    type Kernel = Kernel;

    fn compile(&self, _: u32, source: &KernelSource) -> Result<Kernel> {
        let library = self.compiler.as_ref().map_err(Error::clone)?.build(source)?;
        // SAFETY: these are the signatures in `loops.c`, and the kernel keeps the library open.
        let entry = unsafe {
            if source.form == Form::MAP {
                library.get(b"hb_map").map(|map| Entry::Map(*map))
            } else {
                let (part, finish) = (library.get(b"hb_part"), library.get(b"hb_finish"));
                part.and_then(|part| Ok(Entry::Reduce { part: *part, finish: *finish? }))
            }
        };
        Ok(Kernel {
            entry: entry
                .map_err(|error| Error::compile(error.to_string(), "check the body's braces"))?,
            packer: Packer::new(source),
            loops: portable::may_loop(source),
            _library: library,
        })
    }

    fn launch(
        &self,
        stream: &mut Stream,
        kernel: &Kernel,
        launch: &Launch,
        args: Args<'_, HostMemory>,
    ) -> Result<()> {
        let address = |start| [Place::of(start).at::<u8>(0).expose_provenance() as u64];
        let slots = kernel.packer.pack(args, Scalar::bits, address);
        let (&Launch { rows, cols, .. }, &Kernel { entry, loops, .. }) = (launch, kernel);
        let len = rows * cols;
        let nanoseconds = if loops { usize::MAX } else { len.max(rows) };
        // In the calls below, whoever compiled the kernel vouched for its body. The host has
        // matched the arguments to the signature and the extent, and keeps them and the kernel
        // alive until the work ends.
        stream.submit(nanoseconds, move |workers| match entry {
            Entry::Map(map) => {
                let piece =
                    if loops { len.div_ceil(8 * workers.count()).min(PIECE) } else { PIECE };
                workers.split(len, piece, |Range { start, end }| {
                    // SAFETY: see above. Each range has one worker.
                    unsafe { map(slots.as_ptr(), cols as i64, start as i64, end as i64) }
                })
            }
            Entry::Reduce { part, finish } => reduce::by_rows(
                workers,
                (rows, cols),
                // SAFETY: see above. The range is inside the row.
                |row, Range { start, end }| unsafe {
                    part(slots.as_ptr(), row as i64, cols as i64, start as i64, end as i64)
                },
                // SAFETY: see above. Each row is finished once.
                |row, parts| unsafe {
                    finish(slots.as_ptr(), row as i64, parts.as_ptr(), parts.len() as i64)
                },
            ),
        })
    }
}
