// The loops that built-in ops and portable kernels share. `loops.rs` launches them, always with
// HB_THREADS threads in a block, and they serve any number of blocks.
#define HB_THREADS 256
#define HB_KERNEL extern "C" __global__ void __launch_bounds__(HB_THREADS)
#define HB_INLINE static __device__ __forceinline__

// A type of this size that moves in one instruction.
template <int BYTES> struct hb_word;
template <> struct hb_word<1> { typedef unsigned char type; };
template <> struct hb_word<2> { typedef unsigned short type; };
template <> struct hb_word<4> { typedef unsigned type; };
template <> struct hb_word<8> { typedef uint2 type; };
template <> struct hb_word<16> { typedef uint4 type; };

// N neighbouring elements, in registers.
template <class T, int N> union hb_pack {
    typedef typename hb_word<sizeof(T) * N>::type Word;
    Word word;
    T item[N];

    HB_INLINE bool is_aligned(const T *at) { return (unsigned long long)at % sizeof(Word) == 0; }
    __device__ __forceinline__ void load(const T *from) { word = *(const Word *)from; }
    __device__ __forceinline__ void store(T *to) const { *(Word *)to = word; }
};

// Calls `visit` once for each index from `start` to before `end`.
template <class Visit> HB_INLINE void hb_each(long long start, long long end, Visit visit) {
    const long long step = (long long)gridDim.x * HB_THREADS;
#pragma unroll 1
    for (long long i = start + (long long)blockIdx.x * HB_THREADS + threadIdx.x; i < end; i += step)
        visit(i);
}

// Calls `visit_pack` with the first index of each whole pack of N, if the arrays are aligned for
// that, and `visit` with each index that is left.
template <int N, class VisitPack, class Visit>
HB_INLINE void hb_each_pack(long long len, bool is_aligned, VisitPack visit_pack, Visit visit) {
    const long long packs = N > 1 && is_aligned ? (unsigned long long)len / N : 0;
    hb_each(0, packs, [=](long long pack) { visit_pack(pack * N); });
    hb_each(packs * N, len, visit);
}

// A pass of a reduction. Each row is cut into `parts`, and 2^`lane_bits` threads share each part.
// The pass reads the values from `from` and writes each part's result to `to`. Where those are
// null, it reads the input and stores the output.
#define HB_PASS_PARAMS \
    const long long hb_rows, const long long hb_cols, const int hb_parts, const int hb_lane_bits, \
        const void *const hb_from, void *const hb_to
#define HB_PASS hb_rows, hb_cols, hb_parts, hb_lane_bits, hb_from, hb_to

// Combines the values of each 2^`lane_bits` neighbouring threads, and gives the result to the first
// of them. Every thread of the block must call it. Rows of a warp or less need no barrier.
template <class Acc, class Combine>
HB_INLINE Acc hb_combine_lanes(Acc value, const int lane_bits, Combine combine) {
    __shared__ Acc of_warp[HB_THREADS / 32];
#pragma unroll
    for (int bit = 4; bit >= 0; bit--)
        if (bit < lane_bits)
            value = combine(value, (Acc)__shfl_down_sync(~0u, value, 1 << bit));
    if (lane_bits > 5) {
        const int warp = threadIdx.x / 32, warps = 1 << (lane_bits - 5);
        if (threadIdx.x % 32 == 0)
            of_warp[warp] = value;
        __syncthreads();
        if ((threadIdx.x & (32 * warps - 1)) == 0) {
#pragma unroll 1
            for (int other = 1; other < warps; other++)
                value = combine(value, of_warp[warp + other]);
        }
        __syncthreads();
    }
    return value;
}

// A thread takes N neighbouring columns at a time. `fetch(index)` loads such a pack, and
// `item(pack, n, row, col)` gives the value of its nth column. Where packs are not aligned or not
// whole, `load(row, col)` gives the values instead. They are combined in the same order either way,
// so a result does not depend on where its input lies.
template <int N, class Acc, class Fetch, class Item, class Load, class Combine, class Store>
HB_INLINE void hb_reduce_rows(HB_PASS_PARAMS, const Acc identity, const bool is_aligned, Fetch fetch,
                              Item item, Load load, Combine combine, Store store) {
    const int lane = threadIdx.x & ((1 << hb_lane_bits) - 1);
    const long long tasks = hb_rows * hb_parts, in_block = HB_THREADS >> hb_lane_bits;
    const long long step = (long long)hb_parts << hb_lane_bits;
    const bool is_packed = is_aligned && ((hb_cols & (N - 1)) == 0 || hb_rows == 1);
    // Every thread of a block takes the same turns, as the shuffles and the barriers need.
#pragma unroll 1
    for (long long first = blockIdx.x * in_block; first < tasks; first += gridDim.x * in_block) {
        const long long task = first + (threadIdx.x >> hb_lane_bits);
        // Rows are cut only when there are few.
        const long long row = hb_parts == 1 ? task : (unsigned)task / (unsigned)hb_parts;
        const long long start = ((task - row * hb_parts) << hb_lane_bits) + lane;
        Acc value = identity;
        if (task < tasks && hb_from) {
#pragma unroll 1
            for (long long col = start; col < hb_cols; col += step)
                value = combine(value, ((const Acc *)hb_from)[row * hb_cols + col]);
        } else if (task < tasks) {
            const auto add = [&](const decltype(fetch(0)) &pack, const long long col) {
                Acc own = item(pack, 0, row, col);
#pragma unroll
                for (int n = 1; n < N; n++)
                    own = combine(own, item(pack, n, row, col + n));
                value = combine(value, own);
            };
            long long col = start * N;
            if (is_packed) {
                // Two loads are under way before the first is needed.
#pragma unroll 1
                for (; col + step * N + N <= hb_cols; col += 2 * step * N) {
                    const auto pack = fetch(row * hb_cols + col);
                    const auto next = fetch(row * hb_cols + col + step * N);
                    add(pack, col);
                    add(next, col + step * N);
                }
                if (col + N <= hb_cols) {
                    add(fetch(row * hb_cols + col), col);
                    col += step * N;
                }
            }
#pragma unroll 1
            for (; col < hb_cols; col += step * N) {
                Acc own = load(row, col);
#pragma unroll 1
                for (int n = 1; n < N && col + n < hb_cols; n++)
                    own = combine(own, load(row, col + n));
                value = combine(value, own);
            }
        }
        value = hb_combine_lanes(value, hb_lane_bits, combine);
        if (lane == 0 && task < tasks) {
            if (hb_to)
                ((Acc *)hb_to)[task] = value;
            else
                store(row, value);
        }
    }
}
