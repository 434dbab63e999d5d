//! Setting a host up.

mod install;

use std::path::PathBuf;
use std::sync::Arc;

use hotbay_cpu_backend::Cpu;
use hotbay_plugin_api::{Backend, abi, entry_point};
use serde_json::{Value, json};

pub use install::Installed;

use super::Host;
use super::core::Core;
use crate::catalog::Plugin;
use crate::compute::Context;
use crate::config::{Document, Isolation, Settings, Sources};
use crate::error::{Code, Error, Result};
use crate::observe::{Bus, Subscription};
use crate::policy::Policy;
use crate::probe::ProbeCommand;
use crate::quarantine::Quarantine;
use crate::supervisor::{self, Options, Survey};
use crate::trial::own_probe_command;

/// Sets up a [`Host`]. What is set here overrides the environment and the config file.
#[must_use]
pub struct Builder {
    sources: Sources,
    options: Options,
    builtin: bool,
    providers: Vec<(&'static str, abi::Query)>,
    bus: Arc<Bus>,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            sources: Sources::default(),
            options: Options {
                check: None,
                probe: own_probe_command(),
                runs_trials: true,
                watch: false,
                auto_start: true,
            },
            builtin: true,
            providers: Vec::new(),
            bus: Arc::default(),
        }
    }
}

impl Builder {
    /// Adds a folder to search. With none, the host uses `HOTBAY_PLUGINS`, else the config's
    /// `plugin_dirs`, else `plugins` beside the executable and in the user's data directory.
    pub fn plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.sources.plugin_dirs.push(dir.into());
        self
    }

    /// Adds a folder that a Python package has installed. It is searched after the others, and replaces none.
    #[doc(hidden)]
    pub fn package_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.sources.package_dirs.push(dir.into());
        self
    }

    /// Names the config file. By default it is `HOTBAY_CONFIG`, else `hotbay/config.json` in the
    /// user's config directory, if that exists.
    pub fn config_file(mut self, file: impl Into<PathBuf>) -> Self {
        self.sources.document = Some(Document::File(file.into()));
        self
    }

    /// Gives the config itself, in place of any file. Relative paths start at the current
    /// directory.
    pub fn config(mut self, config: Value) -> Self {
        self.sources.document = Some(Document::Value(config));
        self
    }

    /// Sets which devices the program may be given.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.sources.policy = Some(policy);
        self
    }

    /// Follows the plugin directories and the config file, swapping backends as they change.
    /// It is off at first.
    pub fn watch(mut self, watch: bool) -> Self {
        self.options.watch = watch;
        self
    }

    /// Whether to include the compiled-in CPU backend, which any file with the id `cpu` outranks.
    /// It is on at first.
    pub fn builtin(mut self, builtin: bool) -> Self {
        self.builtin = builtin;
        self
    }

    /// Whether the host starts what it finds. If not, each plugin waits for [`Host::step`] or
    /// [`Host::reload`]. It is on at first.
    pub fn auto_start(mut self, auto_start: bool) -> Self {
        self.options.auto_start = auto_start;
        self
    }

    /// Runs trials and workers in this program, which must call [`probe_hook`](crate::probe_hook) as
    /// the `hotbay` command does. It serves a program that cannot call that itself, and should be of
    /// the same release of hotbay.
    pub fn probe_command(mut self, program: impl Into<PathBuf>, args: &[&str]) -> Self {
        let args = args.iter().map(Into::into).collect();
        self.options.probe = Some(ProbeCommand { program: Some(program.into()), args });
        self
    }

    /// Sets the program's own check of each build, which can refuse what the trial lets through: a
    /// model that gives other tokens, say. It replaces any check that was set before.
    ///
    /// `check` gets a context on each device of a generation that has started and serves nobody yet.
    /// That includes the first generation and built-in backends, but not a build that the host goes
    /// back to. The serving generation works meanwhile, so `check` can compare the two.
    ///
    /// It runs on one of the host's threads, within `timeout_seconds`. An error or a panic refuses the
    /// build. It must drop all that it makes from the context, and must not wait for the host, as
    /// [`Host::reload`] does.
    ///
    /// ```
    /// let builder = hotbay::Host::builder().check(|candidate| {
    ///     let stream = candidate.create_stream()?;
    ///     let (thirds, mut sum) = (stream.upload(&[1.0_f32 / 3.0; 3000])?, stream.alloc::<f32>(1)?);
    ///     stream.sum(&thirds, &mut sum)?;
    ///     match stream.download(&sum)?[0] {
    ///         sum if (sum - 1000.0).abs() < 0.01 => Ok(()),
    ///         sum => Err(format!("3000 thirds make {sum}").into()),
    ///     }
    /// });
    /// # builder.start()?.accelerators().best()?;
    /// # Ok::<(), hotbay::Error>(())
    /// ```
    pub fn check(
        mut self,
        check: impl Fn(&Context) -> Result<(), Box<dyn std::error::Error + Send + Sync>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.options.check = Some(Arc::new(check));
        self
    }

    /// Whether a build that crashes the process is quarantined, unless the config says otherwise. It
    /// is off at first, since it takes handlers for the signals of a crash. They pass each signal on
    /// to the handler that was there before.
    pub fn remember_crashes(mut self, remember: bool) -> Self {
        self.sources.remember_crashes = remember;
        self
    }

    /// Whether backends run in worker processes, where they may crash or hang without ending the
    /// program. It sets the config's `isolation`, to which a plugin's own is an exception.
    ///
    /// It needs Linux, and [`probe_hook`](crate::probe_hook) or
    /// [`probe_command`](Self::probe_command).
    pub fn isolate(mut self, isolate: bool) -> Self {
        self.sources.isolation = Some(if isolate { Isolation::Process } else { Isolation::None });
        self
    }

    /// For `hotbay quarantine`.
    #[doc(hidden)]
    pub fn quarantine(&self) -> Result<Quarantine> {
        Quarantine::of(&*self.settings()?)
    }

    /// Loads files with no trial. It is for `hotbay check`, whose process is itself a trial.
    #[doc(hidden)]
    pub fn without_probe(mut self) -> Self {
        self.options.runs_trials = false;
        self
    }

    /// Adds a backend that is compiled into the program. Any file with its id outranks it.
    pub fn provider<B: Backend>(mut self) -> Self {
        self.providers.push((B::MANIFEST, entry_point::<B>()));
        self
    }

    /// Every event of the host, from its first.
    pub fn subscribe(&self) -> Subscription {
        self.bus.subscribe()
    }

    fn survey(&self) -> Result<(Survey, Option<Error>)> {
        let cpu = self.builtin.then(|| (Cpu::MANIFEST, entry_point::<Cpu>()));
        let built_in = cpu
            .iter()
            .chain(&self.providers)
            .map(|&(manifest, query)| Plugin::built_in(manifest, query).map(Arc::new));
        Survey::new(self.sources.clone().resolved(), built_in.collect::<Result<_>>()?)
    }

    /// Reads the config and the manifests, and starts the backends on other threads.
    ///
    /// It fails if the config is wrong, in the host's keys or in any plugin's section. A file that
    /// is refused, or a backend that cannot start, is only reported.
    pub fn start(self) -> Result<Host> {
        let (survey, refusal) = self.survey()?;
        if let Some(error) = refusal {
            return Err(error);
        }
        let (shared, supervisor) = supervisor::start(survey, self.bus, self.options)?;
        Ok(Host { core: Arc::new(Core::new(shared)), supervisor: Some(supervisor) })
    }

    /// The JSON Schema of one plugin's settings; or, with no id, of the whole config file with
    /// that of each plugin found in its place. It runs no plugin's code.
    pub fn config_schema(&self, id: Option<&str>) -> Result<Value> {
        let (survey, _) = self.survey()?;
        let catalog = survey.catalog();
        let schema_of = |id: &str| {
            let admitted = catalog.candidates(id).first().map(|best| best.plugin.clone());
            let plugin = admitted.or_else(|| catalog.entries_of(id).first()?.plugin.clone())?;
            Some(plugin.manifest.config_schema.clone())
        };
        if let Some(id) = id {
            return schema_of(id).ok_or_else(|| {
                let help =
                    format!("the ids found are: {}", catalog.ids().collect::<Vec<_>>().join(", "));
                Error::new(Code::UNKNOWN_PLUGIN, format!("no plugin has the id \"{id}\""), help)
            });
        }
        let mut whole = Settings::json_schema();
        let plugins = &mut whole["properties"]["plugins"];
        for (id, mut schema) in catalog.ids().filter_map(|id| Some((id, schema_of(id)?))) {
            // With an id of its own, its references still start at its own root.
            schema
                .as_object_mut()
                .map(|keys| keys.entry("$id").or_insert(json!(format!("urn:hotbay:config:{id}"))));
            let mut section = plugins["additionalProperties"].clone();
            section["properties"]["config"] = schema;
            plugins["properties"][id] = section;
        }
        Ok(whole)
    }
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder").field("sources", &self.sources).finish_non_exhaustive()
    }
}
