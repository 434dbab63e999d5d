/* The functions that are the same for every backend. They follow the backend's own math functions.
   `min` and `max` compute in the type of their arguments' sum, and pass over a NaN as `fmin` does. */
#undef min
#undef max
#undef abs
#undef rsqrt
#ifdef __cplusplus
template <class A, class B> HB_FN auto hb_min(A a, B b) {
    const decltype(a + b) x = a, y = b;
    return (x < y) | (y != y) ? x : y;
}
template <class A, class B> HB_FN auto hb_max(A a, B b) {
    const decltype(a + b) x = a, y = b;
    return (x > y) | (y != y) ? x : y;
}
template <class A> HB_FN auto hb_abs(A a) { return a <= 0 ? 0 - a : a; }
#define min(...) hb_min(__VA_ARGS__)
#define max(...) hb_max(__VA_ARGS__)
#define abs(...) hb_abs(__VA_ARGS__)
#else
#define HB_PICK(a, b, beats) ({ \
    const __typeof__((a) + (b)) hb_x = (a), hb_y = (b); \
    (hb_x beats hb_y) | (hb_y != hb_y) ? hb_x : hb_y; })
#define min(a, b) HB_PICK(a, b, <)
#define max(a, b) HB_PICK(a, b, >)
#define abs(a) ({ const __typeof__(+(a)) hb_x = (a); hb_x <= 0 ? 0 - hb_x : hb_x; })
#endif

#ifdef __CUDA_ARCH__
HB_FN f32 hb_rsqrt(f32 x) { return rsqrtf(x); }
template <class A> HB_FN f64 hb_rsqrt(A x) { return rsqrt((f64)x); }
#define rsqrt(...) hb_rsqrt(__VA_ARGS__)
#else
#define rsqrt(x) (1 / sqrt(x))
#endif
