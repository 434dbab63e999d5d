//! AVX2 with F16C, and AVX-512. With `VNNI`, each also has the instruction for integer dot products.
//!
//! Every `unsafe` block here is sound for the same two reasons: `self` proves that the processor has the
//! instructions, and the caller has promised the elements that they read and write.

use std::arch::x86_64::*;

use bytemuck::cast;
use hotbay_plugin_api::{bf16, f16};
use pulp::x86::{V3, V4};

use super::{F32s, I32s, Isa, transpose_plainly};
use crate::ops::matmul::lane::Rows;

#[derive(Clone, Copy)]
pub(in crate::ops::matmul) struct Avx2<const VNNI: bool>(V3);

#[derive(Clone, Copy)]
pub(in crate::ops::matmul) struct Avx512<const VNNI: bool>(V4);

impl Avx2<false> {
    #[inline]
    pub(super) fn new() -> Option<Self> {
        V3::try_new().filter(|_| is_x86_feature_detected!("f16c")).map(Self)
    }

    pub(in crate::ops::matmul) fn with_dot_products(self) -> Option<Avx2<true>> {
        is_x86_feature_detected!("avxvnni").then_some(Avx2(self.0))
    }
}

impl Avx512<false> {
    #[inline]
    pub(super) fn new() -> Option<Self> {
        V4::try_new().filter(|_| is_x86_feature_detected!("f16c")).map(Self)
    }

    pub(in crate::ops::matmul) fn with_dot_products(self) -> Option<Avx512<true>> {
        is_x86_feature_detected!("avx512vnni").then_some(Avx512(self.0))
    }
}

/// The methods that differ between the two sets only in their names for things.
macro_rules! shared_methods {
    ($simd:ty, $features:literal, $with_vnni:literal) => {
        type Simd = $simd;

        #[inline(always)]
        fn simd(self) -> $simd {
            self.0
        }

        #[inline(always)]
        fn enter<R>(self, work: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            fn without<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            #[target_feature(enable = $features, enable = $with_vnni)]
            fn with<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: see the module.
            unsafe { if VNNI { with(work) } else { without(work) } }
        }

        /// It rounds to the nearest, and a tie to the even one. A NaN is made quiet.
        #[inline(always)]
        fn narrow_bf16(self, values: [f32; 8]) -> [bf16; 8] {
            // SAFETY: see the module.
            unsafe {
                let bits = cast(values);
                let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), cast([1; 8]));
                let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, cast([0x7fff; 8])), odd);
                let is_nan = cast(_mm256_cmp_ps::<_CMP_UNORD_Q>(cast(values), cast(values)));
                let chosen =
                    _mm256_blendv_epi8(rounded, _mm256_or_si256(bits, cast([1 << 22; 8])), is_nan);
                let [low, high] = cast::<_, [__m128i; 2]>(_mm256_srli_epi32::<16>(chosen));
                cast(_mm_packus_epi32(low, high))
            }
        }

        #[inline(always)]
        fn narrow_f16(self, values: [f32; 8]) -> [f16; 8] {
            // SAFETY: see the module.
            cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(values)) })
        }

        #[inline(always)]
        unsafe fn transpose<W: Copy>(self, from: Rows<W>, to: Rows<W>) {
            // SAFETY: see the module.
            unsafe {
                match size_of::<W>() {
                    4 => transpose_words(from.cast(), to.cast()),
                    _ => transpose_plainly(from, to),
                }
            }
        }
    };
}

impl<const VNNI: bool> Isa for Avx2<VNNI> {
    shared_methods!(V3, "avx2,fma,f16c,bmi1,bmi2", "avxvnni");

    #[inline(always)]
    unsafe fn widen_bf16(self, from: *const bf16) -> F32s<Self> {
        // The load fills both halves for free, and one shuffle then does what widening and shifting would.
        const SPREAD: [u32; 8] = [
            0x0100_ffff,
            0x0302_ffff,
            0x0504_ffff,
            0x0706_ffff,
            0x0908_ffff,
            0x0b0a_ffff,
            0x0d0c_ffff,
            0x0f0e_ffff,
        ];
        // SAFETY: see the module.
        cast(unsafe {
            _mm256_shuffle_epi8(
                _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast())),
                cast(SPREAD),
            )
        })
    }

    #[inline(always)]
    unsafe fn widen_f16(self, from: *const f16) -> F32s<Self> {
        // SAFETY: see the module.
        cast(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) })
    }

    #[inline(always)]
    unsafe fn widen_i8(self, from: *const i8) -> F32s<Self> {
        // SAFETY: see the module.
        cast(unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from.cast()))) })
    }

    #[inline(always)]
    unsafe fn pair_neighbours(self, from: *const i8) -> I32s<Self> {
        // SAFETY: see the module.
        cast(unsafe { _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())) })
    }

    #[inline(always)]
    unsafe fn pair_rows(self, first: *const i8, second: *const i8) -> I32s<Self> {
        // SAFETY: see the module.
        unsafe {
            let (first, second) = (_mm_loadu_si64(first.cast()), _mm_loadu_si64(second.cast()));
            cast(_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(first, second)))
        }
    }

    #[inline(always)]
    fn add_dots(self, [a, b, sums]: [I32s<Self>; 3]) -> I32s<Self> {
        let (a, b, sums) = (cast(a), cast(b), cast(sums));
        // SAFETY: see the module.
        cast(unsafe {
            match VNNI {
                true => _mm256_dpwssd_avx_epi32(sums, a, b),
                false => opaque(_mm256_add_epi32(sums, _mm256_madd_epi16(a, b))),
            }
        })
    }
}

impl<const VNNI: bool> Isa for Avx512<VNNI> {
    shared_methods!(V4, "avx2,fma,f16c,bmi1,bmi2,avx512f,avx512bw,avx512dq,avx512vl", "avx512vnni");

    #[inline(always)]
    unsafe fn widen_bf16(self, from: *const bf16) -> F32s<Self> {
        // SAFETY: see the module.
        cast(unsafe {
            _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())))
        })
    }

    #[inline(always)]
    unsafe fn widen_f16(self, from: *const f16) -> F32s<Self> {
        // SAFETY: see the module.
        cast(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) })
    }

    #[inline(always)]
    unsafe fn widen_i8(self, from: *const i8) -> F32s<Self> {
        // SAFETY: see the module.
        cast(unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) })
    }

    #[inline(always)]
    unsafe fn pair_neighbours(self, from: *const i8) -> I32s<Self> {
        // SAFETY: see the module.
        cast(unsafe { _mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())) })
    }

    #[inline(always)]
    unsafe fn pair_rows(self, first: *const i8, second: *const i8) -> I32s<Self> {
        // SAFETY: see the module.
        unsafe {
            let (first, second) = (_mm_loadu_si128(first.cast()), _mm_loadu_si128(second.cast()));
            let (low, high) = (_mm_unpacklo_epi8(first, second), _mm_unpackhi_epi8(first, second));
            cast(_mm512_cvtepi8_epi16(_mm256_set_m128i(high, low)))
        }
    }

    #[inline(always)]
    fn add_dots(self, [a, b, sums]: [I32s<Self>; 3]) -> I32s<Self> {
        let (a, b, sums) = (cast(a), cast(b), cast(sums));
        // SAFETY: see the module.
        cast(unsafe {
            match VNNI {
                true => _mm512_dpwssd_epi32(sums, a, b),
                false => _mm512_add_epi32(sums, _mm512_madd_epi16(a, b)),
            }
        })
    }
}

/// Hides where a sum came from. The compiler would otherwise regroup the additions of several steps, and run
/// out of registers.
#[inline]
#[target_feature(enable = "avx")]
fn opaque(mut sums: __m256i) -> __m256i {
    // SAFETY: it is only a comment.
    unsafe {
        std::arch::asm!("/* {0} */", inout(ymm_reg) sums, options(pure, nomem, nostack, preserves_flags))
    };
    sums
}

/// # Safety
///
/// As for [`Isa::transpose`], and the processor must have AVX.
#[inline(always)]
unsafe fn transpose_words(from: Rows<f32>, to: Rows<f32>) {
    for col in [0, 4] {
        // SAFETY: the caller's promise.
        unsafe {
            // Loading a row beside the fourth after it leaves two squares of four by four to be turned.
            let a = _mm256_loadu2_m128(from.at(4, col), from.at(0, col));
            let b = _mm256_loadu2_m128(from.at(5, col), from.at(1, col));
            let c = _mm256_loadu2_m128(from.at(6, col), from.at(2, col));
            let d = _mm256_loadu2_m128(from.at(7, col), from.at(3, col));
            let lows = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
            let highs = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
            for (row, (left, right)) in [(col, lows), (col + 2, highs)] {
                _mm256_storeu_ps(to.at(row, 0), _mm256_shuffle_ps::<0x44>(left, right));
                _mm256_storeu_ps(to.at(row + 1, 0), _mm256_shuffle_ps::<0xee>(left, right));
            }
        }
    }
}
