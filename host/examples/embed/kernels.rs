//! All of a transformer that is not a matrix product, as portable kernels: one source for every
//! backend. Each runs over rows and columns, and the backend owns the loop.

use hotbay::Reduction::{Max, Sum};
use hotbay::{Context, Kernel, KernelSource, Result};

pub struct Kernels {
    pub gather: Kernel,
    pub add_bias: Kernel,
    pub gelu: Kernel,
    pub mean: Kernel,
    pub variance: Kernel,
    pub layer_norm: Kernel,
    pub peak: Kernel,
    pub exponential: Kernel,
    pub divide: Kernel,
    pub pool: Kernel,
    pub square_sum: Kernel,
    pub unit_length: Kernel,
}

impl Kernels {
    /// # Safety
    ///
    /// Each table that they are given must hold the places that its kernel reads.
    pub unsafe fn compile(context: &Context) -> Result<Self> {
        // SAFETY: the caller's promise. No body divides by a count that may be zero.
        let compile = |source: KernelSource| unsafe { context.compile(&source) };
        let (map, reduce) = (KernelSource::map, KernelSource::reduce);
        // In attention, a row is one token's scores in one head, and padding gets none.
        let is_padding = "col >= lengths[row / cols % lengths_len]";

        Ok(Self {
            gather: compile(
                map("out = words[ids[row] * cols + col] + positions[row % len * cols + col] \
                           + segments[col]")
                .scalar::<i64>("len")
                .table::<u32>("ids")
                .table::<f32>("words")
                .table::<f32>("positions")
                .table::<f32>("segments")
                .output::<f32>("out"),
            )?,
            add_bias: compile(map("x += bias[col]").table::<f32>("bias").in_out::<f32>("x"))?,
            gelu: compile(map("x = 0.5f * x * (1 + erf(x * 0.70710678f))").in_out::<f32>("x"))?,

            mean: compile(reduce(Sum, "out = x / cols").input::<f32>("x").output::<f32>("out"))?,
            variance: compile(
                reduce(Sum, "f32 off = x - mean[row]; out = off * off / cols")
                    .input::<f32>("x")
                    .table::<f32>("mean")
                    .output::<f32>("out"),
            )?,
            layer_norm: compile(
                map(
                    "x = (x - mean[row]) / sqrt(variance[row] + epsilon) * weight[col] + bias[col]",
                )
                .scalar::<f32>("epsilon")
                .table::<f32>("mean")
                .table::<f32>("variance")
                .table::<f32>("weight")
                .table::<f32>("bias")
                .in_out::<f32>("x"),
            )?,

            peak: compile(
                KernelSource::reduce(Max, format!("out = {is_padding} ? -INFINITY : x"))
                    .table::<u32>("lengths")
                    .input::<f32>("x")
                    .output::<f32>("out"),
            )?,
            exponential: compile(
                KernelSource::map(format!("x = exp(x - peak[row]); if ({is_padding}) x = 0"))
                    .table::<u32>("lengths")
                    .table::<f32>("peak")
                    .in_out::<f32>("x"),
            )?,
            divide: compile(map("x /= sum[row]").table::<f32>("sum").in_out::<f32>("x"))?,

            // A row is one feature of one sentence, and the columns are its tokens.
            pool: compile(
                reduce(
                    Sum,
                    "i64 sentence = row / width, token = sentence * cols + col; \
                     if (col < lengths[sentence]) out = x[token * width + row % width]",
                )
                .scalar::<i64>("width")
                .table::<u32>("lengths")
                .table::<f32>("x")
                .output::<f32>("out"),
            )?,
            square_sum: compile(reduce(Sum, "out = x * x").input::<f32>("x").output::<f32>("out"))?,
            unit_length: compile(
                map("x /= sqrt(sum[row])").table::<f32>("sum").in_out::<f32>("x"),
            )?,
        })
    }
}
