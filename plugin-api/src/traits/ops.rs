//! Built-in operations.

use super::{Memory, Span};
use crate::{DataType, OpName, Result, Scalar};

/// Operations that need no compiler. A device may offer any subset, for any types.
///
/// Half types compute in f32 and round once. Integers wrap. An output never overlaps an input.
pub trait Ops: Memory {
    /// Whether the device can run `op`. It makes no context on the device.
    fn supports(&self, device: u32, op: &Op<()>) -> bool;

    /// Queues `op`, or fails with [`Op::unsupported`]: the host does not ask first.
    fn run(&self, stream: &mut Self::Stream, op: Op<Span<'_, Self::Buffer>>) -> Result<()>;
}

/// One operation, with operands of type `R`.
///
/// A variant's struct never gains a field, which a rebuilt backend would overlook. What is new
/// comes as a new variant.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Op<R> {
    /// `c = alpha * a * b + beta * c`.
    Matmul(Matmul<R>),
    /// `out = a + b`.
    Add(Binary<R>),
    /// `out = a * b`.
    Mul(Binary<R>),
    /// `y = alpha * x + y`.
    Axpy(Axpy<R>),
    /// The sum of each row. An empty row gives 0.
    Sum(Reduce<R>),
    /// The greatest of each row. NaN wins. No row is empty.
    Max(Reduce<R>),
}

/// A batch of row-major matrices.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<R> {
    /// The first element.
    pub data: R,
    /// The stored rows are the columns of the factor. Never true of a result.
    pub transposed: bool,
    /// Elements from one stored row to the next.
    pub leading: usize,
    /// Elements from one matrix to the next. 0 shares one input among the batch.
    pub stride: usize,
}

impl<R> Matrix<R> {
    /// Elements from one row of the factor to the next, and from one column to the next.
    pub fn steps(&self) -> (usize, usize) {
        if self.transposed { (1, self.leading) } else { (self.leading, 1) }
    }
}

/// `batch` products of `m` by `k` and `k` by `n`. Of the sizes only `k` may be 0.
#[derive(Clone, Copy, Debug)]
pub struct Matmul<R> {
    /// The type of `a` and `b`.
    pub input_type: DataType,
    /// The type of `c`.
    pub output_type: DataType,
    /// Rows of the result.
    pub m: usize,
    /// The length of each dot product.
    pub k: usize,
    /// Columns of the result.
    pub n: usize,
    /// The number of products.
    pub batch: usize,
    /// Scales the product. A whole number for integer types.
    pub alpha: f64,
    /// Scales the old `c`. When it is 0, `c` is not read. A whole number for integer types.
    pub beta: f64,
    /// The left factor.
    pub a: Matrix<R>,
    /// The right factor.
    pub b: Matrix<R>,
    /// The result. No two of its elements share a place.
    pub c: Matrix<R>,
}

impl<R> Matmul<R> {
    /// `alpha` and `beta` in the type that products are summed in: f32, f64, or for integers u64,
    /// whose arithmetic wraps.
    pub fn scales(&self) -> [Scalar; 2] {
        [self.alpha, self.beta].map(|scale| match self.input_type.widened() {
            DataType::F32 => Scalar::new(scale as f32),
            DataType::F64 => Scalar::new(scale),
            // Through a wider type, so that -1 wraps instead of becoming 0.
            _ => Scalar::new(scale as i128 as u64),
        })
    }
}

/// An operation on two arrays, element by element.
#[derive(Clone, Copy, Debug)]
pub struct Binary<R> {
    /// The type of all three arrays.
    pub data_type: DataType,
    /// Elements in each, never 0.
    pub len: usize,
    /// The left operand.
    pub a: R,
    /// The right operand.
    pub b: R,
    /// The result.
    pub out: R,
}

/// A scaled array added to another, in place.
#[derive(Clone, Copy, Debug)]
pub struct Axpy<R> {
    /// The scale, whose type is that of both arrays.
    pub alpha: Scalar,
    /// Elements in each, never 0.
    pub len: usize,
    /// The array that is scaled.
    pub x: R,
    /// The array that is added to.
    pub y: R,
}

/// One result for each row of a dense matrix.
#[derive(Clone, Copy, Debug)]
pub struct Reduce<R> {
    /// The type of `input`.
    pub input_type: DataType,
    /// The type of `out`.
    pub output_type: DataType,
    /// The number of results, never 0.
    pub rows: usize,
    /// Elements in each row.
    pub cols: usize,
    /// The matrix.
    pub input: R,
    /// The results.
    pub out: R,
}

impl<R> Op<R> {
    /// Its name among a device's capabilities.
    pub fn name(&self) -> OpName {
        match self {
            Self::Matmul(_) => OpName::MATMUL,
            Self::Add(_) => OpName::ADD,
            Self::Mul(_) => OpName::MUL,
            Self::Axpy(_) => OpName::AXPY,
            Self::Sum(_) => OpName::SUM,
            Self::Max(_) => OpName::MAX,
        }
    }

    /// The type of its inputs and the type of its output.
    #[inline]
    pub fn types(&self) -> (DataType, DataType) {
        match self {
            Self::Matmul(op) => (op.input_type, op.output_type),
            Self::Add(op) | Self::Mul(op) => (op.data_type, op.data_type),
            Self::Axpy(op) => (op.alpha.data_type(), op.alpha.data_type()),
            Self::Sum(op) | Self::Max(op) => (op.input_type, op.output_type),
        }
    }

    /// Whether its output has the type of its inputs or, for a product or a sum, that type
    /// [widened](DataType::widened). These are the pairs that programs count on.
    #[inline]
    pub fn has_usual_types(&self) -> bool {
        let (input, output) = self.types();
        output == input
            || (matches!(self, Self::Matmul(_) | Self::Sum(_)) && output == input.widened())
    }

    /// The error of a backend that does not offer this operation for these types.
    pub fn unsupported(&self) -> crate::Error {
        let (input, output) = self.types();
        let name = self.name();
        crate::Error::unsupported(format!("this device has no {name} from {input} to {output}"))
            .with_help("use other types, a portable kernel or another device")
    }

    /// The same operation on converted operands, such as a driver's pointers.
    #[inline]
    pub fn map<S>(self, mut convert: impl FnMut(R) -> S) -> Op<S> {
        let f = &mut convert;
        match self {
            Self::Matmul(Matmul {
                input_type,
                output_type,
                m,
                k,
                n,
                batch,
                alpha,
                beta,
                a,
                b,
                c,
            }) => {
                let [a, b, c] = [a, b, c].map(|Matrix { data, transposed, leading, stride }| {
                    Matrix { data: f(data), transposed, leading, stride }
                });
                Op::Matmul(Matmul { input_type, output_type, m, k, n, batch, alpha, beta, a, b, c })
            }
            Self::Add(op) => Op::Add(op.map(f)),
            Self::Mul(op) => Op::Mul(op.map(f)),
            Self::Axpy(Axpy { alpha, len, x, y }) => {
                Op::Axpy(Axpy { alpha, len, x: f(x), y: f(y) })
            }
            Self::Sum(op) => Op::Sum(op.map(f)),
            Self::Max(op) => Op::Max(op.map(f)),
        }
    }
}

impl<R> Binary<R> {
    #[inline]
    fn map<S>(self, f: &mut impl FnMut(R) -> S) -> Binary<S> {
        let Self { data_type, len, a, b, out } = self;
        Binary { data_type, len, a: f(a), b: f(b), out: f(out) }
    }
}

impl<R> Reduce<R> {
    #[inline]
    fn map<S>(self, f: &mut impl FnMut(R) -> S) -> Reduce<S> {
        let Self { input_type, output_type, rows, cols, input, out } = self;
        Reduce { input_type, output_type, rows, cols, input: f(input), out: f(out) }
    }
}
