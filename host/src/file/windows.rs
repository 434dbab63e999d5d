//! Files on Windows.

use std::fs::{File, Metadata};
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::AsRawHandle;
use std::path::Path;
use std::ptr::null_mut;
use std::time::{Duration, SystemTime};

use windows_sys::Win32::Security::{
    ACCESS_ALLOWED_ACE, ACE_HEADER, DACL_SECURITY_INFORMATION, GetAce, GetKernelObjectSecurity,
    GetSecurityDescriptorDacl, INHERIT_ONLY_ACE, IsWellKnownSid, WinWorldSid,
};
use windows_sys::Win32::Storage::FileSystem::{
    BY_HANDLE_FILE_INFORMATION, FILE_APPEND_DATA, FILE_BASIC_INFO, FILE_FLAG_BACKUP_SEMANTICS,
    FILE_READ_ATTRIBUTES, FILE_SHARE_DELETE, FILE_SHARE_READ, FILE_SHARE_WRITE, FILE_WRITE_DATA,
    FileBasicInfo, GetFileInformationByHandle, GetFileInformationByHandleEx, READ_CONTROL,
};

/// The operator may write to, rename or delete the file meanwhile.
pub(super) fn open(path: &Path) -> io::Result<File> {
    let everything = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    File::options().read(true).share_mode(everything).open(path)
}

pub(super) fn create_like(path: &Path, _: &Metadata) -> io::Result<File> {
    File::create_new(path)
}

pub(crate) fn create_folders(path: &Path) -> io::Result<()> {
    std::fs::create_dir_all(path)
}

/// A symbolic link takes a privilege, so no bundle has one here.
pub(crate) fn link(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn exchange(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Opens a file or a folder with no access to its contents, which conflicts with no other handle.
fn look_at(path: &Path, access: u32) -> Option<File> {
    File::options().access_mode(access).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path).ok()
}

pub(super) fn identity_and_change(
    path: &Path,
    metadata: &Metadata,
) -> (Option<(u64, u64)>, Option<SystemTime>) {
    let file = look_at(path, FILE_READ_ATTRIBUTES);
    let changed = file.as_ref().and_then(change_time).or_else(|| metadata.modified().ok());
    (file.as_ref().and_then(identity), changed)
}

fn identity(file: &File) -> Option<(u64, u64)> {
    let mut info = BY_HANDLE_FILE_INFORMATION::default();
    // SAFETY: the handle is open, and the pointer is to a local.
    let known = unsafe { GetFileInformationByHandle(file.as_raw_handle(), &mut info) } != 0;
    let index = u64::from(info.nFileIndexHigh) << 32 | u64::from(info.nFileIndexLow);
    // A file system with no such numbers gives every file one of these.
    (known && ![0, u64::MAX].contains(&index)).then_some((info.dwVolumeSerialNumber.into(), index))
}

/// FAT keeps none.
fn change_time(file: &File) -> Option<SystemTime> {
    /// In the system's ticks of 100 ns since 1601.
    const UNIX_EPOCH: i64 = 116_444_736_000_000_000;
    let mut info = FILE_BASIC_INFO::default();
    let (place, size) = ((&raw mut info).cast(), size_of::<FILE_BASIC_INFO>() as u32);
    // SAFETY: the handle is open, and the local is of the type that is asked for.
    unsafe { GetFileInformationByHandleEx(file.as_raw_handle(), FileBasicInfo, place, size) };
    let ticks = u64::try_from(info.ChangeTime.checked_sub(UNIX_EPOCH)?).ok()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_nanos(ticks.checked_mul(100)?))
}

/// Whether its access list lets the group Everyone write to the file, or add files to the folder.
/// A volume with no access lists is not judged.
pub(crate) fn is_world_writable(path: &Path) -> bool {
    const ALLOW: u8 = 0;
    const DENY: u8 = 1;
    let Some(descriptor) = security_descriptor(path) else { return false };
    let (mut is_present, mut list, mut is_default) = (0, null_mut(), 0);
    let mut undecided = FILE_WRITE_DATA | FILE_APPEND_DATA;
    // SAFETY: the system wrote the descriptor, and the list and its entries lie inside it. Entries
    // that allow and that deny have one layout, and no other is read past its header.
    unsafe {
        let descriptor = descriptor.as_ptr().cast_mut().cast();
        GetSecurityDescriptorDacl(descriptor, &mut is_present, &mut list, &mut is_default);
        for index in 0..list.as_ref().map_or(0, |list| list.AceCount) {
            let mut entry = null_mut();
            if GetAce(list, index.into(), &mut entry) == 0 {
                break;
            }
            let (header, entry) = (*entry.cast::<ACE_HEADER>(), entry.cast::<ACCESS_ALLOWED_ACE>());
            let applies = [ALLOW, DENY].contains(&header.AceType)
                && u32::from(header.AceFlags) & INHERIT_ONLY_ACE == 0
                && IsWellKnownSid((&raw mut (*entry).SidStart).cast(), WinWorldSid) != 0;
            // The first entry that names a right decides it.
            if applies && header.AceType == DENY {
                undecided &= !(*entry).Mask;
            } else if applies && (*entry).Mask & undecided != 0 {
                return true;
            }
        }
    }
    false
}

/// In words, for their alignment.
fn security_descriptor(path: &Path) -> Option<Vec<u64>> {
    let (file, mut size) = (look_at(path, READ_CONTROL)?, 0);
    let mut read = |words: &mut [u64]| {
        let (place, room) = (words.as_mut_ptr().cast(), size_of_val(words) as u32);
        let what = DACL_SECURITY_INFORMATION;
        // SAFETY: the handle is open, and the buffer has that room.
        let done =
            unsafe { GetKernelObjectSecurity(file.as_raw_handle(), what, place, room, &mut size) };
        (done != 0, size as usize)
    };
    let mut words = vec![0; read(&mut []).1.div_ceil(8)];
    read(&mut words).0.then_some(words)
}

pub(super) fn command_to_protect(path: &Path) -> String {
    // Everyone, by its number: its name is translated.
    format!("icacls \"{0}\" /inheritance:d && icacls \"{0}\" /remove:g *S-1-1-0", path.display())
}
