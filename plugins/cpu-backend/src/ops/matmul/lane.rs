//! What a product computes in: f32, f64, or i32 for pairs of small integers.

use bytemuck::Pod;
use pulp::Simd;

use super::isa::Isa;
use crate::ops::number::Number;

pub(super) type Vector<W, I> = <W as Lane>::Vector<<I as Isa>::Simd>;

/// One lane of a vector. As a sum it is a plain number. As a factor it holds [`DEPTH`](Self::DEPTH)
/// neighbours along `k`.
pub(super) trait Lane: Number + Default + PartialEq {
    const DEPTH: usize;
    /// Lanes in a cache line, which is the width of a packed panel.
    const LINE: usize = 64 / size_of::<Self>();
    const UNIT: Self;
    type Vector<S: Simd>: Pod;

    fn splat<I: Isa>(isa: I, value: Self) -> Vector<Self, I>;
    /// `a * b + c`, where all three are plain numbers.
    fn scale_add<I: Isa>(isa: I, a_b_c: [Vector<Self, I>; 3]) -> Vector<Self, I>;
    /// `a * b + c`, where `a` and `b` are factors.
    fn mul_add<I: Isa>(isa: I, a_b_c: [Vector<Self, I>; 3]) -> Vector<Self, I>;
    /// `self` plus all of a vector's lanes.
    fn plus_lanes<I: Isa>(self, isa: I, vector: Vector<Self, I>) -> Self;
}

macro_rules! floats {
    ($($type:ty: $vector:ident, $splat:ident, $mul_add:ident, $total:ident;)*) => {$(
        impl Lane for $type {
            const DEPTH: usize = 1;
            const UNIT: Self = 1.0;
            type Vector<S: Simd> = S::$vector;
            #[inline(always)]
            fn splat<I: Isa>(isa: I, value: Self) -> Vector<Self, I> {
                isa.simd().$splat(value)
            }
            #[inline(always)]
            fn scale_add<I: Isa>(isa: I, [a, b, c]: [Vector<Self, I>; 3]) -> Vector<Self, I> {
                isa.simd().$mul_add(a, b, c)
            }
            #[inline(always)]
            fn mul_add<I: Isa>(isa: I, a_b_c: [Vector<Self, I>; 3]) -> Vector<Self, I> {
                Self::scale_add(isa, a_b_c)
            }
            #[inline(always)]
            fn plus_lanes<I: Isa>(self, isa: I, vector: Vector<Self, I>) -> Self {
                self + isa.simd().$total(vector)
            }
        }
    )*};
}
floats! {
    f32: f32s, splat_f32s, mul_add_e_f32s, reduce_sum_f32s;
    f64: f64s, splat_f64s, mul_add_e_f64s, reduce_sum_f64s;
}

/// Two factors as the halves of one lane.
#[inline(always)]
pub(super) fn pair(first: i8, second: i8) -> i32 {
    i32::from(first) & 0xffff | i32::from(second) << 16
}

impl Lane for i32 {
    const DEPTH: usize = 2;
    const UNIT: Self = 1;
    type Vector<S: Simd> = S::i32s;

    #[inline(always)]
    fn splat<I: Isa>(isa: I, value: Self) -> Vector<Self, I> {
        isa.simd().splat_i32s(value)
    }

    #[inline(always)]
    fn scale_add<I: Isa>(_: I, vectors: [Vector<Self, I>; 3]) -> Vector<Self, I> {
        let lanes: &[i32] = bytemuck::cast_slice(&vectors);
        let count = lanes.len() / 3;
        super::isa::by_lanes(|at| {
            lanes[at].wrapping_mul(lanes[count + at]).wrapping_add(lanes[2 * count + at])
        })
    }

    #[inline(always)]
    fn mul_add<I: Isa>(isa: I, a_b_c: [Vector<Self, I>; 3]) -> Vector<Self, I> {
        isa.add_dots(a_b_c)
    }

    #[inline(always)]
    fn plus_lanes<I: Isa>(self, _: I, vector: Vector<Self, I>) -> Self {
        bytemuck::cast_slice(&[vector]).iter().fold(self, |sum, &lane| sum.wrapping_add(lane))
    }
}

/// The number of lanes in a vector.
pub(super) const fn lanes<W: Lane, I: Isa>() -> usize {
    size_of::<Vector<W, I>>() / size_of::<W>()
}

/// Rows whose elements are adjacent.
#[derive(Clone, Copy)]
pub(super) struct Rows<W> {
    pub(super) first: *mut W,
    /// Elements from one row to the next.
    pub(super) step: usize,
}

impl<W> Rows<W> {
    /// Takes room for `count` rows from the front of `scratch`.
    pub(super) fn reserve(scratch: &mut &mut [W], count: usize, step: usize) -> Self {
        let part = scratch.split_off_mut(..count * step).expect("the scratch memory holds a tile");
        Self { first: part.as_mut_ptr(), step }
    }

    #[inline(always)]
    pub(super) fn at(self, row: usize, col: usize) -> *mut W {
        self.first.wrapping_add(row * self.step + col)
    }

    /// The part that starts at this element.
    #[inline(always)]
    pub(super) fn from(self, row: usize, col: usize) -> Self {
        Self { step: self.step, first: self.at(row, col) }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub(super) fn cast<T>(self) -> Rows<T> {
        Rows { first: self.first.cast(), step: self.step }
    }

    /// # Safety
    ///
    /// A whole vector must start at this element.
    #[inline(always)]
    pub(super) unsafe fn load<V: Pod>(self, row: usize, col: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { self.at(row, col).cast::<V>().read_unaligned() }
    }

    /// # Safety
    ///
    /// A whole vector must start at this element, and be this thread's to write.
    #[inline(always)]
    pub(super) unsafe fn store<V: Pod>(self, row: usize, col: usize, vector: V) {
        // SAFETY: the caller's promise.
        unsafe { self.at(row, col).cast::<V>().write_unaligned(vector) }
    }
}
