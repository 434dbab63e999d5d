//! Private folders on Windows. A loaded copy cannot be deleted there, so it outlasts its host, and
//! the next host to start clears it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::catalog::Sibling;
use crate::file::{self, open_regular};

/// It inherits its parent's access list, and each default place is in the user's own profile.
pub(super) fn make_private(_: &mut tempfile::Builder) {}

/// A copy: loading through a link would lock the original.
pub(super) fn place_sibling(sibling: &mut Sibling, place: PathBuf) -> io::Result<()> {
    file::copy(open_regular(&sibling.path)?, u64::MAX, &place)?;
    sibling.bytes = place;
    Ok(())
}

/// A symbolic link takes a privilege, so a plugin that needs other files must be a bundle.
pub(super) fn mirror(_: &Path, _: &Path) -> io::Result<()> {
    Ok(())
}

/// Access lists keep a host from removing what it may not.
pub(super) fn is_ours(_: &fs::Metadata) -> bool {
    true
}

pub(super) fn may_dump_core() -> bool {
    false
}
