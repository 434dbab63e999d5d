//! Keys and values as rows of f32 that whole vectors can read, whatever their type and strides.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use hotbay_plugin_api::{DataType, Element, Tensor, bf16, f16};

/// A row's length is a multiple of this, which is two of the widest vectors.
const STEP: usize = 32;

pub(crate) fn padded(len: usize) -> usize {
    len.next_multiple_of(STEP)
}

/// A type in which a cache may be kept.
pub(crate) trait Stored: Element + Into<f32> {
    #[inline(always)]
    fn widen_all(from: &[Self], to: &mut [f32]) {
        for (to, &from) in to.iter_mut().zip(from) {
            *to = from.into();
        }
    }
}

impl Stored for f32 {}

impl Stored for bf16 {
    /// The library's own conversion has a branch for NaN, which keeps a loop from being vectorized.
    #[inline(always)]
    fn widen_all(from: &[Self], to: &mut [f32]) {
        for (to, from) in to.iter_mut().zip(from) {
            *to = f32::from_bits(u32::from(from.to_bits()) << 16);
        }
    }
}

impl Stored for f16 {
    #[inline(always)]
    fn widen_all(from: &[Self], to: &mut [f32]) {
        from.convert_to_f32_slice(to);
    }
}

/// Copies one row to the start of `to`.
#[inline(always)]
pub(crate) fn widen<T: Stored>(row: Tensor<T>, to: &mut [f32]) {
    let to = &mut to[..row.len()];
    if row.strides() == [1] {
        T::widen_all(row.as_slice().expect("its elements lie side by side"), to);
    } else {
        for (column, to) in to.iter_mut().enumerate() {
            *to = row[column].into();
        }
    }
}

/// Some rows of a matrix, each [`padded`] with zeros.
pub(crate) enum Rows<'a, T> {
    /// They are that already. The number is the first one's.
    InPlace(Tensor<'a, T>, usize),
    /// With the length of each.
    Copied(&'a [f32], usize),
}

impl<'a, T: Stored> Rows<'a, T> {
    #[inline(always)]
    pub(crate) fn of(matrix: Tensor<'a, T>, rows: Range<usize>, room: &'a mut Vec<f32>) -> Self {
        let ([_, len], [_, step]) = (matrix.shape(), matrix.strides());
        if T::TYPE == DataType::F32 && step == 1 && padded(len) == len {
            return Self::InPlace(matrix, rows.start);
        }
        room.resize(rows.len() * padded(len), 0.0);
        for (row, to) in rows.zip(room.chunks_exact_mut(padded(len))) {
            widen(matrix.at(row), to);
        }
        Self::Copied(room, padded(len))
    }

    /// Starts to fetch a row that is in place. It may lie beyond the last.
    #[inline(always)]
    pub(crate) fn prefetch(&self, _index: usize) {
        #[cfg(target_arch = "x86_64")]
        if let Self::InPlace(matrix, first) = *self {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            let row = matrix.as_ptr().wrapping_add((first + _index) * matrix.strides::<2>()[0]);
            for line in 0..matrix.shape::<2>()[1] / 16 {
                // SAFETY: a prefetch may name any address, and every x86-64 has the instruction.
                unsafe { _mm_prefetch::<_MM_HINT_T0>(row.wrapping_add(16 * line).cast()) };
            }
        }
    }

    #[inline(always)]
    pub(crate) fn row(&self, index: usize) -> &'a [f32] {
        match *self {
            Self::Copied(all, len) => &all[index * len..][..len],
            Self::InPlace(matrix, first) => {
                let row = matrix.at(first + index);
                // SAFETY: `of` has seen that a row's elements are f32, and lie side by side.
                unsafe { std::slice::from_raw_parts(row.as_ptr().cast(), row.len()) }
            }
        }
    }
}
