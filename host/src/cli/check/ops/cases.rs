//! Cases of the element-wise operations and the reductions.

use std::fmt;

use hotbay::DataType;
use hotbay::plugin_api::abi;

use super::{Case, Descriptor, Types};
use crate::check::number::{Number, bits, decode, encode, sample};
use crate::check::rig::POISON;

/// Long enough to be split among threads or blocks. Only f32 gets it, to keep the suite quick.
const LONG: usize = 300_007;
/// At this length both inputs are one array, as in `x * x`.
const TWINNED: usize = 33;
const SPECIALS: [f64; 5] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, 1.0];

#[derive(Clone, Copy, PartialEq)]
enum Formula {
    Add,
    Mul,
    Axpy,
}

struct Elementwise {
    formula: Formula,
    data_type: DataType,
    len: usize,
    /// The operands are each pair of [`SPECIALS`].
    is_special: bool,
}

fn elementwise(formula: Formula, data_type: DataType) -> Vec<Box<dyn Case>> {
    let long = (data_type == DataType::F32).then_some(LONG);
    let plain = [1, 7, TWINNED, 64, 67, 4099].into_iter().chain(long).map(|len| (len, false));
    let special = data_type.is_float().then_some((SPECIALS.len().pow(2), true));
    let case =
        |(len, is_special)| Box::new(Elementwise { formula, data_type, len, is_special }) as _;
    plain.chain(special).map(case).collect()
}

pub fn add(types: Types) -> Vec<Box<dyn Case>> {
    elementwise(Formula::Add, types.0)
}

pub fn mul(types: Types) -> Vec<Box<dyn Case>> {
    elementwise(Formula::Mul, types.0)
}

pub fn axpy(types: Types) -> Vec<Box<dyn Case>> {
    elementwise(Formula::Axpy, types.0)
}

impl Elementwise {
    fn alpha(&self) -> Vec<u8> {
        sample(self.data_type, 1, 3)
    }
}

impl fmt::Display for Elementwise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let with = if self.is_special { ", with NaN and infinities" } else { "" };
        let one = if self.has_one_input() { ", one array as both inputs" } else { "" };
        write!(f, "length {}{with}{one}", self.len)
    }
}

impl Case for Elementwise {
    fn has_one_input(&self) -> bool {
        self.len == TWINNED && self.formula != Formula::Axpy
    }

    fn descriptor(&self, [a, b, out]: [abi::BufferRef; 3]) -> Descriptor {
        let (flags, data_type, len) = (0, self.data_type.code(), self.len as u64);
        if self.formula == Formula::Axpy {
            let alpha = bits(&self.alpha());
            Descriptor::Axpy(abi::AxpyDescriptor {
                flags,
                data_type,
                reserved: 0,
                len,
                alpha,
                x: a,
                y: out,
            })
        } else {
            Descriptor::Binary(abi::BinaryDescriptor {
                flags,
                data_type,
                reserved: 0,
                len,
                a,
                b,
                out,
            })
        }
    }

    fn operands(&self) -> [Vec<u8>; 3] {
        let Self { data_type, len, .. } = *self;
        let (a, b) = if self.is_special {
            let each = SPECIALS.into_iter().flat_map(|value| [value; SPECIALS.len()]);
            (encode(data_type, each), encode(data_type, SPECIALS.repeat(SPECIALS.len())))
        } else {
            (
                sample(data_type, len, 1),
                sample(data_type, len, if self.has_one_input() { 1 } else { 2 }),
            )
        };
        let out = if self.formula == Formula::Axpy {
            b.clone()
        } else {
            sample(data_type, 1, 4).repeat(len)
        };
        [a, b, out]
    }

    fn reference(&self, [a, b, _]: &[Vec<u8>; 3]) -> (Vec<Number>, usize) {
        let alpha = decode(self.data_type, &self.alpha())[0];
        let one = |(a, b)| match self.formula {
            Formula::Add => a + b,
            Formula::Mul => a * b,
            Formula::Axpy => alpha * a + b,
        };
        let pairs = decode(self.data_type, a).into_iter().zip(decode(self.data_type, b));
        (pairs.map(one).collect(), 1 + usize::from(self.formula == Formula::Axpy))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Values {
    Any,
    /// A maximum that starts from 0 gets these wrong.
    Negative,
    /// Each row has one NaN, each in another place.
    WithNan,
}

struct Reduce {
    is_sum: bool,
    types: Types,
    rows: usize,
    cols: usize,
    values: Values,
}

fn reduce(is_sum: bool, types: Types) -> Vec<Box<dyn Case>> {
    let mut shapes = vec![(1, 1), (3, 7), (16, 16), (67, 1), (5, 67), (1, 4099)];
    shapes.extend(is_sum.then_some((3, 0)));
    shapes.extend((types.0 == DataType::F32).then_some((1, LONG)));
    let mut cases: Vec<_> = shapes.into_iter().map(|shape| (shape, Values::Any)).collect();
    cases.push(((3, 37), Values::Negative));
    cases.extend(types.0.is_float().then_some(((37, 37), Values::WithNan)));
    let case = |((rows, cols), values)| Box::new(Reduce { is_sum, types, rows, cols, values }) as _;
    cases.into_iter().map(case).collect()
}

pub fn sum(types: Types) -> Vec<Box<dyn Case>> {
    reduce(true, types)
}

pub fn max(types: Types) -> Vec<Box<dyn Case>> {
    reduce(false, types)
}

impl fmt::Display for Reduce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values = match self.values {
            Values::Any => "",
            Values::Negative => ", all negative",
            Values::WithNan => ", each with a NaN",
        };
        write!(f, "{} rows of {}{values}", self.rows, self.cols)
    }
}

impl Case for Reduce {
    fn descriptor(&self, [input, _, out]: [abi::BufferRef; 3]) -> Descriptor {
        Descriptor::Reduce(abi::ReduceDescriptor {
            flags: 0,
            input_type: self.types.0.code(),
            output_type: self.types.1.code(),
            rows: self.rows as u64,
            cols: self.cols as u64,
            input,
            out,
        })
    }

    fn operands(&self) -> [Vec<u8>; 3] {
        let (data_type, len) = (self.types.0, self.rows * self.cols);
        let mut input = match self.values {
            Values::Negative => {
                encode(data_type, (0..len).map(|index| -1.0 - (index * 7 % 97) as f64))
            }
            _ => sample(data_type, len, 5),
        };
        if self.values == Values::WithNan {
            let diagonal = input.chunks_mut(data_type.size()).step_by(self.cols + 1);
            diagonal.for_each(|element| element.fill(POISON));
        }
        [input, Vec::new(), sample(self.types.1, self.rows, 6)]
    }

    fn reference(&self, [input, ..]: &[Vec<u8>; 3]) -> (Vec<Number>, usize) {
        let input = decode(self.types.0, input);
        let combine = if self.is_sum { std::ops::Add::add } else { Number::max };
        let row =
            |row: usize| input[row * self.cols..][..self.cols].iter().copied().reduce(combine);
        let results = (0..self.rows).map(|index| row(index).unwrap_or(Number::Whole(0)));
        (results.collect(), if self.is_sum { self.cols } else { 0 })
    }
}
