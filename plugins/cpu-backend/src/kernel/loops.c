/* The loops around a portable body. HB_UNPACK declares the arguments from the array `slots`.
   Compilers honour `restrict` on parameters alone, so each loop is a function of its own. */
#define HB_LOOP static __attribute__((noinline))
#ifdef _WIN32
#define HB_ENTRY __declspec(dllexport)
#else
#define HB_ENTRY
#endif

#ifndef HB_IDENTITY

HB_LOOP void hb_span(HB_PARAMS, i64 hb_cols, i64 hb_start, i64 hb_end) {
    for (i64 row = hb_start / hb_cols; hb_start < hb_end; row++) {
        const i64 hb_base = row * hb_cols;
        const i64 hb_stop = hb_end - hb_base < hb_cols ? hb_end - hb_base : hb_cols;
        for (i64 col = hb_start - hb_base; col < hb_stop; col++)
            hb_element(HB_ARGS, hb_base + col, row, col, hb_cols);
        hb_start = hb_base + hb_stop;
    }
}

HB_ENTRY void hb_map(const u64 *slots, i64 cols, i64 start, i64 end) {
    HB_UNPACK
    hb_span(HB_ARGS, cols, start, end);
}

#else

enum { HB_BLOCK = 1024, HB_LANES = 32 };

/* Running lanes give the compiler an order that it can vectorize without reassociating. */
HB_LOOP hb_acc hb_block(HB_PARAMS, i64 row, i64 hb_cols, i64 hb_start, i64 hb_count) {
    hb_acc values[HB_BLOCK], lanes[HB_LANES];
    for (i64 n = 0; n < hb_count; n++)
        values[n] = hb_element(HB_ARGS, row * hb_cols + hb_start + n, row, hb_start + n, hb_cols);
    for (int lane = 0; lane < HB_LANES; lane++)
        lanes[lane] = HB_IDENTITY;
    i64 n = 0;
    for (; n + HB_LANES <= hb_count; n += HB_LANES)
        for (int lane = 0; lane < HB_LANES; lane++)
            lanes[lane] = hb_combine(lanes[lane], values[n + lane]);
    for (int lane = 0; lane < hb_count - n; lane++)
        lanes[lane] = hb_combine(lanes[lane], values[n + lane]);
    for (int width = HB_LANES / 2; width > 0; width /= 2)
        for (int lane = 0; lane < width; lane++)
            lanes[lane] = hb_combine(lanes[lane], lanes[lane + width]);
    return lanes[0];
}

HB_LOOP hb_acc hb_halve(HB_PARAMS, i64 row, i64 hb_cols, i64 hb_start, i64 hb_count) {
    if (hb_count <= HB_BLOCK)
        return hb_block(HB_ARGS, row, hb_cols, hb_start, hb_count);
    const i64 left = hb_count / 2 / HB_LANES * HB_LANES;
    return hb_combine(hb_halve(HB_ARGS, row, hb_cols, hb_start, left),
                      hb_halve(HB_ARGS, row, hb_cols, hb_start + left, hb_count - left));
}

typedef union { u64 bits; hb_acc value; } hb_partial;

HB_LOOP hb_acc hb_gather(const u64 *parts, i64 count) {
    if (count == 1)
        return ((hb_partial){.bits = parts[0]}).value;
    return hb_combine(hb_gather(parts, count / 2), hb_gather(parts + count / 2, count - count / 2));
}

HB_ENTRY u64 hb_part(const u64 *slots, i64 row, i64 cols, i64 start, i64 end) {
    HB_UNPACK
    hb_partial part = {0};
    part.value = hb_halve(HB_ARGS, row, cols, start, end - start);
    return part.bits;
}

HB_ENTRY void hb_finish(const u64 *slots, i64 row, const u64 *parts, i64 count) {
    HB_UNPACK
    hb_store(HB_ARGS, row, hb_gather(parts, count));
}

#endif
