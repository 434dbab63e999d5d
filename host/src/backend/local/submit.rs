//! Turns a [`Command`] into the ABI's descriptors, and queues it on a [`Local`] instance.

use hotbay_plugin_api::abi;
use smallvec::SmallVec;

use super::{Local, invoke, offered};
use crate::backend::command::{Argument, Command, LaunchSize, Matrix, Op, OpKind, Product, Types};
use crate::backend::handles::{DeviceHandle, KernelHandle, Place, StreamHandle};
use crate::backend::sinks::call;
use crate::error::Result;
use crate::float_mode::DefaultMode;

impl Local {
    /// Queues a command that is not empty.
    #[inline(always)]
    pub(crate) fn submit<B, K>(
        &self,
        stream: StreamHandle,
        command: &Command<'_, B, K>,
    ) -> Result<()>
    where
        B: Copy + Into<Place>,
        K: Copy + Into<KernelHandle>,
    {
        // A backend may do small work on the calling thread, and must get the same answer there.
        let _mode = DefaultMode::enter();
        match *command {
            Command::Copy { from, to, bytes } => {
                let (from, to) = (at(from), at(to));
                invoke!(call, self, self.tables.device.copy, stream.0, from, to, bytes as u64)
            }
            Command::Fill { to, value, count } => {
                let bits = value.bits().to_ne_bytes();
                let pattern = abi::Bytes::new(&bits[..value.data_type().size()]);
                invoke!(
                    call,
                    self,
                    self.tables.device.fill,
                    stream.0,
                    at(to),
                    pattern,
                    count as u64
                )
            }
            Command::Op(op) => {
                let run = offered(&self.tables.ops, "built-in ops")?.run;
                with_descriptor(
                    op,
                    #[inline(always)]
                    |code, descriptor, size| {
                        invoke!(call, self, run, stream.0, code, descriptor, size)
                    },
                )
            }
            Command::Launch { kernel, size, arguments } => {
                let launch = offered(&self.tables.kernel, "kernels")?.launch;
                let arguments: SmallVec<[_; 12]> = arguments.iter().map(argument).collect();
                let (kernel, size) = (kernel.into().0, launch_size(size));
                let (first, count) = (arguments.as_ptr(), arguments.len() as u64);
                invoke!(call, self, launch, stream.0, kernel, &raw const size, first, count)
            }
        }
    }

    /// Asks whether the device can run `op`, whose buffers must be 0.
    pub(crate) fn supports_op(&self, device: DeviceHandle, op: Op<Place>) -> bool {
        let Some(ops) = self.tables.ops else { return false };
        let status = with_descriptor(op, |code, descriptor, size| {
            // SAFETY: the ABI's contract.
            unsafe { (ops.supports)(self.raw, device.0, code, descriptor, size) }
        });
        status == abi::STATUS_OK
    }
}

#[inline(always)]
fn at(place: impl Into<Place>) -> abi::BufferRef {
    place.into().into()
}

/// Calls `pass` with the op's code, and with the address and size of its descriptor.
#[inline(always)]
fn with_descriptor<B: Copy + Into<Place>, R>(
    op: Op<B>,
    pass: impl FnOnce(abi::OpCode, *const (), u64) -> R,
) -> R {
    let (kind, Types { input, output }) = op.signature();
    let (input_type, output_type) = (input.code(), output.code());
    let code = match kind {
        OpKind::Matmul => abi::OP_MATMUL,
        OpKind::Add => abi::OP_ADD,
        OpKind::Mul => abi::OP_MUL,
        OpKind::Axpy => abi::OP_AXPY,
        OpKind::Sum => abi::OP_SUM,
        OpKind::Max => abi::OP_MAX,
    };
    macro_rules! pass {
        ($descriptor:expr) => {{
            let descriptor = $descriptor;
            pass(code, (&raw const descriptor).cast(), size_of_val(&descriptor) as u64)
        }};
    }
    match op {
        Op::Matmul(Product { m, k, n, batch, alpha, beta, a, b, c, .. }) => {
            let flag = |matrix: Matrix<B>, flag| if matrix.is_transposed { flag } else { 0 };
            let matrix = |Matrix { start, leading, stride, .. }: Matrix<B>| abi::MatrixRef {
                data: at(start),
                leading: leading as u64,
                stride: stride as u64,
            };
            pass!(abi::MatmulDescriptor {
                flags: flag(a, abi::MATMUL_TRANSPOSE_A) | flag(b, abi::MATMUL_TRANSPOSE_B),
                input_type,
                output_type,
                m: m as u64,
                k: k as u64,
                n: n as u64,
                batch: batch as u64,
                alpha,
                beta,
                a: matrix(a),
                b: matrix(b),
                c: matrix(c),
            })
        }
        Op::Binary { len, a, b, out, .. } => pass!(abi::BinaryDescriptor {
            flags: 0,
            data_type: input_type,
            reserved: 0,
            len: len as u64,
            a: at(a),
            b: at(b),
            out: at(out),
        }),
        Op::Axpy { alpha, len, x, y } => pass!(abi::AxpyDescriptor {
            flags: 0,
            data_type: input_type,
            reserved: 0,
            len: len as u64,
            alpha: alpha.bits(),
            x: at(x),
            y: at(y),
        }),
        Op::Reduce { rows, cols, input, out, .. } => pass!(abi::ReduceDescriptor {
            flags: 0,
            input_type,
            output_type,
            rows: rows as u64,
            cols: cols as u64,
            input: at(input),
            out: at(out),
        }),
    }
}

#[inline]
fn argument<B: Copy + Into<Place>>(argument: &Argument<B>) -> abi::Argument {
    match *argument {
        Argument::Scalar(scalar) => abi::Argument {
            data_type: scalar.data_type().code(),
            scalar: scalar.bits(),
            ..Default::default()
        },
        Argument::Range { start, data_type, len, .. } => abi::Argument {
            data_type: data_type.code(),
            data: at(start),
            len: len as u64,
            ..Default::default()
        },
    }
}

#[inline]
fn launch_size(size: LaunchSize) -> abi::Launch {
    match size {
        LaunchSize::Map { rows, cols } | LaunchSize::Reduce { rows, cols } => {
            abi::Launch { rows: rows as u64, cols: cols as u64, ..Default::default() }
        }
        LaunchSize::Native { blocks, threads, shared_bytes } => abi::Launch {
            grid: blocks,
            block: threads,
            shared_bytes: shared_bytes as u64,
            ..Default::default()
        },
    }
}
