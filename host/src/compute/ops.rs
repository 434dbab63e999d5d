//! The built-in operations on arrays.

use hotbay_plugin_api::{Element, Scalar};

use super::buffer::{Slice, SliceMut};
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
        self.binary(OpKind::Add, a.into(), b.into(), out.into().0)
    }

    /// Queues `out = a * b`, element by element.
    #[inline]
    pub fn mul<'a, 'b, 'c, T: Element>(
        &self,
        a: impl Into<Slice<'a, T>>,
        b: impl Into<Slice<'b, T>>,
        out: impl Into<SliceMut<'c, T>>,
    ) -> Result<()> {
        self.binary(OpKind::Mul, a.into(), b.into(), out.into().0)
    }

    #[inline(always)]
    fn binary<T: Element>(
        &self,
        kind: OpKind,
        a: Slice<'_, T>,
        b: Slice<'_, T>,
        out: Slice<'_, T>,
    ) -> Result<()> {
        self.same_len(("a", a.len()), ("b", b.len()))?;
        self.same_len(("a", a.len()), ("out", out.len()))?;
        let (len, a, b, out) = (out.len(), a.region, b.region, out.region);
        self.submit(&Command::Op(Op::Binary { kind, data_type: T::TYPE, len, a, b, out }))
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
        let (alpha, len) = (Scalar::new(alpha), y.len());
        self.submit(&Command::Op(Op::Axpy { alpha, len, x: x.region, y: y.region }))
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
        self.reduce(OpKind::Sum, input.into(), out.into().0)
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
        self.reduce(OpKind::Max, input, out)
    }

    fn reduce<T: Element, O: Element>(
        &self,
        kind: OpKind,
        input: Slice<'_, T>,
        out: Slice<'_, O>,
    ) -> Result<()> {
        let (len, rows) = (input.len(), out.len());
        if !len.is_multiple_of(rows) {
            let message = format!("{len} elements do not make {rows} equal rows");
            return Err(self.refuse(Error::invalid(message, "give `out` one element for each row")));
        }
        let (types, cols) = (Types { input: T::TYPE, output: O::TYPE }, len / rows.max(1));
        let (input, out) = (input.region, out.region);
        self.submit(&Command::Op(Op::Reduce { kind, types, rows, cols, input, out }))
    }
}
