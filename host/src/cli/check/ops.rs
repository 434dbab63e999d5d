//! Each built-in operation, for each pair of types that the device supports, against a reference.

mod cases;
mod matmul;

use hotbay::plugin_api::abi;
use hotbay::{DataType, OpName};

use super::number::{Number, compare};
use super::report::{Checked, Reporter, during, ensure, skip};
use super::rig::{ALIGNED, Rig, each_device};
use super::session::{Answer, Plugin, call};

/// The types of the inputs and of the output.
pub type Types = (DataType, DataType);

pub struct Op {
    pub name: OpName,
    pub code: abi::OpCode,
    /// Its output may be of another type than its inputs.
    converts: bool,
    cases: fn(Types) -> Vec<Box<dyn Case>>,
}

pub static ALL: [Op; 6] = [
    Op { name: OpName::MATMUL, code: abi::OP_MATMUL, converts: true, cases: matmul::cases },
    Op { name: OpName::ADD, code: abi::OP_ADD, converts: false, cases: cases::add },
    Op { name: OpName::MUL, code: abi::OP_MUL, converts: false, cases: cases::mul },
    Op { name: OpName::AXPY, code: abi::OP_AXPY, converts: false, cases: cases::axpy },
    Op { name: OpName::SUM, code: abi::OP_SUM, converts: true, cases: cases::sum },
    Op { name: OpName::MAX, code: abi::OP_MAX, converts: true, cases: cases::max },
];

/// One shape of one operation.
pub trait Case: std::fmt::Display {
    /// The descriptor, given where the two inputs and the output are.
    fn descriptor(&self, places: [abi::BufferRef; 3]) -> Descriptor;
    /// The bytes of those three before the operation.
    fn operands(&self) -> [Vec<u8>; 3];
    /// What the output must be, and how many roundings lead to each element.
    fn reference(&self, operands: &[Vec<u8>; 3]) -> (Vec<Number>, usize);
    /// The two inputs are equal, and are given as the same array.
    fn has_one_input(&self) -> bool {
        false
    }
}

pub enum Descriptor {
    Matmul(abi::MatmulDescriptor),
    Binary(abi::BinaryDescriptor),
    Axpy(abi::AxpyDescriptor),
    Reduce(abi::ReduceDescriptor),
}

impl Descriptor {
    pub fn flags(&mut self) -> &mut u64 {
        match self {
            Self::Matmul(raw) => &mut raw.flags,
            Self::Binary(raw) => &mut raw.flags,
            Self::Axpy(raw) => &mut raw.flags,
            Self::Reduce(raw) => &mut raw.flags,
        }
    }

    pub fn input_type(&mut self) -> &mut abi::DataType {
        match self {
            Self::Matmul(raw) => &mut raw.input_type,
            Self::Binary(raw) => &mut raw.data_type,
            Self::Axpy(raw) => &mut raw.data_type,
            Self::Reduce(raw) => &mut raw.input_type,
        }
    }

    /// Its address and size, valid while it is borrowed.
    pub fn raw(&self) -> (*const (), u64) {
        fn parts<T>(raw: &T) -> (*const (), u64) {
            (std::ptr::from_ref(raw).cast(), size_of::<T>() as u64)
        }
        match self {
            Self::Matmul(raw) => parts(raw),
            Self::Binary(raw) => parts(raw),
            Self::Axpy(raw) => parts(raw),
            Self::Reduce(raw) => parts(raw),
        }
    }
}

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

const NOT_OFFERED: &str = "operations and types that it does not support";

impl Op {
    /// Floats never become integers: the ABI does not say how they would round.
    fn pairs(&self, input: DataType) -> impl Iterator<Item = Types> {
        let fits = move |output: &DataType| {
            *output == input || (self.converts && (output.is_float() || !input.is_float()))
        };
        DataType::ALL.iter().copied().filter(fits).map(move |output| (input, output))
    }

    fn takes(&self, rig: &Rig, case: &dyn Case) -> bool {
        supports(rig, self.code, case.descriptor(Default::default()).raw())
    }

    /// The first case that the device supports with inputs of this type.
    pub fn first_case(&self, rig: &Rig, input: DataType) -> Option<(Types, Box<dyn Case>)> {
        let cases = |types| (self.cases)(types).into_iter().map(move |case| (types, case));
        self.pairs(input).flat_map(cases).find(|(_, case)| self.takes(rig, &**case))
    }

    pub fn is_offered(&self, rig: &Rig, input: DataType) -> bool {
        self.first_case(rig, input).is_some()
    }

    /// Whether the device supports it with this type on either side.
    pub fn uses(&self, rig: &Rig, data_type: DataType) -> bool {
        let pairs = DataType::ALL.iter().flat_map(|&input| self.pairs(input));
        let pairs = pairs.filter(|types| types.0 == data_type || types.1 == data_type);
        pairs.flat_map(self.cases).any(|case| self.takes(rig, &*case))
    }

    /// Runs a case, which must be refused if the device does not support it.
    pub fn try_case(&self, rig: &Rig, types: Types, case: &dyn Case) -> Checked {
        let operands = case.operands();
        let reference = self.takes(rig, case).then(|| case.reference(&operands));
        let placed = |input_align, output_align| {
            let a = rig.input(&operands[0], input_align)?;
            let b = rig.input(&operands[1], input_align)?;
            let out = rig.output(&operands[2], output_align)?;
            let second = if case.has_one_input() { &a } else { &b };
            let descriptor = case.descriptor([a.at(0), second.at(0), out.at(0)]);
            let answer = submit(rig, self.code, descriptor.raw())?;
            let Some((expected, steps)) = &reference else {
                during("`supports` says no", answer.is(abi::STATUS_UNSUPPORTED))?;
                return during("the output of a refused call", out.expect(&operands[2]));
            };
            answer.ok()?;
            compare(types, &out.read()?, expected, *steps)?;
            ensure!(a.read()? == operands[0] && b.read()? == operands[1], "an input was changed");
            Ok(())
        };
        placed(types.0.size(), types.1.size())?;
        during("with aligned arrays", placed(ALIGNED, ALIGNED))
    }

    fn check(&self, rig: &Rig, input: DataType) -> Checked {
        let mut found = skip(NOT_OFFERED);
        for types in self.pairs(input) {
            let mut was_refused = false;
            for case in (self.cases)(types) {
                if self.takes(rig, &*case) {
                    found = Ok(());
                } else if std::mem::replace(&mut was_refused, true) {
                    continue;
                }
                during(format_args!("{case}, to {}", types.1), self.try_case(rig, types, &*case))?;
            }
        }
        found
    }
}

/// The first operation that the device supports, with a case of it.
pub fn any_case(rig: &Rig) -> Option<(&'static Op, Types, Box<dyn Case>)> {
    let of = |op: &'static Op| {
        let (types, case) = DataType::ALL.iter().find_map(|&input| op.first_case(rig, input))?;
        Some((op, types, case))
    };
    ALL.iter().find_map(of)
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
