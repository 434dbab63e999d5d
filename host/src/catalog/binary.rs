//! Finds the manifest in a shared library, reading only the few parts that it needs.

use std::io::{Read, Seek};
use std::path::Path;

use object::{ReadCache, ReadRef};

use super::{elf, pe};
use crate::error::{Code, Error, Result};
use crate::file::open_regular;

/// The largest plugin file, in bytes.
const MOST_FILE_BYTES: u64 = 4 << 30;
/// The largest manifest, in bytes. The other parts that are read have the same limit.
const MOST_PART_BYTES: u64 = 1 << 20;
/// More libraries or search folders than this are no real file's.
pub(super) const MOST_NEEDS: usize = 256;

/// What a shared library for this machine says about itself.
#[derive(Debug, Default)]
pub(super) struct Binary {
    /// The `.hotbay` section.
    pub(super) manifest: Option<Vec<u8>>,
    pub(super) needs: Needs,
}

/// The libraries that a file links, and where it says to look for them.
#[derive(Clone, Debug, Default)]
pub(super) struct Needs {
    pub(super) libraries: Vec<String>,
    /// As the file spells them, with `$ORIGIN` for its own folder.
    pub(super) search_path: Vec<String>,
    /// The loader looks in `LD_LIBRARY_PATH` first.
    pub(super) yields_to_environment: bool,
}

impl Needs {
    /// Whether the file says where to find any library, and does not leave them all to the system.
    pub(super) fn may_be_beside(&self) -> bool {
        !self.search_path.is_empty() || self.libraries.iter().any(|name| name.contains('/'))
    }
}

/// Hidden files are how `rsync` and others write before they rename, so they do not count.
pub(crate) fn is_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let versioned = unversioned.ends_with(".so") && name[unversioned.len()..].starts_with('.');
    !name.starts_with('.')
        && (versioned || [".so", ".dll", ".dylib"].iter().any(|end| name.ends_with(end)))
}

/// [`read`], for a library that a plugin brings. An empty one is still being copied.
pub(super) fn read_file(path: &Path) -> Result<Binary> {
    let unreadable = |error| Error::unreadable(path, &error);
    let file = open_regular(path).map_err(unreadable)?;
    let len = file.metadata().map_err(unreadable)?.len();
    within(len, 0, 1)?;
    read(file, len)
}

/// Why the loader cannot be given this library, if its header shows that.
pub(crate) fn library_defect(path: &Path) -> Option<Error> {
    let known = [Code::TRUNCATED, Code::WRONG_ARCHITECTURE];
    read_file(path).err().filter(|error| known.contains(error.code()))
}

/// The names of the library's data that the loader shares with every other library that has them.
pub(crate) fn unique_symbols(path: &Path) -> Vec<String> {
    symbols(path, elf::Symbols::Unique)
}

/// Whether the library may find out where it is, or load another by its own run path.
pub(super) fn may_look_around(path: &Path) -> bool {
    let ways = ["dladdr", "dladdr1", "dlinfo", "dlopen", "dlmopen"];
    symbols(path, elf::Symbols::Imported).iter().any(|name| ways.contains(&name.as_str()))
}

fn symbols(path: &Path, which: elf::Symbols) -> Vec<String> {
    let file = open_regular(path).ok().filter(|_| cfg!(unix));
    file.and_then(|file| elf::symbols(&ReadCache::new(file), which).ok()).unwrap_or_default()
}

/// Reads a library, having checked that all of it is there: mapping a cut-off file kills the
/// process.
pub(super) fn read(file: impl Read + Seek, len: u64) -> Result<Binary> {
    let data = &ReadCache::new(file);
    let start = part(data, len, 0, len.min(8))?;
    let is = |magic: &[u8]| start.starts_with(magic) || magic.starts_with(start);
    match () {
        () if len == 0 => Err(not_a_plugin("it is empty")),
        () if !is(b"\x7fELF") && !is(b"MZ") => Err(match start {
            [0xcf, 0xfa, 0xed, 0xfe, ..] | [0xca, 0xfe, 0xba, 0xbe, ..] => foreign("macOS"),
            _ => not_a_plugin("it is not a shared library"),
        }),
        () if len > MOST_FILE_BYTES => {
            let message = format!("it has {len} bytes, and a plugin may have 4 GiB");
            Err(Error::new(Code::TOO_LARGE, message, "strip it, or move its data to another file"))
        }
        () if is(b"MZ") && cfg!(windows) => pe::read(data, len),
        () if is(b"MZ") => Err(foreign("Windows")),
        () if cfg!(windows) => Err(foreign("Linux")),
        () => elf::read(data, len),
    }
}

/// The fuzz target for the reader of Windows' libraries, which a scan on Linux never reaches.
#[cfg(feature = "fuzzing")]
pub fn fuzz_windows_library(file: &[u8]) {
    let _ = pe::read(&ReadCache::new(std::io::Cursor::new(file)), file.len() as u64);
}

/// Fails unless the file has `size` bytes at `offset`.
pub(super) fn within(len: u64, offset: u64, size: u64) -> Result<()> {
    match offset.saturating_add(size) {
        end if end <= len => Ok(()),
        end => {
            let message = format!("it is cut off: it has {len} bytes and needs at least {end}");
            Err(Error::new(Code::TRUNCATED, message, "let the copy finish, or copy it again"))
        }
    }
}

pub(super) fn part<'a>(
    data: impl ReadRef<'a>,
    len: u64,
    offset: u64,
    size: u64,
) -> Result<&'a [u8]> {
    within(len, offset, size)?;
    if size > MOST_PART_BYTES {
        return Err(malformed("a table is implausibly large"));
    }
    data.read_bytes_at(offset, size).map_err(|()| {
        Error::new(Code::UNREADABLE, "reading it failed", "check the disk, and copy the file again")
    })
}

pub(super) fn manifest<'a>(
    data: impl ReadRef<'a>,
    len: u64,
    offset: u64,
    size: u64,
) -> Result<Vec<u8>> {
    if size > MOST_PART_BYTES {
        let message = format!("its manifest has {size} bytes, and may have 1 MiB");
        return Err(Error::new(
            Code::BAD_MANIFEST,
            message,
            "ask its author for a smaller manifest",
        ));
    }
    Ok(part(data, len, offset, size)?.to_vec())
}

pub(super) fn not_a_plugin(reason: &str) -> Error {
    let help = "remove it from the plugin directory, unless a plugin needs it there";
    Error::new(Code::NOT_A_PLUGIN, reason, help)
}

pub(super) fn malformed(reason: impl std::fmt::Display) -> Error {
    Error::new(Code::NOT_A_PLUGIN, format!("it is damaged: {reason}"), "copy or build it again")
}

pub(super) fn foreign(platform: &str) -> Error {
    use std::env::consts::{ARCH, OS};
    let help = format!("use the plugin's build for {OS} on {ARCH}");
    Error::new(Code::WRONG_ARCHITECTURE, format!("it is built for {platform}"), help)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_finished_libraries_are_looked_at() {
        for name in ["libx.so", "libx.so.1", "libx.so.1.20.3", "X.DLL", "x-1.2.so"] {
            assert!(is_library(Path::new(name)), "{name}");
        }
        for name in
            ["libx.so.tmp", "libx.so~", ".libx.so.Ab12", ".x.so", "libx.d", "x.so1", "..data"]
        {
            assert!(!is_library(Path::new(name)), "{name}");
        }
    }
}
