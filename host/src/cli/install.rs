//! `hotbay install`.

use std::path::Path;

use hotbay::{Builder, Installed};
use serde_json::json;

use crate::Outcome;
use crate::output::Output;

pub fn run(builder: &Builder, file: &Path, out: &Output) -> Outcome {
    let Installed { path, id, version, sha256, previous, warnings, .. } = builder.install(file)?;
    if out.json {
        out.document(&json!({
            "path": path.to_string_lossy(),
            "id": id,
            "version": version,
            "sha256": sha256,
            "previous": previous.as_deref().map(Path::to_string_lossy),
            "warnings": warnings,
        }));
        return Ok(true);
    }
    out.line(format!("installed {id} {version} as {}", path.display()));
    if let Some(previous) = previous {
        out.line(format!("to go back, install {}", previous.display()));
    }
    warnings.iter().for_each(|warning| out.lines("", &format!("warning: {warning:#}")));
    Ok(true)
}
