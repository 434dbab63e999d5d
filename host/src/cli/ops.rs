//! `hotbay ops`.

use hotbay::{Builder, Code, Error, OpListing, OpMemory};

use crate::Outcome;
use crate::output::Output;

pub fn run(builder: Builder, name: Option<&str>, out: &Output) -> Outcome {
    let mut ops = builder.start()?.ops();
    if let Some(name) = name {
        // A name with no version stands for all of its versions.
        ops.retain(|op| op.name == name || op.name.split('/').next() == Some(name));
        if ops.is_empty() {
            let help = "`hotbay ops` lists those that are provided, and `hotbay list` shows each file's state";
            return Err(Error::new(Code::UNSUPPORTED, format!("nobody provides {name}"), help));
        }
    }
    if out.json {
        out.document(&ops);
    } else if ops.is_empty() {
        out.line("no named op is provided; `hotbay new DIR --id ID --kind op` writes one");
    } else {
        for op in &ops {
            show(op, name.is_some(), out);
        }
    }
    Ok(true)
}

fn show(
    OpListing { signature, definition, providers, .. }: &OpListing,
    is_detailed: bool,
    out: &Output,
) {
    out.line(signature);
    if is_detailed {
        out.lines("  ", definition["description"].as_str().unwrap_or_default());
    }
    for (name, schema) in definition["attributes"]["properties"].as_object().into_iter().flatten() {
        let default = schema.get("default").map(|value| format!(" = {value}")).unwrap_or_default();
        let words =
            schema["description"].as_str().filter(|_| is_detailed).map(|it| format!("  {it}"));
        let data_type = schema["type"].as_str().unwrap_or("any");
        out.line(format!("  attribute {name}: {data_type}{default}{}", words.unwrap_or_default()));
    }
    for provider in providers {
        let place = match provider.memory {
            Some(OpMemory::Host) => "the host's memory",
            Some(_) => "CUDA memory",
            None => "its own devices",
        };
        out.line(format!(
            "  provider {}, on {place}, priority {}{}",
            provider.plugin,
            provider.priority,
            if provider.last_resort { ", as a last resort" } else { "" }
        ));
    }
}
