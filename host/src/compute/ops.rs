//! The built-in operations on arrays.

use hotbay_plugin_api::{Element, Scalar};

use super::buffer::{Elements, Slice, SliceMut};
use super::stream::Stream;
use crate::backend::{Op, OpKind, Types};
use crate::bay::Command;
use crate::error::{Error, Result};

impl Stream {
    /// Queues `out = a + b`.
    #[inline]
    pub fn add<'a, 'b, 'c, T: Element>(
        &self,
        a: impl Into<Slice<'a, T>>,
        b: impl Into<Slice<'b, T>>,
        out: impl Into<SliceMut<'c, T>>,
    ) -> Result<()> {
        self.binary(OpKind::Add, a.into().untyped(), b.into().untyped(), out.into().0.untyped())
    }

    /// Queues `out = a * b`, element by element.
    #[inline]
    pub fn mul<'a, 'b, 'c, T: Element>(
        &self,
        a: impl Into<Slice<'a, T>>,
        b: impl Into<Slice<'b, T>>,
        out: impl Into<SliceMut<'c, T>>,
    ) -> Result<()> {
        self.binary(OpKind::Mul, a.into().untyped(), b.into().untyped(), out.into().0.untyped())
    }

    #[inline(always)]
    pub(super) fn binary(
        &self,
        kind: OpKind,
        a: Elements,
        b: Elements,
        out: Elements,
    ) -> Result<()> {
        self.same_len(("a", a.len), ("b", b.len))?;
        self.same_len(("a", a.len), ("out", out.len))?;
        let (Elements { region: out, data_type, len }, a, b) = (out, a.region, b.region);
        self.submit(&Command::Op(Op::Binary { kind, data_type, len, a, b, out }))
    }

    /// Queues `y = alpha * x + y`.
    #[inline]
    pub fn axpy<'a, 'b, T: Element>(
        &self,
        alpha: T,
        x: impl Into<Slice<'a, T>>,
        y: impl Into<SliceMut<'b, T>>,
    ) -> Result<()> {
        self.add_scaled(Scalar::new(alpha), x.into().untyped(), y.into().0.untyped())
    }

    #[inline(always)]
    pub(super) fn add_scaled(&self, alpha: Scalar, x: Elements, y: Elements) -> Result<()> {
        self.same_len(("x", x.len), ("y", y.len))?;
        self.submit(&Command::Op(Op::Axpy { alpha, len: y.len, x: x.region, y: y.region }))
    }

    /// Queues the sum of each row of `input`, which has as many rows as `out` has elements. So an
    /// `out` of one element gets the sum of everything.
    ///
    /// `O` is `T`, or what it [widens](hotbay_plugin_api::DataType::widened) to.
    pub fn sum<'a, 'b, T: Element, O: Element>(
        &self,
        input: impl Into<Slice<'a, T>>,
        out: impl Into<SliceMut<'b, O>>,
    ) -> Result<()> {
        self.reduce(OpKind::Sum, input.into().untyped(), out.into().0.untyped())
    }

    /// Queues the greatest element of each row, with rows as for [`sum`](Self::sum). NaN wins,
    /// and an empty row is an error.
    pub fn max<'a, 'b, T: Element>(
        &self,
        input: impl Into<Slice<'a, T>>,
        out: impl Into<SliceMut<'b, T>>,
    ) -> Result<()> {
        self.reduce(OpKind::Max, input.into().untyped(), out.into().0.untyped())
    }

    pub(super) fn reduce(&self, kind: OpKind, input: Elements, out: Elements) -> Result<()> {
        let (len, rows) = (input.len, out.len);
        if kind == OpKind::Max && len == 0 && rows > 0 {
            let help = "pass at least one element for each result";
            return Err(self.refuse(Error::invalid("an empty array has no greatest element", help)));
        }
        if !len.is_multiple_of(rows) {
            let message = format!("{len} elements do not make {rows} equal rows");
            return Err(self.refuse(Error::invalid(message, "give `out` one element for each row")));
        }
        let (types, cols) =
            (Types { input: input.data_type, output: out.data_type }, len / rows.max(1));
        let (input, out) = (input.region, out.region);
        self.submit(&Command::Op(Op::Reduce { kind, types, rows, cols, input, out }))
    }
}
