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

/// The folders of NVIDIA's headers for the NVRTC in `folder`. PyTorch's wheels lack some, such as
/// those behind `mma.h`. Then the first of `toolkits` that is of the same major release adds its own.
pub(super) fn folders(
    folder: Option<&Path>,
    major: u32,
    mut toolkits: impl Iterator<Item = PathBuf>,
) -> Vec<PathBuf> {
    let mut found = folder.map(folders_beside).unwrap_or_default();
    let is_same_release = |root: &PathBuf| {
        let header = std::fs::read_to_string(root.join("include/cuda.h"));
        header.is_ok_and(|text| text.contains(&format!("#define CUDA_VERSION {major}")))
    };
    if !found.iter().any(|it| it.join("crt/mma.h").exists())
        && let Some(root) = toolkits.find(is_same_release)
    {
        found.extend(folders_beside(&root.join("lib")));
    }
    found
}

/// The folders of NVIDIA's headers that belong to the NVRTC in `folder`.
///
/// A toolkit and the wheels of CUDA 13 have one `include`, one or two levels up. The wheels of CUDA
/// 12 have one each.
fn folders_beside(folder: &Path) -> Vec<PathBuf> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_toolkit_of_the_same_release_supplies_what_the_wheels_lack() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        let write = |path: &str, text: &str| {
            std::fs::create_dir_all(at(path).parent().unwrap()).unwrap();
            std::fs::write(at(path), text).unwrap();
        };
        write("nvidia/cu13/include/cuda_fp16.h", "");
        for (toolkit, version) in [("older", 12080), ("same", 13010)] {
            write(&format!("{toolkit}/include/cuda.h"), &format!("#define CUDA_VERSION {version}"));
            write(&format!("{toolkit}/include/crt/mma.h"), "");
        }
        let found = || {
            folders(
                Some(&at("nvidia/cu13/lib")),
                13,
                ["absent", "older", "same"].map(at).into_iter(),
            )
        };
        assert_eq!(found(), ["nvidia/cu13/include", "same/include"].map(at));
        write("nvidia/cu13/include/crt/mma.h", "");
        assert_eq!(found(), [at("nvidia/cu13/include")]);
    }
}
