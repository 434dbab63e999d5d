//! The shape of a matrix product, and where its elements lie.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// `alpha` or `beta`, as far as a backend is likely to tell its values apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Scale {
    /// 0.
    Zero,
    /// 1.
    One,
    /// Any other value. [`Case::scales`](crate::Case::scales) chooses one.
    Other,
}

impl Scale {
    /// The class of `value`.
    pub fn of(value: f64) -> Self {
        match value {
            0.0 => Self::Zero,
            1.0 => Self::One,
            _ => Self::Other,
        }
    }
}

/// `c = alpha * a * b + beta * c`, `batch` times. Distances are in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Product {
    /// `m`, `k` and `n`.
    pub sizes: [usize; 3],
    /// The number of products.
    pub batch: usize,
    /// Whether `a` and `b` are stored transposed.
    pub transposes: [bool; 2],
    /// Scales the product.
    pub alpha: Scale,
    /// Scales the old `c`.
    pub beta: Scale,
    /// From one stored row to the next, in `a`, `b` and `c`.
    pub leading: [usize; 3],
    /// From one matrix of the batch to the next, in `a`, `b` and `c`.
    pub strides: [usize; 3],
}

/// Where the elements of one operand lie. `rows` and `cols` are as stored.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) is_transposed: bool,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) leading: usize,
    stride: usize,
    batch: usize,
}

impl Layout {
    /// Elements from the first of the batch to the last.
    pub(crate) fn extent(&self) -> usize {
        if self.rows == 0 || self.cols == 0 {
            return 0;
        }
        (self.batch - 1) * self.stride + (self.rows - 1) * self.leading + self.cols
    }

    /// The place of an element, by its row and column before any transposing.
    pub(crate) fn index(&self, matrix: usize, row: usize, col: usize) -> usize {
        let (row, col) = if self.is_transposed { (col, row) } else { (row, col) };
        matrix * self.stride + row * self.leading + col
    }

    /// The bytes of one stored row.
    pub(crate) fn row(&self, matrix: usize, row: usize, size: usize) -> Range<usize> {
        let start = matrix * self.stride + row * self.leading;
        start * size..(start + self.cols) * size
    }

    /// Visits each run of bytes that lies between the elements.
    pub(crate) fn for_each_gap(mut self, size: usize, mut visit: impl FnMut(Range<usize>)) {
        if self.extent() == 0 {
            return;
        }
        if self.leading == self.cols {
            (self.rows, self.cols) = (1, self.rows * self.cols);
        }
        let rows_of = |matrix| (0..self.rows).map(move |row| self.row(matrix, row, size));
        let mut runs: Vec<_> = (0..self.batch).flat_map(rows_of).collect();
        // The matrices of a batch may lie side by side, and those of an input may overlap.
        runs.sort_by_key(|run| run.start);
        for pair in runs.windows(2).filter(|pair| pair[0].end < pair[1].start) {
            visit(pair[0].end..pair[1].start);
        }
    }
}

impl Product {
    /// One product of dense matrices, with no flag and no scale.
    pub(crate) fn plain(sizes: [usize; 3]) -> Self {
        let (alpha, beta, transposes) = (Scale::One, Scale::Zero, [false; 2]);
        Self { sizes, batch: 1, transposes, alpha, beta, leading: [0; 3], strides: [0; 3] }
            .laid_out([0; 3])
    }

    pub(crate) fn layouts(&self) -> [Layout; 3] {
        let ([m, k, n], [a, b]) = (self.sizes, self.transposes);
        let shapes = [(m, k, a), (k, n, b), (m, n, false)];
        std::array::from_fn(|which| {
            let (rows, cols, is_transposed) = shapes[which];
            let (rows, cols) = if is_transposed { (cols, rows) } else { (rows, cols) };
            let (leading, stride) = (self.leading[which], self.strides[which]);
            Layout { is_transposed, rows, cols, leading, stride, batch: self.batch }
        })
    }

    /// Lays each operand out with this many unused elements after each row and each matrix. A step
    /// that is never taken gets the value that the host gives it.
    pub(crate) fn laid_out(mut self, gaps: [usize; 3]) -> Self {
        for (which, Layout { rows, cols, .. }) in self.layouts().into_iter().enumerate() {
            let leading = if rows > 1 && cols > 0 { cols + gaps[which] } else { cols.max(1) };
            let is_stepped = self.batch > 1 && rows * cols > 0;
            self.leading[which] = leading;
            self.strides[which] = if is_stepped { rows * leading + gaps[which] } else { 0 };
        }
        self
    }

    /// Puts the batch's matrices of one operand side by side, as attention does with its heads.
    pub(crate) fn side_by_side(mut self, which: usize) -> Self {
        let Layout { rows, cols, .. } = self.layouts()[which];
        if rows > 1 && cols > 0 {
            (self.leading[which], self.strides[which]) = (self.batch * cols, cols);
        }
        self
    }

    pub(crate) fn multiplications(&self) -> usize {
        self.sizes.into_iter().fold(self.batch, usize::saturating_mul)
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sizes: [m, k, n], batch, leading, strides, .. } = *self;
        write!(f, "m {m}, k {k}, n {n}")?;
        for (name, _) in ["a", "b"].into_iter().zip(self.transposes).filter(|(_, is)| *is) {
            write!(f, ", {name} transposed")?;
        }
        if batch > 1 {
            write!(f, ", batch {batch}")?;
            for (name, _) in ["a", "b"].into_iter().zip(strides).filter(|(_, step)| *step == 0) {
                write!(f, ", one {name}")?;
            }
        }
        if *self != self.laid_out([0; 3]) {
            write!(f, ", leading {leading:?}, strides {strides:?}")?;
        }
        Ok(())
    }
}
