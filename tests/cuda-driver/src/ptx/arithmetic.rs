//! The instructions that compute one register from others.

use std::cmp::Ordering;

use half::{bf16, f16};

use super::{Class, Type};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rounding {
    Nearest,
    ToZero,
    Down,
    Up,
}

/// The outcomes for which a comparison is true.
#[derive(Clone, Copy, Debug)]
pub(super) struct Comparison {
    pub(super) less: bool,
    pub(super) equal: bool,
    pub(super) greater: bool,
    pub(super) unordered: bool,
}

impl Comparison {
    fn holds(self, order: Option<Ordering>) -> u64 {
        u64::from(match order {
            Some(Ordering::Less) => self.less,
            Some(Ordering::Equal) => self.equal,
            Some(Ordering::Greater) => self.greater,
            None => self.unordered,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Formula {
    Add,
    Subtract,
    /// A product, or its low half. These three add a third operand, if there is one.
    Low,
    High,
    Wide,
    Fused,
    Divide,
    Remainder,
    Negate,
    Absolute,
    Least,
    Greatest,
    CopySign,
    Function(fn(f64) -> f64),
    And,
    Or,
    Xor,
    Not,
    ShiftLeft,
    ShiftRight,
    Extract,
    Insert,
    Permute,
    Select,
    Compare(Comparison),
    /// From this type.
    Convert(Type),
    /// From f32.
    ToBf16,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Calculation {
    formula: Formula,
    pub(super) rounding: Rounding,
    /// A conversion first rounds to a whole number.
    pub(super) to_whole: Option<Rounding>,
    /// Subnormal f32s count as zero.
    pub(super) flush: bool,
    /// The result is kept between 0 and 1.
    pub(super) saturate: bool,
}

fn whole(data_type: Type, bits: u64) -> i128 {
    let value = data_type.extend(bits);
    if data_type.class == Class::Signed { (value as i64).into() } else { value.into() }
}

impl Calculation {
    pub(super) fn of(formula: Formula) -> Self {
        Self { formula, rounding: Rounding::Nearest, to_whole: None, flush: false, saturate: false }
    }

    /// An operand that is absent is 0.
    #[inline]
    pub(super) fn apply(&self, data_type: Type, operands: [u64; 4]) -> u64 {
        let [a, b, c, _] = operands;
        match self.formula {
            Formula::Select => [b, a][c as usize & 1],
            Formula::Convert(from) => self.convert(from, data_type, a),
            Formula::ToBf16 => bf16::from_f32(f32::from_bits(a as u32)).to_bits().into(),
            _ if data_type.class == Class::Float => self.on_floats(data_type, [a, b, c]),
            _ => self.on_integers(data_type, operands),
        }
    }

    fn flushed(&self, value: f32) -> f32 {
        if self.flush && value.is_subnormal() { 0.0_f32.copysign(value) } else { value }
    }

    fn read(&self, data_type: Type, bits: u64) -> f64 {
        match data_type.bits {
            16 => f16::from_bits(bits as u16).into(),
            32 => self.flushed(f32::from_bits(bits as u32)).into(),
            _ => f64::from_bits(bits),
        }
    }

    /// An f64 has digits enough that rounding a sum, a product, a quotient or a root of f32s twice
    /// gives the same as rounding it once.
    fn write(&self, data_type: Type, mut value: f64) -> u64 {
        if self.saturate {
            value = if value.is_nan() { 0.0 } else { value.clamp(0.0, 1.0) };
        }
        let near = value as f32;
        let error = f64::from(near) - value;
        let single = match self.rounding {
            Rounding::Down if error > 0.0 => near.next_down(),
            Rounding::Up if error < 0.0 => near.next_up(),
            Rounding::ToZero if error * value > 0.0 => near.abs().next_down().copysign(near),
            _ => near,
        };
        match data_type.bits {
            16 => f16::from_f32(single).to_bits().into(),
            32 => self.flushed(single).to_bits().into(),
            _ => value.to_bits(),
        }
    }

    fn on_floats(&self, data_type: Type, operands: [u64; 3]) -> u64 {
        let [a, b, c] = operands.map(|bits| self.read(data_type, bits));
        let value = match self.formula {
            Formula::Compare(comparison) => return comparison.holds(a.partial_cmp(&b)),
            Formula::Add => a + b,
            Formula::Subtract => a - b,
            Formula::Low => a * b,
            Formula::Fused if data_type.bits == 32 && self.rounding == Rounding::Nearest => {
                (a as f32).mul_add(b as f32, c as f32).into()
            }
            Formula::Fused => a.mul_add(b, c),
            Formula::Divide => a / b,
            Formula::Negate => -a,
            Formula::Absolute => a.abs(),
            Formula::Least => a.min(b),
            Formula::Greatest => a.max(b),
            Formula::CopySign => b.copysign(a),
            Formula::Function(function) => function(a),
            other => unreachable!("{other:?} is decoded only for integers"),
        };
        self.write(data_type, value)
    }

    fn on_integers(&self, data_type: Type, [first, second, third, fourth]: [u64; 4]) -> u64 {
        let (a, b, bits) = (whole(data_type, first), whole(data_type, second), data_type.bits);
        let mask = |len: u64| (1_i128 << (len & 0xff).min(64)) - 1;
        let value = match self.formula {
            Formula::Compare(comparison) => return comparison.holds(Some(a.cmp(&b))),
            Formula::Add => a + b,
            Formula::Subtract => a - b,
            Formula::Low | Formula::Wide => a.wrapping_mul(b).wrapping_add(third.into()),
            Formula::High => (a.wrapping_mul(b) >> bits) + i128::from(third),
            // The hardware does not fault, and leaves the result unspecified.
            Formula::Divide => a.checked_div(b).unwrap_or(-1),
            Formula::Remainder => a.checked_rem(b).unwrap_or(-1),
            Formula::Negate => -a,
            Formula::Absolute => a.abs(),
            Formula::Least => a.min(b),
            Formula::Greatest => a.max(b),
            Formula::And => a & b,
            Formula::Or => a | b,
            Formula::Xor => a ^ b,
            Formula::Not => !a,
            Formula::ShiftLeft => a << (second as u32).min(bits),
            Formula::ShiftRight => a >> (second as u32).min(bits),
            Formula::Extract => {
                let field = a >> (second & 0xff).min(64) & mask(third);
                let negative = data_type.class == Class::Signed && field > mask(third) / 2;
                if negative { field | !mask(third) } else { field }
            }
            Formula::Insert => {
                let place = (third & 0xff).min(64);
                b & !(mask(fourth) << place) | (a & mask(fourth)) << place
            }
            Formula::Permute => {
                let bytes = ((b << 32 | a) as u64).to_le_bytes();
                let pick = |index: usize| {
                    let choice = third as usize >> (4 * index);
                    let byte = bytes[choice & 7];
                    if choice & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
                };
                u32::from_le_bytes(std::array::from_fn(pick)).into()
            }
            other => unreachable!("{other:?} is decoded only for floats"),
        };
        // Whoever reads the register takes only the bits of its own type.
        value as u64
    }

    fn convert(&self, from: Type, to: Type, bits: u64) -> u64 {
        if from.class != Class::Float {
            let value = whole(from, bits);
            return match to {
                Type { class: Class::Float, bits: 32 } => self.write(to, (value as f32).into()),
                Type { class: Class::Float, .. } => self.write(to, value as f64),
                _ => to.extend(value as u64),
            };
        }
        let value = self.read(from, bits);
        let value = match self.to_whole {
            None => value,
            Some(Rounding::Nearest) => value.round_ties_even(),
            Some(Rounding::ToZero) => value.trunc(),
            Some(Rounding::Down) => value.floor(),
            Some(Rounding::Up) => value.ceil(),
        };
        let half_range = 1_i128 << (to.bits - 1);
        match to.class {
            Class::Float => self.write(to, value),
            Class::Signed => (value as i128).clamp(-half_range, half_range - 1) as u64,
            Class::Unsigned => (value as i128).clamp(0, 2 * half_range - 1) as u64,
        }
    }
}
