/* What every portable kernel starts with. HB_FN and HB_LONG come from the dialect. */
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef HB_LONG i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned HB_LONG u64;
typedef float f32;
#ifndef HB_NO_F64
typedef double f64;
#endif

HB_FN u32 hb_bits(f32 value) {
    union { f32 value; u32 bits; } both;
    both.value = value;
    return both.bits;
}

HB_FN f32 hb_float(u32 bits) {
    union { f32 value; u32 bits; } both;
    both.bits = bits;
    return both.value;
}

#ifndef INFINITY
#define INFINITY hb_float(0x7f800000u)
#endif
#ifndef NAN
#define NAN hb_float(0x7fc00000u)
#endif

/* Half types are stored as u16. These conversions round to nearest, ties to even. NVIDIA's GPUs have
   instructions for them. Elsewhere they select instead of branching, so that loops vectorize. */
#ifdef __CUDA_ARCH__
HB_FN f32 hb_from_f16(u16 stored) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored));
    return value;
}

HB_FN u16 hb_to_f16(f32 value) {
    u16 stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(value));
    return stored;
}
#else
HB_FN f32 hb_from_f16(u16 stored) {
    u32 rest = stored & 0x7fffu;
    u32 subnormal = hb_bits((f32)(i32)rest * 5.9604644775390625e-8f);
    u32 rebased = (rest << 13) + (rest >= 0x7c00u ? 0x70000000u : 0x38000000u);
    return hb_float((u32)(stored & 0x8000u) << 16 | (rest < 0x400u ? subnormal : rebased));
}

HB_FN u16 hb_to_f16(f32 value) {
    u32 rest = hb_bits(value) & 0x7fffffffu;
    /* Adding 0.5 leaves a subnormal's rounded digits at the bottom of the sum. */
    u32 subnormal = hb_bits(hb_float(rest) + 0.5f) - 0x3f000000u;
    u32 normal = (rest - 0x38000000u + 0xfffu + (rest >> 13 & 1u)) >> 13;
    u32 finite = rest < 0x38800000u ? subnormal : normal;
    u32 beyond = rest > 0x7f800000u ? 0x7e00u : 0x7c00u;
    return (u16)((hb_bits(value) >> 16 & 0x8000u) | (rest >= 0x477ff000u ? beyond : finite));
}
#endif

HB_FN f32 hb_from_bf16(u16 stored) {
    return hb_float((u32)stored << 16);
}

HB_FN u16 hb_to_bf16(f32 value) {
#if defined __CUDA_ARCH__ && __CUDA_ARCH__ >= 800
    u16 stored;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored) : "f"(value));
    return stored;
#else
    u32 bits = hb_bits(value);
    u32 rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
    return (u16)((bits & 0x7fffffffu) > 0x7f800000u ? bits >> 16 | 0x40u : rounded);
#endif
}

#define at(table, index) hb_at_##table(index)
