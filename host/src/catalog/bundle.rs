//! A *bundle* is a folder named `*.hotbay` that holds one plugin, with its libraries and data.

mod seal;

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use super::binary::{self, is_library, not_a_plugin};
use crate::error::{Code, Error, Result};
use crate::file::{Stamp, check_not_world_writable, open_regular, sha256_of};

/// The most bytes in all of a bundle's files together.
const MOST_BYTES: u64 = 16 << 30;
/// The most files, links and folders in a bundle.
const MOST_MEMBERS: usize = 10_000;

pub(crate) fn is_bundle(path: &Path) -> bool {
    let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    !is_hidden && path.extension().is_some_and(|end| end.eq_ignore_ascii_case("hotbay"))
}

/// What is in a bundle at one moment. Two of these differ whenever any file's bytes may.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Bundle {
    root: PathBuf,
    /// By their paths within the bundle. A folder comes before what it holds.
    members: BTreeMap<PathBuf, (Member, Stamp)>,
}

#[derive(Clone, Debug, PartialEq)]
enum Member {
    Folder,
    File,
    Link(PathBuf),
}

/// The kind and the hash of each file and link, by its path with `/` between the parts.
pub(super) struct Contents(BTreeMap<Vec<u8>, String>);

impl Contents {
    /// Users store this hash, so its definition in the manual can never change.
    pub(super) fn sha256(&self) -> String {
        self.hash_where(|_| true)
    }

    /// A hash of all but the seal, the `plugin`, and files such as its debug information.
    pub(super) fn hash_around(&self, plugin: &Path) -> String {
        let plugin = plugin.as_os_str().as_encoded_bytes();
        self.hash_where(|name| name != seal::NAME.as_bytes() && !name.starts_with(plugin))
    }

    fn hash_where(&self, is_covered: impl Fn(&[u8]) -> bool) -> String {
        let mut whole = Sha256::new();
        for (name, start) in self.0.iter().filter(|(name, _)| is_covered(name)) {
            whole.update([start.as_bytes(), name, b"\0"].concat());
        }
        format!("{:x}", whole.finalize())
    }
}

/// The error for a bundle that may be whole a little later.
pub(super) fn incomplete(reason: impl std::fmt::Display) -> Error {
    let help = "let the copy finish, or copy the bundle again";
    Error::new(Code::TRUNCATED, format!("it is not complete: {reason}"), help)
}

fn too_large(reason: String) -> Error {
    Error::new(Code::TOO_LARGE, reason, "keep its data elsewhere, and name that in a setting")
}

impl Bundle {
    /// Lists the bundle at `root`, and reads none of its files.
    pub(crate) fn list(root: &Path) -> Result<Self> {
        if root.is_file() {
            let message = "it is a file, and a bundle is a folder";
            return Err(Error::new(Code::BAD_BUNDLE, message, "unpack it, or rename it"));
        }
        let mut bundle = Self { root: root.to_owned(), members: BTreeMap::new() };
        let (mut folders, mut bytes) = (vec![PathBuf::new()], 0_u64);
        while let Some(folder) = folders.pop() {
            let dir = root.join(&folder);
            for entry in fs::read_dir(&dir).map_err(|error| Error::unreadable(&dir, &error))? {
                let entry = entry.map_err(|error| Error::unreadable(&dir, &error))?;
                let name = folder.join(entry.file_name());
                let (member, stamp) = bundle.look_at(&name)?;
                match member {
                    Member::Folder => folders.push(name.clone()),
                    Member::File => bytes = bytes.saturating_add(stamp.len),
                    Member::Link(_) => {}
                }
                bundle.members.insert(name, (member, stamp));
                if bundle.members.len() > MOST_MEMBERS {
                    return Err(too_large(format!("it has more than {MOST_MEMBERS} files")));
                }
                if bytes > MOST_BYTES {
                    return Err(too_large("its files have more than 16 GiB".to_owned()));
                }
            }
        }
        Ok(bundle)
    }

    fn look_at(&self, name: &Path) -> Result<(Member, Stamp)> {
        let path = self.root.join(name);
        let unreadable = |error: io::Error| Error::unreadable(&path, &error);
        let metadata = path.symlink_metadata().map_err(unreadable)?;
        let member = match metadata.file_type() {
            kind if kind.is_dir() => Member::Folder,
            kind if kind.is_file() => Member::File,
            kind if kind.is_symlink() && cfg!(unix) => {
                let target = path.read_link().map_err(unreadable)?;
                self.check_link(name, &target)?;
                Member::Link(target)
            }
            _ => {
                let message = format!("{} is not a regular file or a folder", name.display());
                return Err(Error::new(Code::BAD_BUNDLE, message, "remove it from the bundle"));
            }
        };
        Ok((member, Stamp::of(&path, &metadata)))
    }

    /// A link must lead to the same member wherever the bundle is copied.
    fn check_link(&self, name: &Path, target: &Path) -> Result<()> {
        let step = |depth: usize, part| match part {
            Component::Normal(_) => Some(depth + 1),
            Component::CurDir => Some(depth),
            Component::ParentDir => depth.checked_sub(1),
            Component::RootDir | Component::Prefix(_) => None,
        };
        if target.components().try_fold(name.components().count() - 1, step).is_some() {
            // The way may pass through other links, so the file system has the last word.
            let end = self.root.join(name).canonicalize().map_err(|_| {
                incomplete(format_args!("the link {} leads nowhere", name.display()))
            })?;
            if self.root.canonicalize().is_ok_and(|root| end.starts_with(root)) {
                return Ok(());
            }
        }
        let message =
            format!("the link {} leaves the bundle, for {}", name.display(), target.display());
        let help = "put the file itself in the bundle, or use a relative link that stays inside";
        Err(Error::new(Code::BAD_BUNDLE, message, help))
    }

    fn paths_where(&self, is_wanted: fn(&Member) -> bool) -> impl Iterator<Item = &PathBuf> {
        self.members.iter().filter(move |(_, (member, _))| is_wanted(member)).map(|(name, _)| name)
    }

    fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.paths_where(|member| *member == Member::File)
    }

    /// The bundle's own folder, and every folder within it.
    pub(super) fn folders(&self) -> impl Iterator<Item = PathBuf> {
        let within = self.paths_where(|member| *member == Member::Folder);
        within.map(|name| self.root.join(name)).chain([self.root.clone()])
    }

    /// The files and links that are named as libraries are, by their paths within the bundle.
    pub(super) fn libraries(&self) -> impl Iterator<Item = &PathBuf> {
        self.paths_where(|member| *member != Member::Folder).filter(|name| is_library(name))
    }

    pub(super) fn stamps(&self) -> impl Iterator<Item = &Stamp> {
        self.members.values().map(|(_, stamp)| stamp)
    }

    /// When any member was last changed. Moving the whole bundle changes none.
    pub(super) fn last_change(&self) -> Option<SystemTime> {
        self.stamps().filter_map(|stamp| stamp.changed).chain(self.last_removal()).max()
    }

    fn last_removal(&self) -> Option<SystemTime> {
        self.root.metadata().and_then(|folder| folder.modified()).ok()
    }

    /// Whether it lists its own files' hashes, so that a copy can be known to be whole.
    pub(super) fn is_sealed(&self) -> bool {
        self.members.contains_key(Path::new(seal::NAME))
    }

    pub(super) fn check_writers(&self) -> Result<()> {
        check_not_world_writable(&self.root, "it")?;
        self.paths_where(|member| !matches!(member, Member::Link(_)))
            .try_for_each(|name| check_not_world_writable(&self.root.join(name), name.display()))
    }

    /// The path within the bundle of the one library that has a manifest. It fails if any library
    /// is cut off, unless a seal is there to judge that.
    pub(super) fn find_plugin(&self) -> Result<&Path> {
        let (mut plugins, mut absence) =
            (Vec::new(), not_a_plugin("no library in it has a hotbay manifest"));
        for name in self.files().filter(|name| is_library(name)) {
            match binary::read_file(&self.root.join(name)) {
                Ok(library) => plugins.extend(library.manifest.map(|_| name)),
                Err(error) if *error.code() == Code::TRUNCATED && !self.is_sealed() => {
                    return Err(incomplete(format_args!("{} is cut off", name.display())));
                }
                Err(error) if *error.code() == Code::UNREADABLE => return Err(error),
                // Any other file is data, such as a library for another system.
                Err(error) => absence = error.about(name.display()),
            }
        }
        match plugins[..] {
            [] => Err(absence),
            [plugin] => Ok(plugin),
            [first, second, ..] => {
                let message =
                    format!("it holds two plugins, {} and {}", first.display(), second.display());
                Err(Error::new(Code::BAD_BUNDLE, message, "give each a bundle of its own"))
            }
        }
    }

    /// Reads every file, and checks the seal if there is one.
    pub(super) fn contents(&self, needs_seal: bool) -> Result<Contents> {
        let mut hashes = BTreeMap::new();
        for name in self.files() {
            let path = self.root.join(name);
            let hash = open_regular(&path).and_then(sha256_of);
            hashes.insert(name.as_path(), hash.map_err(|it| Error::unreadable(&path, &it))?);
        }
        if self.is_sealed() {
            seal::check(&self.root, &hashes)?;
        } else if needs_seal {
            return Err(incomplete(format_args!("its plugin asks for a file {}", seal::NAME)));
        }
        let mut lines = BTreeMap::new();
        for (name, (member, _)) in &self.members {
            let start = match member {
                Member::Folder => continue,
                Member::File => format!("file {} ", hashes[name.as_path()]),
                Member::Link(target) => {
                    format!("link {:x} ", Sha256::digest(target.as_os_str().as_encoded_bytes()))
                }
            };
            let parts: Vec<_> = name.iter().map(|part| part.as_encoded_bytes()).collect();
            lines.insert(parts.join(&b'/'), start);
        }
        Ok(Contents(lines))
    }

    /// Copies the members into the new folder `to`, where only their owner may write. A member that
    /// has changed since it was listed leaves the copy with another hash.
    pub(crate) fn copy_to(&self, to: &Path) -> io::Result<()> {
        crate::file::create_folders(to)?;
        for (name, (member, stamp)) in &self.members {
            let (from, to) = (self.root.join(name), to.join(name));
            match member {
                Member::Folder => crate::file::create_folders(&to)?,
                Member::Link(target) => crate::file::link(target, &to)?,
                Member::File => {
                    if let Ok(source) = open_regular(&from) {
                        crate::file::copy(source, stamp.len, &to)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Has the files of a bundle that was just written reach the disk.
    pub(crate) fn sync(&self) -> io::Result<()> {
        let open = |name| fs::File::options().write(true).open(self.root.join(name));
        self.files().try_for_each(|name| open(name)?.sync_all())
    }
}
