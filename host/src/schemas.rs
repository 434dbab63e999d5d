//! Keeps the repository's `schemas` folder equal to what the code says.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use hotbay_plugin_api::{DeviceFacts, Manifest};
use schemars::generate::SchemaSettings;
use schemars::schema_for;
use serde_json::{Value, json};

use crate::Event;
use crate::config::Settings;

fn event() -> Value {
    let generator = SchemaSettings::default().for_serialize().into_generator();
    let mut schema = generator.into_root_schema_for::<Event>().to_value();
    let kinds = schema["oneOf"].as_array_mut().unwrap();
    let known: Vec<_> = kinds.iter().map(|kind| &kind["properties"]["event"]["const"]).collect();
    let other = json!({
        "description": "An event of the command alone, or of a later release.",
        "properties": { "event": { "type": "string", "not": { "enum": known } } },
        "required": ["event"],
    });
    kinds.push(other);
    schema
}

/// A device as the ABI lists it.
fn device() -> Value {
    let mut schema = schema_for!(DeviceFacts).to_value();
    let description = "Names it in the ABI's calls.";
    schema["properties"]["handle"] =
        json!({ "description": description, "type": "integer", "minimum": 1 });
    schema["required"].as_array_mut().unwrap().insert(0, json!("handle"));
    schema
}

fn wanted(root: &Path) -> BTreeMap<String, Value> {
    let mut schemas = BTreeMap::from([
        ("config.json".to_owned(), Settings::json_schema()),
        ("manifest.json".to_owned(), schema_for!(Manifest).to_value()),
        ("device.json".to_owned(), device()),
        ("op.json".to_owned(), schema_for!(crate::definition::Document).to_value()),
        ("event.json".to_owned(), event()),
    ]);
    for folder in fs::read_dir(root.join("plugins")).unwrap() {
        if let Ok(text) = fs::read_to_string(folder.unwrap().path().join("manifest.json")) {
            let manifest: Manifest = serde_json::from_str(&text).unwrap();
            if manifest.op_memory.is_none() {
                schemas.insert(format!("{}.config.json", manifest.id), manifest.config_schema);
            }
        }
    }
    schemas
}

#[test]
fn the_schemas_folder_matches_the_code() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let (wanted, folder) = (wanted(&root), root.join("schemas"));
    if std::env::var_os("HOTBAY_WRITE_SCHEMAS").is_some() {
        fs::create_dir_all(&folder).unwrap();
        wanted.iter().for_each(|(name, schema)| {
            fs::write(folder.join(name), format!("{schema:#}\n")).unwrap()
        });
    }
    let found = fs::read_dir(&folder).unwrap().map(|file| {
        let file = file.unwrap();
        let schema = serde_json::from_slice(&fs::read(file.path()).unwrap()).unwrap();
        (file.file_name().into_string().unwrap(), schema)
    });
    let found: BTreeMap<String, Value> = found.collect();
    assert!(found == wanted, "run `HOTBAY_WRITE_SCHEMAS=1 cargo test -p hotbay --lib schemas`");
}
