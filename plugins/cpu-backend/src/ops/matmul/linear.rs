//! The product of `hotbay.linear/1`, whose right factor has a type of its own.

use hotbay_plugin_api::{DataType, Result, bf16, f16};

use super::factor::{Factor, Typed};
use super::lines::{Quantized, Strided};
use super::output::Scaled;
use super::product::Product;
use crate::workers::Workers;

/// `out = x * weights' + bias`. Of the sizes only `k` may be 0.
pub(crate) struct Linear {
    pub(crate) m: usize,
    pub(crate) k: usize,
    pub(crate) n: usize,
    pub(crate) x: Strided,
    /// A row for each output, of f32, bf16, f16 or i8.
    pub(crate) weights: (DataType, Strided),
    /// They are read only for i8.
    pub(crate) scales: Strided,
    pub(crate) bias: Option<Strided>,
    pub(crate) out: Strided,
}

impl Linear {
    /// # Safety
    ///
    /// The operands must have these sizes, and nothing else may use `out` or write the others meanwhile.
    pub(crate) unsafe fn run(&self, workers: &Workers) -> Result<()> {
        let &Self { m, k, n, x, weights: (data_type, weights), scales, bias, out } = self;
        if k == 0 {
            for (row, col) in (0..m * n).map(|index| (index / n, index % n)) {
                // SAFETY: the caller's promise.
                unsafe {
                    *out.at::<f32>(0, row, col) = bias.map_or(0.0, |bias| *bias.at(0, 0, col))
                };
            }
            return Ok(());
        }
        let b: &dyn Factor<f32> = match data_type {
            DataType::Bf16 => &Typed::<bf16>::new(weights, k),
            DataType::F16 => &Typed::<f16>::new(weights, k),
            DataType::I8 => &Typed::<Quantized>::scaled(weights, scales, k),
            _ => &Typed::<f32>::new(weights, k),
        };
        let (a, c) =
            (&Typed::<f32>::new(x, k), &Scaled::<f32> { c: out, alpha: 1.0, beta: 0.0, bias });
        // SAFETY: the caller's promise.
        unsafe { Product { batch: 1, m, depth: k, n, a, b, c }.multiply(workers, true) }
    }
}
