//! The keys of the config file. Their schema is derived from these types.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use schemars::JsonSchema;
use semver::VersionReq;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Problem, Schema};
use crate::policy::Policy;

/// Settings of a hotbay host. Relative paths start at this file.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "hotbay's config file")]
pub(crate) struct Settings {
    /// For editors; hotbay ignores it.
    #[serde(rename = "$schema")]
    schema: Option<String>,
    /// The folders to search. By default `plugins` beside the executable, and `hotbay/plugins`
    /// in the user's data directory.
    #[schemars(extend("items" = { "type": "string", "format": "path", "minLength": 1 }))]
    pub(super) plugin_dirs: Option<Vec<PathBuf>>,
    /// Which devices a program may be given.
    #[schemars(with = "String", extend("enum" = ["prefer-gpu", "require-gpu", "cpu-only"]))]
    pub(crate) policy: Policy,
    /// The longest that a step of a trial, a lifecycle step or a health check may take.
    pub(crate) timeout_seconds: Seconds,
    /// The longest that a swap or a stop waits for queued work.
    pub(crate) drain_seconds: Seconds,
    /// The time between health checks.
    pub(crate) health_seconds: Seconds,
    /// The time between metrics events.
    pub(crate) metrics_seconds: Seconds,
    /// The time between rescans of a watching host, which find what file events miss.
    pub(crate) rescan_seconds: Seconds,
    /// The wait before a failed backend is tried again. It doubles each time, up to 128 times this.
    pub(crate) retry_seconds: Seconds,
    /// The longest that a trial runs cases on one device. With 0, only the known answers are checked,
    /// in the trial and in health checks.
    trial_seconds: SecondsOrOff,
    /// How long a new build is watched, from when it first serves. 0 turns rollback off.
    probation_seconds: SecondsOrOff,
    /// Refuse a build that is this many times slower than the serving one on the shapes in use.
    #[schemars(range(min = 1))]
    max_slowdown: Option<f64>,
    /// Refuse a build whose trial could not be run. Otherwise it gives a warning.
    require_trial: bool,
    /// With "process", each generation runs in a worker process, and may crash or hang without ending
    /// the program. Linux only.
    pub(super) isolation: Isolation,
    /// Kill an isolated backend's worker if its queued work makes no progress for this long.
    work_timeout_seconds: Option<Seconds>,
    /// Quarantine a build that crashes the process. By default the command does, and a program that
    /// embeds the host does not.
    pub(crate) remember_crashes: Option<bool>,
    /// Where the quarantine is kept. By default HOTBAY_STATE_DIR, or else the user's state directory.
    #[schemars(length(min = 1), extend("format" = "path"))]
    pub(crate) state_dir: Option<PathBuf>,
    /// The first choice of folder for private copies of plugins. It must allow execution.
    #[schemars(length(min = 1), extend("format" = "path"))]
    pub(crate) staging_dir: Option<PathBuf>,
    /// Where passed trials are remembered. By default HOTBAY_CACHE_DIR, or else the user's cache
    /// directory.
    #[schemars(length(min = 1), extend("format" = "path"))]
    pub(crate) cache_dir: Option<PathBuf>,
    /// Load plugins even from files and folders that every user may write to.
    pub(crate) allow_world_writable: bool,
    /// Each plugin's settings, by id.
    pub(crate) plugins: BTreeMap<String, PluginSettings>,
    /// Folders that installed packages bring. They are searched last.
    #[serde(skip)]
    pub(super) package_dirs: Vec<PathBuf>,
    #[serde(skip)]
    pub(crate) file: Option<PathBuf>,
    /// Where relative paths start.
    #[serde(skip)]
    pub(crate) base: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(inline)]
pub(crate) struct Seconds(#[schemars(range(min = 0.001, max = 31_536_000))] f64);

impl Seconds {
    pub(crate) fn get(self) -> Duration {
        Duration::from_secs_f64(self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(inline)]
struct SecondsOrOff(#[schemars(range(min = 0, max = 31_536_000))] f64);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(crate) enum Isolation {
    None,
    Process,
}

/// The rules by which one plugin's new builds get in, and stay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rollout {
    pub(crate) trial: Duration,
    pub(crate) probation: Duration,
    pub(crate) max_slowdown: Option<f64>,
    pub(crate) require_trial: bool,
    pub(crate) compares: bool,
    pub(crate) isolation: Isolation,
    pub(crate) work_timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(inline)]
pub(crate) struct PluginSettings {
    /// Whether to load it.
    pub(crate) enabled: bool,
    /// The versions that may run, as Cargo writes them: `^1.2`, or `=1.2.3` to pin one.
    #[schemars(with = "Option<String>")]
    pub(crate) version: Option<VersionReq>,
    /// The hashes of the only files and bundles that may run.
    #[schemars(inner(pattern(r"^[0-9a-fA-F]{64}$")))]
    pub(crate) sha256: Option<Vec<String>>,
    /// Capabilities that it must have, such as `f64`, `matmul` or `jit`.
    pub(crate) requires: Vec<String>,
    /// Ranks its devices against all others, whatever their kinds. The higher is chosen first, and a
    /// plugin without one counts as 0. It replaces the priority that the plugin gives its devices, and
    /// the one that it gives its named ops.
    #[schemars(range(min = -1_000_000, max = 1_000_000))]
    pub(crate) priority: Option<i32>,
    /// Compare its named ops with the providers that serve. Turn it off for a build that mends a result.
    compare: bool,
    /// Overrides the host's `trial_seconds`.
    trial_seconds: Option<SecondsOrOff>,
    /// Overrides the host's `probation_seconds`.
    probation_seconds: Option<SecondsOrOff>,
    /// Overrides the host's `max_slowdown`.
    #[schemars(range(min = 1))]
    max_slowdown: Option<f64>,
    /// Overrides the host's `require_trial`.
    require_trial: Option<bool>,
    /// Overrides the host's `isolation`.
    isolation: Option<Isolation>,
    /// Overrides the host's `work_timeout_seconds`.
    work_timeout_seconds: Option<Seconds>,
    /// The plugin's own settings, as its schema describes them.
    pub(crate) config: Map<String, Value>,
}

impl Default for PluginSettings {
    fn default() -> Self {
        Self {
            enabled: true,
            version: None,
            sha256: None,
            requires: Vec::new(),
            priority: None,
            compare: true,
            trial_seconds: None,
            probation_seconds: None,
            max_slowdown: None,
            require_trial: None,
            isolation: None,
            work_timeout_seconds: None,
            config: Map::new(),
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            schema: None,
            plugin_dirs: None,
            policy: Policy::default(),
            timeout_seconds: Seconds(30.0),
            drain_seconds: Seconds(10.0),
            health_seconds: Seconds(10.0),
            metrics_seconds: Seconds(60.0),
            rescan_seconds: Seconds(5.0),
            retry_seconds: Seconds(2.0),
            trial_seconds: SecondsOrOff(10.0),
            probation_seconds: SecondsOrOff(600.0),
            max_slowdown: None,
            require_trial: false,
            isolation: Isolation::None,
            work_timeout_seconds: None,
            remember_crashes: None,
            state_dir: None,
            staging_dir: None,
            cache_dir: None,
            allow_world_writable: false,
            plugins: BTreeMap::new(),
            package_dirs: Vec::new(),
            file: None,
            base: PathBuf::new(),
        }
    }
}

impl Settings {
    pub(crate) fn json_schema() -> Value {
        schemars::schema_for!(Self).to_value()
    }

    /// Reads what is right in `value`, and adds the rest to `problems`.
    pub(super) fn from_value(mut value: Value, base: &Path, problems: &mut Vec<Problem>) -> Self {
        static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
            Schema::new(&Settings::json_schema()).expect("the derived schema is valid")
        });
        if value.as_object().is_some_and(Map::is_empty) {
            return Self { base: base.to_owned(), ..Self::default() };
        }
        let mut wrong = SCHEMA.apply(&mut value, Path::new(""), "");
        for (id, plugin) in value["plugins"].as_object().into_iter().flatten() {
            if let Some(Err(error)) = plugin["version"].as_str().map(VersionReq::parse) {
                let message =
                    format!("{error}; write a requirement such as \"^1.2\" or \"=1.2.3\"");
                wrong.push(Problem::new(Problem::child("/plugins", id) + "/version", message));
            }
        }
        wrong.iter().for_each(|problem| remove_setting(&mut value, &problem.at));
        problems.append(&mut wrong);
        let mut settings: Self = serde_json::from_value(value).unwrap_or_else(|error| {
            if problems.is_empty() {
                problems.push(Problem::new("", error.to_string()));
            }
            Self::default()
        });
        // This is not left to the schema, since `base` need not be UTF-8 as JSON is.
        let Self { plugin_dirs, state_dir, staging_dir, cache_dir, .. } = &mut settings;
        let single = [state_dir, staging_dir, cache_dir].into_iter().flatten();
        for path in plugin_dirs.iter_mut().flatten().chain(single) {
            *path = base.join(&*path);
        }
        Self { base: base.to_owned(), ..settings }
    }

    pub(crate) fn plugin(&self, id: &str) -> PluginSettings {
        self.plugins.get(id).cloned().unwrap_or_default()
    }

    pub(crate) fn rollout(&self, id: &str) -> Rollout {
        let own = self.plugin(id);
        let span =
            |own: Option<SecondsOrOff>, hosts| Duration::from_secs_f64(own.unwrap_or(hosts).0);
        Rollout {
            trial: span(own.trial_seconds, self.trial_seconds),
            probation: span(own.probation_seconds, self.probation_seconds),
            max_slowdown: own.max_slowdown.or(self.max_slowdown),
            require_trial: own.require_trial.unwrap_or(self.require_trial),
            compares: own.compare,
            isolation: own.isolation.unwrap_or(self.isolation),
            work_timeout: own.work_timeout_seconds.or(self.work_timeout_seconds).map(Seconds::get),
        }
    }

    /// Turns isolation off wherever it is asked for, and returns a problem for each such place.
    pub(super) fn refuse_isolation(&mut self) -> Vec<Problem> {
        let own = self.plugins.iter_mut().filter_map(|(id, plugin)| {
            Some((Problem::child("/plugins", id), plugin.isolation.as_mut()?))
        });
        let all = [(String::new(), &mut self.isolation)].into_iter().chain(own);
        let message = "isolation needs Linux; remove this setting, and the flag `--isolate`";
        all.filter_map(|(at, isolation)| {
            let was = std::mem::replace(isolation, Isolation::None);
            (was == Isolation::Process).then(|| Problem::new(at + "/isolation", message))
        })
        .collect()
    }

    /// Whether the user named the folders, so that a missing one is worth a word.
    pub(crate) fn names_plugin_dirs(&self) -> bool {
        self.plugin_dirs.is_some()
    }

    pub(crate) fn plugin_dirs(&self) -> Vec<PathBuf> {
        [self.own_plugin_dirs(), self.package_dirs.clone()].concat()
    }

    /// The folders that are the user's to fill.
    pub(crate) fn own_plugin_dirs(&self) -> Vec<PathBuf> {
        self.plugin_dirs.clone().unwrap_or_else(|| {
            let beside =
                std::env::current_exe().ok().and_then(|exe| Some(exe.parent()?.to_owned()));
            let data = directories::BaseDirs::new().map(|user| user.data_dir().join("hotbay"));
            beside.into_iter().chain(data).map(|dir| dir.join("plugins")).collect()
        })
    }
}

/// Removes the host's key, or the plugin's key, that `pointer` lies within.
fn remove_setting(value: &mut Value, pointer: &str) {
    let depth = if pointer.starts_with("/plugins/") { 3 } else { 1 };
    let setting = pointer.split('/').take(depth + 1).collect::<Vec<_>>().join("/");
    if let Some((parent, key)) = setting.rsplit_once('/')
        && let Some(Value::Object(parent)) = value.pointer_mut(parent)
    {
        parent.remove(&key.replace("~1", "/").replace("~0", "~"));
    }
}
