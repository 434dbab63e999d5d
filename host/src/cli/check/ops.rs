//! Each built-in operation, for each pair of types that the device supports, on every case.

mod descriptor;

use hotbay::plugin_api::abi;
use hotbay::{DataType, OpName};
use hotbay_cases::{Case, Operand, Problem, Types, exact_cases, real_cases};

use super::report::{Checked, Reporter, Stop, during, skip};
use super::rig::{Buffer, Rig, each_device};
use super::session::{Answer, Plugin, call};
pub use descriptor::Descriptor;

/// With `--small`, an exact case is left out if its [cost](Case::cost) is above this.
pub const SMALL: usize = 1000;
const NOT_OFFERED: &str = "operations and types that it does not support";

pub struct Op {
    pub name: OpName,
    /// Its output may be of another type than its inputs.
    converts: bool,
}

pub static ALL: [Op; 6] = [
    Op { name: OpName::MATMUL, converts: true },
    Op { name: OpName::ADD, converts: false },
    Op { name: OpName::MUL, converts: false },
    Op { name: OpName::AXPY, converts: false },
    Op { name: OpName::SUM, converts: true },
    Op { name: OpName::MAX, converts: true },
];

pub fn supports(rig: &Rig, code: abi::OpCode, (descriptor, size): (*const (), u64)) -> bool {
    let (instance, device) = (rig.session.instance(), rig.device.handle);
    // SAFETY: the ABI's contract.
    let ask =
        |ops: abi::OpsTable| unsafe { (ops.supports)(instance, device, code, descriptor, size) };
    rig.session.tables().ops.map(ask) == Some(abi::STATUS_OK)
}

pub fn submit(
    rig: &Rig,
    code: abi::OpCode,
    (descriptor, size): (*const (), u64),
) -> Checked<Answer> {
    let Some(table) = rig.session.tables().ops else { return skip(NOT_OFFERED) };
    Ok(call!(rig.session, table, run, rig.stream, code, descriptor, size))
}

/// Whether the device says that it supports this case.
pub fn takes(rig: &Rig, case: &Case) -> bool {
    let descriptor = Descriptor::new(case, Default::default());
    supports(rig, descriptor.code, descriptor.raw())
}

/// A case whose operands are on the device.
pub struct Placed<'a> {
    case: Case,
    problem: Problem,
    inputs: Buffer<'a>,
    output: Buffer<'a>,
}

impl<'a> Placed<'a> {
    pub fn new(rig: &'a Rig, case: &Case) -> Checked<Self> {
        let problem = Problem::new(case);
        let (inputs, output) = (rig.holding(&problem.inputs)?, rig.holding(&problem.output)?);
        Ok(Self { case: *case, problem, inputs, output })
    }

    pub fn descriptor(&self) -> Descriptor {
        let places = self.problem.operands().map(|operand| match operand {
            Operand::Input(offset) => self.inputs.at(offset),
            Operand::Output(offset) => self.output.at(offset),
        });
        Descriptor::new(&self.case, places)
    }

    pub fn submit(&self) -> Checked<Answer> {
        let descriptor = self.descriptor();
        submit(self.output.rig, descriptor.code, descriptor.raw())
    }

    /// Waits for the op, and fails unless its result is right.
    pub fn judge(&self) -> Checked {
        let Self { problem, inputs, output, .. } = self;
        let inputs = inputs.rig.download(inputs.at(0), problem.inputs.len())?;
        let output = output.rig.download(output.at(0), problem.output.len())?;
        problem.judge(&inputs, &output).map_err(Stop::Failed)
    }

    pub fn expect_untouched(&self) -> Checked {
        during("the output of a refused call", self.output.expect(&self.problem.output))
    }
}

/// Runs a case, which must be refused if the device does not support it.
pub fn try_case(rig: &Rig, case: &Case) -> Checked {
    let run = || {
        let placed = Placed::new(rig, case)?;
        let answer = placed.submit()?;
        if takes(rig, case) {
            return answer.ok().and_then(|()| placed.judge());
        }
        during("`supports` says no", answer.is(abi::STATUS_UNSUPPORTED))?;
        placed.expect_untouched()
    };
    during(case, run())
}

impl Op {
    /// Floats never become integers: the ABI does not say how they would round.
    fn pairs(&self, input: DataType) -> impl Iterator<Item = Types> {
        let fits = move |output: &DataType| {
            *output == input || (self.converts && (output.is_float() || !input.is_float()))
        };
        DataType::ALL.iter().copied().filter(fits).map(move |output| (input, output))
    }

    /// The first case that the device supports with inputs of this type.
    fn first_case(&self, rig: &Rig, input: DataType) -> Option<Case> {
        let mut cases = self.pairs(input).flat_map(|types| real_cases(&self.name, types));
        cases.find(|case| takes(rig, case))
    }

    pub fn is_offered(&self, rig: &Rig, input: DataType) -> bool {
        self.first_case(rig, input).is_some()
    }

    /// Whether the device supports it with this type on either side.
    pub fn uses(&self, rig: &Rig, data_type: DataType) -> bool {
        let pairs = DataType::ALL.iter().flat_map(|&input| self.pairs(input));
        let pairs = pairs.filter(|types| types.0 == data_type || types.1 == data_type);
        pairs.flat_map(|types| real_cases(&self.name, types)).any(|case| takes(rig, &case))
    }

    /// The pairs of types for which the device supports some exact case.
    pub fn exact_pairs(&self, rig: &Rig) -> Vec<Types> {
        let pairs = DataType::ALL.iter().flat_map(|&input| self.pairs(input));
        let is_taken =
            |&types: &Types| exact_cases(&self.name, types).iter().any(|it| takes(rig, it));
        pairs.filter(is_taken).collect()
    }

    fn check(&self, rig: &Rig, input: DataType) -> Checked {
        let most = if rig.session.plugin.subject.is_small { SMALL } else { usize::MAX };
        let mut found = skip(NOT_OFFERED);
        for types in self.pairs(input) {
            let exact = exact_cases(&self.name, types).into_iter().filter(|it| it.cost() <= most);
            let mut was_refused = false;
            for case in real_cases(&self.name, types).into_iter().chain(exact) {
                if takes(rig, &case) {
                    found = Ok(());
                } else if std::mem::replace(&mut was_refused, true) {
                    continue;
                }
                try_case(rig, &case)?;
            }
        }
        found
    }
}

/// A case of the first operation that the device supports.
pub fn any_case(rig: &Rig) -> Option<Case> {
    ALL.iter().find_map(|op| DataType::ALL.iter().find_map(|&input| op.first_case(rig, input)))
}

pub fn run(plugin: &Plugin, report: &Reporter) -> Checked {
    each_device(plugin, report, |bench| {
        for op in &ALL {
            for &input in DataType::ALL {
                bench.check(&format!("{}/{input}", op.name), |rig| op.check(rig, input));
            }
        }
    })
}
