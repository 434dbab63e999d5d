//! The matrix product.

use hotbay_plugin_api::Element;

use super::buffer::{Elements, Slice, SliceMut};
use super::stream::Stream;
use crate::backend::{Matrix, Op, Product, Types};
use crate::bay::Command;
use crate::error::{Error, Result};

/// The shape of `c = alpha * a * b + beta * c`, for row-major matrices.
///
/// ```
/// # use hotbay::Matmul;
/// // Scores for 12 attention heads, whose 32 columns lie side by side in rows of 384.
/// let scores = Matmul::new(128, 32, 128)
///     .transpose_b()
///     .batch(12)
///     .leading(384, 384, 128)
///     .strides(32, 32, 128 * 128);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Matmul {
    m: usize,
    k: usize,
    n: usize,
    batch: usize,
    transposes: [bool; 2],
    alpha: f64,
    beta: f64,
    leading: Option<[usize; 3]>,
    strides: Option<[usize; 3]>,
}

/// How one operand lies in memory.
#[derive(Clone, Copy, Debug)]
struct Layout {
    rows: usize,
    cols: usize,
    leading: usize,
    stride: usize,
}

impl Matmul {
    /// One product of a dense `m` by `k` matrix and a dense `k` by `n` matrix.
    pub fn new(m: usize, k: usize, n: usize) -> Self {
        Self {
            m,
            k,
            n,
            batch: 1,
            transposes: [false; 2],
            alpha: 1.0,
            beta: 0.0,
            leading: None,
            strides: None,
        }
    }

    /// `a` is stored as `k` rows of `m`.
    pub fn transpose_a(self) -> Self {
        Self { transposes: [true, self.transposes[1]], ..self }
    }

    /// `b` is stored as `n` rows of `k`.
    pub fn transpose_b(self) -> Self {
        Self { transposes: [self.transposes[0], true], ..self }
    }

    /// Scales the product. It is 1 at first, and a whole number for integer types.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adds this much of the old `c`. It is 0 at first, and then `c` is not read.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// The number of products.
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// Elements from one stored row to the next, in each operand.
    pub fn leading(self, a: usize, b: usize, c: usize) -> Self {
        Self { leading: Some([a, b, c]), ..self }
    }

    /// Elements from one matrix of the batch to the next, in each operand. By default each follows
    /// the last. An input's stride may be 0, to share it.
    pub fn strides(self, a: usize, b: usize, c: usize) -> Self {
        Self { strides: Some([a, b, c]), ..self }
    }

    /// The operands' layouts, if they fit in `lens` elements and the result does not overlap itself.
    fn layouts(&self, lens: [usize; 3]) -> Result<[Layout; 3]> {
        let Self { m, k, n, batch, .. } = *self;
        let stored = |transposed, rows, cols| if transposed { (cols, rows) } else { (rows, cols) };
        let shapes = [stored(self.transposes[0], m, k), stored(self.transposes[1], k, n), (m, n)];
        let layouts: [_; 3] = std::array::from_fn(|index| {
            let (rows, cols) = shapes[index];
            let leading = self.leading.map_or(cols, |all| all[index]);
            Layout {
                rows,
                cols,
                leading,
                stride: self.strides.map_or(rows.saturating_mul(leading), |all| all[index]),
            }
        });
        for ((layout, len), name) in layouts.iter().zip(lens).zip(["a", "b", "c"]) {
            let Layout { rows, cols, leading, .. } = *layout;
            if leading < cols {
                let message =
                    format!("the rows of {name} have {cols} elements but start {leading} apart");
                return Err(Error::invalid(
                    message,
                    "make the leading dimension at least a row's length",
                ));
            }
            let needed = layout.extent(batch);
            if needed > len {
                let message = format!(
                    "{name} has {len} elements, and {batch} of {rows} by {cols} need {needed}"
                );
                return Err(Error::invalid(
                    message,
                    "check m, k, n, the transposes and the strides",
                ));
            }
        }
        let c = layouts[2];
        let side_by_side = c.stride >= n && Layout { rows: 1, ..c }.extent(batch) <= c.leading;
        if batch > 1 && c.stride < c.extent(1) && !side_by_side {
            return Err(Error::invalid(
                "the results of the batch overlap",
                "make the stride of c larger",
            ));
        }
        // A step that is never taken was not checked, so no backend should see it.
        Ok(layouts.map(|layout| Layout {
            leading: if layout.rows > 1 && layout.cols > 0 {
                layout.leading
            } else {
                layout.cols.max(1)
            },
            stride: if batch > 1 && layout.extent(1) > 0 { layout.stride } else { 0 },
            ..layout
        }))
    }
}

impl Layout {
    /// Elements from the first of `batch` matrices to the end of the last.
    fn extent(&self, batch: usize) -> usize {
        if batch == 0 || self.rows == 0 || self.cols == 0 {
            return 0;
        }
        let last_row = self
            .stride
            .saturating_mul(batch - 1)
            .saturating_add(self.leading.saturating_mul(self.rows - 1));
        last_row.saturating_add(self.cols)
    }
}

impl Stream {
    /// Queues `c = alpha * a * b + beta * c`. An operand may be longer than the shape needs.
    ///
    /// `O` is `T`, or what it [widens](hotbay_plugin_api::DataType::widened) to. The CPU backend also
    /// multiplies i8 to i32, which wraps.
    pub fn matmul<'a, 'b, 'c, T: Element, O: Element>(
        &self,
        shape: Matmul,
        a: impl Into<Slice<'a, T>>,
        b: impl Into<Slice<'b, T>>,
        c: impl Into<SliceMut<'c, O>>,
    ) -> Result<()> {
        self.multiply(shape, a.into().untyped(), b.into().untyped(), c.into().0.untyped())
    }

    pub(super) fn multiply(
        &self,
        shape: Matmul,
        a: Elements,
        b: Elements,
        c: Elements,
    ) -> Result<()> {
        let layouts = shape.layouts([a.len, b.len, c.len]).map_err(|error| self.refuse(error))?;
        let is_whole = |scale: f64| scale.fract() == 0.0 && scale.abs() <= 9e15;
        if !(a.data_type.is_float() || is_whole(shape.alpha) && is_whole(shape.beta)) {
            let message = format!("alpha and beta must be whole numbers for {}", a.data_type);
            return Err(self.refuse(Error::invalid(message, "use a floating-point type")));
        }
        let matrix = |start, is_transposed, Layout { leading, stride, .. }| Matrix {
            start,
            is_transposed,
            leading,
            stride,
        };
        let Matmul { m, k, n, batch, alpha, beta, transposes, .. } = shape;
        let types = Types { input: a.data_type, output: c.data_type };
        let a = matrix(a.region, transposes[0], layouts[0]);
        let b = matrix(b.region, transposes[1], layouts[1]);
        let c = matrix(c.region, false, layouts[2]);
        let product = Product { types, m, k, n, batch, alpha, beta, a, b, c };
        self.submit(&Command::Op(Op::Matmul(product)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;

    fn size() -> impl Strategy<Value = usize> {
        prop_oneof![30 => 0..5_usize, 10 => 5..16_usize, 1 => Just(usize::MAX), 1 => Just(1 << 63)]
    }

    proptest! {
        #![proptest_config(crate::seeded(4000))]

        #[test]
        fn an_accepted_shape_stays_in_bounds_and_writes_each_place_once(
            [m, k, n, batch] in [0..4_usize, 0..4, 0..4, 0..4],
            leading in prop::option::of([size(), size(), size()]),
            strides in prop::option::of([size(), size(), size()]),
            transposes in any::<[bool; 2]>(),
            lens in [0..80_usize, 0..80, 0..80],
        ) {
            let shape = Matmul { batch, leading, strides, transposes, ..Matmul::new(m, k, n) };
            for (operand, layout) in shape.layouts(lens).into_iter().flatten().enumerate() {
                let mut seen = HashSet::new();
                for place in 0..batch * layout.rows * layout.cols {
                    let (row, col) = (place / layout.cols, place % layout.cols);
                    let index = row / layout.rows * layout.stride + row % layout.rows * layout.leading + col;
                    prop_assert!(index < lens[operand]);
                    prop_assert!(seen.insert(index) || operand < 2);
                }
            }
        }
    }
}
