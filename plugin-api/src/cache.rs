//! Results that are costly to make, kept on disk for one user.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use sha2::{Digest, Sha256};

/// A folder of files named by the hash of their key, such as compiled kernels.
///
/// Only the user can write to it, entries appear atomically, and one that is damaged reads as
/// absent. Any number of processes may share it, and it can be deleted at any time. Past 512 MiB or
/// 4,096 files, the entries that have gone unused for longest are removed.
#[derive(Clone, Debug)]
pub struct Cache {
    dir: PathBuf,
}

/// Each file ends with this many bytes of checksum. Loaders of executables ignore them.
const CHECKSUM: usize = 32;
/// A larger file is not one of ours.
const LARGEST_ENTRY: u64 = 256 << 20;
const MOST_BYTES: u64 = 512 << 20;
const MOST_FILES: usize = 4096;

impl Cache {
    /// Opens the cache called `name` under `root`; by default under `HOTBAY_CACHE_DIR`, or else
    /// the user's cache directory. It fails if another user could write there.
    pub fn open(root: Option<&Path>, name: &str) -> io::Result<Self> {
        let root = (root.map(Path::to_owned))
            .or_else(|| {
                std::env::var_os("HOTBAY_CACHE_DIR").filter(|v| !v.is_empty()).map(Into::into)
            })
            .or_else(|| Some(directories::BaseDirs::new()?.cache_dir().join("hotbay")))
            .ok_or_else(|| io::Error::other("this user has no cache directory"))?;
        let cache = Self { dir: std::path::absolute(root.join(name))? };
        cache.make_private_dir()?;
        Ok(cache)
    }

    fn make_private_dir(&self) -> io::Result<()> {
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.dir)?;
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            let found = fs::metadata(&self.dir)?;
            // SAFETY: `geteuid` has no precondition.
            if found.uid() != unsafe { libc::geteuid() } || found.mode() & 0o022 != 0 {
                let reason = format!("other users can write to {}", self.dir.display());
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, reason));
            }
        }
        Ok(())
    }

    /// Where the entry for `key` is or would be. The parts of a key are kept apart.
    pub fn path(&self, key: &[&[u8]]) -> PathBuf {
        let mut hash = Sha256::new();
        for part in key {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        self.dir.join(format!("{:x}", hash.finalize()))
    }

    /// The entry for `key`, if it is there and whole.
    pub fn get(&self, key: &[&[u8]]) -> Option<Vec<u8>> {
        let path = self.path(key);
        fs::metadata(&path).ok().filter(|found| found.is_file() && found.len() <= LARGEST_ENTRY)?;
        let mut bytes = Vec::new();
        let file = fs::File::open(&path).ok()?;
        (&file).take(LARGEST_ENTRY).read_to_end(&mut bytes).ok()?;
        // The time says when it was last used. Where it cannot be set, the entry only leaves sooner.
        let _ = file.set_modified(SystemTime::now());
        let stored = bytes.split_off(bytes.len().checked_sub(CHECKSUM)?);
        (stored == checksum(&path, &bytes)).then_some(bytes)
    }

    /// Stores `value` under `key`, replacing any earlier entry.
    pub fn put(&self, key: &[&[u8]], value: &[u8]) -> io::Result<()> {
        self.make_private_dir()?;
        let path = self.path(key);
        let mut file = tempfile::NamedTempFile::new_in(&self.dir)?;
        file.write_all(value)?;
        file.write_all(&checksum(&path, value))?;
        file.persist(&path)?;
        self.trim(&path)
    }

    /// Never removes `newest`, whatever the clock says.
    fn trim(&self, newest: &Path) -> io::Result<()> {
        let of = |entry: fs::DirEntry| {
            let (path, metadata) = (entry.path(), entry.metadata().ok()?);
            Some((path == newest, metadata.modified().ok(), metadata.len(), path))
        };
        let mut files: Vec<_> = fs::read_dir(&self.dir)?.flatten().filter_map(of).collect();
        files.sort_unstable_by(|a, b| b.cmp(a));
        let mut bytes = 0;
        for (rank, (is_newest, _, len, path)) in files.into_iter().enumerate() {
            bytes += len;
            if !is_newest && (rank >= MOST_FILES || bytes > MOST_BYTES) {
                // Another process may have removed it, or on Windows may have it loaded.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

/// It covers the file's name too, so that an entry under the wrong key is not believed.
fn checksum(path: &Path, value: &[u8]) -> [u8; CHECKSUM] {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    Sha256::new().chain_update(name).chain_update(value).finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_or_misplaced_entry_reads_as_absent() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::open(Some(root.path()), "test").unwrap();
        let (key, other): (&[&[u8]], &[&[u8]]) = (&[b"ab", b"c"], &[b"a", b"bc"]);
        cache.put(key, b"value").unwrap();
        assert_eq!(cache.get(key).unwrap(), b"value");
        assert_eq!(cache.get(other), None);

        let whole = fs::read(cache.path(key)).unwrap();
        fs::write(cache.path(other), &whole).unwrap();
        assert_eq!(cache.get(other), None);
        for len in 0..whole.len() {
            fs::write(cache.path(key), &whole[..len]).unwrap();
            assert_eq!(cache.get(key), None, "cut at {len}");
        }
    }

    #[test]
    fn past_either_limit_what_was_used_longest_ago_goes() {
        for (count, len) in [(MOST_FILES - 1, 0), (2, MOST_BYTES / 2)] {
            let root = tempfile::tempdir().unwrap();
            let cache = Cache::open(Some(root.path()), "test").unwrap();
            let date = |path: PathBuf, seconds, len: Option<u64>| {
                let file = fs::File::options().append(true).create(true).open(path).unwrap();
                len.inspect(|&len| file.set_len(len).unwrap());
                let time = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(seconds);
                file.set_modified(time).unwrap();
            };
            cache.put(&[b"oldest"], b"used again").unwrap();
            date(cache.path(&[b"oldest"]), 0, None);
            (1..=count).for_each(|n| date(cache.dir.join(n.to_string()), n as u64, Some(len)));
            cache.get(&[b"oldest"]).unwrap();
            cache.put(&[b"newest"], b"").unwrap();
            assert!(cache.get(&[b"oldest"]).is_some() && cache.get(&[b"newest"]).is_some());
            assert!(!cache.dir.join("1").exists() && cache.dir.join("2").exists());
        }
    }

    #[cfg(unix)]
    #[test]
    fn a_folder_that_others_can_write_is_refused() {
        use std::os::unix::fs::PermissionsExt;
        let root = tempfile::tempdir().unwrap();
        Cache::open(Some(root.path()), "test").unwrap();
        let dir = root.path().join("test");
        assert_eq!(fs::metadata(&dir).unwrap().permissions().mode() & 0o777, 0o700);
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o777)).unwrap();
        let error = Cache::open(Some(root.path()), "test").unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::PermissionDenied);
    }
}
