//! The built-in operations.

use std::sync::Arc;

use hotbay_plugin_api::{Binary, DataType, Matmul, Op, Ops, Result, Scalar, Span};

use crate::backend::OpenCl;
use crate::buffer::{Buffer, place};
use crate::device::Device;
use crate::program::{Function, Value};
use crate::stream::Stream;
use crate::{built_in, loops};

/// `TILE` in `matmul.cl`.
const TILE: usize = 64;

/// The formulas of `zip`, as `elementwise.cl` numbers them.
#[derive(Clone, Copy)]
enum Formula {
    Add,
    Mul,
    Axpy,
}

fn is_supported<R>(device: &Device, op: &Op<R>) -> bool {
    device.info.facts.capabilities.supports_type(op.types().0) && op.has_usual_types()
}

fn code(data_type: DataType) -> Value {
    Value::Scalar(Scalar::new(data_type.code()))
}

impl Ops for OpenCl {
    fn supports(&self, device: u32, op: &Op<()>) -> bool {
        self.device(device).is_ok_and(|device| is_supported(device, op))
    }

    fn run(&self, stream: &mut Stream, op: Op<Span<'_, Buffer>>) -> Result<()> {
        let device = Arc::clone(&stream.device);
        if !is_supported(&device, &op) {
            return Err(op.unsupported());
        }
        let (input, output) = op.types();
        let own = built_in::get(&device, input)?;
        let zip = |formula: Formula, alpha: u64, places: [Span<'_, Buffer>; 3], len| {
            let rest = [
                code(input),
                Value::count(formula as usize),
                Value::Scalar(Scalar::new(alpha)),
                Value::count(len),
            ];
            let values = [places.map(place).as_flattened(), &rest].concat();
            // SAFETY: `elementwise.cl` has these parameters, and the host checked the ranges.
            unsafe { loops::each(stream, &own.zip, len, &values) }
        };
        match op {
            Op::Add(Binary { a, b, out, len, .. }) => zip(Formula::Add, 0, [a, b, out], len),
            Op::Mul(Binary { a, b, out, len, .. }) => zip(Formula::Mul, 0, [a, b, out], len),
            Op::Axpy(op) => zip(Formula::Axpy, op.alpha.bits(), [op.x, op.y, op.y], op.len),
            Op::Sum(rows) | Op::Max(rows) => {
                let rest =
                    [code(input), code(output), Value::count(matches!(op, Op::Max(_)).into())];
                let values = [&place(rows.input)[..], &place(rows.out), &rest].concat();
                // SAFETY: `elementwise.cl` has these parameters, and the host checked the ranges.
                unsafe { loops::reduce(stream, &own.reduce, &values, (rows.rows, rows.cols)) }
            }
            Op::Matmul(op) => matmul(stream, &own.matmul, &op),
            _ => Err(op.unsupported()),
        }
    }
}

fn matmul(stream: &Stream, function: &Function, op: &Matmul<Span<'_, Buffer>>) -> Result<()> {
    let Matmul { m, k, n, batch, a, b, c, .. } = *op;
    let mut values = Vec::with_capacity(23);
    for matrix in [a, b, c] {
        values.extend(place(matrix.data));
        values.extend([matrix.leading, matrix.stride].map(Value::count));
    }
    values.extend([a.transposed.into(), b.transposed.into(), m, k, n, batch].map(Value::count));
    values.extend([op.input_type, op.output_type].map(code));
    values.extend(op.scales().map(Value::Scalar));
    let tiles = batch * m.div_ceil(TILE) * n.div_ceil(TILE);
    // SAFETY: these are the parameters in `matmul.cl`, and the host checked the ranges.
    unsafe { loops::groups(stream, function, tiles, &values) }
}
