//! Arithmetic on every element type, done in its widened type.

use hotbay_plugin_api::{Element, bf16, f16};

/// An element type, and the type that arithmetic on it uses.
pub(super) trait Number: Element {
    type Wide: Arithmetic;
    fn widen(self) -> Self::Wide;
    /// Rounds a float; keeps the low bits of an integer.
    fn narrow(wide: Self::Wide) -> Self;
}

/// f32, f64, i64 and u64. Integers wrap.
pub(super) trait Arithmetic: Number<Wide = Self> + Default {
    const ZERO: Self;
    const LOWEST: Self;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// NaN wins.
    fn greater(self, other: Self) -> Self;
    fn from_f64(value: f64) -> Self;
}

macro_rules! cast_numbers {
    ($($type:ty => $wide:ty),*) => {$(
        impl Number for $type {
            type Wide = $wide;
            #[inline(always)]
            fn widen(self) -> $wide {
                self.into()
            }
            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                wide as Self
            }
        }
    )*};
}
cast_numbers!(f32 => f32, f64 => f64, i8 => i64, i16 => i64, i32 => i64, i64 => i64);
cast_numbers!(u8 => u64, u16 => u64, u32 => u64, u64 => u64);

macro_rules! half_numbers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            type Wide = f32;
            #[inline(always)]
            fn widen(self) -> f32 {
                self.to_f32()
            }
            #[inline(always)]
            fn narrow(wide: f32) -> Self {
                Self::from_f32(wide)
            }
        }
    )*};
}
half_numbers!(f16, bf16);

macro_rules! float_arithmetic {
    ($($type:ty),*) => {$(
        impl Arithmetic for $type {
            const ZERO: Self = 0.0;
            const LOWEST: Self = Self::NEG_INFINITY;
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                if (self > other) | self.is_nan() { self } else { other }
            }
            fn from_f64(value: f64) -> Self {
                value as Self
            }
        }
    )*};
}
float_arithmetic!(f32, f64);

macro_rules! integer_arithmetic {
    ($($type:ty),*) => {$(
        impl Arithmetic for $type {
            const ZERO: Self = 0;
            const LOWEST: Self = Self::MIN;
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                self.max(other)
            }
            fn from_f64(value: f64) -> Self {
                // Through a wider type, so that -1 wraps for u64 instead of becoming 0.
                value as i128 as Self
            }
        }
    )*};
}
integer_arithmetic!(i64, u64);
