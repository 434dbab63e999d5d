//! One piece of queued work, as a value.
//!
//! `compute` builds a [`Command`], `bay` orders it by what it touches, and an instance turns it
//! into the ABI's descriptors. The layers name buffers and kernels differently, so those are the
//! type parameters `B` and `K`. A `B` stands for a place in a buffer.

mod cases;
mod footprint;

use hotbay_plugin_api::{DataType, Element, OpName, Role, Scalar, with_element};

pub(crate) use footprint::{Access, Repeat, Touch};

#[derive(Clone, Copy)]
pub(crate) enum Command<'a, B, K> {
    Copy { from: B, to: B, bytes: usize },
    Fill { to: B, value: Scalar, count: usize },
    Op(Op<B>),
    Launch { kernel: K, size: LaunchSize, arguments: &'a [Argument<B>] },
}

/// A built-in operation. The ABI's descriptors say what each field means.
#[derive(Clone, Copy)]
pub(crate) enum Op<B> {
    Matmul(Product<B>),
    /// `kind` is `Add` or `Mul`.
    Binary {
        kind: OpKind,
        data_type: DataType,
        len: usize,
        a: B,
        b: B,
        out: B,
    },
    Axpy {
        alpha: Scalar,
        len: usize,
        x: B,
        y: B,
    },
    /// `kind` is `Sum` or `Max`.
    Reduce {
        kind: OpKind,
        types: Types,
        rows: usize,
        cols: usize,
        input: B,
        out: B,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OpKind {
    Matmul,
    Add,
    Mul,
    Axpy,
    Sum,
    Max,
}

/// The element types of an op's inputs and of its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Types {
    pub(crate) input: DataType,
    pub(crate) output: DataType,
}

/// `c = alpha * a * b + beta * c`, `batch` times.
#[derive(Clone, Copy)]
pub(crate) struct Product<B> {
    pub(crate) types: Types,
    pub(crate) m: usize,
    pub(crate) k: usize,
    pub(crate) n: usize,
    pub(crate) batch: usize,
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
    pub(crate) a: Matrix<B>,
    pub(crate) b: Matrix<B>,
    pub(crate) c: Matrix<B>,
}

/// One operand of a [`Product`]. Distances are in elements.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<B> {
    pub(crate) start: B,
    pub(crate) is_transposed: bool,
    /// From one stored row to the next.
    pub(crate) leading: usize,
    /// From one matrix of the batch to the next.
    pub(crate) stride: usize,
}

/// How much of a kernel to run.
#[derive(Clone, Copy)]
pub(crate) enum LaunchSize {
    Map { rows: usize, cols: usize },
    Reduce { rows: usize, cols: usize },
    Native { blocks: [u32; 3], threads: [u32; 3], shared_bytes: usize },
}

#[derive(Clone, Copy)]
pub(crate) enum Argument<B> {
    Scalar(Scalar),
    Range { start: B, data_type: DataType, len: usize, role: Role },
}

impl OpKind {
    pub(crate) const ALL: [Self; 6] =
        [Self::Matmul, Self::Add, Self::Mul, Self::Axpy, Self::Sum, Self::Max];

    pub(crate) fn name(self) -> OpName {
        match self {
            Self::Matmul => OpName::MATMUL,
            Self::Add => OpName::ADD,
            Self::Mul => OpName::MUL,
            Self::Axpy => OpName::AXPY,
            Self::Sum => OpName::SUM,
            Self::Max => OpName::MAX,
        }
    }

    pub(crate) fn named(name: &OpName) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == *name)
    }
}

impl<B> Op<B> {
    #[inline(always)]
    pub(crate) fn signature(&self) -> (OpKind, Types) {
        let both = |input| Types { input, output: input };
        match *self {
            Self::Matmul(Product { types, .. }) => (OpKind::Matmul, types),
            Self::Binary { kind, data_type, .. } => (kind, both(data_type)),
            Self::Axpy { alpha, .. } => (OpKind::Axpy, both(alpha.data_type())),
            Self::Reduce { kind, types, .. } => (kind, types),
        }
    }
}

impl<B, K> Command<'_, B, K> {
    /// Whether there is nothing to do. The ABI lets no such command reach a backend.
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        match *self {
            Self::Copy { bytes: len, .. }
            | Self::Fill { count: len, .. }
            | Self::Op(Op::Binary { len, .. } | Op::Axpy { len, .. })
            | Self::Op(Op::Reduce { rows: len, .. })
            | Self::Launch { size: LaunchSize::Reduce { rows: len, .. }, .. } => len == 0,
            Self::Op(Op::Matmul(Product { m, n, batch, .. })) => m == 0 || n == 0 || batch == 0,
            Self::Launch { size: LaunchSize::Map { rows, cols }, .. } => rows == 0 || cols == 0,
            Self::Launch { size: LaunchSize::Native { blocks, threads, .. }, .. } => {
                blocks.contains(&0) || threads.contains(&0)
            }
        }
    }
}

/// An op on one element and no buffers, if an op of this kind can have these types.
pub(super) fn smallest<B: Copy + Default>(kind: OpKind, types: Types) -> Option<Op<B>> {
    let none = B::default();
    let one = Matrix { start: none, is_transposed: false, leading: 1, stride: 0 };
    Some(match kind {
        OpKind::Matmul => {
            let (m, k, n, batch, alpha, beta) = (1, 1, 1, 1, 1.0, 0.0);
            Op::Matmul(Product { types, m, k, n, batch, alpha, beta, a: one, b: one, c: one })
        }
        OpKind::Sum | OpKind::Max => {
            Op::Reduce { kind, types, rows: 1, cols: 1, input: none, out: none }
        }
        _ if types.input != types.output => return None,
        OpKind::Axpy => {
            let alpha = with_element!(types.input, T => zero::<T>(), else return None);
            Op::Axpy { alpha, len: 1, x: none, y: none }
        }
        OpKind::Add | OpKind::Mul => {
            Op::Binary { kind, data_type: types.input, len: 1, a: none, b: none, out: none }
        }
    })
}

fn zero<T: Element>() -> Scalar {
    Scalar::new(<T as bytemuck::Zeroable>::zeroed())
}
