//! cuBLAS's handles and its batched product, as its manual defines them: by columns.

use half::{bf16, f16};

use crate::entries;
use crate::memory::{Access, Memory};
use crate::state::{Code, ILLEGAL_ADDRESS, misuse, require};

const F32: i32 = 0;
const F64: i32 = 1;
const F16: i32 = 2;
const BF16: i32 = 14;
const NOT_INITIALIZED: Code = 1;
const COMPUTE_TF32: i32 = 77;

#[derive(Default)]
pub(crate) struct Handle {
    pub(crate) stream: u64,
    math_mode: i32,
}

struct Matrix {
    device: usize,
    address: u64,
    data_type: i32,
    transposed: bool,
    leading: i64,
    stride: i64,
}

impl Matrix {
    fn place(&self, memory: &Memory, [batch, row, col]: [i32; 3]) -> Result<*mut u8, Code> {
        let (row, col) = if self.transposed { (col, row) } else { (row, col) };
        let index = i64::from(batch) * self.stride + i64::from(col) * self.leading + i64::from(row);
        let size = match self.data_type {
            F32 => 4,
            F64 => 8,
            _ => 2,
        };
        let address = self.address.wrapping_add_signed(index * size as i64);
        (memory.find(self.device, address, size, Access::Read))
            .ok_or_else(|| misuse(ILLEGAL_ADDRESS, "cuBLAS was sent out of bounds"))
    }

    fn get(&self, memory: &Memory, at: [i32; 3]) -> Result<f64, Code> {
        let place = self.place(memory, at)?;
        // SAFETY: the element is inside an allocation.
        Ok(unsafe {
            match self.data_type {
                F32 => place.cast::<f32>().read().into(),
                F64 => place.cast::<f64>().read(),
                F16 => place.cast::<f16>().read().into(),
                _ => place.cast::<bf16>().read().into(),
            }
        })
    }

    fn set(&self, memory: &Memory, at: [i32; 3], value: f64) -> Result<(), Code> {
        let place = self.place(memory, at)?;
        // SAFETY: the element is inside an allocation.
        unsafe {
            match self.data_type {
                F32 => place.cast::<f32>().write(value as f32),
                F64 => place.cast::<f64>().write(value),
                F16 => place.cast::<f16>().write(f16::from_f32(value as f32)),
                _ => place.cast::<bf16>().write(bf16::from_f32(value as f32)),
            }
        }
        Ok(())
    }
}

entries! {
    fn cublasCreate_v2(state in device, handle: *mut u64) {
        state.has_headroom(device).then_some(()).ok_or(NOT_INITIALIZED)?;
        *handle = state.blas.add(device, Handle::default());
    }

    fn cublasDestroy_v2(state in device, handle: u64) {
        state.blas.remove(device, handle)?;
    }

    fn cublasSetStream_v2(state in device, handle: u64, stream: u64) {
        state.blas.get(device, handle)?.stream = stream;
    }

    fn cublasSetMathMode(state in device, handle: u64, mode: i32) {
        state.blas.get(device, handle)?.math_mode = mode;
    }

    fn cublasGemmStridedBatchedEx(
        state in device, handle: u64, transa: i32, transb: i32, m: i32, n: i32, k: i32,
        alpha: *const f64,
        a: u64, a_type: i32, lda: i32, stride_a: i64,
        b: u64, b_type: i32, ldb: i32, stride_b: i64,
        beta: *const f64,
        c: u64, c_type: i32, ldc: i32, stride_c: i64,
        batches: i32, compute: i32, algorithm: i32
    ) {
        let Handle { stream, math_mode } = *state.blas.get(device, handle)?;
        require(math_mode == 16 && algorithm == -1, "cuBLAS may lose precision")?;
        let listed = matches!(
            (compute, a_type, c_type),
            (68, F16, F16) | (68, BF16, BF16) | (68, F16 | BF16 | F32, F32) | (70, F64, F64)
        ) || (compute, a_type, c_type) == (COMPUTE_TF32, F32, F32);
        require(listed && a_type == b_type, "types that cuBLAS does not multiply")?;
        let matrix = |address, data_type, operation, leading: i32, stride, [rows, cols]: [i32; 2]| {
            require(matches!(operation, 0 | 1), "an unknown operation")?;
            let transposed = operation == 1;
            require(leading >= if transposed { cols } else { rows }.max(1), "columns overlap")?;
            let leading = leading.into();
            Ok::<_, Code>(Matrix { device, address, data_type, transposed, leading, stride })
        };
        let a = matrix(a, a_type, transa, lda, stride_a, [m, k])?;
        let b = matrix(b, b_type, transb, ldb, stride_b, [k, n])?;
        let c = matrix(c, c_type, 0, ldc, stride_c, [m, n])?;
        let [alpha, beta] = [alpha, beta]
            .map(|scale| if compute == 70 { *scale } else { scale.cast::<f32>().read().into() });
        // TF32 keeps 10 of the 23 bits after the point.
        let factor = move |value: f64| match compute {
            COMPUTE_TF32 => f32::from_bits((value as f32).to_bits() & !0x1fff).into(),
            _ => value,
        };
        state.queue(device, stream, move |memory| {
            for batch in 0..batches {
                for (row, col) in (0..m).flat_map(|row| (0..n).map(move |col| (row, col))) {
                    let mut dot = 0.0;
                    // With alpha 0, the factors need not be valid.
                    for term in (0..k).filter(|_| alpha != 0.0) {
                        let left = factor(a.get(memory, [batch, row, term])?);
                        dot += left * factor(b.get(memory, [batch, term, col])?);
                    }
                    let at = [batch, row, col];
                    let old = if beta == 0.0 { 0.0 } else { beta * c.get(memory, at)? };
                    c.set(memory, at, alpha * dot + old)?;
                }
            }
            Ok(())
        })?;
    }
}
