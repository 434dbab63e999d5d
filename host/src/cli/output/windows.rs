//! Standard output on Windows.

use std::fs::File;
use std::io;

/// A pipe cannot be asked whether it has room. A second Ctrl-C ends a command that is held up.
pub(super) fn wait_for_reader(_: &File) -> io::Result<()> {
    Ok(())
}
