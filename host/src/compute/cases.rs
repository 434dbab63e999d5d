//! Runs the exact cases of `hotbay_cases` on a device.

use hotbay_cases::{Case, NARROW_PRODUCT, Operand, Problem, exact_cases};
use hotbay_plugin_api::{Capabilities, ErrorKind, OpName};
use serde::{Deserialize, Serialize};

use super::buffer::{Buffer, Slice};
use super::context::Context;
use super::private::Examinee;
use super::stream::Stream;
use crate::backend::Op;
use crate::bay::Command;
use crate::error::{Code, Error, Result};

/// Every exact case of the ops and types that a device claims. The cheap ones come first, so that
/// a slow device gets through all its ops and types before its time runs out.
pub(crate) fn claimed_cases(can: &Capabilities) -> Vec<Case> {
    let mut pairs: Vec<_> =
        can.data_types.iter().flat_map(|&it| [(it, it), (it, it.widened())]).collect();
    pairs.dedup();
    let of_op = |op| {
        let converts = [OpName::MATMUL, OpName::SUM].contains(op);
        let pairs = pairs.iter().filter(move |(input, output)| converts || input == output);
        let is_narrow = *op == OpName::MATMUL && can.supports_type(NARROW_PRODUCT.0);
        pairs
            .copied()
            .chain(is_narrow.then_some(NARROW_PRODUCT))
            .flat_map(move |types| exact_cases(op, types))
    };
    let mut cases: Vec<_> = can.ops.iter().flat_map(of_op).collect();
    // Within each class of cost, the cases of one op and type stay together.
    cases.sort_by_cached_key(|case| case.cost().max(64).ilog(8));
    cases
}

pub(crate) fn unsupported_in_use(case: &impl std::fmt::Display) -> Error {
    let message = format!("it does not support {case}, which the program is using");
    Error::new(Code::MISSING_CAPABILITY, message, "use a build that supports it")
}

/// How many cases were left out of a run, and why.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Omitted {
    pub(crate) for_time: usize,
    pub(crate) for_memory: usize,
    /// A named op's shape cannot be shrunk, as a built-in op's is.
    pub(crate) for_size: usize,
}

impl std::ops::AddAssign for Omitted {
    fn add_assign(&mut self, other: Self) {
        self.for_time += other.for_time;
        self.for_memory += other.for_memory;
        self.for_size += other.for_size;
    }
}

impl Examinee<'_> {
    /// Runs those of `cases` that the device supports. It asks `goes_on` before each, and leaves the
    /// case out if the answer is no. An error names its case.
    ///
    /// A case that the device declines is skipped, unless it is among the `required`.
    pub(crate) fn run_cases(
        self,
        cases: impl IntoIterator<Item = Case>,
        required: &[Case],
        mut goes_on: impl FnMut(&Case) -> bool,
    ) -> Result<Omitted> {
        let mut omitted = Omitted::default();
        let mut cases = cases.into_iter().filter(|case| self.supports(case)).peekable();
        if cases.peek().is_none() {
            return Ok(omitted);
        }
        self.with_context(|context| {
            let mut runner = Runner::new(context)?;
            for case in cases {
                if !goes_on(&case) {
                    omitted.for_time += 1;
                    continue;
                }
                let Err(error) = runner.check(&case) else { continue };
                match error.kind() {
                    ErrorKind::OutOfMemory => omitted.for_memory += 1,
                    // A case that is not aligned may be aligned worse than the program's call was.
                    ErrorKind::Unsupported if case.is_aligned && required.contains(&case) => {
                        return Err(unsupported_in_use(&case));
                    }
                    ErrorKind::Unsupported => {}
                    _ => {
                        return Err(
                            error.about(format_args!("{case} on {}", context.accelerator().id()))
                        );
                    }
                }
            }
            Ok(omitted)
        })
    }

    pub(crate) fn supports(self, case: &Case) -> bool {
        self.instance.supports_op(self.device.handle, Op::of_case(case, Default::default()))
    }
}

/// A stream, with buffers that grow to hold one case after another.
pub(crate) struct Runner {
    stream: Stream,
    inputs: Buffer<u8>,
    output: Buffer<u8>,
    /// The last problem, and what was read back after it. They are kept for their memory.
    spent: (Option<Problem>, Vec<u8>, Vec<u8>),
}

impl Runner {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        let stream = context.create_stream()?;
        Ok(Self {
            inputs: stream.alloc(0)?,
            output: stream.alloc(0)?,
            stream,
            spent: Default::default(),
        })
    }

    /// Puts a problem's operands on the device.
    pub(crate) fn place(&mut self, problem: &Problem) -> Result<()> {
        for (buffer, bytes) in
            [(&mut self.inputs, &problem.inputs), (&mut self.output, &problem.output)]
        {
            if buffer.len() < bytes.len() {
                *buffer = self.stream.alloc(bytes.len().max(2 * buffer.len()))?;
            }
            self.stream.write(bytes, buffer.slice_mut(..bytes.len())?)?;
        }
        Ok(())
    }

    /// Runs the op of the problem that was last placed, `times` over, and waits for its end.
    pub(crate) fn run(&mut self, case: &Case, problem: &Problem, times: usize) -> Result<()> {
        let places = problem.operands().map(|operand| match operand {
            Operand::Input(offset) => Slice::from(&self.inputs).region.skip(offset),
            Operand::Output(offset) => Slice::from(&self.output).region.skip(offset),
        });
        let command = Command::Op(Op::of_case(case, places));
        (0..times).try_for_each(|_| self.stream.submit(&command))?;
        self.stream.synchronize()
    }

    fn check(&mut self, case: &Case) -> Result<()> {
        let problem = Problem::in_place_of(self.spent.0.take(), case);
        self.place(&problem)?;
        self.run(case, &problem, 1)?;
        let (spent, inputs, output) = &mut self.spent;
        let problem = spent.insert(problem);
        inputs.resize(problem.inputs.len(), 0);
        output.resize(problem.output.len(), 0);
        self.stream.read(self.inputs.slice(..inputs.len())?, inputs)?;
        self.stream.read(self.output.slice(..output.len())?, output)?;
        let wrong =
            |how| Error::new(Code::WRONG_ANSWER, how, "use another build, and tell its author");
        problem.judge(inputs, output).map_err(wrong)
    }
}
