//! `hotbay.ops/1`, from [`Ops`].

use super::boundary::{backend, exclusive, ordinal, span, unknown, with_backend};
use super::device::entries;
use crate::abi::{self, BufferRef, ErrorSink, Instance, Status};
use crate::{Axpy, Binary, DataType, Matmul, Matrix, Op, Ops, Reduce, Result, Scalar, catch_panic};

pub(super) const fn table<B: Ops>() -> abi::OpsTable {
    abi::OpsTable { supports: supports::<B>, run: run::<B> }
}

unsafe extern "C" fn supports<B: Ops>(
    instance: Instance,
    device: abi::Device,
    op: abi::OpCode,
    descriptor: *const (),
    size: u64,
) -> Status {
    // SAFETY: by the ABI's contract the instance is live and the descriptor has `size` bytes.
    let answer = catch_panic(|| unsafe {
        let op = decode(op, descriptor, size, |_| Ok(()))?;
        Ok(backend::<B>(instance)?.supports(ordinal(device)?, &op))
    });
    match answer {
        Ok(true) => abi::STATUS_OK,
        Ok(false) => abi::STATUS_UNSUPPORTED,
        Err(error) => error.kind().status(),
    }
}

entries! {
    Ops;

    fn run(backend, stream: abi::Stream, op: abi::OpCode, descriptor: *const (), size: u64) {
        backend.run(exclusive(stream)?, decode(op, descriptor, size, |place| span(place))?)
    }
}

/// # Safety
///
/// `descriptor` must be null, or valid for reading `size` bytes and aligned as its type is.
#[inline]
unsafe fn decode<R>(
    op: abi::OpCode,
    descriptor: *const (),
    size: u64,
    operand: impl Fn(BufferRef) -> Result<R>,
) -> Result<Op<R>> {
    macro_rules! read {
        ($type:ty, $known_flags:expr) => {{
            if descriptor.is_null() || size != size_of::<$type>() as u64 {
                return Err(unknown("descriptor"));
            }
            // SAFETY: the caller's promise, and any bits are valid in a descriptor.
            let raw = unsafe { &*descriptor.cast::<$type>() };
            if raw.flags & !$known_flags != 0 {
                return Err(unknown("flag"));
            }
            raw
        }};
    }
    let data_type = |code| DataType::from_code(code).ok_or_else(|| unknown("data type"));
    Ok(match op {
        abi::OP_MATMUL => {
            let raw =
                read!(abi::MatmulDescriptor, abi::MATMUL_TRANSPOSE_A | abi::MATMUL_TRANSPOSE_B);
            let matrix = |matrix: abi::MatrixRef, flag: u64| -> Result<_> {
                Ok(Matrix {
                    data: operand(matrix.data)?,
                    transposed: raw.flags & flag != 0,
                    leading: matrix.leading as usize,
                    stride: matrix.stride as usize,
                })
            };
            Op::Matmul(Matmul {
                input_type: data_type(raw.input_type)?,
                output_type: data_type(raw.output_type)?,
                m: raw.m as usize,
                k: raw.k as usize,
                n: raw.n as usize,
                batch: raw.batch as usize,
                alpha: raw.alpha,
                beta: raw.beta,
                a: matrix(raw.a, abi::MATMUL_TRANSPOSE_A)?,
                b: matrix(raw.b, abi::MATMUL_TRANSPOSE_B)?,
                c: matrix(raw.c, 0)?,
            })
        }
        abi::OP_ADD | abi::OP_MUL => {
            let raw = read!(abi::BinaryDescriptor, 0);
            let binary = Binary {
                data_type: data_type(raw.data_type)?,
                len: raw.len as usize,
                a: operand(raw.a)?,
                b: operand(raw.b)?,
                out: operand(raw.out)?,
            };
            if op == abi::OP_ADD { Op::Add(binary) } else { Op::Mul(binary) }
        }
        abi::OP_AXPY => {
            let raw = read!(abi::AxpyDescriptor, 0);
            Op::Axpy(Axpy {
                alpha: Scalar::from_bits(data_type(raw.data_type)?, raw.alpha),
                len: raw.len as usize,
                x: operand(raw.x)?,
                y: operand(raw.y)?,
            })
        }
        abi::OP_SUM | abi::OP_MAX => {
            let raw = read!(abi::ReduceDescriptor, 0);
            let reduce = Reduce {
                input_type: data_type(raw.input_type)?,
                output_type: data_type(raw.output_type)?,
                rows: raw.rows as usize,
                cols: raw.cols as usize,
                input: operand(raw.input)?,
                out: operand(raw.out)?,
            };
            if op == abi::OP_SUM { Op::Sum(reduce) } else { Op::Max(reduce) }
        }
        _ => return Err(unknown("operation")),
    })
}
