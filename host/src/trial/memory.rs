//! Remembers that a build passed its trial, for as long as nothing has changed that the trial ran on.
//!
//! The key covers the build, its config, the processor, the system's kernel, NVIDIA's kernel module
//! and the loader's settings. The entry lists each library that the trial had loaded, drivers
//! included, and holds only while those files are the same.
//!
//! A failure is not remembered, but the shapes that were in use then are. A restart knows no shapes
//! yet, and must not let in a build that has failed on one. It may have no provider to compare a named op
//! with either, so a disagreement is remembered too.

use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, SystemTime};

use hotbay_cases::Case;
use hotbay_plugin_api::Cache;
use serde::{Deserialize, Serialize};

use super::protocol::{Findings, OpShape, PROTOCOL};
use crate::catalog::Candidate;
use crate::config::Settings;
use crate::error::SentError;

/// The variable that lists the folders in which the loader looks first.
const SEARCH_PATH: &str = if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" };
const VARIABLES: [&str; 4] = [SEARCH_PATH, "LD_PRELOAD", "GLIBC_TUNABLES", "CUDA_VISIBLE_DEVICES"];
const VERSION_FILES: [&str; 2] = ["/proc/sys/kernel/osrelease", "/proc/driver/nvidia/version"];
/// It says where the loader finds each of the system's libraries.
const LOADERS_INDEX: &str = "/etc/ld.so.cache";

pub(super) struct Memory {
    cache: Option<Cache>,
    key: String,
}

/// A file's size and modification time, if it exists. Both survive a container's restart.
type Stamp = Option<(u64, SystemTime)>;

#[derive(Serialize, Deserialize)]
enum Entry {
    Passed { findings: Findings, files: Vec<(OsString, Stamp)> },
    Failed(Suspects),
}

/// What is held against a build that has failed on a shape in use.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Suspects {
    pub(super) cases: Vec<Case>,
    pub(super) op_shapes: Vec<OpShape>,
    pub(super) disagreement: Option<SentError>,
}

fn stamp(path: &Path) -> Stamp {
    let metadata = path.metadata().ok()?;
    // A time before 1970 cannot be stored.
    Some((metadata.len(), metadata.modified().ok()?.max(SystemTime::UNIX_EPOCH)))
}

/// The processor's model and features.
#[cfg(target_arch = "x86_64")]
fn processor() -> impl std::fmt::Debug {
    let [basic, extended] = [1, 7].map(|leaf| {
        #[allow(unused_unsafe)]
        // SAFETY: every x86-64 processor has the instruction, and it answers for any leaf.
        unsafe {
            std::arch::x86_64::__cpuid_count(leaf, 0)
        }
    });
    // The first leaf's `ebx` is left out, since it names the core that asks.
    [basic.eax, basic.ecx, basic.edx, extended.ebx, extended.ecx, extended.edx]
}

#[cfg(not(target_arch = "x86_64"))]
fn processor() -> impl std::fmt::Debug {
    // SAFETY: `getauxval` has no precondition.
    #[cfg(unix)]
    unsafe {
        [libc::AT_HWCAP, libc::AT_HWCAP2].map(|kind| libc::getauxval(kind))
    }
}

impl Memory {
    pub(super) fn of(candidate: &Candidate, settings: &Settings, budget: Duration) -> Self {
        let cache = Cache::open(settings.cache_dir.as_deref(), "probes");
        let cache =
            cache.inspect_err(|error| tracing::debug!("trials are not cached: {error}")).ok();
        let plugin = &candidate.plugin;
        let trial = (env!("CARGO_PKG_VERSION"), PROTOCOL, budget, candidate.rollout.compares);
        // A bundle's hash covers its libraries.
        let siblings = if plugin.is_bundle() { &[] } else { plugin.siblings() };
        let build = (plugin.sha256(), siblings, &candidate.config);
        let versions = VERSION_FILES.map(|file| std::fs::read_to_string(file).ok());
        let machine = (processor(), versions, VARIABLES.map(std::env::var_os));
        Self { cache, key: format!("{trial:?} {build:?} {machine:?}") }
    }

    /// Returns the findings of a pass that still holds, and the shapes that a failure left suspect.
    pub(super) fn recall(&self) -> (Option<Findings>, Suspects) {
        let bytes = self.cache.as_ref().and_then(|cache| cache.get(&[self.key.as_bytes()]));
        match bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            Some(Entry::Passed { findings, files }) => {
                let holds = files.iter().all(|(path, then)| stamp(path.as_ref()) == *then);
                (holds.then_some(findings), Suspects::default())
            }
            Some(Entry::Failed(suspects)) => (None, suspects),
            None => Default::default(),
        }
    }

    /// `copies` is the folder of the host's private copies, which the key already covers.
    pub(super) fn keep(&self, findings: &Findings, copies: &Path) {
        let libraries =
            || findings.libraries.iter().map(Path::new).filter(|path| !path.starts_with(copies));
        // A library of the same name that turns up earlier on the search path would be loaded instead.
        let search_path = std::env::var_os(SEARCH_PATH).filter(|_| cfg!(unix)).unwrap_or_default();
        let rivals = std::env::split_paths(&search_path).filter(|_| !search_path.is_empty());
        let rivals = rivals
            .flat_map(|dir| libraries().filter_map(move |it| Some(dir.join(it.file_name()?))));
        let files = libraries().map(Path::to_owned).chain(rivals).chain([LOADERS_INDEX.into()]);
        let entry = Entry::Passed {
            findings: Findings {
                libraries: Vec::new(),
                uncompared: None,
                op_slowdown: None,
                ..findings.clone()
            },
            files: files.map(|path| (path.clone().into(), stamp(&path))).collect(),
        };
        self.store(&entry);
    }

    pub(super) fn keep_suspects(&self, suspects: Suspects) {
        self.store(&Entry::Failed(suspects));
    }

    fn store(&self, entry: &Entry) {
        let Some(cache) = &self.cache else { return };
        let kept = serde_json::to_vec(entry).map_err(Into::into);
        if let Err(error) = kept.and_then(|bytes| cache.put(&[self.key.as_bytes()], &bytes)) {
            tracing::debug!("a trial was not cached: {error}");
        }
    }
}
