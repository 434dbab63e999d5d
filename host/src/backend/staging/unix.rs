//! Private folders on Linux.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::{fs, io};

pub(super) fn make_private(folder: &mut tempfile::Builder) {
    folder.permissions(fs::Permissions::from_mode(0o700));
}

pub(super) fn place_sibling(original: &Path, place: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(original, place)
}

pub(super) fn is_ours(metadata: &fs::Metadata) -> bool {
    // SAFETY: `geteuid` has no precondition.
    metadata.uid() == unsafe { libc::geteuid() }
}

pub(super) fn check_executable(place: &Path) -> io::Result<()> {
    let path = std::ffi::CString::new(place.as_os_str().as_bytes())?;
    // SAFETY: all zeros are a valid `statvfs`, and the path is a C string.
    let forbidden = unsafe {
        let mut mount: libc::statvfs = std::mem::zeroed();
        libc::statvfs(path.as_ptr(), &mut mount) == 0 && mount.f_flag & libc::ST_NOEXEC != 0
    };
    if forbidden { Err(io::Error::other("it is mounted noexec")) } else { Ok(()) }
}
