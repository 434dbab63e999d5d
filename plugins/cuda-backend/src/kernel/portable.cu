// The kernel around a portable body. The body's own names may be anything that lacks `hb_`.
#ifndef HB_IDENTITY

HB_KERNEL hb_portable(HB_PARAMS, const i64 hb_rows, const i64 hb_cols) {
    // The division costs nothing unless the body uses `row` or `col`.
    hb_each(0, hb_rows * hb_cols, [=](i64 i) {
        hb_element(HB_ARGS, i, i / hb_cols, i % hb_cols, hb_cols);
    });
}

#else

HB_KERNEL hb_portable(HB_PARAMS, HB_PASS_PARAMS) {
    hb_reduce_rows<hb_acc>(
        HB_PASS, HB_IDENTITY,
        [=](i64 row, i64 col) { return hb_element(HB_ARGS, row * hb_cols + col, row, col, hb_cols); },
        [](hb_acc a, hb_acc b) { return hb_combine(a, b); },
        [=](i64 row, hb_acc value) { hb_store(HB_ARGS, row, value); });
}

#endif
