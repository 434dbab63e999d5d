//! The built-in operations on arrays.

use hotbay_plugin_api::{DataType, Element, OpName, Scalar, abi};

use super::device::OPS;
use super::{Slice, SliceMut, Stream};
use crate::backend::{Descriptor, Instance};
use crate::error::{Error, Result};

/// Asks a backend about a plain, small case of an operation.
pub(super) fn supports(
    instance: &Instance,
    device: abi::Device,
    op: &OpName,
    input: DataType,
    output: DataType,
) -> bool {
    let Some((op, _)) = OPS.into_iter().find(|(_, name)| name == op) else { return false };
    let (input_type, output_type, data_type) = (input.code(), output.code(), input.code());
    match op {
        abi::OP_MATMUL => {
            let a = abi::MatrixRef { leading: 1, ..Default::default() };
            let (m, k, n, batch, alpha) = (1, 1, 1, 1, 1.0);
            let matmul = abi::MatmulDescriptor {
                input_type,
                output_type,
                m,
                k,
                n,
                batch,
                alpha,
                a,
                b: a,
                c: a,
                ..Default::default()
            };
            instance.supports(device, op, &matmul)
        }
        abi::OP_SUM | abi::OP_MAX => {
            let reduce = abi::ReduceDescriptor {
                input_type,
                output_type,
                rows: 1,
                cols: 1,
                ..Default::default()
            };
            instance.supports(device, op, &reduce)
        }
        _ if input != output => false,
        abi::OP_AXPY => instance.supports(
            device,
            op,
            &abi::AxpyDescriptor { data_type, len: 1, ..Default::default() },
        ),
        _ => instance.supports(
            device,
            op,
            &abi::BinaryDescriptor { data_type, len: 1, ..Default::default() },
        ),
    }
}

impl Stream {
    /// Queues an operation, unless it has nothing to write. `describe` runs inside the gate.
    #[inline]
    pub(super) fn run_op<D: Descriptor>(
        &self,
        op: abi::OpCode,
        (input, output): (DataType, DataType),
        is_empty: bool,
        describe: impl FnOnce() -> D,
    ) -> Result<()> {
        self.submit(|instance, stream| {
            if !is_empty {
                instance.run(stream, op, &describe())?;
                self.context().device().note_op(op, input, output);
            }
            Ok(())
        })
    }

    /// Queues `out = a + b`.
    #[inline]
    pub fn add<'a, 'b, 'c, T: Element>(
        &self,
        a: impl Into<Slice<'a, T>>,
        b: impl Into<Slice<'b, T>>,
        out: impl Into<SliceMut<'c, T>>,
    ) -> Result<()> {
        self.binary(abi::OP_ADD, a.into(), b.into(), out.into().0)
    }

    /// Queues `out = a * b`, element by element.
    #[inline]
    pub fn mul<'a, 'b, 'c, T: Element>(
        &self,
        a: impl Into<Slice<'a, T>>,
        b: impl Into<Slice<'b, T>>,
        out: impl Into<SliceMut<'c, T>>,
    ) -> Result<()> {
        self.binary(abi::OP_MUL, a.into(), b.into(), out.into().0)
    }

    #[inline]
    fn binary<T: Element>(
        &self,
        op: abi::OpCode,
        a: Slice<'_, T>,
        b: Slice<'_, T>,
        out: Slice<'_, T>,
    ) -> Result<()> {
        self.same_len(("a", a.len()), ("b", b.len()))?;
        self.same_len(("a", a.len()), ("out", out.len()))?;
        self.acquire(a.region, false)?;
        self.acquire(b.region, false)?;
        self.acquire(out.region, true)?;
        self.run_op(op, (T::TYPE, T::TYPE), out.is_empty(), || abi::BinaryDescriptor {
            flags: 0,
            data_type: T::TYPE.code(),
            reserved: 0,
            len: out.len() as u64,
            a: a.region.raw(),
            b: b.region.raw(),
            out: out.region.raw(),
        })
    }

    /// Queues `y = alpha * x + y`.
    #[inline]
    pub fn axpy<'a, 'b, T: Element>(
        &self,
        alpha: T,
        x: impl Into<Slice<'a, T>>,
        y: impl Into<SliceMut<'b, T>>,
    ) -> Result<()> {
        let (x, y) = (x.into(), y.into().0);
        self.same_len(("x", x.len()), ("y", y.len()))?;
        self.acquire(x.region, false)?;
        self.acquire(y.region, true)?;
        self.run_op(abi::OP_AXPY, (T::TYPE, T::TYPE), y.is_empty(), || abi::AxpyDescriptor {
            flags: 0,
            data_type: T::TYPE.code(),
            reserved: 0,
            len: y.len() as u64,
            alpha: Scalar::new(alpha).bits(),
            x: x.region.raw(),
            y: y.region.raw(),
        })
    }

    /// Queues the sum of each row of `input`, which has as many rows as `out` has elements. So an
    /// `out` of one element gets the sum of everything.
    ///
    /// `O` is `T`, or what it [widens](DataType::widened) to.
    pub fn sum<'a, 'b, T: Element, O: Element>(
        &self,
        input: impl Into<Slice<'a, T>>,
        out: impl Into<SliceMut<'b, O>>,
    ) -> Result<()> {
        self.reduce(abi::OP_SUM, input.into(), out.into().0)
    }

    /// Queues the greatest element of each row, with rows as for [`sum`](Self::sum). NaN wins,
    /// and an empty row is an error.
    pub fn max<'a, 'b, T: Element>(
        &self,
        input: impl Into<Slice<'a, T>>,
        out: impl Into<SliceMut<'b, T>>,
    ) -> Result<()> {
        let (input, out) = (input.into(), out.into().0);
        if input.is_empty() && !out.is_empty() {
            let help = "pass at least one element for each result";
            return Err(self.refuse(Error::invalid("an empty array has no greatest element", help)));
        }
        self.reduce(abi::OP_MAX, input, out)
    }

    fn reduce<T: Element, O: Element>(
        &self,
        op: abi::OpCode,
        input: Slice<'_, T>,
        out: Slice<'_, O>,
    ) -> Result<()> {
        let (len, rows) = (input.len(), out.len());
        if !len.is_multiple_of(rows) {
            let message = format!("{len} elements do not make {rows} equal rows");
            return Err(self.refuse(Error::invalid(message, "give `out` one element for each row")));
        }
        self.acquire(input.region, false)?;
        self.acquire(out.region, true)?;
        self.run_op(op, (T::TYPE, O::TYPE), out.is_empty(), || abi::ReduceDescriptor {
            flags: 0,
            input_type: T::TYPE.code(),
            output_type: O::TYPE.code(),
            rows: rows as u64,
            cols: (len / rows) as u64,
            input: input.region.raw(),
            out: out.region.raw(),
        })
    }
}
