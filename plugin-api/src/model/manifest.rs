//! What a plugin says about itself before any of its code runs.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Capabilities;

/// The JSON in a plugin's `.hotbay` section. Unknown keys are ignored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Manifest {
    /// The version of the ABI: 1.
    pub abi: u32,
    /// Names the backend in config files and device ids: up to 64 lower-case letters, digits,
    /// `-` and `_`, starting with a letter.
    #[cfg_attr(feature = "schemars", schemars(pattern(r"^[a-z][a-z0-9_-]{0,63}$")))]
    pub id: String,
    /// The version of this build.
    pub version: semver::Version,
    /// The name, for people.
    #[serde(default)]
    pub name: String,
    /// Who made it.
    #[serde(default)]
    pub author: String,
    /// What it is for.
    #[serde(default)]
    pub description: String,
    /// The most that any of its devices can do.
    #[serde(default)]
    pub capabilities: Capabilities,
    /// The JSON Schema of its config. Without one it takes no settings.
    #[serde(default = "no_settings")]
    pub config_schema: Value,
    /// Whether it can be replaced while it runs.
    #[serde(default)]
    pub swap: SwapMode,
    /// A bundle that holds this plugin is whole only with a `SHA256SUMS` file, and is refused
    /// without one. It has no bearing on the plugin as a single file.
    #[serde(default)]
    pub sealed_bundle: bool,
    /// The definitions of the named ops that it provides. `schemas/op.json` describes one.
    #[serde(default)]
    pub named_ops: Vec<Value>,
    /// Makes it an op plugin, which has no devices and works on other backends' memory of this sort.
    #[serde(default)]
    pub op_memory: Option<OpMemory>,
    /// Among the providers of one named op, the highest priority is tried first.
    #[serde(default)]
    pub op_priority: i32,
}

/// The memory that an op plugin works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OpMemory {
    /// The process's own, which the devices of the kind `cpu` have.
    Host,
    /// That of the devices of the kind `cuda`.
    Cuda,
}

fn no_settings() -> Value {
    serde_json::json!({ "type": "object", "additionalProperties": false })
}

/// Whether two generations of a backend can run side by side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SwapMode {
    /// They can, so it is swapped live.
    #[default]
    Overlap,
    /// They cannot share the device. A mode that the reader does not know counts as this.
    #[serde(other)]
    Restart,
}
