//! Cases of the matrix product.

use std::fmt;

use hotbay::DataType;
use hotbay::plugin_api::abi;

use super::{Case, Descriptor, Types};
use crate::check::number::{Number, decode, sample};
use crate::check::rig::POISON;

#[derive(Clone, Copy)]
struct Matmul {
    types: Types,
    /// `m`, `k` and `n`.
    shape: [usize; 3],
    flags: u64,
    batch: usize,
    /// Unused elements after each row, and again after each matrix.
    padding: usize,
    /// One `b` serves the whole batch.
    shares_b: bool,
    alpha: f64,
    beta: f64,
}

pub fn cases(types: Types) -> Vec<Box<dyn Case>> {
    let plain = |shape| Matmul {
        types,
        shape,
        flags: 0,
        batch: 1,
        padding: 0,
        shares_b: false,
        alpha: 1.0,
        beta: 0.0,
    };
    let (alpha, beta) = if types.0.is_float() { (-0.75, 1.5) } else { (2.0, 3.0) };
    let mut all = Vec::new();
    // A device may take only whole tiles, so each variation has such a shape too.
    for shape in [[3, 5, 7], [16, 16, 16]] {
        let (a, b) = (abi::MATMUL_TRANSPOSE_A, abi::MATMUL_TRANSPOSE_B);
        all.extend([0, a, b, a | b].map(|flags| Matmul { flags, ..plain(shape) }));
        all.push(Matmul { alpha, beta, ..plain(shape) });
        all.push(Matmul { batch: 3, ..plain(shape) });
        all.push(Matmul { batch: 2, shares_b: true, ..plain(shape) });
        all.extend([0, a | b].map(|flags| Matmul {
            flags,
            batch: 2,
            padding: 3,
            alpha,
            beta,
            ..plain(shape)
        }));
    }
    all.extend(
        [[1, 1, 1], [1, 517, 1], [1, 19, 37], [37, 19, 1], [2, 0, 3], [33, 65, 17]].map(plain),
    );
    all.push(Matmul { alpha, beta, ..plain([2, 0, 3]) });
    all.extend((types.0 == DataType::F32).then(|| plain([131, 67, 133])));
    all.into_iter().map(|case| Box::new(case) as _).collect()
}

/// Where the elements of a batch of matrices are.
struct Layout {
    is_transposed: bool,
    leading: usize,
    stride: usize,
    len: usize,
}

impl Layout {
    fn index(&self, matrix: usize, row: usize, col: usize) -> usize {
        let (row, col) = if self.is_transposed { (col, row) } else { (row, col) };
        matrix * self.stride + row * self.leading + col
    }
}

impl Matmul {
    fn layouts(&self) -> [Layout; 3] {
        let layout = |rows: usize, cols: usize, flag: u64, is_shared: bool| {
            let is_transposed = self.flags & flag != 0;
            let (rows, cols) = if is_transposed { (cols, rows) } else { (rows, cols) };
            let leading = cols.max(1) + self.padding;
            let size = rows * leading + self.padding;
            let stride = if is_shared { 0 } else { size };
            Layout { is_transposed, leading, stride, len: size + (self.batch - 1) * stride }
        };
        let [m, k, n] = self.shape;
        [
            layout(m, k, abi::MATMUL_TRANSPOSE_A, false),
            layout(k, n, abi::MATMUL_TRANSPOSE_B, self.shares_b),
            layout(m, n, 0, false),
        ]
    }
}

impl fmt::Display for Matmul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape: [m, k, n], flags, batch, padding, alpha, beta, .. } = self;
        write!(f, "m {m}, k {k}, n {n}, flags {flags}, alpha {alpha}, beta {beta}, batch {batch}")?;
        let shared = if self.shares_b { ", one b" } else { "" };
        write!(f, "{shared}{}", if *padding > 0 { ", padded rows" } else { "" })
    }
}

impl Case for Matmul {
    fn descriptor(&self, places: [abi::BufferRef; 3]) -> Descriptor {
        let layouts = self.layouts();
        let [a, b, c] = [0, 1, 2].map(|which| abi::MatrixRef {
            data: places[which],
            leading: layouts[which].leading as u64,
            stride: layouts[which].stride as u64,
        });
        let Self { types, flags, alpha, beta, .. } = *self;
        let ([m, k, n], batch) = (self.shape.map(|size| size as u64), self.batch as u64);
        let (input_type, output_type) = (types.0.code(), types.1.code());
        Descriptor::Matmul(abi::MatmulDescriptor {
            flags,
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
        })
    }

    fn operands(&self) -> [Vec<u8>; 3] {
        let ([a, b, c], (input, output)) = (self.layouts(), self.types);
        // When beta is 0, `c` is not read, so NaNs there must leave no trace.
        let old = if self.beta == 0.0 {
            vec![POISON; c.len * output.size()]
        } else {
            sample(output, c.len, 9)
        };
        [sample(input, a.len, 7), sample(input, b.len, 8), old]
    }

    fn reference(&self, [a, b, c]: &[Vec<u8>; 3]) -> (Vec<Number>, usize) {
        let (input, output) = self.types;
        let (a, b, mut c) = (decode(input, a), decode(input, b), decode(output, c));
        let ([in_a, in_b, in_c], [m, k, n]) = (self.layouts(), self.shape);
        let [alpha, beta] = [self.alpha, self.beta].map(|scale| {
            if output.is_float() { Number::real(scale) } else { Number::Whole(scale as i128) }
        });
        for matrix in 0..self.batch {
            for (row, col) in (0..m * n).map(|index| (index / n, index % n)) {
                let term =
                    |inner| a[in_a.index(matrix, row, inner)] * b[in_b.index(matrix, inner, col)];
                let product = alpha * (0..k).map(term).fold(Number::Whole(0), std::ops::Add::add);
                let place = &mut c[in_c.index(matrix, row, col)];
                *place = if self.beta == 0.0 { product } else { product + beta * *place };
            }
        }
        (c, k + 3)
    }
}
