//! The backend's one named op, `hotbay.linear/1`.

use hotbay_plugin_api::{Call, DataType, Error, NamedOps, Operand, PlanRequest, Result, bf16, f16};

use crate::Cpu;
use crate::memory::Place;
use crate::ops::{Linear, Strided};

/// Takes an operand's axes as the last of a batch of matrices.
fn strided<const N: usize>(operand: Operand) -> Strided {
    let mut steps = [0; 3];
    steps[3 - N..].copy_from_slice(&operand.strides::<N>());
    Strided { first: Place::of_pointer(operand.raw().data), steps }
}

impl NamedOps for Cpu {
    type Plan = ();

    fn prepare(&self, _: &PlanRequest) -> Result<()> {
        Ok(())
    }

    fn call(&self, (): &(), call: &Call) -> Result<()> {
        let [Some(x), Some(weights), scales, bias, Some(out)] =
            [0, 1, 2, 3, 4].map(|index| call.operand(index))
        else {
            return Err(Error::invalid("the call lacks an operand that is not optional"));
        };
        let data_type = match weights {
            _ if weights.is::<i8>() => DataType::I8,
            _ if scales.is_some() => {
                return Err(Error::unsupported("only weights of i8 take scales")
                    .with_help("leave `scales` out"));
            }
            _ if weights.is::<bf16>() => DataType::Bf16,
            _ if weights.is::<f16>() => DataType::F16,
            _ => DataType::F32,
        };
        let ones = Strided { first: Place::of_pointer((&raw const ONE).cast_mut()), steps: [0; 3] };
        let ([m, k], [n, _]) = (x.shape(), weights.shape());
        let linear = Linear {
            m,
            k,
            n,
            x: strided::<2>(x),
            weights: (data_type, strided::<2>(weights)),
            scales: scales.map_or(ones, strided::<2>),
            bias: bias.map(strided::<1>),
            out: strided::<2>(out),
        };
        // SAFETY: the host has checked the call against the manifest's definition, and lends the operands
        // until it returns.
        self.workers.as_guest(|| unsafe { linear.run(&self.workers) })
    }
}

/// The scale of weights that have none.
static ONE: f32 = 1.0;
