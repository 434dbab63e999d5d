// add, mul and axpy, and what makes `reduce.cl` a sum or a maximum.
enum { ADD, MUL, AXPY };

// `out` may be `b`.
HB_KERNEL zip(Array a, i64 a_offset, Array b, i64 b_offset, Array out, i64 out_offset, u32 type,
              i64 formula, u64 alpha, i64 len) {
    const Math scale = formula == AXPY ? from_bits(alpha, type) : 1;
    HB_EACH_CHUNK(first, len) {
        const i64 end = HB_LEAST(first + HB_CHUNK, len);
        PLAIN for (i64 i = first + HB_THREAD; i < end; i += HB_THREADS) {
            const Math x = get(a + a_offset, i, type), y = get(b + b_offset, i, type);
            put(out + out_offset, i, type, formula == MUL ? x * y : scale * x + y);
        }
    }
}

HB_FN Math combine(Math a, Math b, u32 type, i64 is_max) {
    return !is_max ? a + b : exceeds(a, b, type) ? a : b;
}

#define hb_acc Math
#define HB_KERNEL_PARAMS \
    Array input, i64 input_offset, Array out, i64 out_offset, u32 type, u32 out_type, i64 is_max
#define HB_UNPACK
#define HB_IDENTITY (is_max ? lowest(type) : 0)
#define hb_element(args, i, row, col, cols) get(input + input_offset, i, type)
#define hb_combine(a, b) combine(a, b, type, is_max)
#define hb_store(args, row, value) put(out + out_offset, row, out_type, value)

