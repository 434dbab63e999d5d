//! Private folders on Linux.

use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::process::{Resource, geteuid, getrlimit};

use crate::catalog::Sibling;
use crate::file::is_world_writable;

/// The most entries of one folder that get links.
const MOST_LINKS: usize = 4096;

pub(super) fn make_private(folder: &mut tempfile::Builder) {
    folder.permissions(fs::Permissions::from_mode(0o700));
}

pub(super) fn place_sibling(sibling: &mut Sibling, place: PathBuf) -> io::Result<()> {
    symlink(&sibling.path, place)
}

/// Gives `likeness` a link to each entry of `original` that it lacks, and does the same in the folders that
/// both have, unless every user may write to them. It never writes through a link.
pub(super) fn mirror(original: &Path, likeness: &Path) -> io::Result<()> {
    for entry in fs::read_dir(original).into_iter().flatten().flatten().take(MOST_LINKS) {
        let place = likeness.join(entry.file_name());
        match symlink(entry.path(), &place) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            Err(_) if place.symlink_metadata()?.is_dir() && !is_world_writable(&entry.path()) => {
                mirror(&entry.path(), &place)?;
            }
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn is_ours(metadata: &fs::Metadata) -> bool {
    metadata.uid() == geteuid().as_raw()
}

pub(super) fn may_dump_core() -> bool {
    getrlimit(Resource::Core).current != Some(0)
}
