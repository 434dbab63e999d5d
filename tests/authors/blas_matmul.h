// The f32 product through CBLAS, for a patched C++ scaffold to call.

bool can_multiply(HotbayOpCode op, const void *descriptor, uint64_t size) {
    auto d = static_cast<const HotbayMatmulDescriptor *>(descriptor);
    return op == HOTBAY_OP_MATMUL && size == sizeof *d && d->flags < 4 &&
           d->input_type == HOTBAY_TYPE_F32 && d->output_type == HOTBAY_TYPE_F32;
}

void multiply(const void *descriptor) {
    // Streams run at once, and Debian's serial OpenBLAS has no locks of its own.
    static std::mutex turn;
    std::lock_guard<std::mutex> lock(turn);
    auto d = static_cast<const HotbayMatmulDescriptor *>(descriptor);
    auto order = [&](uint64_t flag) { return d->flags & flag ? CblasTrans : CblasNoTrans; };
    for (uint64_t which = 0; which < d->batch; which++) {
        auto of = [&](HotbayMatrixRef matrix) { return at<float>(matrix.data) + which * matrix.stride; };
        cblas_sgemm(CblasRowMajor, order(HOTBAY_MATMUL_TRANSPOSE_A), order(HOTBAY_MATMUL_TRANSPOSE_B),
                    d->m, d->n, d->k, d->alpha, of(d->a), d->a.leading, of(d->b), d->b.leading,
                    d->beta, of(d->c), d->c.leading);
    }
}
