//! One file of the quarantine.
//!
//! Its name alone says what is quarantined: `<hash>.json` for every config, or
//! `<hash>-<config's hash>.json` for one. So a file that is damaged, or of a later format, still
//! keeps its build out.

use std::io::Read;
use std::path::Path;
use std::time::SystemTime;

use semver::Version;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::catalog::{Candidate, Plugin};
use crate::config::decode;
use crate::error::{Code, Error, Result};
use crate::file::open_regular;

/// The version of the files' format.
const FORMAT: u64 = 1;
/// A larger file is damaged.
const MOST_BYTES: u64 = 64 << 10;
/// A reason quotes a backend, so it is cut to this many characters.
const LONGEST_REASON: usize = 2000;

/// A quarantined build. It is public for the command alone, and may change in any release.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The hash of its file.
    pub sha256: String,
    /// The hash of the settings with which it must not run; none for any settings.
    pub config_sha256: Option<String>,
    /// Its id, if that is known.
    pub id: Option<String>,
    /// Its version, likewise.
    pub version: Option<Version>,
    /// Where its file was, likewise.
    pub path: Option<String>,
    /// When it was quarantined, as RFC 3339 writes it.
    pub time: Option<String>,
    /// Why.
    pub reason: String,
}

#[derive(Serialize, Deserialize)]
struct Versioned<R> {
    format: u64,
    #[serde(flatten)]
    record: R,
}

fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

fn config_hash(candidate: &Candidate) -> String {
    format!("{:x}", Sha256::digest(&candidate.config))
}

impl Record {
    /// A record for any config, of the build that `name` stands for: its hash, or else its file.
    pub fn named(name: &Path, reason: &str) -> Result<Self> {
        match name.to_str().map(str::to_ascii_lowercase).filter(|text| is_hash(text)) {
            Some(sha256) => Ok(Self { sha256, ..Self::default() }.for_reason(reason)),
            None if !name.exists() => {
                let message = format!("{} is neither a file nor a whole hash", name.display());
                Err(Error::invalid(message, "`hotbay list --json` shows each file and its hash"))
            }
            None => Ok(Self::of_plugin(&Plugin::read(name)?).for_reason(reason)),
        }
    }

    /// A record of a build from a file, with the config that it has.
    pub(crate) fn of(candidate: &Candidate, reason: &str) -> Self {
        let config_sha256 = Some(config_hash(candidate));
        Self { config_sha256, ..Self::of_plugin(&candidate.plugin) }.for_reason(reason)
    }

    fn of_plugin(plugin: &Plugin) -> Self {
        Self {
            sha256: plugin.sha256().unwrap_or_default().to_owned(),
            id: Some(plugin.manifest.id.clone()),
            version: Some(plugin.manifest.version.clone()),
            path: Some(plugin.subject()),
            ..Self::default()
        }
    }

    fn for_reason(self, reason: &str) -> Self {
        self.dated(SystemTime::now(), reason)
    }

    pub(super) fn dated(self, time: SystemTime, reason: &str) -> Self {
        let time = humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH));
        let reason = reason.chars().take(LONGEST_REASON).collect();
        Self { time: Some(time.to_string()), reason, ..self }
    }

    pub(super) fn covers(&self, candidate: &Candidate) -> bool {
        candidate.plugin.sha256() == Some(&self.sha256)
            && self.config_sha256.as_ref().is_none_or(|hash| *hash == config_hash(candidate))
    }

    pub(super) fn refusal(&self) -> Error {
        let help = format!("replace the file, or run `hotbay quarantine remove {}`", self.sha256);
        Error::new(Code::QUARANTINED, format!("it is quarantined: {}", self.reason), help)
    }

    pub(super) fn file_name(&self) -> String {
        match &self.config_sha256 {
            Some(config) => format!("{}-{config}.json", self.sha256),
            None => format!("{}.json", self.sha256),
        }
    }

    pub(super) fn to_json(&self) -> String {
        let file = Versioned { format: FORMAT, record: self };
        serde_json::to_string_pretty(&file).expect("a record is plain data") + "\n"
    }

    pub(super) fn from_json(source: impl Read) -> Result<Self, String> {
        let mut bytes = Vec::new();
        source.take(MOST_BYTES + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
        if bytes.len() as u64 > MOST_BYTES {
            return Err("it is over 64 KiB".to_owned());
        }
        let text = decode(&bytes).map_err(|error| error.to_string())?;
        let Versioned { format, record } =
            serde_json::from_str::<Versioned<serde_json::Value>>(&text)
                .map_err(|it| it.to_string())?;
        if format != FORMAT {
            return Err(format!("it has format {format}, and this release knows format {FORMAT}"));
        }
        serde_json::from_value(record).map_err(|error| error.to_string())
    }

    /// Whether its hashes are hashes, and so are fit for a file's name.
    pub(super) fn is_well_named(&self) -> bool {
        is_hash(&self.sha256) && self.config_sha256.as_deref().is_none_or(is_hash)
    }

    /// Returns what the file quarantines, and what is wrong with it.
    pub(super) fn read(path: &Path) -> (Option<Self>, Option<Error>) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        // Drafts are hidden, and editors leave files with other endings.
        let Some(stem) = name.strip_suffix(".json").filter(|_| !name.starts_with('.')) else {
            return (None, None);
        };
        let warning = |problem: String, help| {
            Some(Error::new(Code::UNREADABLE, problem, help).about(path.display()))
        };
        let (sha256, config) = stem.split_once('-').map_or((stem, None), |(a, b)| (a, Some(b)));
        let (sha256, config_sha256) = (sha256.to_owned(), config.map(str::to_owned));
        let named = Self { sha256, config_sha256, ..Self::default() };
        if !named.is_well_named() {
            let problem = "it quarantines nothing, since its name is no build's hash".to_owned();
            return (None, warning(problem, "delete it, and use `hotbay quarantine add`"));
        }
        match open_regular(path).map_err(|error| error.to_string()).and_then(Self::from_json) {
            Ok(record) => {
                let Self { sha256, config_sha256, .. } = named;
                (Some(Self { sha256, config_sha256, ..record }), None)
            }
            // Another process has just removed it.
            Err(_) if path.symlink_metadata().is_err() => (None, None),
            Err(problem) => {
                let problem = format!("this record of the quarantine cannot be read: {problem}");
                let help =
                    "its build stays quarantined until `hotbay quarantine remove` deletes it";
                let reason = "the reason cannot be read".to_owned();
                (Some(Self { reason, ..named }), warning(problem, help))
            }
        }
    }
}
