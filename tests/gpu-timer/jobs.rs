//! Each job, as a program would write it.

use hotbay::{
    Buffer, DataType, Element, Grid, Kernel, KernelSource, Language, Matmul, MemoryKind, Stream,
    args,
};
use hotbay_plugin_api::{Reduction, bf16, f16};
use serde::Deserialize;

use crate::{Result, bare};

/// The kernel that both kinds of launch run, on one thread.
const PTX: &str = include_str!("../cuda/rig/reverse.ptx");

#[derive(Deserialize, PartialEq)]
pub struct Job {
    pub kind: String,
    data_type: DataType,
    rows: usize,
    cols: usize,
    pub queueing_only: bool,
}

/// Makes so many calls.
pub type Work = Box<dyn FnMut(&Stream, u32) -> Result<()>>;

fn repeated(mut call: impl FnMut(&Stream) -> hotbay::Result<()> + 'static) -> Result<Work> {
    Ok(Box::new(move |stream, calls| Ok((0..calls).try_for_each(|_| call(stream))?)))
}

fn compile(stream: &Stream, source: &KernelSource) -> hotbay::Result<Kernel> {
    // SAFETY: every kernel here stays inside its arguments.
    unsafe { stream.context().compile(source) }
}

/// Values between -1 and 1. A GPU multiplies zeros faster than real data.
fn noise<T: Element>(stream: &Stream, len: usize) -> Result<Buffer<T>> {
    let body =
        "u32 h = (u32)i * 2654435761u; h = (h ^ h >> 15) * 2246822519u; out = (i32)h * 0x1p-31f";
    let (source, mut out) = (KernelSource::map(body).output::<T>("out"), stream.alloc(len)?);
    stream.run(&compile(stream, &source)?, len, args![&mut out])?;
    Ok(out)
}

impl Job {
    pub fn prepare(&self, stream: &Stream) -> Result<Work> {
        match self.data_type {
            DataType::F32 => self.prepare_as::<f32>(stream),
            DataType::F16 => self.prepare_as::<f16>(stream),
            DataType::Bf16 => self.prepare_as::<bf16>(stream),
            other => Err(format!("no job is of {other}").into()),
        }
    }

    fn prepare_as<T: Element>(&self, stream: &Stream) -> Result<Work> {
        let Self { rows, cols, .. } = *self;
        let len = rows * cols;
        let mut x = noise::<T>(stream, len)?;
        let (mut out, mut totals) = (stream.alloc::<T>(len)?, stream.alloc::<T>(rows)?);
        match self.kind.as_str() {
            "launch" => {
                let source = KernelSource::native(Language::PTX, "reverse", PTX);
                let source =
                    source.in_out::<T>("data").scalar::<f32>("scale").scalar::<u32>("start");
                let (kernel, grid) = (compile(stream, &source)?, Grid::new([1; 3], [1; 3]));
                repeated(move |on| {
                    on.launch(&kernel, grid.shared_bytes(4), args![&mut x, 1.0_f32, 0_u32])
                })
            }
            "bare-launch" => bare::launches(stream, PTX, x),
            "matmul" => {
                let weights = noise::<T>(stream, cols * cols)?;
                let shape = Matmul::new(rows, cols, cols).transpose_b();
                repeated(move |on| on.matmul(shape, &x, &weights, &mut out))
            }
            "copy" => repeated(move |on| on.copy(&x, &mut out)),
            "add" => {
                let y = noise::<T>(stream, len)?;
                repeated(move |on| on.add(&x, &y, &mut out))
            }
            "map" => {
                let source = KernelSource::map("out = fmax(x, 0)").input::<T>("x");
                let kernel = compile(stream, &source.output::<T>("out"))?;
                repeated(move |on| on.run(&kernel, len, args![&x, &mut out]))
            }
            "map-by-column" => {
                let source = KernelSource::map("out = x + at(bias, col)").input::<T>("x");
                let kernel = compile(stream, &source.table::<T>("bias").output::<T>("out"))?;
                let bias = noise::<T>(stream, cols)?;
                repeated(move |on| on.run(&kernel, (rows, cols), args![&x, &bias, &mut out]))
            }
            "sum" => repeated(move |on| on.sum(&x, &mut totals)),
            "max" => repeated(move |on| on.max(&x, &mut totals)),
            "squares" => {
                let source = KernelSource::reduce(Reduction::Sum, "out = x * x").input::<T>("x");
                let kernel = compile(stream, &source.output::<T>("out"))?;
                repeated(move |on| on.run(&kernel, (rows, cols), args![&x, &mut totals]))
            }
            "upload" => {
                let values = stream.download(&x)?;
                repeated(move |on| on.write(&values, &mut out))
            }
            "download" => {
                let mut values = stream.download(&x)?;
                repeated(move |on| on.read(&x, &mut values))
            }
            "upload-pinned" => {
                let pinned = stream.context().alloc_in::<T>(MemoryKind::Pinned, len)?;
                repeated(move |on| on.copy(&pinned, &mut out))
            }
            "allocating-loop" => repeated(move |on| {
                let (mut twice, mut totals) = (on.alloc::<T>(len)?, on.alloc::<T>(rows)?);
                on.add(&x, &x, &mut twice)?;
                on.sum(&twice, &mut totals)
            }),
            other => Err(format!("there is no job called {other}").into()),
        }
    }
}
