//! Between an op and the case that stands for it.

use hotbay_cases::number::encode;
use hotbay_cases::{Case, Scale, Shape, Values};
use hotbay_plugin_api::{Scalar, with_element};

use super::{Matrix, Op, OpKind, Product, Types};

impl<B: Copy> Op<B> {
    /// The op of `case`, whose two inputs and output are at `places`.
    pub(crate) fn of_case(case: &Case, places @ [a, b, out]: [B; 3]) -> Self {
        let (types, [alpha, beta]) =
            (Types { input: case.types.0, output: case.types.1 }, case.scales());
        let binary = |kind, len| Self::Binary { kind, data_type: types.input, len, a, b, out };
        let reduce = |kind, rows, cols| Self::Reduce { kind, types, rows, cols, input: a, out };
        match case.shape {
            Shape::Add(len) => binary(OpKind::Add, len),
            Shape::Mul(len) => binary(OpKind::Mul, len),
            Shape::Sum(rows, cols) => reduce(OpKind::Sum, rows, cols),
            Shape::Max(rows, cols) => reduce(OpKind::Max, rows, cols),
            Shape::Axpy(len) => {
                let bytes = encode(types.input, [alpha]);
                let alpha = with_element!(
                    types.input,
                    T => Scalar::new(bytemuck::pod_read_unaligned::<T>(&bytes)),
                    else unreachable!("{} is new", types.input)
                );
                Self::Axpy { alpha, len, x: a, y: out }
            }
            Shape::Matmul(product) => {
                let [a, b, c] = [0, 1, 2].map(|which| Matrix {
                    start: places[which],
                    is_transposed: product.transposes.get(which) == Some(&true),
                    leading: product.leading[which],
                    stride: product.strides[which],
                });
                let ([m, k, n], batch) = (product.sizes, product.batch);
                Self::Matmul(Product { types, m, k, n, batch, alpha, beta, a, b, c })
            }
        }
    }

    /// An exact case of this op's shape. `offset` gives an operand's place in its buffer.
    pub(crate) fn case(&self, offset: impl Fn(B) -> usize) -> Case {
        let (kind, Types { input, output }) = self.signature();
        let (shape, places) = match *self {
            Self::Binary { len, a, b, out, .. } => {
                (if kind == OpKind::Add { Shape::Add(len) } else { Shape::Mul(len) }, [a, b, out])
            }
            Self::Axpy { len, x, y, .. } => (Shape::Axpy(len), [x, x, y]),
            Self::Reduce { rows, cols, input, out, .. } => {
                let shape = if kind == OpKind::Sum { Shape::Sum } else { Shape::Max };
                (shape(rows, cols), [input, input, out])
            }
            Self::Matmul(Product { m, k, n, batch, alpha, beta, a, b, c, .. }) => {
                let product = hotbay_cases::Product {
                    sizes: [m, k, n],
                    batch,
                    transposes: [a.is_transposed, b.is_transposed],
                    alpha: Scale::of(alpha),
                    beta: Scale::of(beta),
                    leading: [a, b, c].map(|matrix| matrix.leading),
                    strides: [a, b, c].map(|matrix| matrix.stride),
                };
                (Shape::Matmul(product), [a.start, b.start, c.start])
            }
        };
        // Fast paths ask for the alignment of a vector, which is 16 bytes or more.
        let is_aligned = places.into_iter().all(|place| offset(place).is_multiple_of(16));
        Case { shape, types: (input, output), values: Values::Exact, is_aligned }
    }
}
