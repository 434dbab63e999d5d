// The loops that built-in ops and portable kernels share. `loops.rs` launches them, always with
// HB_THREADS threads in a block, and they serve any number of blocks.
#define HB_THREADS 256
#define HB_KERNEL extern "C" __global__ void __launch_bounds__(HB_THREADS)

// Calls `visit` once for each index from `start` to before `end`.
template <class Visit>
static __device__ __forceinline__ void hb_each(long long start, long long end, Visit visit) {
    const long long step = (long long)gridDim.x * HB_THREADS;
#pragma unroll 1
    for (long long i = start + (long long)blockIdx.x * HB_THREADS + threadIdx.x; i < end; i += step)
        visit(i);
}

// A pass of a reduction. Each row is cut into `parts`, and 2^`lane_bits` threads share each part.
// The pass reads the values from `from` and writes each part's result to `to`. Where those are
// null, it uses `load` and `store`.
#define HB_PASS_PARAMS \
    const long long hb_rows, const long long hb_cols, const int hb_parts, const int hb_lane_bits, \
        const void *const hb_from, void *const hb_to
#define HB_PASS hb_rows, hb_cols, hb_parts, hb_lane_bits, hb_from, hb_to

template <class Acc, class Load, class Combine, class Store>
static __device__ __forceinline__ void hb_reduce_rows(HB_PASS_PARAMS, const Acc identity, Load load,
                                                      Combine combine, Store store) {
    __shared__ Acc values[HB_THREADS];
    const int lanes = 1 << hb_lane_bits, lane = threadIdx.x & (lanes - 1);
    const long long items = hb_rows * hb_parts, in_block = HB_THREADS >> hb_lane_bits;
    const long long step = (long long)hb_parts << hb_lane_bits;
    // Every thread of a block takes the same turns, as the barriers need.
    for (long long first = blockIdx.x * in_block; first < items; first += gridDim.x * in_block) {
        const long long item = first + (threadIdx.x >> hb_lane_bits);
        // Rows are cut only when there are few.
        const long long row = hb_parts == 1 ? item : (int)item / hb_parts;
        const long long start = ((item - row * hb_parts) << hb_lane_bits) + lane;
        Acc value = identity;
        if (item < items && hb_from) {
#pragma unroll 1
            for (long long col = start; col < hb_cols; col += step)
                value = combine(value, ((const Acc *)hb_from)[row * hb_cols + col]);
        } else if (item < items) {
            long long col = start;
#pragma unroll 1
            for (; col + 3 * step < hb_cols; col += 4 * step) {
                const Acc a = load(row, col), b = load(row, col + step);
                const Acc c = load(row, col + 2 * step), d = load(row, col + 3 * step);
                value = combine(value, combine(combine(a, b), combine(c, d)));
            }
#pragma unroll 1
            for (; col < hb_cols; col += step)
                value = combine(value, load(row, col));
        }
        values[threadIdx.x] = value;
        __syncthreads();
#pragma unroll 1
        for (int width = lanes / 2; width > 0; width /= 2) {
            if (lane < width)
                values[threadIdx.x] = value = combine(value, values[threadIdx.x + width]);
            __syncthreads();
        }
        if (lane == 0 && item < items) {
            if (hb_to)
                ((Acc *)hb_to)[item] = value;
            else
                store(row, value);
        }
    }
}
