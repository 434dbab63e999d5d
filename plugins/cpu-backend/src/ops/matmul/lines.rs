//! A factor of a product where it lies in memory, read as lanes and vectors.
//!
//! Both factors are seen alike, as *lines* that run along `k`: the rows of `a`, and the columns of `b`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use hotbay_plugin_api::{bf16, f16};
use pulp::Simd;

use super::isa::{F32s, Isa, by_lanes};
use super::lane::{Lane, Vector, lanes, pair};
use crate::memory::Place;

/// The weights in a row that share one scale.
pub(crate) const SCALED_TOGETHER: usize = 32;

/// A weight of 8 bits, which is multiplied by its scale as it is read.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Quantized(i8);

// SAFETY: it is an `i8`.
unsafe impl Zeroable for Quantized {}
// SAFETY: as above.
unsafe impl Pod for Quantized {}

/// A type in which a factor is stored.
///
/// Each `unsafe` method needs its pointers to have the elements for a whole vector.
pub(super) trait Stored: Pod + Sync {
    type Lane: Lane;
    /// It is its own lane.
    const IS_LANE: bool = false;
    const IS_SCALED: bool = false;

    /// A lane that holds one element ignores `next`.
    fn lane(self, next: Self) -> Self::Lane;

    /// From neighbours in one line.
    unsafe fn along<I: Isa>(isa: I, from: *const Self) -> Vector<Self::Lane, I>;

    /// From neighbouring lines. `next` is one step further along them.
    #[inline(always)]
    unsafe fn across<I: Isa>(
        isa: I,
        from: *const Self,
        _next: *const Self,
    ) -> Vector<Self::Lane, I> {
        // SAFETY: the caller's promise.
        unsafe { Self::along(isa, from) }
    }
}

macro_rules! stored_floats {
    ($($type:ty => $lane:ty, $flags:tt, |$value:ident| $scalar:expr, |$isa:pat_param, $from:ident| $vector:expr;)*) => {$(
        impl Stored for $type {
            type Lane = $lane;
            const IS_LANE: bool = $flags.0;
            const IS_SCALED: bool = $flags.1;
            #[inline(always)]
            fn lane(self, _: Self) -> $lane {
                let $value = self;
                $scalar
            }
            #[inline(always)]
            unsafe fn along<I: Isa>($isa: I, $from: *const Self) -> Vector<$lane, I> {
                // SAFETY: the caller's promise.
                unsafe { $vector }
            }
        }
    )*};
}
stored_floats! {
    f32 => f32, (true, false), |it| it, |_, from| from.cast::<Vector<f32, I>>().read_unaligned();
    f64 => f64, (true, false), |it| it, |_, from| from.cast::<Vector<f64, I>>().read_unaligned();
    bf16 => f32, (false, false), |it| it.to_f32(), |isa, from| isa.widen_bf16(from);
    f16 => f32, (false, false), |it| it.to_f32(), |isa, from| isa.widen_f16(from);
    Quantized => f32, (false, true), |it| it.0.into(), |isa, from| isa.widen_i8(from.cast());
}

impl Stored for i8 {
    type Lane = i32;

    #[inline(always)]
    fn lane(self, next: Self) -> i32 {
        pair(self, next)
    }

    #[inline(always)]
    unsafe fn along<I: Isa>(isa: I, from: *const Self) -> Vector<i32, I> {
        // SAFETY: the caller's promise.
        unsafe { isa.pair_neighbours(from) }
    }

    #[inline(always)]
    unsafe fn across<I: Isa>(isa: I, from: *const Self, next: *const Self) -> Vector<i32, I> {
        // SAFETY: the caller's promise.
        unsafe { isa.pair_rows(from, next) }
    }
}

/// A batch of matrices, with its elements anywhere.
#[derive(Clone, Copy)]
pub(crate) struct Strided {
    pub(crate) first: Place,
    /// Elements from one matrix to the next, one row or line to the next, and one element to the next.
    pub(crate) steps: [usize; 3],
}

impl Strided {
    #[inline(always)]
    pub(super) fn at<T>(&self, batch: usize, row: usize, col: usize) -> *mut T {
        self.first.at(batch * self.steps[0] + row * self.steps[1] + col * self.steps[2])
    }
}

/// Which of a factor's elements are neighbours in memory, so that vectors can be read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Grain {
    Along,
    Across,
    Neither,
}

/// A part of one factor of the batch.
pub(super) struct Block {
    pub(super) batch: usize,
    pub(super) lines: Range<usize>,
    /// It counts lanes, and starts at a multiple of the lanes in a cache line.
    pub(super) inner: Range<usize>,
}

/// A factor's block. Its methods count lines and lanes from the block's start.
///
/// Each `unsafe` method needs the block to lie inside the factor, and what it names inside the block.
#[derive(Clone, Copy)]
pub(super) struct Lines<T> {
    first: *const T,
    pub(super) line_step: usize,
    inner_step: usize,
    pub(super) count: usize,
    /// The lanes in each line, and the elements. Only the last pair can lack an element.
    pub(super) depth: usize,
    pub(super) elements: usize,
    /// The first line's scales, the steps between them, and the block's first place along `k`.
    scales: (*const f32, [usize; 2], usize),
}

impl<T: Stored> Lines<T> {
    #[inline(always)]
    pub(super) fn new(values: &Strided, scales: &Strided, k: usize, block: &Block) -> Self {
        let (Block { batch, lines, inner }, per_lane) = (block, T::Lane::DEPTH);
        Self {
            first: values.at(*batch, lines.start, inner.start * per_lane),
            line_step: values.steps[1],
            inner_step: values.steps[2],
            count: lines.len(),
            depth: inner.len(),
            elements: k.min(inner.end * per_lane) - inner.start * per_lane,
            scales: (
                scales.at(*batch, lines.start, 0),
                [scales.steps[1], scales.steps[2]],
                inner.start,
            ),
        }
    }

    #[inline(always)]
    pub(super) fn at(&self, line: usize, inner: usize) -> *const T {
        self.first.wrapping_add(line * self.line_step + inner * T::Lane::DEPTH * self.inner_step)
    }

    /// [`at`](Self::at), where the grain is known to be [`Grain::Along`].
    #[inline(always)]
    pub(super) fn along_at(&self, line: usize, inner: usize) -> *const T {
        self.first.wrapping_add(line * self.line_step + inner * T::Lane::DEPTH)
    }

    /// Where the first line has one of the elements of a lane.
    #[inline(always)]
    pub(super) fn row(&self, inner: usize, element: usize) -> *const T {
        self.at(0, inner).wrapping_add(element * self.inner_step)
    }

    #[inline(always)]
    pub(super) fn scale_at(&self, line: usize, inner: usize) -> *const f32 {
        let (first, steps, start) = self.scales;
        first.wrapping_add(line * steps[0] + (start + inner) / SCALED_TOGETHER * steps[1])
    }

    /// The lanes in each line that lack no element.
    #[inline(always)]
    pub(super) fn whole_depth(&self) -> usize {
        self.elements / T::Lane::DEPTH
    }

    /// It is 0 beyond the block's lines or depth, where it reads nothing.
    #[inline(always)]
    pub(super) unsafe fn lane(&self, line: usize, inner: usize) -> T::Lane {
        if line >= self.count || inner >= self.depth {
            return Zeroable::zeroed();
        }
        let (from, has_next) =
            (self.at(line, inner), T::Lane::DEPTH == 2 && inner < self.whole_depth());
        // SAFETY: the element is inside the block, and so is the next if it is read.
        let lane = unsafe {
            (*from).lane(if has_next { *from.add(self.inner_step) } else { T::zeroed() })
        };
        if !T::IS_SCALED {
            return lane;
        }
        // SAFETY: each element has a scale.
        bytemuck::cast(bytemuck::cast::<_, f32>(lane) * unsafe { *self.scale_at(line, inner) })
    }

    /// The next lanes of one line, whose grain must be [`Grain::Along`]. They must all be whole.
    #[inline(always)]
    pub(super) unsafe fn along<I: Isa>(
        &self,
        isa: I,
        line: usize,
        inner: usize,
    ) -> Vector<T::Lane, I> {
        // SAFETY: the caller's promise.
        let vector = unsafe { T::along(isa, self.along_at(line, inner)) };
        if !T::IS_SCALED {
            return vector;
        }
        // SAFETY: each element has a scale. A vector is aligned to its own size along `k`, so it has only one.
        let (simd, scale) = (isa.simd(), unsafe { *self.scale_at(line, inner) });
        bytemuck::cast(simd.mul_f32s(bytemuck::cast::<_, F32s<I>>(vector), simd.splat_f32s(scale)))
    }

    /// One lane of each of the next lines, whose grain must be [`Grain::Across`].
    ///
    /// A pair that lacks its second element repeats its first. The other factor has a 0 there.
    #[inline(always)]
    pub(super) unsafe fn across<I: Isa>(
        &self,
        isa: I,
        line: usize,
        inner: usize,
    ) -> Vector<T::Lane, I> {
        let from = self.first.wrapping_add(line + inner * T::Lane::DEPTH * self.inner_step);
        let step = if inner < self.whole_depth() { self.inner_step } else { 0 };
        // SAFETY: the caller's promise.
        unsafe { T::across(isa, from, from.wrapping_add(step)) }
    }

    /// [`along`](Self::along), for a vector that may reach past the block's depth.
    #[inline(always)]
    pub(super) unsafe fn along_edge<I: Isa>(
        &self,
        _: I,
        line: usize,
        inner: usize,
    ) -> Vector<T::Lane, I> {
        // SAFETY: the caller's promise.
        by_lanes(|lane| unsafe { self.lane(line, inner + lane) })
    }

    /// [`across`](Self::across), for a vector that may reach past the block's lines.
    #[inline(always)]
    pub(super) unsafe fn across_edge<I: Isa>(
        &self,
        isa: I,
        line: usize,
        inner: usize,
    ) -> Vector<T::Lane, I> {
        // SAFETY: the caller's promise.
        unsafe {
            match line + lanes::<T::Lane, I>() <= self.count {
                true => self.across(isa, line, inner),
                false => by_lanes(|lane| self.lane(line + lane, inner)),
            }
        }
    }
}
