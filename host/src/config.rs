//! The host's settings: where they come from, and whether they are valid.

mod effort;
mod schema;
mod settings;
mod text;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

pub(crate) use schema::{Problem, Schema, nearest};
pub(crate) use settings::{Isolation, Rollout, Settings};
pub(crate) use text::{MOST_DEPTH, decode};

use crate::error::{Code, Error, Result};
use crate::policy::Policy;

/// The largest config file, in bytes.
const MOST_BYTES: u64 = 1 << 20;

/// Where the settings come from, and what the program sets over them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sources {
    pub(crate) document: Option<Document>,
    pub(crate) plugin_dirs: Vec<PathBuf>,
    pub(crate) package_dirs: Vec<PathBuf>,
    pub(crate) policy: Option<Policy>,
    pub(crate) isolation: Option<Isolation>,
    /// Unlike the others, it gives way to the config.
    pub(crate) remember_crashes: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Document {
    File(PathBuf),
    /// The user's own file, which need not exist.
    DefaultFile(PathBuf),
    Value(Value),
}

/// Settings, and what was wrong with them. Defaults stand in for the wrong parts, so that the
/// plugins' sections can still be checked and every problem reported at once.
pub(crate) struct Draft {
    pub(crate) settings: Arc<Settings>,
    pub(crate) problems: Vec<Problem>,
}

impl Sources {
    /// Fills what the program left open from the environment, and makes the paths absolute.
    pub(crate) fn resolved(mut self) -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        if self.plugin_dirs.is_empty() {
            let list = variable("HOTBAY_PLUGINS").unwrap_or_default();
            // An empty entry would mean the current directory.
            self.plugin_dirs
                .extend(std::env::split_paths(&list).filter(|dir| dir != Path::new("")));
        }
        self.plugin_dirs
            .iter_mut()
            .chain(&mut self.package_dirs)
            .for_each(|dir| *dir = absolute(dir));
        self.document =
            match self.document.or_else(|| Some(Document::File(variable("HOTBAY_CONFIG")?.into())))
            {
                Some(Document::File(path)) => Some(Document::File(absolute(&path))),
                None => directories::BaseDirs::new().map(|user| {
                    Document::DefaultFile(user.config_dir().join("hotbay").join("config.json"))
                }),
                other => other,
            };
        self
    }

    /// The config file's place, whether or not it exists.
    pub(crate) fn file(&self) -> Option<&Path> {
        match &self.document {
            Some(Document::File(path) | Document::DefaultFile(path)) => Some(path),
            _ => None,
        }
    }

    /// The config file's bytes, if there is such a file.
    pub(crate) fn read(&self) -> Result<Option<Vec<u8>>> {
        let Some(path) = self.file() else { return Ok(None) };
        let mut bytes = Vec::new();
        let read = crate::file::open_regular(path)
            .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
        let refuse = |reason: String, help| {
            Err(Error::new(Code::BAD_CONFIG, reason, help).about(path.display()))
        };
        match read {
            Err(_) if matches!(self.document, Some(Document::DefaultFile(_))) && !path.exists() => {
                Ok(None)
            }
            Err(error) => refuse(error.to_string(), "check the config file's path and permissions"),
            Ok(size) if size as u64 > MOST_BYTES => {
                refuse("it is over 1 MiB".to_owned(), "is this the right file?")
            }
            Ok(_) => Ok(Some(bytes)),
        }
    }

    /// Makes settings of what [`read`](Self::read) returned.
    pub(crate) fn parse(&self, bytes: Option<&[u8]>) -> Result<Draft> {
        let (value, mut problems) = match (&self.document, bytes) {
            (Some(Document::Value(value)), _) => (value.clone(), Vec::new()),
            (_, bytes) => text::parse(bytes.unwrap_or_default())
                .map_err(|problem| self.refusal(&[problem]))?,
        };
        let file = self.file().filter(|_| bytes.is_some());
        let base =
            file.and_then(Path::parent).map_or_else(|| absolute(Path::new(".")), Path::to_owned);
        let mut settings = Settings::from_value(value, &base, &mut problems);
        settings.file = file.map(Path::to_owned);
        settings.policy = self.policy.unwrap_or(settings.policy);
        settings.isolation = self.isolation.unwrap_or(settings.isolation);
        if cfg!(windows) {
            problems.extend(settings.refuse_isolation());
        }
        settings.remember_crashes.get_or_insert(self.remember_crashes);
        settings.package_dirs = self.package_dirs.clone();
        if !self.plugin_dirs.is_empty() {
            settings.plugin_dirs = Some(self.plugin_dirs.clone());
        }
        Ok(Draft { settings: Arc::new(settings), problems })
    }

    /// One error that lists all of `problems`.
    pub(crate) fn refusal(&self, problems: &[Problem]) -> Error {
        let subject =
            self.file().map_or_else(|| "the config".to_owned(), |path| path.display().to_string());
        Problem::refusal(problems).about(subject)
    }
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}
