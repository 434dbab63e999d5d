//! `hotbay inspect`.

use std::path::Path;

use hotbay::plugin_api::Manifest;

use crate::Outcome;
use crate::output::{Output, row};

pub fn run(file: &Path, out: &Output) -> Outcome {
    let json = hotbay::inspect(file)?;
    if out.json {
        out.document(&json);
        return Ok(true);
    }
    let manifest: Manifest = serde_json::from_value(json).expect("`inspect` has checked it");
    let capabilities: Vec<_> = manifest.capabilities.names().collect();
    let settings = manifest.config_schema["properties"].as_object().into_iter().flatten();
    let settings: Vec<_> = settings.map(|(key, _)| key.as_str()).collect();
    let ops: Vec<_> = manifest.named_ops.iter().filter_map(|op| op["name"].as_str()).collect();
    out.table(
        "",
        [
            row([&"id", &manifest.id]),
            row([&"version", &manifest.version]),
            row([&"name", &manifest.name]),
            row([&"author", &manifest.author]),
            row([&"description", &manifest.description]),
            row([&"abi", &manifest.abi]),
            row([&"swap", &format!("{:?}", manifest.swap).to_lowercase()]),
            row([&"capabilities", &capabilities.join(" ")]),
            row([&"named ops", &ops.join(" ")]),
            row([&"settings", &settings.join(" ")]),
        ],
    );
    Ok(true)
}
