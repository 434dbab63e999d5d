//! `hotbay devices`.

use hotbay::{Accelerator, Builder};
use serde_json::{Value, json};

use crate::Outcome;
use crate::output::{Output, row, size};

pub fn run(builder: Builder, out: &Output) -> Outcome {
    let host = builder.start()?;
    host.accelerators().initialize()?;
    let (all, default) = (host.accelerators().list(), host.accelerators().default());
    let is_default = |accelerator: &Accelerator| default.as_ref() == Ok(accelerator);
    if out.json {
        out.document(&all.iter().map(|one| describe(one, is_default(one))).collect::<Vec<_>>());
    } else {
        let of = |one: &Accelerator| {
            let (facts, mark) = (one.facts(), if is_default(one) { "yes" } else { "" });
            let memory =
                if facts.total_memory == 0 { "-".to_owned() } else { size(facts.total_memory) };
            let jit = if facts.capabilities.jit { "yes" } else { "no" };
            row([&one.id(), &facts.kind, &memory, &jit, &one.health().status, &mark, &facts.name])
        };
        let header = row([&"ID", &"KIND", &"MEMORY", &"JIT", &"HEALTH", &"DEFAULT", &"NAME"]);
        out.table("", [header].into_iter().chain(all.iter().map(of)));
    }
    default.map(|_| true)
}

fn describe(accelerator: &Accelerator, is_default: bool) -> Value {
    let mut keys = json!(*accelerator.facts());
    keys["id"] = accelerator.id().into();
    keys["plugin"] = accelerator.plugin().into();
    keys["default"] = is_default.into();
    keys["health"] = json!(accelerator.health().status);
    keys
}
