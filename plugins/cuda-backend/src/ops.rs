//! The built-in operations.

mod built_in;
mod cublas;

use std::sync::Arc;

use cust::sys::CUdeviceptr;
use hotbay_plugin_api::{DataType, Matmul, Op, Ops, Result, Scalar, Span};

pub(crate) use built_in::BuiltIns;
pub(crate) use cublas::{Blas, BlasHandle};

use crate::memory::{self, Buffer};
use crate::module::Function;
use crate::stream::Stream;
use crate::{Cuda, loops};

/// `TILE` in `ops.cu`.
const TILE: usize = 64;
/// The size of its `Pack`.
const PACK: usize = 16;

/// Every type has every operation. A product or a sum may also be stored widened.
fn is_supported<R>(op: &Op<R>) -> bool {
    built_in::has_type(op.types().0) && op.has_usual_types()
}

impl Ops for Cuda {
    fn supports(&self, _: u32, op: &Op<()>) -> bool {
        is_supported(op)
    }

    fn run(&self, stream: &mut Stream, op: Op<Span<'_, Buffer>>) -> Result<()> {
        let op = op.map(memory::address);
        if !is_supported(&op) {
            return Err(op.unsupported());
        }
        if let Op::Matmul(op) = &op
            && self.blas.try_matmul(stream, op)?
        {
            return Ok(());
        }
        let (input, output) = op.types();
        let gpu = Arc::clone(&stream.gpu);
        let own = gpu.built_ins.get(&gpu.context, input)?;
        let zip = |function: &Function, [a, b, c]: [u64; 3], addresses: u64, len: usize| {
            let in_pack = PACK / input.size();
            let packs = if addresses.is_multiple_of(PACK as u64) { len / in_pack } else { 0 };
            let shape = loops::each(packs.max(len - packs * in_pack));
            // SAFETY: these are the parameters in `ops.cu`; see `memory::address`.
            unsafe { function.launch(stream, shape, &[a, b, c, len as u64, packs as u64]) }
        };
        match op {
            Op::Add(op) => zip(&own.add, [op.a, op.b, op.out], op.a | op.b | op.out, op.len),
            Op::Mul(op) => zip(&own.mul, [op.a, op.b, op.out], op.a | op.b | op.out, op.len),
            Op::Axpy(op) => zip(&own.axpy, [op.x, op.alpha.bits(), op.y], op.x | op.y, op.len),
            Op::Sum(op) => {
                let slots = [op.input, op.out, (output != input).into()];
                // SAFETY: these are the parameters in `ops.cu`; see `memory::address`.
                unsafe { loops::reduce(stream, &own.sum, &slots, (op.rows, op.cols)) }
            }
            // SAFETY: these are the parameters in `ops.cu`; see `memory::address`.
            Op::Max(op) => unsafe {
                loops::reduce(stream, &own.max, &[op.input, op.out], (op.rows, op.cols))
            },
            Op::Matmul(op) => matmul(stream, &own.matmul, &op),
            _ => Err(op.unsupported()),
        }
    }
}

fn matmul(stream: &Stream, function: &Function, op: &Matmul<CUdeviceptr>) -> Result<()> {
    let Matmul { m, k, n, batch, a, b, c, .. } = *op;
    let mut slots = Vec::with_capacity(18);
    for factor in [a, b] {
        let (row, col) = factor.steps();
        slots.extend([factor.data, row as u64, col as u64, factor.stride as u64]);
    }
    let wide = op.output_type != op.input_type;
    slots.extend([c.data, c.leading as u64, c.stride as u64, wide.into()]);
    slots.extend([m, k, n, batch].map(|size| size as u64));
    slots.extend(op.scales().map(Scalar::bits));
    let tiles = batch * m.div_ceil(TILE) * n.div_ceil(TILE);
    // SAFETY: these are the parameters in `ops.cu`; see `memory::address`.
    unsafe { function.launch(stream, loops::blocks(tiles), &slots) }
}

/// Queues a fill with a pattern of eight bytes, which the driver cannot do.
pub(crate) fn fill(stream: &Stream, to: CUdeviceptr, pattern: u64, count: usize) -> Result<()> {
    let own = stream.gpu.built_ins.get(&stream.gpu.context, DataType::U64)?;
    // SAFETY: these are the parameters in `ops.cu`; see `memory::address`.
    unsafe { own.fill.launch(stream, loops::each(count), &[to, pattern, count as u64]) }
}
