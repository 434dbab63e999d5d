//! The headers that CUDA C may include. NVRTC has none of its own.

use std::ffi::CStr;
use std::path::{Path, PathBuf};

/// The standard headers that the backend supplies, by name. The system's own do not compile for a
/// device.
pub(super) const STANDARD: [(&CStr, &CStr); 4] =
    [(c"stdint.h", INTEGERS), (c"cstdint", INTEGERS), (c"stddef.h", SIZES), (c"cstddef", SIZES)];

/// The types are the same as NVIDIA's `cuda/std/cstdint` declares, so both may be included.
const INTEGERS: &CStr = c"#ifndef HB_STDINT
#define HB_STDINT
#define HB_INTEGER(name, type) typedef signed type name##_t; typedef unsigned type u##name##_t; \
    namespace std { using ::name##_t; using ::u##name##_t; }
HB_INTEGER(int8, char) HB_INTEGER(int16, short) HB_INTEGER(int32, int)
HB_INTEGER(int64, long long) HB_INTEGER(intptr, long long)
#ifndef INT8_MAX
#define INT8_MAX 127
#define INT16_MAX 32767
#define INT32_MAX 2147483647
#define INT64_MAX 9223372036854775807LL
#define INT8_MIN (-INT8_MAX - 1)
#define INT16_MIN (-INT16_MAX - 1)
#define INT32_MIN (-INT32_MAX - 1)
#define INT64_MIN (-INT64_MAX - 1)
#define UINT8_MAX 255
#define UINT16_MAX 65535
#define UINT32_MAX 4294967295U
#define UINT64_MAX 18446744073709551615ULL
#endif
#endif
";

const SIZES: &CStr = c"namespace std { using ::size_t; using ::ptrdiff_t; }\n";

/// The folders of NVIDIA's headers that belong to the NVRTC in `folder`.
///
/// A toolkit and the wheels of CUDA 13 have one `include`, one or two levels up. The wheels of CUDA
/// 12 have one each.
pub(super) fn folders_beside(folder: &Path) -> Vec<PathBuf> {
    let places = [
        "include",
        "include/cccl",
        "cuda_runtime/include",
        "cuda_nvcc/include",
        "cuda_cccl/include",
    ];
    let is_nvidias = |it: &PathBuf| {
        ["cuda_fp16.h", "crt/mma.h", "cuda/std"].iter().any(|known| it.join(known).exists())
    };
    let roots = folder.ancestors().skip(1).take(2);
    roots.flat_map(|root| places.map(|place| root.join(place))).filter(is_nvidias).collect()
}
