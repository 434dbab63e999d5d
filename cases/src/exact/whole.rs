//! Elements of any type as whole numbers, which wrap at 64 bits.

use hotbay_plugin_api::{DataType, Element, bf16, f16, with_element};

use crate::number::{decode, wrap};
use crate::random::Random;

/// Stands for a float that is no whole number. No right result comes near it.
const NOT_WHOLE: i64 = 0x3c5a_9d17_e2b4_6f81;

trait Whole: Element {
    fn of(value: i64) -> Self;
    fn whole(self) -> i64;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Whole for $type {
            #[inline]
            fn of(value: i64) -> Self {
                value as Self
            }

            #[inline]
            fn whole(self) -> i64 {
                self as i64
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($type:ty: $narrow:expr),*) => {$(
        impl Whole for $type {
            #[inline]
            fn of(value: i64) -> Self {
                $narrow(value as _)
            }

            #[inline]
            fn whole(self) -> i64 {
                // Adding this rounds a small value, and leaves the whole number in the low bits.
                const SHIFT: f64 = (3_u64 << 51) as f64;
                let (value, shifted) = (f64::from(self), f64::from(self) + SHIFT);
                let whole = shifted.to_bits().wrapping_sub(SHIFT.to_bits()) as i64;
                if shifted - SHIFT == value { whole } else { NOT_WHOLE }
            }
        }
    )*};
}
floats!(f16: f16::from_f32, bf16: bf16::from_f32, f32: |it: f32| it, f64: |it: f64| it);

/// Replaces `values` with the elements in `bytes`.
pub(super) fn read(data_type: DataType, bytes: &[u8], values: &mut Vec<i64>) {
    fn each<T: Whole>(bytes: &[u8], values: &mut Vec<i64>) {
        let elements = bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>);
        values.extend(elements.map(T::whole));
    }
    values.clear();
    with_element!(data_type, T => each::<T>(bytes, values), else unreachable!("{data_type} is new"))
}

/// Stores `values`, which a float rounds to nearest and an integer wraps.
pub(super) fn write(data_type: DataType, values: &[i64], bytes: &mut [u8]) {
    fn each<T: Whole>(values: &[i64], bytes: &mut [u8]) {
        for (element, &value) in bytes.chunks_exact_mut(size_of::<T>()).zip(values) {
            element.copy_from_slice(bytemuck::bytes_of(&T::of(value)));
        }
    }
    with_element!(data_type, T => each::<T>(values, bytes), else unreachable!("{data_type} is new"))
}

/// Fails unless `got` holds the `expected` values. It starts at element `first` of the output.
pub(super) fn expect(
    data_type: DataType,
    got: &[u8],
    expected: &[i64],
    first: usize,
) -> Result<(), String> {
    let mut stored = vec![0; got.len()];
    write(data_type, expected, &mut stored);
    if stored == got {
        return Ok(());
    }
    // The bytes also differ where a zero has the other sign, which is no fault.
    let (mut found, mut wanted) = (Vec::new(), Vec::new());
    read(data_type, got, &mut found);
    read(data_type, &stored, &mut wanted);
    let Some(index) = found.iter().zip(&wanted).position(|(a, b)| a != b) else { return Ok(()) };
    let found = decode(data_type, &got[index * data_type.size()..][..data_type.size()])[0];
    let wanted = wanted[index].into();
    let wanted = if data_type.is_float() { wanted } else { wrap(data_type, wanted) };
    Err(format!("element {} is {found}, not {wanted}", first + index))
}

/// A scale that is a whole number, or half of one.
#[derive(Clone, Copy)]
pub(super) struct Factor {
    numerator: i64,
    is_halved: bool,
}

impl Factor {
    pub(super) fn new(scale: f64) -> Self {
        let is_halved = scale.fract() != 0.0;
        Self { numerator: if is_halved { 2.0 * scale } else { scale } as i64, is_halved }
    }

    /// What the values that it multiplies must be multiples of.
    pub(super) fn step(self) -> i64 {
        1 + i64::from(self.is_halved)
    }

    #[inline]
    pub(super) fn times(self, value: i64) -> i64 {
        self.numerator.wrapping_mul(value >> u8::from(self.is_halved))
    }
}

/// Draws the elements of an input.
pub(super) struct Source {
    data_type: DataType,
    /// For a float, the element that each random byte stands for.
    elements: [u8; 8 * CHOICES],
}

const CHOICES: usize = 256;

impl Source {
    /// Floats are `step` times a number of either sign, from 1 to `most`.
    pub(super) fn new(data_type: DataType, most: i64, step: i64) -> Self {
        Self::sparse(data_type, most, step, CHOICES)
    }

    /// As [`new`](Self::new), but only `nonzero` of every [`CHOICES`] floats are other than 0.
    fn sparse(data_type: DataType, most: i64, step: i64, nonzero: usize) -> Self {
        let (mut values, mut elements) = ([0; CHOICES], [0; 8 * CHOICES]);
        if data_type.is_float() {
            let sizes = (1..=most).cycle().flat_map(|size| [size * step, -size * step]);
            values[..nonzero].iter_mut().zip(sizes).for_each(|(value, size)| *value = size);
            write(data_type, &values, &mut elements);
        }
        Self { data_type, elements }
    }

    /// Values of which a sum of `terms`, each perhaps times another [`factor`](Self::factor), stays
    /// within the whole numbers that the type holds exactly.
    pub(super) fn for_sum(data_type: DataType, terms: usize, step: i64) -> Self {
        let room = room(data_type, terms);
        let nonzero = ((room * CHOICES as f64) as usize).clamp(2, CHOICES) & !1;
        Self::sparse(data_type, largest(room), step, nonzero)
    }

    /// The other factors of the terms of [`for_sum`](Self::for_sum).
    pub(super) fn factor(data_type: DataType, terms: usize) -> Self {
        Self::new(data_type, largest(room(data_type, terms)), 1)
    }

    pub(super) fn fill(&self, bytes: &mut [u8], random: &mut Random) {
        match self.data_type {
            DataType::F16 | DataType::Bf16 => self.draw::<2>(bytes, random),
            DataType::F32 => self.draw::<4>(bytes, random),
            DataType::F64 => self.draw::<8>(bytes, random),
            _ => random.fill(bytes),
        }
    }

    fn draw<const SIZE: usize>(&self, bytes: &mut [u8], random: &mut Random) {
        let choices = self.elements.as_chunks::<SIZE>().0;
        for group in bytes.as_chunks_mut::<SIZE>().0.chunks_mut(8) {
            for (element, choice) in group.iter_mut().zip(random.word().to_le_bytes()) {
                *element = choices[usize::from(choice)];
            }
        }
    }
}

/// The mean square that each of `terms` random terms may have, for seven standard deviations of
/// their sum to be exact in this type.
fn room(data_type: DataType, terms: usize) -> f64 {
    let exact_up_to: f64 = match data_type {
        DataType::Bf16 => 256.0,
        DataType::F16 => 2048.0,
        _ => 16_777_216.0,
    };
    ((exact_up_to - 12.0) / 7.0).powi(2) / terms.max(1) as f64
}

/// The largest factor that `room` allows. Products of two numbers up to 4 have a mean square of 56.
fn largest(room: f64) -> i64 {
    if room >= 56.25 { 4 } else { 1 }
}
