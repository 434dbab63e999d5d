// One pass of a reduction, as the SDK's `Pass` describes it. It follows the definitions that the
// SDK gives a portable reduction, and HB_UNPACK, which makes HB_ARGS from HB_KERNEL_PARAMS.
HB_KERNEL hb_reduce(HB_KERNEL_PARAMS, const i64 hb_rows, const i64 hb_cols, const i64 hb_parts,
                    const i64 hb_lane_bits, const i64 hb_reads_partials,
                    __global hb_acc *hb_partials) {
    __local hb_acc hb_values[HB_THREADS];
    HB_UNPACK
    const int hb_shift = HB_THREADS == 1 ? 0 : (int)hb_lane_bits;
    const int hb_lanes = 1 << hb_shift, hb_lane = HB_THREAD & (hb_lanes - 1);
    const i64 hb_items = hb_rows * hb_parts, hb_part = (hb_cols + hb_parts - 1) / hb_parts;
    // Every work-item of a group takes the same turns, as the barriers need.
    HB_EACH(hb_first, HB_THREADS >> hb_shift, hb_items) {
        const i64 hb_item = hb_first + (HB_THREAD >> hb_shift);
        const i64 row = hb_parts == 1 ? hb_item : hb_item / hb_parts, hb_base = row * hb_cols;
        const i64 hb_start = (hb_item - row * hb_parts) * hb_part;
        const i64 hb_end = hb_item < hb_items ? HB_LEAST(hb_start + hb_part, hb_cols) : 0;
        hb_acc hb_total = HB_IDENTITY;
        // Short runs keep the rounding error of a long sum small.
        for (i64 hb_run = hb_start + hb_lane; hb_run < hb_end; hb_run += 128 << hb_shift) {
            const i64 hb_stop = HB_LEAST(hb_run + (128 << hb_shift), hb_end);
            hb_acc hb_value = HB_IDENTITY;
            for (i64 col = hb_run; col < hb_stop; col += hb_lanes) {
                const hb_acc hb_next = hb_reads_partials
                                           ? hb_partials[hb_base + col]
                                           : hb_element(HB_ARGS, hb_base + col, row, col, hb_cols);
                hb_value = hb_combine(hb_value, hb_next);
            }
            hb_total = hb_combine(hb_total, hb_value);
        }
        hb_values[HB_THREAD] = hb_total;
        HB_BARRIER;
        for (int hb_width = HB_THREADS / 2; hb_width > 0; hb_width /= 2) {
            if (hb_lane < hb_width && hb_width < hb_lanes)
                hb_values[HB_THREAD] =
                    hb_combine(hb_values[HB_THREAD], hb_values[HB_THREAD + hb_width]);
            HB_BARRIER;
        }
        if (hb_lane == 0 && hb_item < hb_items) {
            if (hb_parts > 1)
                hb_partials[hb_item] = hb_values[HB_THREAD];
            else
                hb_store(HB_ARGS, row, hb_values[HB_THREAD]);
        }
    }
}
