//! One test's own folders.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hotbay::{Builder, Host};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Events, Ran, Running, built_library, hotbay_path};

/// A plugin directory, a config file, and places for caches and private copies.
///
/// Dropping it fails the test if a [`Fixture`](crate::Fixture) that ran from it saw the host break
/// one of the ABI's rules.
pub struct Site {
    folder: TempDir,
    is_isolated: bool,
}

thread_local! {
    static STAYS_IN_PROCESS: Cell<bool> = const { Cell::new(false) };
}

/// Whether the calling test's sites isolate their backends. `HOTBAY_TEST_ISOLATED` asks for that, so
/// that one body of tests runs both ways.
pub fn is_isolated_run() -> bool {
    std::env::var_os("HOTBAY_TEST_ISOLATED").is_some() && !STAYS_IN_PROCESS.get()
}

/// Keeps the calling test's backends in the program's process, even in an isolated run.
pub fn stay_in_process(_because: &str) {
    STAYS_IN_PROCESS.set(true);
}

impl Site {
    /// Empty, with a config that keeps every file inside the site.
    #[expect(clippy::new_without_default)]
    pub fn new() -> Self {
        Self::with_isolation(is_isolated_run())
    }

    /// For a test of workers.
    pub fn isolated() -> Self {
        Self::with_isolation(true)
    }

    fn with_isolation(is_isolated: bool) -> Self {
        let folder = tempfile::Builder::new().prefix("hotbay-test-").tempdir().unwrap();
        let site = Self { folder, is_isolated };
        ["plugins", "tmp"].iter().for_each(|dir| fs::create_dir(site.path(dir)).unwrap());
        site.configure(json!({}));
        site
    }

    /// With the real CPU plugin in it.
    pub fn with_cpu() -> Self {
        Self::new().and_cpu()
    }

    /// Puts the real CPU plugin in it.
    pub fn and_cpu(self) -> Self {
        self.install("libhotbay_cpu.so", &fs::read(built_library("hotbay_cpu")).unwrap());
        self
    }

    /// Compiled kernels, shared by all tests so that each is compiled once.
    pub fn kernel_cache() -> PathBuf {
        hotbay_path().with_file_name("test-cache")
    }

    /// A path inside the site.
    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(relative)
    }

    /// A path inside the plugin directory.
    pub fn plugin(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path("plugins").join(name)
    }

    /// Writes a file whole, by renaming it into place.
    pub fn put(&self, path: &Path, bytes: &[u8]) {
        fs::write(self.path("incoming"), bytes).unwrap();
        fs::rename(self.path("incoming"), path).unwrap();
    }

    /// [`put`](Self::put)s a file in the plugin directory.
    pub fn install(&self, name: &str, bytes: &[u8]) -> PathBuf {
        self.put(&self.plugin(name), bytes);
        self.plugin(name)
    }

    /// Replaces the config file. The site's own places are added unless `config` names others.
    ///
    /// A debug build takes seconds over the trial's cases, so they are left out unless `config` has
    /// `trial_seconds`.
    pub fn configure(&self, mut config: Value) {
        let keys = config.as_object_mut().unwrap();
        keys.entry("cache_dir").or_insert(json!("cache"));
        keys.entry("state_dir").or_insert(json!("state"));
        keys.entry("trial_seconds").or_insert(json!(0));
        keys.entry("staging_dir").or_insert(json!("tmp"));
        if self.is_isolated {
            keys.entry("isolation").or_insert(json!("process"));
        }
        self.put(&self.path("config.json"), config.to_string().as_bytes());
    }

    /// A host on this site that probes with the real command and has no built-in backend.
    pub fn builder(&self) -> Builder {
        let builder = Host::builder().builtin(false).probe_command(hotbay_path(), &[]);
        builder.plugin_dir(self.path("plugins")).config_file(self.path("config.json"))
    }

    /// [`builder`](Self::builder) with no trial in a child process, so every fault reaches the host.
    pub fn builder_without_trial(&self) -> Builder {
        self.builder().without_probe()
    }

    /// Starts [`builder`](Self::builder), watching, and waits for its first scan to settle.
    pub fn host(&self) -> (Host, Events) {
        Events::start(self.builder().watch(true))
    }

    /// The real command, with this site's plugins and config, and nothing of the user's.
    pub fn command(&self, args: &[&str]) -> Command {
        self.wrapped(&[], args)
    }

    /// [`command`](Self::command), run by another program such as `taskset`.
    pub fn wrapped(&self, wrapper: &[&str], args: &[&str]) -> Command {
        let hotbay = hotbay_path();
        let mut words =
            wrapper.iter().copied().chain([hotbay.to_str().unwrap()]).chain(args.iter().copied());
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(self.folder.path());
        for name in [
            "RUST_LOG",
            "XDG_CONFIG_HOME",
            "XDG_DATA_HOME",
            "XDG_CACHE_HOME",
            "XDG_RUNTIME_DIR",
            "XDG_STATE_HOME",
            "HOTBAY_STATE_DIR",
        ] {
            command.env_remove(name);
        }
        command
            .env("HOME", self.path("home"))
            .env("TMPDIR", self.path("tmp"))
            .env("HOTBAY_PLUGINS", self.path("plugins"))
            .env("HOTBAY_CONFIG", self.path("config.json"))
            .env("HOTBAY_CACHE_DIR", Self::kernel_cache());
        command
    }

    /// Runs [`command`](Self::command) to its end.
    pub fn run(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.command(args))
    }

    /// Starts `hotbay run --json` with more arguments.
    pub fn serve(&self, args: &[&str]) -> Running {
        Running::start(&mut self.command(&[&["run", "--json"], args].concat()))
    }

    /// The other processes that have mapped a plugin of this site's: its workers, and any trial.
    pub fn workers(&self) -> Vec<u32> {
        let (staging, all) = (self.path("tmp"), fs::read_dir("/proc").unwrap().flatten());
        let pids = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let has_plugin = |pid: &u32| {
            let maps = fs::read_to_string(format!("/proc/{pid}/maps"));
            maps.is_ok_and(|maps| maps.contains(staging.to_str().unwrap()))
        };
        pids.filter(|pid| *pid != std::process::id()).filter(has_plugin).collect()
    }

    /// Asserts that no fixture has seen the host break one of the ABI's rules so far.
    #[track_caller]
    pub fn assert_rules_kept(&self) {
        if let Some(report) = self.broken_rules() {
            panic!("{report}");
        }
    }

    fn broken_rules(&self) -> Option<String> {
        let lines = fs::read_to_string(self.path("broken-rules")).ok()?;
        let distinct: BTreeSet<_> = lines.lines().collect();
        Some(format!("the host broke the ABI's rules: {distinct:#?}"))
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.assert_rules_kept();
        } else if let Some(report) = self.broken_rules() {
            // It may be the cause of the failure that is under way.
            eprintln!("{report}");
        }
    }
}
