//! A plugin as far as it can be known without running it.

use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use hotbay_plugin_api::{Manifest, abi};
use serde_json::Value;

use super::binary::{self, Needs};
use super::bundle::{Bundle, is_bundle};
use super::siblings::{self, Sibling};
use crate::config::{MOST_DEPTH, Schema, decode};
use crate::definition::Offering;
use crate::error::{Code, Error, Result};
use crate::file::{open_regular, sha256_of};
use crate::observe::Build;

#[derive(Clone, Debug)]
pub(crate) struct Plugin {
    pub(crate) manifest: Arc<Manifest>,
    pub(crate) schema: Arc<Schema>,
    pub(crate) ops: Offering,
    pub(crate) origin: Origin,
    /// When its library was last written.
    pub(crate) modified: Option<SystemTime>,
    needs: Needs,
}

#[derive(Clone, Debug)]
pub(crate) enum Origin {
    File {
        path: PathBuf,
        /// Where its bytes are to be had: `path`, or a private copy that has outlived it.
        bytes: PathBuf,
        sha256: String,
        siblings: Vec<Sibling>,
        /// If `path` is a bundle, where the plugin's library is within it.
        in_bundle: Option<PathBuf>,
    },
    BuiltIn(abi::Query),
}

/// Reads a plugin's manifest as its author wrote it, running none of the file's code.
///
/// `path` is a library or a bundle. It fails as a scan would for one that is no valid plugin for this
/// machine.
pub fn inspect(path: impl AsRef<Path>) -> Result<Value> {
    let path = path.as_ref();
    let library = Plugin::library_of(path)?;
    let mut file = open_regular(&library).map_err(|error| Error::unreadable(&library, &error))?;
    let checked = read_manifest(&mut file).and_then(|(json, _)| check(&json).map(|_| json));
    checked.map_err(|error| error.about(path.display()))
}

impl Plugin {
    fn new((manifest, schema, ops): Checked, origin: Origin, needs: Needs) -> Self {
        Self { manifest, schema, ops, origin, modified: None, needs }
    }

    /// Reads a library or a bundle.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let read = if is_bundle(path) { Self::read_bundle(path) } else { Self::read_file(path) };
        read.map_err(|error| error.about(path.display()))
    }

    fn read_file(path: &Path) -> Result<Self> {
        let unreadable = |error: io::Error| Error::unreadable(path, &error);
        let mut file = open_regular(path).map_err(unreadable)?;
        let (json, needs) = read_manifest(&mut file)?;
        let (checked, modified) = (check(&json)?, modified(&file));
        let sha256 = file.rewind().and_then(|()| sha256_of(file)).map_err(unreadable)?;
        let (path, siblings) = (path.to_owned(), Vec::new());
        let origin = Origin::File { bytes: path.clone(), path, sha256, siblings, in_bundle: None };
        Ok(Self { modified, ..Self::new(checked, origin, needs) })
    }

    fn read_bundle(path: &Path) -> Result<Self> {
        let bundle = Bundle::list(path)?;
        let library = bundle.find_plugin()?;
        let mut file = open_regular(&path.join(library))
            .map_err(|error| Error::unreadable(&path.join(library), &error))?;
        let (json, needs) = read_manifest(&mut file)?;
        let checked = check(&json)?;
        let contents = bundle.contents(checked.0.sealed_bundle)?;
        let mut siblings = siblings::of_bundle((path, library), &needs, bundle.libraries());
        let around = contents.hash_around(library);
        for sibling in siblings.iter_mut().filter(|it| binary::may_look_around(&it.path)) {
            sibling.surroundings = Some(around.clone());
        }
        let origin = Origin::File {
            path: path.to_owned(),
            bytes: path.to_owned(),
            sha256: contents.sha256(),
            siblings,
            in_bundle: Some(library.to_owned()),
        };
        Ok(Self { modified: modified(&file), ..Self::new(checked, origin, needs) })
    }

    /// The library that has the manifest: `path` itself, unless that is a bundle.
    pub(crate) fn library_of(path: &Path) -> Result<PathBuf> {
        if !is_bundle(path) {
            return Ok(path.to_owned());
        }
        let find = || Ok(path.join(Bundle::list(path)?.find_plugin()?));
        find().map_err(|error: Error| error.about(path.display()))
    }

    pub(crate) fn built_in(manifest: &str, query: abi::Query) -> Result<Self> {
        Ok(Self::new(
            check(&parse(manifest.as_bytes())?)?,
            Origin::BuiltIn(query),
            Needs::default(),
        ))
    }

    /// A plugin whose file does not exist, for tests of what should run.
    #[cfg(test)]
    pub(crate) fn imagined(manifest: &Value, path: &str, sha256: &str) -> Self {
        let (path, sha256) = (PathBuf::from(path), sha256.to_owned());
        let (siblings, in_bundle) = Default::default();
        let origin = Origin::File { bytes: path.clone(), path, sha256, siblings, in_bundle };
        Self::new(check(manifest).unwrap(), origin, Needs::default())
    }

    /// The same plugin, with the libraries that are beside it now.
    pub(crate) fn with_siblings(self: &Arc<Self>) -> Arc<Self> {
        if self.is_bundle() || !self.needs.may_be_beside() {
            return self.clone();
        }
        let mut plugin = Self::clone(self);
        if let Origin::File { path, siblings, .. } = &mut plugin.origin {
            *siblings = siblings::of_file(path, &self.needs);
        }
        Arc::new(plugin)
    }

    /// The same plugin, to be read from `copy` since its own file has changed.
    pub(crate) fn kept_at(&self, copy: &Path) -> Arc<Self> {
        let mut plugin = self.clone();
        if let Origin::File { bytes, .. } = &mut plugin.origin {
            copy.clone_into(bytes);
        }
        Arc::new(plugin)
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        if let Origin::File { path, .. } = &self.origin { Some(path) } else { None }
    }

    pub(crate) fn sha256(&self) -> Option<&str> {
        if let Origin::File { sha256, .. } = &self.origin { Some(sha256) } else { None }
    }

    pub(crate) fn siblings(&self) -> &[Sibling] {
        if let Origin::File { siblings, .. } = &self.origin { siblings } else { &[] }
    }

    pub(crate) fn is_bundle(&self) -> bool {
        matches!(self.origin, Origin::File { in_bundle: Some(_), .. })
    }

    /// Whether it is the built-in backend that has this manifest.
    pub(crate) fn is_built_from(&self, manifest: &str) -> bool {
        let is_its = |manifest: Manifest| manifest == *self.manifest;
        self.path().is_none() && serde_json::from_str(manifest).is_ok_and(is_its)
    }

    /// The greater runs. Build metadata, the `+7` of `1.0.0+7`, only breaks ties.
    pub(crate) fn rank(&self) -> (bool, &semver::Version) {
        (self.path().is_some(), &self.manifest.version)
    }

    pub(crate) fn build(&self) -> Build {
        let (path, sha256) = (self.path().map(Path::to_owned), self.sha256().map(str::to_owned));
        let version = self.manifest.version.clone();
        Build { path, version, sha256, foreign_libraries: Vec::new() }
    }

    /// What messages call it.
    pub(crate) fn subject(&self) -> String {
        let built_in = || format!("the built-in {} backend", self.manifest.id);
        self.path().map_or_else(built_in, |path| path.display().to_string())
    }
}

fn read_manifest(file: &mut File) -> Result<(Value, Needs)> {
    let len = file.metadata().map_or(0, |metadata| metadata.len());
    let binary = binary::read(file, len)?;
    let text = binary
        .manifest
        .ok_or_else(|| binary::not_a_plugin("it is a library with no hotbay manifest"))?;
    Ok((parse(&text)?, binary.needs))
}

fn bad(reason: impl std::fmt::Display) -> Error {
    let help = "ask its author for a corrected build; schemas/manifest.json describes a manifest";
    Error::new(Code::BAD_MANIFEST, format!("its manifest is not valid: {reason}"), help)
}

fn parse(section: &[u8]) -> Result<Value> {
    let end = section.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let json: Value = serde_json::from_str(&decode(&section[..end]).map_err(bad)?).map_err(bad)?;
    if depth(&json) > MOST_DEPTH {
        return Err(bad(format_args!("it nests more than {MOST_DEPTH} deep")));
    }
    Ok(json)
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(map) => 1 + map.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

fn modified(file: &File) -> Option<SystemTime> {
    file.metadata().ok()?.modified().ok()
}

type Checked = (Arc<Manifest>, Arc<Schema>, Offering);

fn check(json: &Value) -> Result<Checked> {
    // First, because another ABI's manifest may have other keys.
    let ours = u64::from(abi::ABI_VERSION);
    if let Some(theirs) = json["abi"].as_u64().filter(|&theirs| theirs != ours) {
        let help = if theirs > ours { "upgrade hotbay" } else { "upgrade the plugin" };
        let message = format!("it speaks ABI {theirs}, and this host speaks ABI {ours}");
        return Err(Error::new(Code::ABI_MISMATCH, message, help));
    }
    if !json.is_object() {
        return Err(bad("it is not a JSON object"));
    }
    let manifest: Manifest = serde_path_to_error::deserialize(json).map_err(bad)?;
    let id = manifest.id.as_bytes();
    let plain = |c: &u8| c.is_ascii_lowercase() || c.is_ascii_digit() || b"-_".contains(c);
    if !id.first().is_some_and(u8::is_ascii_lowercase) || id.len() > 64 || !id.iter().all(plain) {
        let shown: String = manifest.id.chars().take(80).collect();
        return Err(bad(format_args!(
            "the id {shown:?} must be up to 64 of a-z, 0-9, - and _, starting with a letter"
        )));
    }
    let schema = Schema::new(&manifest.config_schema)
        .map_err(|why| bad(format_args!("in `config_schema`, {why}")))?;
    let ops = Offering::of(&manifest).map_err(bad)?;
    Ok((Arc::new(manifest), Arc::new(schema), ops))
}
