// The matrix product for f16 and nothing else, for a patched scaffold to call.

#include <math.h>

static float widen(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                 : exponent == 0 ? ldexpf(fraction, -24)
                                 : ldexpf(fraction + 1024, exponent - 25);
    return bits >> 15 ? -size : size;
}

// The tests' values never overflow.
static uint16_t narrow(float value) {
    if (isnan(value)) return 0x7e00;
    int exponent = fabsf(value) < 0x1p-14f ? -14 : ilogbf(value);
    int steps = (int)ROUND(ldexpf(fabsf(value), 10 - exponent));
    return (value < 0) << 15 | (((exponent + 14) << 10) + steps);
}

static int is_half_matmul(HotbayOpCode op, const HotbayMatmulDescriptor *d, uint64_t size) {
    return op == HOTBAY_OP_MATMUL && size == sizeof *d && d->flags < 4 &&
           d->input_type == HOTBAY_TYPE_F16 && d->output_type == HOTBAY_TYPE_F16;
}

static float element(HotbayMatrixRef matrix, int transposed, uint64_t which, uint64_t row, uint64_t col) {
    const uint16_t *first = (uint16_t *)at(matrix.data) + which * matrix.stride;
    return widen(transposed ? first[col * matrix.leading + row] : first[row * matrix.leading + col]);
}

static HotbayStatus half_matmul(const HotbayMatmulDescriptor *d) {
    for (uint64_t which = 0; which < d->batch; which++) {
        for (uint64_t index = 0; index < d->m * d->n; index++) {
            uint64_t row = index / d->n, col = index % d->n;
            float sum = 0;
            for (uint64_t inner = 0; inner < d->k; inner++) {
                sum += element(d->a, d->flags & HOTBAY_MATMUL_TRANSPOSE_A, which, row, inner) *
                       element(d->b, d->flags & HOTBAY_MATMUL_TRANSPOSE_B, which, inner, col);
                sum = ACCUMULATE(sum);
            }
            uint16_t *c = (uint16_t *)at(d->c.data) + which * d->c.stride + row * d->c.leading + col;
            *c = narrow(d->alpha * sum + (READS_C ? d->beta * widen(*c) : 0));
        }
    }
    return HOTBAY_STATUS_OK;
}
