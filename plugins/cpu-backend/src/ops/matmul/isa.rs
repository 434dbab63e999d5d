//! The vector instructions that a product needs beyond arithmetic on floats, and the choice among them at
//! run time.

#[cfg(target_arch = "x86_64")]
pub(super) mod x86;

use bytemuck::Pod;
use hotbay_plugin_api::{bf16, f16};
use pulp::Simd;

use super::lane::{Rows, pair};

pub(super) type F32s<I> = <<I as Isa>::Simd as Simd>::f32s;
pub(super) type I32s<I> = <<I as Isa>::Simd as Simd>::i32s;

/// Makes a vector one lane at a time.
#[inline(always)]
pub(super) fn by_lanes<V: Pod, W: Pod>(lane: impl Fn(usize) -> W) -> V {
    let mut vector = [V::zeroed()];
    for (index, place) in bytemuck::cast_slice_mut(&mut vector).iter_mut().enumerate() {
        *place = lane(index);
    }
    vector[0]
}

/// A set of instructions. A value proves that this processor has them.
///
/// Each `unsafe` method needs its pointers to have the elements for a whole vector, or a whole square.
pub(super) trait Isa: Copy {
    type Simd: Simd;
    fn simd(self) -> Self::Simd;

    /// Runs `work` compiled for these instructions. Only code that is inlined into it gains.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    #[inline(always)]
    unsafe fn widen_bf16(self, from: *const bf16) -> F32s<Self> {
        // SAFETY: the caller's promise.
        by_lanes(|lane| f32::from_bits(u32::from(unsafe { *from.add(lane) }.to_bits()) << 16))
    }

    #[inline(always)]
    unsafe fn widen_f16(self, from: *const f16) -> F32s<Self> {
        // SAFETY: the caller's promise.
        by_lanes(|lane| unsafe { *from.add(lane) }.to_f32())
    }

    #[inline(always)]
    unsafe fn widen_i8(self, from: *const i8) -> F32s<Self> {
        // SAFETY: the caller's promise.
        by_lanes(|lane| f32::from(unsafe { *from.add(lane) }))
    }

    #[inline(always)]
    fn narrow_bf16(self, values: [f32; 8]) -> [bf16; 8] {
        values.map(bf16::from_f32)
    }

    #[inline(always)]
    fn narrow_f16(self, values: [f32; 8]) -> [f16; 8] {
        values.map(f16::from_f32)
    }

    /// Each two neighbours become a [`pair`].
    #[inline(always)]
    unsafe fn pair_neighbours(self, from: *const i8) -> I32s<Self> {
        // SAFETY: the caller's promise.
        by_lanes(|lane| unsafe { pair(*from.add(2 * lane), *from.add(2 * lane + 1)) })
    }

    /// An element of each row becomes a [`pair`].
    #[inline(always)]
    unsafe fn pair_rows(self, first: *const i8, second: *const i8) -> I32s<Self> {
        // SAFETY: the caller's promise.
        by_lanes(|lane| unsafe { pair(*first.add(lane), *second.add(lane)) })
    }

    /// Adds to each lane of the third the dot product of the others' pairs.
    #[inline(always)]
    fn add_dots(self, vectors: [I32s<Self>; 3]) -> I32s<Self> {
        let lanes: &[i32] = bytemuck::cast_slice(&vectors);
        let count = lanes.len() / 3;
        by_lanes(|lane| {
            let (a, b, sum) = (lanes[lane], lanes[count + lane], lanes[2 * count + lane]);
            sum.wrapping_add(i32::from(a as i16) * i32::from(b as i16) + (a >> 16) * (b >> 16))
        })
    }

    /// Transposes a square of eight by eight.
    #[inline(always)]
    unsafe fn transpose<W: Copy>(self, from: Rows<W>, to: Rows<W>) {
        // SAFETY: the caller's promise.
        unsafe { transpose_plainly(from, to) }
    }
}

/// # Safety
///
/// As for [`Isa::transpose`].
#[inline(always)]
unsafe fn transpose_plainly<W: Copy>(from: Rows<W>, to: Rows<W>) {
    // SAFETY: the caller's promise.
    unsafe {
        let square: [[W; 8]; 8] =
            std::array::from_fn(|row| from.at(row, 0).cast::<[W; 8]>().read());
        for col in 0..8 {
            to.at(col, 0).cast::<[W; 8]>().write(square.map(|row| row[col]));
        }
    }
}

/// Whatever the compiler makes of plain loops over the lanes of `S`.
#[derive(Clone, Copy)]
pub(super) struct Plain<S>(S);

impl<S: Simd> Isa for Plain<S> {
    type Simd = S;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.vectorize(work)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Level {
    Scalar(Plain<pulp::Scalar>),
    #[cfg(target_arch = "aarch64")]
    Neon(Plain<pulp::aarch64::Neon>),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512<false>),
    /// It stands in for the widest vectors, which this processor may lack.
    #[cfg(test)]
    Emulated(Plain<pulp::Scalar512b>),
}

impl Level {
    #[inline]
    pub(super) fn best() -> Self {
        #[cfg(test)]
        if let Some(forced) = FORCED.get() {
            return forced;
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(neon) = pulp::aarch64::Neon::try_new() {
            return Self::Neon(Plain(neon));
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(level) =
            x86::Avx512::new().map(Self::Avx512).or_else(|| x86::Avx2::new().map(Self::Avx2))
        {
            return level;
        }
        Self::Scalar(Plain(pulp::Scalar))
    }

    /// Runs `test` with each level that can run here in turn as this thread's best.
    #[cfg(test)]
    pub(super) fn with_each(mut test: impl FnMut()) {
        let mut levels = vec![
            None,
            Some(Self::Scalar(Plain(pulp::Scalar))),
            Some(Self::Emulated(Plain(pulp::Scalar512b))),
        ];
        #[cfg(target_arch = "x86_64")]
        levels.extend(x86::Avx512::new().map(|_| x86::Avx2::new().map(Self::Avx2)));
        for level in levels.into_iter().rev() {
            FORCED.set(level);
            test();
        }
    }
}

#[cfg(test)]
thread_local!(static FORCED: std::cell::Cell<Option<Level>> = const { std::cell::Cell::new(None) });

/// Evaluates `$body` with `$isa` bound to the best instructions for lanes of the type `$lane`. The body is
/// compiled once for each set.
macro_rules! with_isa {
    ($lane:ty, |$isa:ident| $body:expr) => {{
        use $crate::ops::matmul::isa::{Isa as _, Level};
        macro_rules! enter {
            ($chosen:expr) => {{
                let $isa = $chosen;
                $isa.enter(
                    #[inline(always)]
                    || $body,
                )
            }};
        }
        #[cfg(target_arch = "x86_64")]
        macro_rules! enter_x86 {
            ($chosen:expr) => {{
                if const { <$lane as $crate::ops::matmul::lane::Lane>::DEPTH == 2 }
                    && let Some(better) = $chosen.with_dot_products()
                {
                    enter!(better)
                } else {
                    enter!($chosen)
                }
            }};
        }
        match Level::best() {
            Level::Scalar(chosen) => enter!(chosen),
            #[cfg(target_arch = "aarch64")]
            Level::Neon(chosen) => enter!(chosen),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(chosen) => enter_x86!(chosen),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(chosen) => enter_x86!(chosen),
            #[cfg(test)]
            Level::Emulated(chosen) => enter!(chosen),
        }
    }};
}
pub(super) use with_isa;

#[inline(always)]
pub(super) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch may name any address, and every x86-64 has the instruction.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
}
