//! The built-in operations.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cust::sys::CUdeviceptr;
use hotbay_plugin_api::{Error, Matmul, Op, Ops, Result, Scalar, Span};

use crate::backend::Cuda;
use crate::buffer::{self, Buffer};
use crate::driver::Function;
use crate::stream::Stream;
use crate::toolkit::cublas::{Gemm, Outcome};
use crate::{built_in, loops};

/// `TILE` in `ops.cu`.
const TILE: usize = 64;

/// Every type has every operation. A product or a sum may also be stored widened.
fn is_supported<R>(op: &Op<R>) -> bool {
    built_in::has_type(op.types().0) && op.has_usual_types()
}

impl Ops for Cuda {
    fn supports(&self, _: u32, op: &Op<()>) -> bool {
        is_supported(op)
    }

    fn run(&self, stream: &mut Stream, op: Op<Span<'_, Buffer>>) -> Result<()> {
        let op = op.map(buffer::address);
        if !is_supported(&op) {
            return Err(op.unsupported());
        }
        if let Op::Matmul(op) = &op
            && try_cublas(stream, op)?
        {
            return Ok(());
        }
        let (input, output) = op.types();
        let gpu = Arc::clone(&stream.gpu);
        let own = gpu.built_ins(input)?;
        let pack = loops::PACK_BYTES / input.size();
        let zip = |function: &Function, [a, b, c]: [u64; 3], len: usize| {
            let shape = loops::each(len.div_ceil(pack));
            // SAFETY: these are the parameters in `ops.cu`; see `buffer::address`.
            unsafe { stream.launch(function, shape, &[a, b, c, len as u64]) }
        };
        match op {
            Op::Add(op) => zip(&own.add, [op.a, op.b, op.out], op.len),
            Op::Mul(op) => zip(&own.mul, [op.a, op.b, op.out], op.len),
            Op::Axpy(op) => zip(&own.axpy, [op.x, op.alpha.bits(), op.y], op.len),
            Op::Sum(op) => {
                let slots = [op.input, op.out, (output != input).into()];
                // SAFETY: these are the parameters in `ops.cu`; see `buffer::address`.
                unsafe { loops::reduce(stream, &own.sum, &slots, (op.rows, op.cols), pack) }
            }
            // SAFETY: these are the parameters in `ops.cu`; see `buffer::address`.
            Op::Max(op) => unsafe {
                loops::reduce(stream, &own.max, &[op.input, op.out], (op.rows, op.cols), pack)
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
    // SAFETY: these are the parameters in `ops.cu`; see `buffer::address`.
    unsafe { stream.launch(function, loops::blocks(tiles), &slots) }
}

/// Queues the product and returns true, or leaves it to the built-in kernel.
fn try_cublas(stream: &mut Stream, op: &Matmul<CUdeviceptr>) -> Result<bool> {
    let gpu = &stream.gpu;
    let Some(gemm) = Gemm::new(op, gpu.shared.allow_tf32.load(Relaxed)) else { return Ok(false) };
    if stream.workspace.blas.is_none() {
        stream.workspace.blas = gpu.take_blas_handle()?;
    }
    let Some(handle) = &stream.workspace.blas else { return Ok(false) };
    let Matmul { batch, m, k, n, input_type, .. } = op;
    let what = format_args!("cuBLAS matmul<{input_type}> of {batch} x {m} x {k} x {n}");
    // SAFETY: the stream lives; see `buffer::address` for the matrices.
    let queue = || stream.submit(what, |raw| unsafe { gemm.queue(handle, raw) });
    let mut outcome = queue()?;
    if matches!(outcome, Outcome::NoRoom) {
        gpu.pool.release_spares();
        outcome = queue()?;
    }
    match outcome {
        Outcome::Queued => {
            gpu.shared.cublas_calls.fetch_add(1, Relaxed);
            return Ok(true);
        }
        Outcome::NoRoom => gpu.blas.note_no_room(),
        Outcome::Declined => {}
        Outcome::Failed(status) => {
            gpu.check()?;
            return Err(Error::fault(format!("cuBLAS failed with status {status}"))
                .with_help("set `use_cublas` to false, or install another cuBLAS"));
        }
    }
    Ok(false)
}
