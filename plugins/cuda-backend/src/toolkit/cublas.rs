//! cuBLAS: its handles, and the one product that the backend asks of it.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_longlong, c_void};
use std::path::Path;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use cust::sys::{CUdeviceptr, CUstream};
use hotbay_plugin_api::{DataType, Matmul, Matrix, Result, Scalar};

use crate::driver::Context;
use crate::loader::functions;

type cublasHandle_t = *mut c_void;
type cublasStatus_t = c_int;
type cublasMath_t = c_int;
type cublasOperation_t = c_int;
type cublasComputeType_t = c_int;
type cublasGemmAlgo_t = c_int;
type cudaDataType = c_int;

const CUBLAS_STATUS_SUCCESS: c_int = 0;
const CUBLAS_STATUS_ALLOC_FAILED: c_int = 3;
const CUBLAS_STATUS_INVALID_VALUE: c_int = 7;
const CUBLAS_STATUS_ARCH_MISMATCH: c_int = 8;
const CUBLAS_STATUS_NOT_SUPPORTED: c_int = 15;
const CUBLAS_OP_N: c_int = 0;
const CUBLAS_OP_T: c_int = 1;
const CUBLAS_GEMM_DEFAULT: c_int = -1;
const CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;
const CUBLAS_COMPUTE_32F: c_int = 68;
const CUBLAS_COMPUTE_64F: c_int = 70;
const CUBLAS_COMPUTE_32F_FAST_TF32: c_int = 77;
const CUDA_R_32F: c_int = 0;
const CUDA_R_64F: c_int = 1;
const CUDA_R_16F: c_int = 2;
const CUDA_R_16BF: c_int = 14;

functions! {
    Api -> cublasStatus_t;
    fn cublasCreate_v2(handle: *mut cublasHandle_t);
    fn cublasDestroy_v2(handle: cublasHandle_t);
    fn cublasSetStream_v2(handle: cublasHandle_t, stream: CUstream);
    fn cublasSetMathMode(handle: cublasHandle_t, mode: cublasMath_t);
    fn cublasGemmStridedBatchedEx(
        handle: cublasHandle_t,
        transa: cublasOperation_t,
        transb: cublasOperation_t,
        m: c_int,
        n: c_int,
        k: c_int,
        alpha: *const c_void,
        a: *const c_void,
        a_type: cudaDataType,
        lda: c_int,
        stride_a: c_longlong,
        b: *const c_void,
        b_type: cudaDataType,
        ldb: c_int,
        stride_b: c_longlong,
        beta: *const c_void,
        c: *mut c_void,
        c_type: cudaDataType,
        ldc: c_int,
        stride_c: c_longlong,
        batch: c_int,
        compute: cublasComputeType_t,
        algorithm: cublasGemmAlgo_t,
    );
}

/// The library.
#[derive(Clone)]
pub(crate) struct Cublas(Arc<Api>);

/// What became of a product that cuBLAS was given.
pub(crate) enum Outcome {
    Queued,
    /// Nothing was queued, since cuBLAS found no room for its scratch memory.
    NoRoom,
    /// Nothing was queued, since cuBLAS has no kernel for such operands.
    Declined,
    Failed(cublasStatus_t),
}

/// One stream's handle. Two streams that shared one would share its scratch memory.
pub(crate) struct Handle {
    raw: cublasHandle_t,
    api: Arc<Api>,
    context: Arc<Context>,
}

// SAFETY: a handle may move between threads, and only its stream's one call uses it.
unsafe impl Send for Handle {}

impl Handle {
    /// Leaves the handle with no pointer to a stream that is about to end.
    pub(crate) fn leave_stream(&self) {
        // SAFETY: the handle lives, and null is the default stream.
        self.release(|| unsafe { (self.api.cublasSetStream_v2)(self.raw, null_mut()) });
    }

    fn release(&self, call: impl FnOnce() -> cublasStatus_t) {
        if let Ok(status @ 1..) = self.context.run(|| Ok(call())) {
            tracing::warn!("cuBLAS gave status {status} for a handle that is no longer needed");
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        self.release(|| unsafe { (self.api.cublasDestroy_v2)(self.raw) });
    }
}

impl Cublas {
    pub(crate) fn open(path: &Path) -> Result<Self, String> {
        Api::open(path).map(|api| Self(Arc::new(api)))
    }

    /// A new handle, or cuBLAS's status. Lack of memory shows as any of several statuses.
    pub(crate) fn start(&self, context: &Arc<Context>) -> Result<Result<Handle, cublasStatus_t>> {
        let api = &self.0;
        context.run(|| {
            let mut raw = null_mut();
            // SAFETY: the pointer is to a local. cuBLAS takes the current context.
            match unsafe { (api.cublasCreate_v2)(&mut raw) } {
                CUBLAS_STATUS_SUCCESS => {}
                status => return Ok(Err(status)),
            }
            let handle = Handle { raw, api: Arc::clone(api), context: Arc::clone(context) };
            // Half types must round once. This mode also leaves TF32 to each product's own choice.
            let mode = CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
            // SAFETY: the handle lives.
            let status = unsafe { (api.cublasSetMathMode)(raw, mode) };
            Ok(if status == CUBLAS_STATUS_SUCCESS { Ok(handle) } else { Err(status) })
        })
    }
}

struct Operand {
    data: *mut c_void,
    data_type: cudaDataType,
    operation: cublasOperation_t,
    leading: c_int,
    stride: c_longlong,
}

impl Operand {
    fn new(of: Matrix<CUdeviceptr>, data_type: DataType, rows: usize, cols: usize) -> Option<Self> {
        // cuBLAS refuses rows that overlap, and says so on standard output.
        let width = if of.transposed { rows } else { cols };
        Some(Self {
            data: without_provenance_mut(of.data as usize),
            data_type: match data_type {
                DataType::F16 => CUDA_R_16F,
                DataType::Bf16 => CUDA_R_16BF,
                DataType::F32 => CUDA_R_32F,
                DataType::F64 => CUDA_R_64F,
                _ => return None,
            },
            operation: if of.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N },
            leading: of.leading.try_into().ok().filter(|_| of.leading >= width)?,
            stride: of.stride.try_into().ok()?,
        })
    }
}

/// A product that cuBLAS can express.
pub(crate) struct Gemm {
    compute: cublasComputeType_t,
    scales: [u64; 2],
    sizes: [c_int; 4],
    operands: [Operand; 3],
}

impl Gemm {
    pub(crate) fn new(op: &Matmul<CUdeviceptr>, allow_tf32: bool) -> Option<Self> {
        let Matmul { m, k, n, batch, input_type, output_type, .. } = *op;
        // cuBLAS would then skip the factors, and any NaN in them.
        if op.alpha as f32 == 0.0 || k == 0 {
            return None;
        }
        let [m32, k32, n32, batch] = [m, k, n, batch].map(|size| c_int::try_from(size).ok());
        Some(Self {
            compute: match input_type {
                DataType::F64 => CUBLAS_COMPUTE_64F,
                DataType::F32 if allow_tf32 => CUBLAS_COMPUTE_32F_FAST_TF32,
                _ => CUBLAS_COMPUTE_32F,
            },
            scales: op.scales().map(Scalar::bits),
            sizes: [m32?, k32?, n32?, batch?],
            operands: [
                Operand::new(op.a, input_type, m, k)?,
                Operand::new(op.b, input_type, k, n)?,
                Operand::new(op.c, output_type, m, n)?,
            ],
        })
    }

    /// # Safety
    ///
    /// The stream must live, and the matrices must stay allocated until its work has ended.
    pub(crate) unsafe fn queue(&self, handle: &Handle, stream: CUstream) -> Result<Outcome> {
        // SAFETY: the caller's promise.
        Ok(match handle.context.run(|| Ok(unsafe { self.call(handle, stream) }))? {
            CUBLAS_STATUS_SUCCESS => Outcome::Queued,
            CUBLAS_STATUS_ALLOC_FAILED => Outcome::NoRoom,
            CUBLAS_STATUS_INVALID_VALUE
            | CUBLAS_STATUS_ARCH_MISMATCH
            | CUBLAS_STATUS_NOT_SUPPORTED => Outcome::Declined,
            status => Outcome::Failed(status),
        })
    }

    /// # Safety
    ///
    /// As for [`queue`](Self::queue), with the handle's context current.
    unsafe fn call(&self, handle: &Handle, stream: CUstream) -> cublasStatus_t {
        let ([m, k, n, batch], [a, b, c]) = (self.sizes, &self.operands);
        let [alpha, beta] = self.scales.each_ref().map(|scale| std::ptr::from_ref(scale).cast());
        // cuBLAS reads by columns, so it sees each matrix transposed, and is asked for b' * a'.
        // SAFETY: the caller's promise. The handle lives, and the scales are read during the call.
        unsafe {
            match (handle.api.cublasSetStream_v2)(handle.raw, stream) {
                CUBLAS_STATUS_SUCCESS => {}
                status => return status,
            }
            #[rustfmt::skip]
            let status = (handle.api.cublasGemmStridedBatchedEx)(
                handle.raw, b.operation, a.operation, n, m, k, alpha,
                b.data, b.data_type, b.leading, b.stride,
                a.data, a.data_type, a.leading, a.stride, beta,
                c.data, c.data_type, c.leading, c.stride,
                batch, self.compute, CUBLAS_GEMM_DEFAULT,
            );
            status
        }
    }
}
