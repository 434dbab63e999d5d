//! Private folders on Windows. A loaded copy cannot be deleted there, so it outlasts its host, and
//! the next host to start clears it.

use std::path::Path;
use std::{fs, io};

use crate::file::open_regular;

/// It inherits its parent's access list, and each default place is in the user's own profile.
pub(super) fn make_private(_: &mut tempfile::Builder) {}

/// A copy: loading through a link would lock the original.
pub(super) fn place_sibling(original: &Path, place: &Path) -> io::Result<()> {
    io::copy(&mut open_regular(original)?, &mut fs::File::create_new(place)?).map(drop)
}

/// Access lists keep a host from removing what it may not.
pub(super) fn is_ours(_: &fs::Metadata) -> bool {
    true
}

/// No volume forbids execution. A policy that does shows when the copy is loaded.
pub(super) fn check_executable(_: &Path) -> io::Result<()> {
    Ok(())
}
