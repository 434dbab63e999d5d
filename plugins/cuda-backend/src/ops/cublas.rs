//! Floating-point products through cuBLAS, where it can be opened.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_longlong, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use cust::sys::{CUdeviceptr, CUstream};
use hotbay_plugin_api::{DataType, Error, Matmul, Matrix, Result, Scalar};

use crate::config::Config;
use crate::context::Context;
use crate::driver::Version;
use crate::library::{self, functions};
use crate::stream::Stream;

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

/// The library. Unless the config names it, the first product looks for it: it is very large.
pub(crate) struct Blas {
    api: OnceLock<Option<Arc<Api>>>,
    driver: Version,
    /// It opened but would not start.
    broken: AtomicBool,
}

/// One stream's handle. Two streams that shared one would share its scratch memory.
pub(crate) struct BlasHandle {
    raw: cublasHandle_t,
    api: Arc<Api>,
    context: Arc<Context>,
}

// SAFETY: a handle may move between threads, and only its stream's one call uses it.
unsafe impl Send for BlasHandle {}

impl BlasHandle {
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

impl Drop for BlasHandle {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        self.release(|| unsafe { (self.api.cublasDestroy_v2)(self.raw) });
    }
}

impl Blas {
    pub(crate) fn new(config: &Config, driver: Version) -> Result<Self> {
        let api = match &config.cublas_library {
            _ if !config.use_cublas => OnceLock::from(None),
            None => OnceLock::new(),
            Some(path) => OnceLock::from(Some(Arc::new(Api::open(path).map_err(|reason| {
                let message = format!("`cublas_library` cannot be used: {reason}");
                Error::bad_config(message, "correct that setting, or remove it")
            })?))),
        };
        Ok(Self { api, driver, broken: AtomicBool::new(false) })
    }

    fn api(&self) -> Option<&Arc<Api>> {
        let search = || {
            let files = library::candidates("cublas", self.driver);
            let found = files.iter().find_map(|file| Api::open(file).ok());
            if found.is_none() {
                tracing::info!("cuBLAS was not found, so matmul is slower; see `cublas_library`");
            }
            found.map(Arc::new)
        };
        self.api.get_or_init(search).as_ref().filter(|_| !self.broken.load(Relaxed))
    }

    /// `None` if cuBLAS cannot start, for now or for good.
    fn make_handle(&self, api: &Arc<Api>, stream: &Stream) -> Result<Option<BlasHandle>> {
        let context = &stream.gpu.context;
        let made = context.run(|| {
            let mut raw = null_mut();
            // SAFETY: the pointer is to a local. cuBLAS takes the current context.
            match unsafe { (api.cublasCreate_v2)(&mut raw) } {
                CUBLAS_STATUS_SUCCESS => {}
                status => return Ok(Err(status)),
            }
            let handle = BlasHandle { raw, api: Arc::clone(api), context: Arc::clone(context) };
            // Half types must round once. This mode also leaves TF32 off.
            let mode = CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
            // SAFETY: the handle lives.
            let status = unsafe { (api.cublasSetMathMode)(raw, mode) };
            Ok(if status == CUBLAS_STATUS_SUCCESS { Ok(handle) } else { Err(status) })
        })?;
        if let Err(status) = made {
            stream.gpu.check()?;
            if status != CUBLAS_STATUS_ALLOC_FAILED && !self.broken.swap(true, Relaxed) {
                tracing::warn!("cuBLAS did not start (status {status}), so matmul is slower");
            }
        }
        Ok(made.ok())
    }

    /// Queues the product and returns true, or leaves it to the built-in kernel.
    pub(super) fn try_matmul(&self, stream: &mut Stream, op: &Matmul<CUdeviceptr>) -> Result<bool> {
        let Some(gemm) = Gemm::new(op) else { return Ok(false) };
        let Some(api) = self.api() else { return Ok(false) };
        if stream.workspace.blas.is_none() {
            stream.workspace.blas = self.make_handle(api, stream)?;
        }
        let Some(handle) = &stream.workspace.blas else { return Ok(false) };
        let Matmul { batch, m, k, n, input_type, .. } = op;
        let what = format_args!("cuBLAS matmul<{input_type}> of {batch} x {m} x {k} x {n}");
        let scales = op.scales().map(Scalar::bits);
        let status = stream.submit(what, |raw| Ok(gemm.queue(handle, raw, scales)))?;
        match status {
            CUBLAS_STATUS_SUCCESS => {
                stream.gpu.shared.cublas_calls.fetch_add(1, Relaxed);
                Ok(true)
            }
            // Nothing was queued.
            CUBLAS_STATUS_ALLOC_FAILED
            | CUBLAS_STATUS_INVALID_VALUE
            | CUBLAS_STATUS_ARCH_MISMATCH
            | CUBLAS_STATUS_NOT_SUPPORTED => Ok(false),
            _ => {
                stream.gpu.check()?;
                Err(Error::fault(format!("cuBLAS failed with status {status}"))
                    .with_help("set `use_cublas` to false, or install another cuBLAS"))
            }
        }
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
struct Gemm {
    sizes: [c_int; 4],
    operands: [Operand; 3],
}

impl Gemm {
    fn new(op: &Matmul<CUdeviceptr>) -> Option<Self> {
        let Matmul { m, k, n, batch, input_type, output_type, .. } = *op;
        // cuBLAS would then skip the factors, and any NaN in them.
        if op.alpha as f32 == 0.0 || k == 0 {
            return None;
        }
        let [m32, k32, n32, batch] = [m, k, n, batch].map(|size| c_int::try_from(size).ok());
        Some(Self {
            sizes: [m32?, k32?, n32?, batch?],
            operands: [
                Operand::new(op.a, input_type, m, k)?,
                Operand::new(op.b, input_type, k, n)?,
                Operand::new(op.c, output_type, m, n)?,
            ],
        })
    }

    fn queue(&self, handle: &BlasHandle, stream: CUstream, scales: [u64; 2]) -> cublasStatus_t {
        let ([m, k, n, batch], [a, b, c]) = (self.sizes, &self.operands);
        let [alpha, beta] = scales.each_ref().map(|scale| std::ptr::from_ref(scale).cast());
        let compute =
            if c.data_type == CUDA_R_64F { CUBLAS_COMPUTE_64F } else { CUBLAS_COMPUTE_32F };
        // cuBLAS reads by columns, so it sees each matrix transposed, and is asked for b' * a'.
        // SAFETY: the handle and the stream live, the scales are read before the call returns,
        // and see `memory::address` for the matrices.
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
                batch, compute, CUBLAS_GEMM_DEFAULT,
            );
            status
        }
    }
}
