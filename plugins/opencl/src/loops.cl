// What the backend's own kernels share. They serve any number of groups of HB_THREADS work-items.
#define HB_KERNEL __kernel __attribute__((reqd_work_group_size(HB_THREADS, 1, 1))) void

#if HB_THREADS == 1
#define HB_THREAD 0
#define HB_BARRIER
#else
#define HB_THREAD ((int)get_local_id(0))
#define HB_BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#endif

// Visits the first of each `size` things, out of `count`, that are this group's.
#define HB_EACH(first, size, count) \
    for (long first = (long)get_group_id(0) * (size); first < (count); \
         first += (long)get_num_groups(0) * (size))

#define HB_EACH_CHUNK(first, len) HB_EACH(first, HB_CHUNK, len)
#define HB_LEAST(a, b) ((a) < (b) ? (a) : (b))

