//! All of the model that is not a product, and the fallbacks for its two named ops, as portable kernels.

use hotbay::Reduction::{Max, Sum};
use hotbay::{Context, Kernel, KernelSource, Result, bf16, f16};

use crate::weights::SCALED_TOGETHER;

pub struct Kernels {
    pub mean_square: Kernel,
    pub normalize: Kernel,
    pub rotate: Kernel,
    pub gate: Kernel,

    pub to_bf16: Kernel,
    pub to_f16: Kernel,
    pub quantized_product: Kernel,

    pub peak: Kernel,
    pub exponential: Kernel,
    pub divide: Kernel,
}

impl Kernels {
    /// # Safety
    ///
    /// Each table that they are given must hold the places that its kernel reads, and no count may be 0.
    pub unsafe fn compile(context: &Context) -> Result<Self> {
        // SAFETY: the caller's promise.
        let compile = |source: KernelSource| unsafe { context.compile(&source) };
        let (map, reduce) = (KernelSource::map, KernelSource::reduce);
        // In attention, a row is one token's scores in one head. The tokens are the last of the columns.
        let is_later = "col > cols - tokens + row % tokens";

        Ok(Self {
            mean_square: compile(reduce(Sum, "out = x * x / cols").input::<f32>("x").output::<f32>("out"))?,
            normalize: compile(
                map("out = x * rsqrt(mean_square[row] + epsilon) * weight[col]")
                    .scalar::<f32>("epsilon")
                    .table::<f32>("mean_square")
                    .table::<f32>("weight")
                    .input::<f32>("x")
                    .output::<f32>("out"),
            )?,
            // A row is half of a head. Each element turns with the one in its place in the other half.
            rotate: compile(
                map("i64 turn = row / halves * 2 * cols + col; f32 sign = row % 2 * 2 - 1; \
                     out = x[i] * turns[turn] + sign * x[(row ^ 1) * cols + col] * turns[turn + cols]")
                .scalar::<i64>("halves")
                .table::<f32>("turns")
                .table::<f32>("x")
                .output::<f32>("out"),
            )?,
            gate: compile(map("x *= gate / (1 + exp(-gate))").input::<f32>("gate").in_out::<f32>("x"))?,

            to_bf16: compile(map("out = x").input::<f32>("x").output::<bf16>("out"))?,
            to_f16: compile(map("out = x").input::<f32>("x").output::<f16>("out"))?,
            // A row is one output of one token, and the columns are its inputs.
            quantized_product: compile(
                KernelSource::reduce(
                    Sum,
                    format!(
                        "i64 line = row % outputs, groups = scales_len / outputs; \
                         out = x[row / outputs * cols + col] * weights[line * cols + col] \
                               * scales[line * groups + col / {SCALED_TOGETHER}]"
                    ),
                )
                .scalar::<i64>("outputs")
                .table::<f32>("x")
                .table::<i8>("weights")
                .table::<f32>("scales")
                .output::<f32>("out"),
            )?,

            peak: compile(
                KernelSource::reduce(Max, format!("out = {is_later} ? -INFINITY : x"))
                    .scalar::<i64>("tokens")
                    .input::<f32>("x")
                    .output::<f32>("out"),
            )?,
            exponential: compile(
                KernelSource::map(format!("x = exp(x - peak[row]); if ({is_later}) x = 0"))
                    .scalar::<i64>("tokens")
                    .table::<f32>("peak")
                    .in_out::<f32>("x"),
            )?,
            divide: compile(map("x /= sum[row]").table::<f32>("sum").in_out::<f32>("x"))?,
        })
    }
}
