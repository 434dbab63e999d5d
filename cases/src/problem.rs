//! A case's operands as bytes, between guard bytes, and the verdict on what they hold afterwards.

use std::ops::Range;

use hotbay_plugin_api::DataType;

use crate::case::{Case, Values};
use crate::{FENCE, POISON, exact, real};

/// Guard bytes on each side of an operand, before its misalignment.
const GUARD: usize = 256;
/// An alignment that any fast path is content with.
const ALIGNED: usize = 256;

/// Where an operand starts.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    /// This many bytes into [`Problem::inputs`].
    Input(usize),
    /// This many bytes into [`Problem::output`].
    Output(usize),
}

/// The contents of two buffers, to be uploaded before the op and compared after it.
pub struct Problem {
    case: Case,
    /// Both inputs.
    pub inputs: Vec<u8>,
    /// The output, before the op.
    pub output: Vec<u8>,
    /// The bytes of the inputs and of the output, each within its buffer.
    ranges: [Range<usize>; 3],
}

impl Problem {
    /// Draws the operands. They are the same on every run.
    pub fn new(case: &Case) -> Self {
        Self::in_place_of(None, case)
    }

    /// [`new`](Self::new), in the memory of an earlier problem. Fresh memory would cost as much as
    /// all the rest of a case.
    pub fn in_place_of(earlier: Option<Self>, case: &Case) -> Self {
        let ((input, output), [a, b, out]) = (case.types, case.lens());
        let place = |after: usize, len: usize, data_type: DataType| {
            let skew = if case.is_aligned { ALIGNED } else { data_type.size() };
            let start = after.next_multiple_of(ALIGNED) + GUARD + skew;
            start..start + len * data_type.size()
        };
        let a = place(0, a, input);
        let (b, out) = (place(a.end, b, input), place(0, out, output));
        let (mut inputs, mut output) = earlier.map(|it| (it.inputs, it.output)).unwrap_or_default();
        inputs.resize(b.end + GUARD, 0);
        output.resize(out.end + GUARD, 0);
        for guard in [0..a.start, a.end..b.start, b.end..b.end + GUARD] {
            inputs[guard].fill(POISON);
        }
        for guard in [0..out.start, out.end..out.end + GUARD] {
            output[guard].fill(FENCE);
        }
        let [first, second] = inputs.get_disjoint_mut([a.clone(), b.clone()]).expect("b follows a");
        let fill = if case.values == Values::Exact { exact::fill } else { real::fill };
        fill(case, [first, second, &mut output[out.clone()]]);
        let b = if case.has_one_input() { a.clone() } else { b };
        Self { case: *case, inputs, output, ranges: [a, b, out] }
    }

    /// The two inputs and the output. An op with one input has no use for the second.
    pub fn operands(&self) -> [Operand; 3] {
        let [a, b, out] = &self.ranges;
        [Operand::Input(a.start), Operand::Input(b.start), Operand::Output(out.start)]
    }

    /// Says what is wrong with the two buffers after the op, if anything is.
    pub fn judge(&self, inputs: &[u8], output: &[u8]) -> Result<(), String> {
        let [a, b, out] = self.ranges.clone();
        let guards = [(&output[..out.start], "before"), (&output[out.end..], "past the end of")];
        for (guard, side) in guards {
            let spoilt = guard.iter().filter(|&&byte| byte != FENCE).count();
            if spoilt > 0 {
                return Err(format!("{spoilt} bytes were written {side} the output"));
            }
        }
        if inputs != self.inputs {
            return Err("an input was changed".to_owned());
        }
        let judge = if self.case.values == Values::Exact { exact::judge } else { real::judge };
        let before = [&self.inputs[a], &self.inputs[b], &self.output[out.clone()]];
        judge(&self.case, before, &output[out])
    }
}
