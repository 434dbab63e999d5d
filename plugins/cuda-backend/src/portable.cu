// The kernel around a portable body. The body's own names may be anything that lacks `hb_`.
//
// `portable.rs` defines these first. They concern the buffers that have an element for each index:
//   HB_PACK             the elements that a thread takes at a time
//   hb_packs            a pack of each buffer
//   HB_IS_ALIGNED       whether each buffer is aligned for its packs
//   HB_LOAD(p, i)       loads the packs `p` that are read, from index i
//   HB_STORE(p, i)      stores those that are written
//   HB_IN_PACKS(p, n)   the arguments of `hb_element` for the nth element of the packs
//   HB_IN_MEMORY(i)     its arguments for the element at index i
#ifndef HB_IDENTITY

// `hb_inverse` is (2^64 - 1) / hb_cols, so that a product finds an index's row, or the one before
// it. The compiler drops all of this unless the body uses `row` or `col`.
struct hb_place {
    i64 row, col;

    __device__ __forceinline__ hb_place(const i64 i, const i64 cols, const u64 inverse) {
        row = __umul64hi(i, inverse);
        col = i - row * cols;
        wrap(cols);
    }

    __device__ __forceinline__ void wrap(const i64 cols) {
        const bool is_past = col >= cols;
        row += is_past;
        col -= is_past ? cols : 0;
    }
};

HB_KERNEL hb_portable(HB_PARAMS, const i64 hb_count, const i64 hb_cols, const u64 hb_inverse) {
    hb_each_pack<HB_PACK>(
        hb_count, HB_IS_ALIGNED,
        [=](const i64 i) {
            hb_packs packs;
            HB_LOAD(packs, i);
            hb_place place(i, hb_cols, hb_inverse);
#pragma unroll
            for (int hb_n = 0; hb_n < HB_PACK; hb_n++) {
                hb_element(HB_IN_PACKS(packs, hb_n), i + hb_n, place.row, place.col, hb_cols);
                place.col++;
                place.wrap(hb_cols);
            }
            HB_STORE(packs, i);
        },
        [=](const i64 i) {
            const hb_place place(i, hb_cols, hb_inverse);
            hb_element(HB_IN_MEMORY(i), i, place.row, place.col, hb_cols);
        });
}

#else

// Unless it is told that one block on a multiprocessor is enough, ptxas spills registers to fit more.
extern "C" __global__ void __launch_bounds__(HB_THREADS, 1) hb_portable(HB_PARAMS, HB_PASS_PARAMS) {
    hb_reduce_rows<HB_PACK, hb_acc>(
        HB_PASS, HB_IDENTITY, HB_PACK > 1 && HB_IS_ALIGNED,
        [=](const i64 i) {
            hb_packs packs;
            HB_LOAD(packs, i);
            return packs;
        },
        [=](const hb_packs &packs, const int hb_n, const i64 row, const i64 col) {
            return hb_element(HB_IN_PACKS(packs, hb_n), row * hb_cols + col, row, col, hb_cols);
        },
        [=](const i64 row, const i64 col) {
            const i64 i = row * hb_cols + col;
            return hb_element(HB_IN_MEMORY(i), i, row, col, hb_cols);
        },
        [](hb_acc a, hb_acc b) { return hb_combine(a, b); },
        [=](i64 row, hb_acc value) { hb_store(HB_ARGS, row, value); });
}

#endif
