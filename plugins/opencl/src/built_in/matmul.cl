// A group computes TILE by TILE results, DEPTH terms at a time, from copies in local memory. The
// tile is cut into patches of four rows of one vector, which the group's work-items take in turns.
#define TILE 64
#define DEPTH (128 / MATH_BYTES)

#if HB_THREADS == 1
#define SIDE 1
#elif HB_THREADS == 64
#define SIDE 8
#else
#define SIDE 16
#endif

// A lone work-item has a CPU's vector registers to fill.
#if HB_THREADS > 1 || defined INTEGERS
#define WIDTH 4
#elif defined DOUBLES
#define WIDTH 8
#else
#define WIDTH 16
#endif

#define JOIN(a, b) a##b
#define VECTOR(type, width) JOIN(type, width)
typedef VECTOR(Math, WIDTH) Vector;

#define ACROSS (TILE / WIDTH)
#define TURNS (TILE / 4 * ACROSS / HB_THREADS)
// The spare vector spreads a tile's rows over the banks of local memory.
#define PITCH (TILE + WIDTH)

// Copies `terms` terms of `lines` rows of `a` or columns of `b`, term by term. Neighbouring
// work-items read neighbouring elements, whichever way the factor is stored.
HB_FN void stage(__local Math *tile, Array from, u32 type, i64 start, i64 leading, bool by_term,
                 int lines, int terms) {
    const int x = HB_THREAD % SIDE, y = HB_THREAD / SIDE;
    if (by_term) {
        for (int term = y; term < terms; term += SIDE)
            PLAIN for (int line = x; line < lines; line += SIDE)
                tile[term * PITCH + line] = get(from, start + term * leading + line, type);
    } else {
        for (int line = y; line < lines; line += SIDE)
            PLAIN for (int term = x; term < terms; term += SIDE)
                tile[term * PITCH + line] = get(from, start + line * leading + term, type);
    }
}

HB_KERNEL matmul(Array a, i64 a_offset, i64 a_leading, i64 a_stride,
                 Array b, i64 b_offset, i64 b_leading, i64 b_stride,
                 Array c, i64 c_offset, i64 c_leading, i64 c_stride,
                 i64 a_transposed, i64 b_transposed, i64 m, i64 k, i64 n, i64 batch,
                 u32 type, u32 c_type, Math alpha, Math beta) {
    __local Math left[DEPTH * PITCH];
    __local Vector right[DEPTH * PITCH / WIDTH];
    // A patch at an edge also computes with what lies beyond, and drops it. A stray subnormal
    // there would slow a CPU down.
    for (int place = HB_THREAD; place < DEPTH * PITCH; place += HB_THREADS)
        left[place] = ((__local Math *)right)[place] = 0;
    HB_BARRIER;

    const i64 down = (m + TILE - 1) / TILE, across = (n + TILE - 1) / TILE;
    HB_EACH(tile, 1, batch * down * across) {
        const i64 product = tile / across / down;
        const i64 top = tile / across % down * TILE, side = tile % across * TILE;
        const int rows = HB_LEAST(m - top, TILE), cols = HB_LEAST(n - side, TILE);
        union { Vector whole; Math part[WIDTH]; } sums[TURNS][4];
        for (int turn = 0; turn < TURNS; turn++)
            for (int row = 0; row < 4; row++) sums[turn][row].whole = 0;

        for (i64 done = 0; done < k; done += DEPTH) {
            const int terms = HB_LEAST(k - done, DEPTH);
            const i64 a_start = a_transposed ? done * a_leading + top : top * a_leading + done;
            const i64 b_start = b_transposed ? side * b_leading + done : done * b_leading + side;
            stage(left, a + a_offset, type, product * a_stride + a_start, a_leading, a_transposed,
                  rows, terms);
            stage((__local Math *)right, b + b_offset, type, product * b_stride + b_start,
                  b_leading, !b_transposed, cols, terms);
            HB_BARRIER;
            for (int turn = 0; turn < TURNS; turn++) {
                const int patch = turn * HB_THREADS + HB_THREAD;
                const int y = patch / ACROSS * 4, x = patch % ACROSS;
                if (y >= rows || x * WIDTH >= cols) continue;
                Vector s0 = sums[turn][0].whole, s1 = sums[turn][1].whole;
                Vector s2 = sums[turn][2].whole, s3 = sums[turn][3].whole;
                PLAIN for (int term = 0; term < terms; term++) {
                    const Vector row = right[term * (PITCH / WIDTH) + x];
                    __local const Math *const column = left + term * PITCH + y;
                    s0 += column[0] * row;
                    s1 += column[1] * row;
                    s2 += column[2] * row;
                    s3 += column[3] * row;
                }
                sums[turn][0].whole = s0, sums[turn][1].whole = s1;
                sums[turn][2].whole = s2, sums[turn][3].whole = s3;
            }
            HB_BARRIER;
        }

        for (int turn = 0; turn < TURNS; turn++) {
            const int patch = turn * HB_THREADS + HB_THREAD;
            const int y = patch / ACROSS * 4, x = patch % ACROSS * WIDTH;
            for (int row = 0; row < HB_LEAST(rows - y, 4); row++) {
                const i64 start = product * c_stride + (top + y + row) * c_leading + side + x;
                PLAIN for (int col = 0; col < HB_LEAST(cols - x, WIDTH); col++) {
                    Math value = alpha * sums[turn][row].part[col];
                    if (beta != 0) value += beta * get(c + c_offset, start + col, c_type);
                    put(c + c_offset, start + col, c_type, value);
                }
            }
        }
    }
}

