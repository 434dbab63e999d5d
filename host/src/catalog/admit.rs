//! Whether the settings let a plugin run, and with what config.

use std::sync::Arc;

use hotbay_plugin_api::{BackendKind, Capabilities, OpMemory};
use serde_json::Value;

use super::Plugin;
use crate::config::{Problem, Rollout, Settings, nearest};
use crate::error::{Code, Error, Result};
use crate::policy::Policy;

/// A plugin that may run, with its checked and completed config.
#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    pub(crate) plugin: Arc<Plugin>,
    /// JSON text.
    pub(crate) config: String,
    pub(crate) requires: Vec<String>,
    pub(crate) rollout: Rollout,
}

impl Candidate {
    pub(crate) fn has_code_of(&self, other: &Self) -> bool {
        self.plugin.sha256() == other.plugin.sha256()
    }

    /// For two that have the same code. A bundle's hash covers its libraries, and a file's does not.
    pub(crate) fn has_libraries_of(&self, other: &Self) -> bool {
        self.plugin.is_bundle() || self.plugin.siblings() == other.plugin.siblings()
    }

    /// Whether what one of them did, the other would do.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        // Probation has no say in whether a build gets in.
        let rules = Rollout { probation: other.rollout.probation, ..self.rollout };
        self.has_code_of(other)
            && rules == other.rollout
            && (&self.config, &self.requires) == (&other.config, &other.requires)
            && self.has_libraries_of(other)
    }

    /// Fails unless `can` has all that the config requires.
    pub(crate) fn check_requirements(&self, can: &Capabilities) -> Result<()> {
        let Some(missing) = self.requires.iter().find(|name| !can.has(name)) else { return Ok(()) };
        let help = match nearest(missing, can.names())
            .filter(|_| !Capabilities::cuda().has(missing))
        {
            Some(name) => format!("did you mean \"{name}\"? Else use a build that has it"),
            None => "use a build or a device that has it, or take it out of `requires`".to_owned(),
        };
        let message = format!("it lacks \"{missing}\", which the config requires");
        Err(Error::new(Code::MISSING_CAPABILITY, message, help))
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Refusal {
    /// The config or the policy wants no such backend.
    Disabled,
    Rejected(Error),
    /// It is no plugin, but a library that a plugin links.
    Library,
    /// Its section of the config does not match its schema.
    Config(Vec<Problem>),
}

impl Refusal {
    pub(crate) fn error(&self, plugin: Option<&Plugin>) -> Option<Error> {
        match (self, plugin) {
            (Self::Disabled | Self::Library, _) => None,
            (Self::Rejected(error), _) => Some(error.clone()),
            (Self::Config(problems), Some(plugin)) => {
                Some(Problem::refusal(problems).about(plugin.subject()))
            }
            (Self::Config(problems), None) => Some(Problem::refusal(problems)),
        }
    }
}

/// The plugin's section of the settings, checked, and with its defaults filled in.
pub(crate) fn config_of(plugin: &Plugin, settings: &Settings) -> Result<Value, Vec<Problem>> {
    let id = &plugin.manifest.id;
    let mut config = Value::Object(settings.plugin(id).config);
    plugin.schema.fill_timeouts(&mut config, settings.timeout_seconds.get());
    let problems =
        plugin.schema.apply(&mut config, &settings.base, &format!("/plugins/{id}/config"));
    if problems.is_empty() { Ok(config) } else { Err(problems) }
}

pub(crate) fn admit(plugin: &Arc<Plugin>, settings: &Settings) -> Result<Arc<Candidate>, Refusal> {
    let manifest = &plugin.manifest;
    let (own, can) = (settings.plugin(&manifest.id), &manifest.capabilities);
    let is_for_cpu =
        can.kinds.contains(&BackendKind::CPU) || manifest.op_memory == Some(OpMemory::Host);
    if !own.enabled || (settings.policy == Policy::CpuOnly && !is_for_cpu) {
        return Err(Refusal::Disabled);
    }
    let reject = |error: Error| Refusal::Rejected(error.about(plugin.subject()));
    if !can.runs_here() {
        let platforms: Vec<_> = can.platforms.iter().map(String::as_str).collect();
        return Err(reject(super::binary::foreign(&platforms.join(", "))));
    }
    if let Some(wanted) = own.version.filter(|wanted| !wanted.matches(&manifest.version)) {
        let message = format!("it is version {}, and the config allows {wanted}", manifest.version);
        let help = format!("install such a version, or change /plugins/{}/version", manifest.id);
        return Err(reject(Error::new(Code::VERSION_NOT_ALLOWED, message, help)));
    }
    if let (Some(allowed), Some(hash)) = (&own.sha256, plugin.sha256())
        && !allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(hash))
    {
        let help =
            format!("if you trust this file, add its hash to /plugins/{}/sha256", manifest.id);
        return Err(reject(Error::new(
            Code::HASH_NOT_ALLOWED,
            format!("its hash {hash} is not allowed"),
            help,
        )));
    }
    let config = config_of(plugin, settings).map_err(Refusal::Config)?;
    let candidate = Candidate {
        plugin: plugin.clone(),
        config: config.to_string(),
        requires: own.requires,
        rollout: settings.rollout(&manifest.id),
    };
    candidate.check_requirements(can).map_err(reject)?;
    Ok(Arc::new(candidate))
}
