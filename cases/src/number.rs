//! The reference arithmetic, and how near to it an answer must be.

use std::fmt;
use std::ops::{Add, Mul};

use hotbay_plugin_api::{DataType, bf16, f16};

use crate::random::{Random, noise};

/// `len` elements: floats between -2 and 2, or integers of the type's whole range.
pub fn sample(data_type: DataType, len: usize, seed: u64) -> Vec<u8> {
    if !data_type.is_float() {
        return noise(len * data_type.size(), seed);
    }
    let mut random = Random::new(seed);
    encode(data_type, (0..len).map(|_| random.word() as i64 as f64 / (1_u64 << 62) as f64))
}

/// The bytes of these values, each rounded to the type.
pub fn encode(data_type: DataType, values: impl IntoIterator<Item = f64>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in values {
        match data_type {
            DataType::F16 => bytes.extend_from_slice(&f16::from_f64(value).to_le_bytes()),
            DataType::Bf16 => bytes.extend_from_slice(&bf16::from_f64(value).to_le_bytes()),
            DataType::F32 => bytes.extend_from_slice(&(value as f32).to_le_bytes()),
            DataType::F64 => bytes.extend_from_slice(&value.to_le_bytes()),
            _ => bytes.extend_from_slice(&(value as i64).to_le_bytes()[..data_type.size()]),
        }
    }
    bytes
}

/// An element as the ABI passes a scalar.
pub fn bits(element: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..element.len()].copy_from_slice(element);
    u64::from_le_bytes(word)
}

pub(crate) fn decode(data_type: DataType, bytes: &[u8]) -> Vec<Number> {
    let one = |element| match (data_type, bits(element)) {
        (DataType::F16, bits) => Number::real(f16::from_bits(bits as u16).into()),
        (DataType::Bf16, bits) => Number::real(bf16::from_bits(bits as u16).into()),
        (DataType::F32, bits) => Number::real(f32::from_bits(bits as u32).into()),
        (DataType::F64, bits) => Number::real(f64::from_bits(bits)),
        (_, bits) => Number::Whole(wrap(data_type, bits.into())),
    };
    bytes.chunks(data_type.size()).map(one).collect()
}

pub(crate) fn wrap(data_type: DataType, value: i128) -> i128 {
    let unused = 128 - 8 * data_type.size();
    match data_type {
        DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64 => value << unused >> unused,
        _ => ((value as u128) << unused >> unused) as i128,
    }
}

/// A value of the reference.
#[derive(Clone, Copy, Debug)]
pub enum Number {
    /// Exact, up to wrapping.
    Whole(i128),
    /// A floating-point value.
    Real {
        /// The value.
        value: f64,
        /// What it would be had no terms cancelled, which rounding errors follow.
        scale: f64,
    },
}

impl Number {
    /// An input, in which nothing has cancelled yet.
    pub fn real(value: f64) -> Self {
        Self::Real { value, scale: value.abs() }
    }

    fn parts(self) -> (f64, f64) {
        match self {
            Self::Whole(value) => (value as f64, (value as f64).abs()),
            Self::Real { value, scale } => (value, scale),
        }
    }

    /// NaN wins.
    pub(crate) fn max(self, other: Self) -> Self {
        match (self, other, self.parts().0, other.parts().0) {
            (Self::Whole(a), Self::Whole(b), ..) => Self::Whole(a.max(b)),
            (.., a, b) if a.is_nan() || a > b => self,
            _ => other,
        }
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $wrapping:ident),*) => {$(
        impl $trait for Number {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                if let (Self::Whole(a), Self::Whole(b)) = (self, other) {
                    return Self::Whole(a.$wrapping(b));
                }
                let (a, b) = (self.parts(), other.parts());
                Self::Real { value: a.0.$method(b.0), scale: a.1.$method(b.1) }
            }
        }
    )*};
}
arithmetic!(Add add wrapping_add, Mul mul wrapping_mul);

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(value) => value.fmt(f),
            Self::Real { value, .. } => value.fmt(f),
        }
    }
}

/// The most that rounding to nearest moves a value, as a share of it.
fn roundoff(data_type: DataType) -> f64 {
    let digits = match data_type {
        DataType::F16 => 11,
        DataType::Bf16 => 8,
        DataType::F64 => 53,
        _ => 24,
    };
    0.5_f64.powi(digits)
}

/// Compares the elements in `got` with the reference. Integers must be exact. A float may have
/// been rounded `steps` times, in any order, as `input` is computed, and then once to `output`.
pub fn compare(
    (input, output): (DataType, DataType),
    got: &[u8],
    expected: &[Number],
    steps: usize,
) -> Result<(), String> {
    // Errors of both signs grow as the root of their number. The reference has its own.
    let steps = (2.0 * steps as f64).min(8.0 * (steps as f64).sqrt());
    let drift = steps * roundoff(input.computed_as()).max(roundoff(output.computed_as()));
    let subnormal = if output == DataType::F16 { 0.5_f64.powi(24) } else { 0.0 };
    for (index, (&got, &expected)) in decode(output, got).iter().zip(expected).enumerate() {
        if let (Number::Whole(got), Number::Whole(expected)) = (got, expected) {
            let expected = wrap(output, expected);
            if got != expected {
                return Err(format!("element {index} is {got}, not {expected}"));
            }
            continue;
        }
        let ((got, _), (value, scale)) = (got.parts(), expected.parts());
        let allowed = drift * scale + roundoff(output) * (value.abs() + drift * scale) + subnormal;
        let is_near = value.is_finite() && (got - value).abs() <= allowed;
        if !(is_near || got == value || (got.is_nan() && value.is_nan())) {
            return Err(format!("element {index} is {got}, not {value} (within {allowed:.1e})"));
        }
    }
    Ok(())
}
