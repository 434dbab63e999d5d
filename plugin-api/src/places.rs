//! Folders from which code can be loaded. The host puts its private copies there, and the CPU backend
//! its kernels. This is no part of the API.

use std::io;
use std::path::{Path, PathBuf};

/// The folders to try in turn, starting with `first`.
pub fn for_code(first: Option<&Path>) -> Vec<PathBuf> {
    let user = directories::BaseDirs::new();
    let runtime = user.as_ref().and_then(|user| user.runtime_dir()).map(Path::to_owned);
    let cache = user.as_ref().map(|user| user.cache_dir().join("hotbay"));
    let memory = cfg!(target_os = "linux").then(|| "/dev/shm".into());
    let places = [first.map(Path::to_owned), Some(std::env::temp_dir()), runtime, cache, memory];
    places.into_iter().flatten().filter_map(|place| std::path::absolute(place).ok()).collect()
}

/// Makes the folder if need be, and fails if it forbids execution or is as good as full. On Windows,
/// both show only when it is used.
pub fn prepare(place: &Path) -> io::Result<()> {
    std::fs::create_dir_all(place)?;
    #[cfg(target_os = "linux")]
    {
        /// A compiler's files for one kernel fit in this many bytes.
        const LEAST_ROOM: u128 = 256 << 10;
        let path = std::ffi::CString::new(place.as_os_str().as_encoded_bytes())?;
        // SAFETY: all zeros are a valid `statvfs`, and stay if the call fails. The path is a C string.
        let mount = unsafe {
            let mut mount: libc::statvfs = std::mem::zeroed();
            libc::statvfs(path.as_ptr(), &mut mount);
            mount
        };
        if mount.f_flag & libc::ST_NOEXEC != 0 {
            return Err(io::Error::other("it is mounted noexec"));
        }
        // Some file systems have no size, and report none.
        let room = u128::from(mount.f_bfree) * u128::from(mount.f_frsize);
        if mount.f_blocks > 0 && room < LEAST_ROOM {
            return Err(io::Error::from_raw_os_error(libc::ENOSPC));
        }
    }
    Ok(())
}
