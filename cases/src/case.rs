//! One call of one op, described.

use std::fmt;

use hotbay_plugin_api::{DataType, OpName};
use serde::{Deserialize, Serialize};

use crate::product::{Product, Scale};

/// The type of an op's inputs, and the type of its output.
pub type Types = (DataType, DataType);

/// An op and its sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Shape {
    /// A matrix product.
    Matmul(Product),
    /// A sum of two arrays of this length.
    Add(usize),
    /// A product of two arrays of this length.
    Mul(usize),
    /// A scaled array of this length, added to another.
    Axpy(usize),
    /// The sums of this many rows, of this many elements each.
    Sum(usize, usize),
    /// The maxima of this many rows, of this many elements each.
    Max(usize, usize),
}

/// What a case's operands hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Values {
    /// Whole numbers, on which every right backend is exact, whatever its precision.
    Exact,
    /// Fractions, which show how a backend rounds.
    Real,
    /// Negative numbers. A maximum that starts from 0 gets these wrong.
    Negative,
    /// NaN and the infinities.
    Special,
}

/// One call of one op.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Case {
    /// The op and its sizes.
    pub shape: Shape,
    /// Its types.
    pub types: Types,
    /// What the operands hold.
    pub values: Values,
    /// The operands are aligned as well as any fast path could ask. Otherwise they are aligned
    /// only to their elements.
    pub is_aligned: bool,
}

/// At this length both inputs of a sum or a product are one array, as in `x * x`.
pub(crate) const TWINNED: usize = 33;

impl Case {
    /// The op's name.
    pub fn op(&self) -> OpName {
        match self.shape {
            Shape::Matmul(_) => OpName::MATMUL,
            Shape::Add(_) => OpName::ADD,
            Shape::Mul(_) => OpName::MUL,
            Shape::Axpy(_) => OpName::AXPY,
            Shape::Sum(..) => OpName::SUM,
            Shape::Max(..) => OpName::MAX,
        }
    }

    /// `alpha` and `beta`. For floats, any other value than 0 and 1 is a fraction.
    pub fn scales(&self) -> [f64; 2] {
        let [alpha, beta] = match self.shape {
            Shape::Matmul(product) => [product.alpha, product.beta],
            _ => [Scale::Other, Scale::One],
        };
        let others = if self.types.0.is_float() { [-0.5, 1.5] } else { [3.0, 5.0] };
        [(alpha, others[0]), (beta, others[1])].map(|scale| match scale {
            (Scale::Zero, _) => 0.0,
            (Scale::One, _) => 1.0,
            (Scale::Other, other) => other,
        })
    }

    pub(crate) fn has_one_input(&self) -> bool {
        matches!(self.shape, Shape::Add(TWINNED) | Shape::Mul(TWINNED))
    }

    /// The number of elements that the two inputs and the output span.
    pub(crate) fn lens(&self) -> [usize; 3] {
        match self.shape {
            Shape::Matmul(product) => product.layouts().map(|layout| layout.extent()),
            Shape::Add(len) | Shape::Mul(len) => [len; 3],
            Shape::Axpy(len) => [len, 0, len],
            Shape::Sum(rows, cols) | Shape::Max(rows, cols) => [rows * cols, 0, rows],
        }
    }

    /// The work of making, running and judging it, in units of about one element's handling.
    pub fn cost(&self) -> usize {
        let multiplications = match self.shape {
            Shape::Matmul(product) => product.multiplications(),
            _ => 0,
        };
        // Floating-point products are tuned in every backend that matters. Others seldom are.
        let each_unit = if self.types.0.is_float() { 64 } else { 2 };
        self.lens().into_iter().fold(multiplications / each_unit, usize::saturating_add)
    }

    /// This case, or if it costs more than `most`, a smaller one like it. Its longest axes are
    /// halved, and keep their remainders by 64.
    pub fn shrunk_to(mut self, most: usize) -> Self {
        fn halve<'a>(sizes: impl IntoIterator<Item = &'a mut usize>) -> bool {
            let longest = sizes.into_iter().max().expect("every shape has a size");
            let before = *longest;
            *longest =
                if before >= 128 { before / 128 * 64 + before % 64 } else { before.div_ceil(2) };
            *longest < before
        }
        while self.cost() > most {
            let has_shrunk = match &mut self.shape {
                Shape::Matmul(product) => {
                    let gaps = if *product == product.laid_out([0; 3]) { [0; 3] } else { [8; 3] };
                    // The wide gaps of a view into a large matrix go first.
                    let has_shrunk = *product != product.laid_out(gaps)
                        || halve(product.sizes.iter_mut().chain([&mut product.batch]));
                    *product = product.laid_out(gaps);
                    has_shrunk
                }
                Shape::Add(len) | Shape::Mul(len) | Shape::Axpy(len) => halve([len]),
                Shape::Sum(rows, cols) | Shape::Max(rows, cols) => halve([rows, cols]),
            };
            if !has_shrunk {
                break;
            }
        }
        self
    }
}

/// As in `matmul of f16 to f32 (m 3, k 5, n 7, b transposed)`.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (input, output) = self.types;
        write!(f, "{} of {input}", self.op())?;
        if output != input {
            write!(f, " to {output}")?;
        }
        let [alpha, beta] = self.scales();
        match self.shape {
            Shape::Matmul(product) => write!(f, " ({product}, alpha {alpha}, beta {beta}")?,
            Shape::Add(len) | Shape::Mul(len) | Shape::Axpy(len) => write!(f, " (length {len}")?,
            Shape::Sum(rows, cols) | Shape::Max(rows, cols) => {
                write!(f, " ({rows} rows of {cols}")?;
            }
        }
        let notes = [
            (self.values == Values::Negative, ", all negative"),
            (self.values == Values::Special, ", with NaN"),
            (self.has_one_input(), ", one array as both inputs"),
            (self.is_aligned, ", with aligned arrays"),
        ];
        for (_, note) in notes.into_iter().filter(|(holds, _)| *holds) {
            f.write_str(note)?;
        }
        f.write_str(")")
    }
}
