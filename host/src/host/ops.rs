//! The list of a host's named ops.

use std::collections::BTreeMap;

use hotbay_plugin_api::OpMemory;
use serde::Serialize;
use serde_json::Value;

use super::Host;

/// One named op, from [`Host::ops`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OpListing {
    /// Its name, such as `acme.attention/1`.
    pub name: String,
    /// Its operands, scalars and constraints in one line, for people.
    pub signature: String,
    /// Its best provider's definition, as `schemas/op.json` describes it.
    pub definition: Value,
    /// Best first.
    pub providers: Vec<OpProvider>,
}

/// One plugin that provides a named op.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OpProvider {
    /// Its id.
    pub plugin: String,
    /// The memory that an op plugin works on. A backend has none, and serves its own devices.
    pub memory: Option<OpMemory>,
    /// The operator's priority for it, or else its own.
    pub priority: i32,
    /// It is unhealthy or quarantined, so it gets only the calls that no other takes.
    pub last_resort: bool,
}

impl Host {
    /// Every named op that is provided, by name. It waits for the first scan to settle.
    pub fn ops(&self) -> Vec<OpListing> {
        if !self.core.process.is_current() {
            return Vec::new();
        }
        let (registry, mut all) = (&self.core.shared.ops, BTreeMap::new());
        registry.wait_until_settled();
        for (provider, rank) in registry.serving().into_iter().filter(|(_, rank)| !rank.is_unwanted)
        {
            for definition in &provider.offering.definitions {
                let name = definition.name().to_owned();
                let listing = all.entry(name.clone()).or_insert_with(|| OpListing {
                    name,
                    signature: definition.signature.to_string(),
                    definition: definition.source.clone(),
                    providers: Vec::new(),
                });
                let (plugin, memory) = (provider.id.clone(), provider.offering.memory);
                listing.providers.push(OpProvider {
                    plugin,
                    memory,
                    priority: rank.priority,
                    last_resort: rank.is_doubted,
                });
            }
        }
        all.into_values().collect()
    }
}
