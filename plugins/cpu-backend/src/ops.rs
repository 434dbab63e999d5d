//! The built-in operations.

mod elementwise;
mod matmul;
mod number;
pub(crate) mod reduce;

use hotbay_plugin_api::{DataType, HostMemory, Op, Ops, Result, Span, with_element};

use crate::Cpu;
use crate::memory::Place;
use crate::stream::Stream;
pub(crate) use matmul::{Linear, Strided};
use number::{Arithmetic, Number};

impl Ops for Cpu {
    fn supports(&self, _: u32, op: &Op<()>) -> bool {
        is_supported(op)
    }

    #[inline]
    fn run(&self, stream: &mut Stream, op: Op<Span<'_, HostMemory>>) -> Result<()> {
        let op = op.map(Place::of);
        if !is_supported(&op) {
            return Err(op.unsupported());
        }
        with_element!(op.types().0, T => run::<T>(stream, &op), else Err(op.unsupported()))
    }
}

#[inline]
fn is_supported<R>(op: &Op<R>) -> bool {
    op.has_usual_types()
        || matches!(op, Op::Matmul(_)) && op.types() == (DataType::I8, DataType::I32)
}

fn run<T: Number>(stream: &mut Stream, op: &Op<Place>) -> Result<()> {
    match *op {
        Op::Matmul(op) => matmul::submit(stream, op),
        Op::Add(op) => elementwise::binary::<T>(stream, op, Arithmetic::plus),
        Op::Mul(op) => elementwise::binary::<T>(stream, op, Arithmetic::times),
        Op::Axpy(op) => elementwise::axpy::<T>(stream, op),
        _ => run_reduction(stream, op),
    }
}

/// It is not generic, so that its loops are compiled once, and not in every crate that has the backend.
#[inline(never)]
fn run_reduction(stream: &mut Stream, op: &Op<Place>) -> Result<()> {
    let (input, output) = op.types();
    with_element!(input, T => match *op {
        Op::Sum(op) if output != input => reduce::sum::<T, <T as Number>::Wide>(stream, op),
        Op::Sum(op) => reduce::sum::<T, T>(stream, op),
        Op::Max(op) => reduce::max::<T>(stream, op),
        _ => Err(op.unsupported()),
    }, else Err(op.unsupported()))
}

/// Runs `work` compiled for the widest vectors that this processor has. Only code that is
/// inlined into it gains, so mark the closure `#[inline(always)]`.
#[inline(always)]
fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(work)
}
