//! A bundle's *seal* lists the hash of each of its other files, as `sha256sum` prints them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use super::incomplete;
use crate::config::decode;
use crate::error::{Code, Error, Result};
use crate::file::open_regular;

pub(super) const NAME: &str = "SHA256SUMS";
/// This leaves room for a long path on each of the most lines.
const MOST_BYTES: u64 = 8 << 20;

fn unusable(reason: impl std::fmt::Display) -> Error {
    let help = format!(
        "in the bundle, run `find -L . -type f ! -path ./{NAME} -exec sha256sum {{}} + > {NAME}`"
    );
    Error::new(Code::BAD_BUNDLE, format!("its {NAME} {reason}"), help)
}

/// Fails unless the seal lists exactly the regular files of the bundle at `root`, with these `hashes`.
/// It may also list a file by the name of a link.
pub(super) fn check(root: &Path, hashes: &BTreeMap<&Path, String>) -> Result<()> {
    let (path, mut bytes) = (root.join(NAME), Vec::new());
    let unreadable = |error| Error::unreadable(&path, &error);
    let real_root = root.canonicalize().map_err(unreadable)?;
    let file = open_regular(&path).map_err(unreadable)?;
    if file.take(MOST_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 > MOST_BYTES {
        return Err(unusable("is over 8 MiB"));
    }
    let text = decode(&bytes).map_err(|why| unusable(format_args!("cannot be read: {why}")))?;
    let mut unlisted: BTreeSet<_> = hashes.keys().copied().collect();
    unlisted.remove(Path::new(NAME));
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        let (hash, name) = (line.split_once(' ').filter(|(hash, _)| hash.len() == 64))
            .ok_or_else(|| unusable(format_args!("has no hash and name on line {number}")))?;
        let name = name.strip_prefix([' ', '*']).unwrap_or(name);
        let end = root.join(name).canonicalize().ok();
        let found = end.and_then(|end| hashes.get_key_value(end.strip_prefix(&real_root).ok()?));
        match found {
            None => return Err(incomplete(format_args!("{name} is missing"))),
            // A list that was written into the bundle while it was being made names itself.
            Some((&file, _)) if file == Path::new(NAME) => {}
            Some((_, own)) if !own.eq_ignore_ascii_case(hash) => {
                return Err(incomplete(format_args!("{name} does not have its hash in {NAME}")));
            }
            Some((&file, _)) => drop(unlisted.remove(file)),
        }
    }
    match unlisted.first() {
        Some(file) => Err(unusable(format_args!("does not list {}", file.display()))),
        None => Ok(()),
    }
}
