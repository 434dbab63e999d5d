// The kernel round a portable map. The body's own names may be anything that lacks `hb_`.

// Compilers honour `restrict` on parameters alone, so the loop is a function of its own.
HB_FN void hb_span(HB_PARAMS, const i64 hb_cols, i64 hb_start, const i64 hb_end) {
#if HB_THREADS == 1
    // Row by row, so that the inner loop has no division and can be vectorized.
    for (i64 row = hb_start / hb_cols; hb_start < hb_end; row++) {
        const i64 hb_base = row * hb_cols, hb_stop = HB_LEAST(hb_end - hb_base, hb_cols);
        for (i64 col = hb_start - hb_base; col < hb_stop; col++)
            hb_element(HB_ARGS, hb_base + col, row, col, hb_cols);
        hb_start = hb_base + hb_stop;
    }
#else
    // The division costs nothing unless the body uses `row` or `col`.
    for (i64 i = hb_start; i < hb_end; i += HB_THREADS)
        hb_element(HB_ARGS, i, i / hb_cols, i % hb_cols, hb_cols);
#endif
}

HB_KERNEL hb_map(HB_KERNEL_PARAMS, const i64 hb_len, const i64 hb_cols) {
    HB_UNPACK
    HB_EACH_CHUNK(hb_first, hb_len)
        hb_span(HB_ARGS, hb_cols, hb_first + HB_THREAD, HB_LEAST(hb_first + HB_CHUNK, hb_len));
}
