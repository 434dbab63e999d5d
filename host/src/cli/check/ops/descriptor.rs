//! A case as the ABI describes it.

use hotbay::plugin_api::abi;
use hotbay_cases::number::{bits, encode};
use hotbay_cases::{Case, Shape};

pub struct Descriptor {
    pub code: abi::OpCode,
    fields: Fields,
}

enum Fields {
    Matmul(abi::MatmulDescriptor),
    Binary(abi::BinaryDescriptor),
    Axpy(abi::AxpyDescriptor),
    Reduce(abi::ReduceDescriptor),
}

impl Descriptor {
    /// `places` says where the two inputs and the output are.
    pub fn new(case: &Case, places @ [a, b, out]: [abi::BufferRef; 3]) -> Self {
        let (input_type, output_type) = (case.types.0.code(), case.types.1.code());
        let [alpha, beta] = case.scales();
        let binary = |len: usize| {
            let (data_type, len) = (input_type, len as u64);
            Fields::Binary(abi::BinaryDescriptor {
                data_type,
                len,
                a,
                b,
                out,
                ..Default::default()
            })
        };
        let reduce = |rows: usize, cols: usize| {
            let (flags, rows, cols, input) = (0, rows as u64, cols as u64, a);
            let raw =
                abi::ReduceDescriptor { flags, input_type, output_type, rows, cols, input, out };
            Fields::Reduce(raw)
        };
        let (code, fields) = match case.shape {
            Shape::Add(len) => (abi::OP_ADD, binary(len)),
            Shape::Mul(len) => (abi::OP_MUL, binary(len)),
            Shape::Sum(rows, cols) => (abi::OP_SUM, reduce(rows, cols)),
            Shape::Max(rows, cols) => (abi::OP_MAX, reduce(rows, cols)),
            Shape::Axpy(len) => {
                let raw = abi::AxpyDescriptor {
                    data_type: input_type,
                    len: len as u64,
                    alpha: bits(&encode(case.types.0, [alpha])),
                    x: a,
                    y: out,
                    ..Default::default()
                };
                (abi::OP_AXPY, Fields::Axpy(raw))
            }
            Shape::Matmul(product) => {
                let [a, b, c] = [0, 1, 2].map(|which| abi::MatrixRef {
                    data: places[which],
                    leading: product.leading[which] as u64,
                    stride: product.strides[which] as u64,
                });
                let [m, k, n] = product.sizes.map(|size| size as u64);
                let [turns_a, turns_b] = product.transposes.map(u64::from);
                let raw = abi::MatmulDescriptor {
                    flags: turns_a * abi::MATMUL_TRANSPOSE_A + turns_b * abi::MATMUL_TRANSPOSE_B,
                    input_type,
                    output_type,
                    m,
                    k,
                    n,
                    batch: product.batch as u64,
                    alpha,
                    beta,
                    a,
                    b,
                    c,
                };
                (abi::OP_MATMUL, Fields::Matmul(raw))
            }
        };
        Self { code, fields }
    }

    pub fn flags(&mut self) -> &mut u64 {
        match &mut self.fields {
            Fields::Matmul(raw) => &mut raw.flags,
            Fields::Binary(raw) => &mut raw.flags,
            Fields::Axpy(raw) => &mut raw.flags,
            Fields::Reduce(raw) => &mut raw.flags,
        }
    }

    pub fn input_type(&mut self) -> &mut abi::DataType {
        match &mut self.fields {
            Fields::Matmul(raw) => &mut raw.input_type,
            Fields::Binary(raw) => &mut raw.data_type,
            Fields::Axpy(raw) => &mut raw.data_type,
            Fields::Reduce(raw) => &mut raw.input_type,
        }
    }

    /// Its address and size, valid while it is borrowed.
    pub fn raw(&self) -> (*const (), u64) {
        fn parts<T>(raw: &T) -> (*const (), u64) {
            (std::ptr::from_ref(raw).cast(), size_of::<T>() as u64)
        }
        match &self.fields {
            Fields::Matmul(raw) => parts(raw),
            Fields::Binary(raw) => parts(raw),
            Fields::Axpy(raw) => parts(raw),
            Fields::Reduce(raw) => parts(raw),
        }
    }
}
