// The built-in ops for one element type. It follows `loops.cuh` and these definitions:
//   Stored  the type in memory; unsigned short for the half types, which define F16 or BF16
//   Wide    the type that a sum or a product may be stored in instead
//   Math    the type of arithmetic: Wide, but unsigned for integers, so that they wrap
//   LOWEST  the Wide that a maximum starts from
// After a change, regenerate ptx/ with `.ci/cuda --update-ptx`.
typedef long long i64;

#if defined F16
HB_INLINE Wide widen(Stored stored) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored));
    return value;
}
HB_INLINE Stored narrow(Math value) {
    Stored stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(value));
    return stored;
}
#elif defined BF16
HB_INLINE Wide widen(Stored stored) { return __uint_as_float((unsigned)stored << 16); }
HB_INLINE Stored narrow(Math value) {
#if __CUDA_ARCH__ >= 800
    Stored stored;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored) : "f"(value));
    return stored;
#else
    const unsigned bits = __float_as_uint(value);
    return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
#else
HB_INLINE Wide widen(Stored stored) { return stored; }
HB_INLINE Stored narrow(Math value) { return (Stored)value; }
#endif

// A result is stored as Wide if `wide`, and otherwise as Stored.
HB_INLINE Math get(const void *from, i64 index, int wide) {
    return wide ? ((const Wide *)from)[index] : widen(((const Stored *)from)[index]);
}

HB_INLINE void put(void *to, i64 index, int wide, Math value) {
    if (wide)
        ((Wide *)to)[index] = value;
    else
        ((Stored *)to)[index] = narrow(value);
}

// What a thread can move in one instruction.
enum { PACK = 16 / sizeof(Stored) };
typedef hb_pack<Stored, PACK> Pack;

HB_INLINE Pack fetch(const Stored *from) {
    Pack pack;
    pack.load(from);
    return pack;
}

// `out` may be `b`.
template <class Combine>
HB_INLINE void zip(const Stored *a, const Stored *b, Stored *out, i64 len, Combine combine) {
    hb_each_pack<PACK>(
        len, Pack::is_aligned(a) & Pack::is_aligned(b) & Pack::is_aligned(out),
        [=](i64 i) {
            const Pack left = fetch(a + i), right = fetch(b + i);
            Pack result;
#pragma unroll
            for (int n = 0; n < PACK; n++)
                result.item[n] = narrow(combine(widen(left.item[n]), widen(right.item[n])));
            result.store(out + i);
        },
        [=](i64 i) { out[i] = narrow(combine(widen(a[i]), widen(b[i]))); });
}

HB_KERNEL hb_add(const Stored *a, const Stored *b, Stored *out, i64 len) {
    zip(a, b, out, len, [](Math a, Math b) { return a + b; });
}

HB_KERNEL hb_mul(const Stored *a, const Stored *b, Stored *out, i64 len) {
    zip(a, b, out, len, [](Math a, Math b) { return a * b; });
}

HB_KERNEL hb_axpy(const Stored *x, Stored alpha, Stored *y, i64 len) {
    const Math scale = widen(alpha);
    zip(x, y, y, len, [=](Math x, Math y) { return scale * x + y; });
}

HB_KERNEL hb_fill(Stored *out, Stored value, i64 len) {
    hb_each(0, len, [=](i64 i) { out[i] = value; });
}

template <class Acc, class Combine, class Store>
HB_INLINE void reduce(const Stored *input, HB_PASS_PARAMS, Acc identity, Combine combine, Store store) {
    hb_reduce_rows<PACK, Acc>(
        HB_PASS, identity, Pack::is_aligned(input), [=](i64 i) { return fetch(input + i); },
        [](const Pack &pack, int n, i64, i64) { return (Acc)widen(pack.item[n]); },
        [=](i64 row, i64 col) { return (Acc)widen(input[row * hb_cols + col]); }, combine, store);
}

HB_KERNEL hb_sum(const Stored *__restrict__ input, void *out, int wide, HB_PASS_PARAMS) {
    reduce<Math>(
        input, HB_PASS, 0, [](Math a, Math b) { return a + b; },
        [=](i64 row, Math value) { put(out, row, wide, value); });
}

HB_KERNEL hb_max(const Stored *__restrict__ input, Stored *out, HB_PASS_PARAMS) {
    reduce<Wide>(
        input, HB_PASS, LOWEST, [](Wide a, Wide b) { return (a > b) | (a != a) ? a : b; },
        [=](i64 row, Wide value) { out[row] = narrow(value); });
}

// A block computes TILE by TILE results, DEPTH terms at a time, and a thread SIDE by SIDE of them.
enum { TILE = 64, DEPTH = 16, SIDE = 4 };
struct __align__(16) Side { Math item[SIDE]; };
// The spare column spreads a tile's rows over the banks of shared memory.
typedef Side Tile[DEPTH][TILE / SIDE + 1];

// Stages DEPTH terms for TILE rows of `a` or columns of `b`, with zeros past their ends.
// Neighbouring threads read neighbouring elements, whichever way the factor is stored.
HB_INLINE void stage(Tile tile, const Stored *from, i64 lines, i64 line_step, i64 terms,
                  i64 term_step) {
#pragma unroll
    for (unsigned turn = 0; turn < TILE * DEPTH / HB_THREADS; turn++) {
        const unsigned n = turn * HB_THREADS + threadIdx.x;
        const unsigned line = term_step == 1 ? n / DEPTH : n % TILE;
        const unsigned term = term_step == 1 ? n % DEPTH : n / TILE;
        tile[term][line / SIDE].item[line % SIDE] =
            line < lines && term < terms ? widen(from[line * line_step + term * term_step]) : 0;
    }
}

HB_KERNEL hb_matmul(const Stored *__restrict__ a, i64 a_row, i64 a_col, i64 a_stride,
                    const Stored *__restrict__ b, i64 b_row, i64 b_col, i64 b_stride,
                    void *c, i64 c_row, i64 c_stride, int wide,
                    i64 m, i64 k, i64 n, i64 batch, Math alpha, Math beta) {
    __shared__ Tile left, right;
    const unsigned x = threadIdx.x % (TILE / SIDE), y = threadIdx.x / (TILE / SIDE);
    const i64 down = (m + TILE - 1) / TILE, across = (n + TILE - 1) / TILE;
    for (i64 tile = blockIdx.x; tile < batch * down * across; tile += gridDim.x) {
        const i64 product = tile / across / down;
        const i64 top = tile / across % down * TILE, side = tile % across * TILE;
        Math dot[SIDE][SIDE] = {};
        for (i64 done = 0; done < k; done += DEPTH) {
            stage(left, a + product * a_stride + top * a_row + done * a_col, m - top, a_row,
                  k - done, a_col);
            stage(right, b + product * b_stride + side * b_col + done * b_row, n - side, b_col,
                  k - done, b_row);
            __syncthreads();
#pragma unroll 4
            for (int term = 0; term < DEPTH; term++) {
                const Side column = left[term][y], row = right[term][x];
#pragma unroll
                for (int i = 0; i < SIDE * SIDE; i++)
                    dot[i / SIDE][i % SIDE] += column.item[i / SIDE] * row.item[i % SIDE];
            }
            __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < SIDE * SIDE; i++) {
            const i64 row = top + y * SIDE + i / SIDE, col = side + x * SIDE + i % SIDE;
            if (row < m && col < n) {
                const i64 index = product * c_stride + row * c_row + col;
                const Math scaled = alpha * dot[i / SIDE][i % SIDE];
                put(c, index, wide, beta == 0 ? scaled : scaled + beta * get(c, index, wide));
            }
        }
    }
}
