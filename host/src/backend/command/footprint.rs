//! Which bytes a command reads and writes, and roughly how much work that is.

use hotbay_plugin_api::{DataType, Role};

use super::{Argument, Command, Matrix, Op, Product};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// Every byte is replaced, and none is read.
    Write,
    /// The bytes are read and written.
    Update,
}

impl Access {
    #[inline(always)]
    pub(crate) fn writes(self) -> bool {
        self != Self::Read
    }
}

/// A run of bytes that stands `count` times, each `step` bytes after the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Repeat {
    pub(crate) count: usize,
    pub(crate) step: usize,
}

impl Repeat {
    pub(crate) const ONCE: Self = Self { count: 1, step: 0 };
}

/// The bytes of one operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Touch<B> {
    pub(crate) start: B,
    pub(crate) access: Access,
    /// The length of each run.
    pub(crate) bytes: usize,
    /// A strided operand has a run for each row of each matrix.
    pub(crate) repeats: [Repeat; 2],
}

impl<B> Touch<B> {
    #[inline(always)]
    pub(crate) fn dense(start: B, access: Access, bytes: usize) -> Self {
        Self { start, access, bytes, repeats: [Repeat::ONCE; 2] }
    }

    /// Repeats the run. Runs that follow each other with no gap become one.
    #[inline]
    fn repeated(mut self, axis: usize, repeat: Repeat) -> Self {
        match repeat {
            Repeat { count: 0, .. } => self.bytes = 0,
            Repeat { count: 1, .. } | Repeat { step: 0, .. } => {}
            Repeat { count, step } if step == self.bytes => self.bytes *= count,
            _ => self.repeats[axis] = repeat,
        }
        self
    }
}

impl<B: Copy> Product<B> {
    /// `rows` and `cols` are those of the matrix before any transposing.
    #[inline]
    fn touch(
        &self,
        matrix: Matrix<B>,
        access: Access,
        data_type: DataType,
        (rows, cols): (usize, usize),
    ) -> Touch<B> {
        let (rows, cols) = if matrix.is_transposed { (cols, rows) } else { (rows, cols) };
        if rows == 0 || cols == 0 || self.batch == 0 {
            return Touch::dense(matrix.start, access, 0);
        }
        let size = data_type.size();
        Touch::dense(matrix.start, access, cols * size)
            .repeated(0, Repeat { count: rows, step: matrix.leading * size })
            .repeated(1, Repeat { count: self.batch, step: matrix.stride * size })
    }
}

impl<B: Copy, K> Command<'_, B, K> {
    /// Calls `visit` for each buffer operand. The operands must lie inside their buffers.
    #[inline(always)]
    pub(crate) fn for_each_touch(&self, mut visit: impl FnMut(Touch<B>)) {
        use Access::{Read, Update, Write};
        match *self {
            Self::Copy { from, to, bytes } => {
                visit(Touch::dense(from, Read, bytes));
                visit(Touch::dense(to, Write, bytes));
            }
            Self::Fill { to, value, count } => {
                visit(Touch::dense(to, Write, count * value.data_type().size()));
            }
            Self::Op(Op::Binary { data_type, len, a, b, out, .. }) => {
                visit(Touch::dense(a, Read, len * data_type.size()));
                visit(Touch::dense(b, Read, len * data_type.size()));
                visit(Touch::dense(out, Write, len * data_type.size()));
            }
            Self::Op(Op::Axpy { alpha, len, x, y }) => {
                visit(Touch::dense(x, Read, len * alpha.data_type().size()));
                visit(Touch::dense(y, Update, len * alpha.data_type().size()));
            }
            Self::Op(Op::Reduce { types, rows, cols, input, out, .. }) => {
                visit(Touch::dense(input, Read, rows * cols * types.input.size()));
                visit(Touch::dense(out, Write, rows * types.output.size()));
            }
            Self::Op(Op::Matmul(product @ Product { types, m, k, n, beta, a, b, c, .. })) => {
                let result = if beta == 0.0 { Write } else { Update };
                visit(product.touch(a, Read, types.input, (m, k)));
                visit(product.touch(b, Read, types.input, (k, n)));
                visit(product.touch(c, result, types.output, (m, n)));
            }
            Self::Launch { arguments, .. } => {
                for argument in arguments {
                    if let Argument::Range { start, data_type, len, role } = *argument {
                        let access = match role {
                            Role::Output => Write,
                            Role::InOut => Update,
                            _ => Read,
                        };
                        visit(Touch::dense(start, access, len * data_type.size()));
                    }
                }
            }
        }
    }

    /// The work, as the number of bytes that could be moved in the same time.
    #[inline(always)]
    pub(crate) fn weight(&self) -> usize {
        let mut weight = match *self {
            // A processor makes about four multiplications in the time that it moves a byte.
            Self::Op(Op::Matmul(Product { m, k, n, batch, .. })) => {
                m.saturating_mul(k).saturating_mul(n).saturating_mul(batch) / 4
            }
            _ => 0,
        };
        self.for_each_touch(|Touch { bytes, repeats: [rows, matrices], .. }| {
            let bytes = bytes.saturating_mul(rows.count).saturating_mul(matrices.count);
            weight = weight.saturating_add(bytes);
        });
        weight
    }
}
