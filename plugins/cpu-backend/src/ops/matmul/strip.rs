//! The innermost loops of a product: a few rows of `a` times a packed block of `b`.

use bytemuck::Pod;
use pulp::{Arch, Simd, WithSimd};

use crate::ops::number::Arithmetic;

/// The most rows in a strip. With two vectors to a row, they fill 12 of AVX2's 16 registers.
pub(super) const ROWS: usize = 6;

/// f32 and f64, and their vectors.
pub(in crate::ops) trait Float: Arithmetic {
    /// Elements in a cache line, which is the width of a packed panel.
    const LINE: usize = 64 / size_of::<Self>();
    type Vector<S: Simd>: Pod;
    fn splat<S: Simd>(simd: S, value: Self) -> Self::Vector<S>;
    /// `a * b + c`.
    fn mul_add<S: Simd>(simd: S, a_b_c: [Self::Vector<S>; 3]) -> Self::Vector<S>;
    /// Not generic, so that it is compiled once, in this crate.
    ///
    /// # Safety
    ///
    /// As for [`Strip::multiply`].
    unsafe fn multiply(strip: &Strip<Self>);
}

macro_rules! floats {
    ($($type:ty: $vector:ident, $splat:ident, $mul_add:ident;)*) => {$(
        impl Float for $type {
            type Vector<S: Simd> = S::$vector;
            #[inline(always)]
            fn splat<S: Simd>(simd: S, value: Self) -> S::$vector {
                simd.$splat(value)
            }
            #[inline(always)]
            fn mul_add<S: Simd>(simd: S, [a, b, c]: [S::$vector; 3]) -> S::$vector {
                simd.$mul_add(a, b, c)
            }
            unsafe fn multiply(strip: &Strip<Self>) {
                Arch::new().dispatch(Vouched(strip));
            }
        }
    )*};
}
floats! {
    f32: f32s, splat_f32s, mul_add_e_f32s;
    f64: f64s, splat_f64s, mul_add_e_f64s;
}

/// Rows whose elements are adjacent.
#[derive(Clone, Copy)]
pub(super) struct Rows<W> {
    pub(super) first: *mut W,
    /// Elements from one row to the next.
    pub(super) step: usize,
}

impl<W> Rows<W> {
    #[inline(always)]
    pub(super) fn at(self, row: usize, col: usize) -> *mut W {
        self.first.wrapping_add(row * self.step + col)
    }
}

/// `c = alpha * a * b + beta * c`, for 1 to [`ROWS`] rows.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Strip<W> {
    pub(super) rows: usize,
    pub(super) depth: usize,
    pub(super) cols: usize,
    pub(super) a: Rows<W>,
    /// Panels of `depth` lines, each [`Float::LINE`] columns wide. The last is padded.
    pub(super) b: Rows<W>,
    pub(super) c: Rows<W>,
    pub(super) alpha: W,
    /// When it is 0, `c` is not read.
    pub(super) beta: W,
}

/// A strip whose maker has kept the promise of [`Strip::multiply`].
struct Vouched<'a, W>(&'a Strip<W>);

impl<W: Float> WithSimd for Vouched<'_, W> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // SAFETY: it was vouched for.
        unsafe {
            if S::REGISTER_COUNT >= 32 {
                self.0.multiply::<S, 4>(simd)
            } else {
                self.0.multiply::<S, 2>(simd)
            }
        }
    }
}

impl<W: Float> Strip<W> {
    /// Works in tiles that are `WIDEST` vectors wide, and narrower ones at the edge.
    ///
    /// # Safety
    ///
    /// The operands must have the sizes given, and no other thread may use `c` or write the others.
    #[inline(always)]
    unsafe fn multiply<S: Simd, const WIDEST: usize>(&self, simd: S) {
        let lanes = size_of::<W::Vector<S>>() / size_of::<W>();
        let mut col = 0;
        while col < self.cols {
            macro_rules! tile {
                ($vectors:expr) => {{
                    // SAFETY: the caller's promise, and each of the vectors starts inside `c`.
                    unsafe {
                        match self.rows {
                            1 => self.tile::<S, 1, $vectors>(simd, col),
                            2 => self.tile::<S, 2, $vectors>(simd, col),
                            3 => self.tile::<S, 3, $vectors>(simd, col),
                            4 => self.tile::<S, 4, $vectors>(simd, col),
                            5 => self.tile::<S, 5, $vectors>(simd, col),
                            _ => self.tile::<S, ROWS, $vectors>(simd, col),
                        }
                    }
                    $vectors * lanes
                }};
            }
            col += match (self.cols - col).div_ceil(lanes) {
                left if left >= WIDEST => tile!(WIDEST),
                2.. if WIDEST > 2 => tile!(2),
                _ => tile!(1),
            };
        }
    }

    /// Computes `R` rows of `V` vectors in registers.
    ///
    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply). The strip has `R` rows, `col` is a multiple of the
    /// tile's width, and only the last vector may reach past the last column.
    #[inline(always)]
    unsafe fn tile<S: Simd, const R: usize, const V: usize>(&self, simd: S, col: usize) {
        let Self { depth, cols, a, b, c, alpha, beta, .. } = *self;
        let lanes = size_of::<W::Vector<S>>() / size_of::<W>();
        let load = |from: *const W| {
            // SAFETY: each use below names a whole vector inside an operand.
            unsafe { from.cast::<W::Vector<S>>().read_unaligned() }
        };
        let panels = Rows { first: b.at(col / W::LINE, col % W::LINE), ..b };
        for row in 0..R {
            (0..V * lanes).step_by(W::LINE).for_each(|at| prefetch(c.at(row, col + at)));
            prefetch(c.at(row, col + V * lanes - 1));
        }

        let zero = W::splat(simd, W::ZERO);
        let mut sums = [[zero; V]; R];
        macro_rules! add_products {
            ($inner:expr) => {
                let mut right = [zero; V];
                for (vector, value) in right.iter_mut().enumerate() {
                    let (panel, lane) = (vector * lanes / W::LINE, vector * lanes % W::LINE);
                    *value = load(panels.at(panel, $inner * W::LINE + lane));
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: the row and the column are inside `a`.
                    let left = W::splat(simd, unsafe { a.at(row, $inner).read() });
                    for (sum, &right) in sums.iter_mut().zip(&right) {
                        *sum = W::mul_add(simd, [left, right, *sum]);
                    }
                }
            };
        }
        for four in 0..depth / 4 {
            for inner in 0..4 {
                add_products!(4 * four + inner);
            }
        }
        for inner in depth / 4 * 4..depth {
            add_products!(inner);
        }

        // The last vector of a tile at the edge goes through this line.
        let mut edge = [W::ZERO; 16];
        let reads_c = beta != W::ZERO;
        let (alpha, beta) = (W::splat(simd, alpha), W::splat(simd, beta));
        macro_rules! update {
            ($place:expr, $sum:expr) => {{
                let old = if reads_c { W::mul_add(simd, [beta, load($place), zero]) } else { zero };
                let new = W::mul_add(simd, [alpha, $sum, old]);
                // SAFETY: the place holds a whole vector, and is this thread's.
                unsafe { $place.cast::<W::Vector<S>>().write_unaligned(new) };
            }};
        }
        if col + V * lanes <= cols {
            for (row, sums) in sums.iter().enumerate() {
                for (vector, &sum) in sums.iter().enumerate() {
                    update!(c.at(row, col + vector * lanes), sum);
                }
            }
            return;
        }
        // A copy, so that indexing it does not keep the sums out of the registers.
        let sums = std::hint::black_box(sums);
        for (index, &sum) in sums.as_flattened().iter().enumerate() {
            let start = col + index % V * lanes;
            let (place, count) = (c.at(index / V, start), lanes.min(cols - start));
            // SAFETY: `count` elements are inside the row, and a vector fits in `edge`.
            unsafe { place.copy_to_nonoverlapping(edge.as_mut_ptr(), count) };
            update!(edge.as_mut_ptr(), sum);
            // SAFETY: as above.
            unsafe { place.copy_from_nonoverlapping(edge.as_ptr(), count) };
        }
    }
}

#[inline(always)]
pub(super) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch may name any address, and every x86-64 has the instruction.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs every height and many widths, on numbers whose products are exact.
    fn agrees_with_a_plain_loop<W: Float + std::fmt::Debug, S: Simd, const WIDEST: usize>(simd: S) {
        let number = |seed: usize| W::from_f64((seed * 7 % 11) as f64 - 5.0);
        for (rows, cols) in (1..=ROWS).flat_map(|rows| (1..=131).map(move |cols| (rows, cols))) {
            let (depth, step) = (1 + cols % 9, cols + 3);
            let mut a: Vec<_> = (0..rows * depth).map(number).collect();
            let mut b: Vec<_> = (0..cols.next_multiple_of(W::LINE) * depth).map(number).collect();
            let mut c: Vec<_> = (0..rows * step).map(number).collect();
            let (alpha, beta) = (W::from_f64(2.0), W::from_f64((cols % 2 * 3) as f64));
            let mut expected = c.clone();
            for (row, col) in (0..rows * cols).map(|index| (index / cols, index % cols)) {
                let right = |inner| b[(col / W::LINE * depth + inner) * W::LINE + col % W::LINE];
                let products = (0..depth).map(|inner| a[row * depth + inner].times(right(inner)));
                let place = &mut expected[row * step + col];
                *place = alpha.times(products.fold(W::ZERO, W::plus)).plus(beta.times(*place));
            }
            let a = Rows { first: a.as_mut_ptr(), step: depth };
            let b = Rows { first: b.as_mut_ptr(), step: depth * W::LINE };
            let result = Rows { first: c.as_mut_ptr(), step };
            let strip = Strip { rows, depth, cols, a, b, c: result, alpha, beta };
            // SAFETY: the vectors have those sizes.
            unsafe { strip.multiply::<S, WIDEST>(simd) };
            assert_eq!(c, expected, "{rows} rows of {cols}");
        }
    }

    /// Emulated vectors stand in for those that this processor may lack.
    #[test]
    fn every_width_of_vector_gives_the_same_product() {
        agrees_with_a_plain_loop::<f32, _, 4>(pulp::Scalar512b);
        agrees_with_a_plain_loop::<f64, _, 4>(pulp::Scalar512b);
        agrees_with_a_plain_loop::<f32, _, 4>(pulp::Scalar128b);
        agrees_with_a_plain_loop::<f64, _, 2>(pulp::Scalar);
    }
}
