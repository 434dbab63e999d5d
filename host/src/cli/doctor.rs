//! `hotbay doctor`: why is my GPU not in use?

mod machine;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hotbay::{Builder, Criteria, DeviceKind, Error, EventKind, State, Status, Verdict};
use serde_json::json;

use crate::output::{Output, or_dash, row};
use crate::{Outcome, list};
use machine::Machine;

pub fn run(builder: Builder, out: &Output) -> Outcome {
    let mut events = builder.subscribe();
    let host = builder.start()?;
    let initialized = host.accelerators().initialize();
    let (verdicts, status) = (host.accelerators().explain(&Criteria::new()), host.status());
    let warnings: Vec<_> = std::iter::from_fn(|| events.next_timeout(Duration::ZERO))
        .filter_map(|event| {
            if let EventKind::Warning { error, .. } = event.kind { Some(error) } else { None }
        })
        .collect();
    let machine = Machine::look();
    let next = next_step(&status, &verdicts, &machine);
    if out.json {
        let device = |verdict: &Verdict| json!({ "id": verdict.accelerator.id(), "name": verdict.accelerator.name(), "not_used_because": verdict.why_not });
        let mut report = json!(status);
        report["devices"] = verdicts.iter().map(device).collect();
        (report["warnings"], report["machine"], report["next"]) =
            (json!(warnings), json!(machine), json!(next));
        report["unsearched"] = subfolders(&status).map(|it| json!(it.to_string_lossy())).collect();
        out.document(&report);
    } else {
        print(&status, &verdicts, &warnings, &machine, out);
        out.line("");
        out.lines("", &format!("Next: {next}"));
    }
    initialized.map(|()| status.ready)
}

fn print(
    status: &Status,
    verdicts: &[Verdict],
    warnings: &[Error],
    machine: &Machine,
    out: &Output,
) {
    let heading = |title: &str| out.lines("", &format!("\n{title}"));
    out.line("Settings");
    let config = status
        .config_file
        .as_ref()
        .map_or("none; the defaults apply".to_owned(), |file| file.display().to_string());
    let dirs = status.plugin_dirs.iter().map(|dir| {
        row([
            &"searched",
            &format!("{}{}", dir.display(), if dir.is_dir() { "" } else { " (no such folder)" }),
        ])
    });
    let subfolders = subfolders(status).map(|folder| row([&"not searched", &folder.display()]));
    let settings = [row([&"config", &config]), row([&"policy", &status.policy])];
    out.table("  ", settings.into_iter().chain(dirs).chain(subfolders));

    heading("Files");
    list::print(&status.files, "  ", out);

    heading(if verdicts.is_empty() { "Devices: none" } else { "Devices" });
    out.table(
        "  ",
        verdicts.iter().map(|Verdict { accelerator, why_not, .. }| {
            let verdict = why_not
                .as_ref()
                .map_or("in use".to_owned(), |reason| format!("not used: {reason}"));
            row([&accelerator.id(), &accelerator.name(), &verdict])
        }),
    );

    heading("This machine");
    let gpus = if machine.gpus.is_empty() { "none".to_owned() } else { machine.gpus.join(", ") };
    let found = machine
        .found
        .iter()
        .map(|(what, place)| row([what, &place.as_deref().unwrap_or("not found")]));
    out.table("  ", [row([&"GPUs on the PCI bus", &gpus])].into_iter().chain(found));

    heading("Environment");
    out.table(
        "  ",
        machine.environment.iter().map(|(name, value)| {
            row([name, &or_dash(value.as_ref().map(|value| format!("{value:?}")))])
        }),
    );

    if !warnings.is_empty() {
        heading("Warnings");
        warnings.iter().for_each(|warning| out.lines("  ", &format!("{warning:#}")));
    }
}

/// The command's own folder, if a build has left plugins there and the host has found none.
fn unsearched_build(status: &Status) -> Option<PathBuf> {
    let folder = std::env::current_exe().ok()?.parent()?.to_owned();
    let is_it = status.files.iter().all(|file| file.path.is_none()) && holds_plugin(&folder);
    is_it.then_some(folder)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    BTreeSet::from_iter(entries.map(|entry| entry.path())).into_iter()
}

fn holds_plugin(folder: &Path) -> bool {
    let endings = [std::env::consts::DLL_EXTENSION, "hotbay"];
    entries(folder).any(|file| {
        file.extension().is_some_and(|end| endings.iter().any(|it| end == *it))
            && hotbay::inspect(file).is_ok()
    })
}

/// The folders within the plugin directories that the host passes over, but for hidden ones.
fn subfolders(status: &Status) -> impl Iterator<Item = PathBuf> {
    status.plugin_dirs.iter().flat_map(|dir| entries(dir)).filter(|path| {
        path.is_dir()
            && !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
            && !status.plugin_dirs.contains(path)
            && status.files.iter().all(|file| file.path.as_ref() != Some(path))
    })
}

/// The one thing that is likeliest to help.
fn next_step(status: &Status, verdicts: &[Verdict], machine: &Machine) -> String {
    let chosen = verdicts
        .first()
        .filter(|best| best.why_not.is_none() && status.ready)
        .map(|best| &best.accelerator);
    let with_error = |state| {
        let files = status.files.iter().filter(move |file| file.state == state);
        files
            .filter_map(|file| file.error.as_ref())
            .find(|error| *error.code() != hotbay::Code::NOT_A_PLUGIN)
    };
    let sick_gpu = verdicts
        .iter()
        .find(|verdict| verdict.accelerator.kind() == DeviceKind::Gpu && !verdict.qualified);
    let disabled = status
        .files
        .iter()
        .find(|file| file.state == State::Disabled)
        .and_then(|file| file.id.as_ref());
    let folder = status
        .plugin_dirs
        .first()
        .map_or("a plugin directory".to_owned(), |dir| dir.display().to_string());
    if let Some(gpu) = chosen.filter(|chosen| chosen.kind() == DeviceKind::Gpu) {
        format!("nothing; {} is in use.", gpu.id())
    } else if status.policy == hotbay::Policy::CpuOnly && chosen.is_some() {
        "the policy is cpu-only; set it to prefer-gpu to use a GPU.".to_owned()
    } else if let Some(error) = with_error(State::Failed).or_else(|| with_error(State::Rejected)) {
        format!("{}.\n  Because {error}", error.help())
    } else if let Some(Verdict { accelerator, why_not: Some(reason), .. }) = sick_gpu {
        format!("look into {}: {reason}.", accelerator.id())
    } else if let Some(id) = disabled {
        format!("the plugin \"{id}\" is disabled; set /plugins/{id}/enabled to true in the config.")
    } else if let Some(subfolder) = subfolders(status).find(|it| holds_plugin(it))
        // A build folder has its plugins at the top, and again in a subfolder.
        && status.files.iter().all(|file| file.path.is_none())
    {
        let subfolder = subfolder.display();
        format!(
            "{subfolder} holds a plugin, and is not searched; to load the folder as a bundle, \
             rename it to {subfolder}.hotbay."
        )
    } else if let Some(beside) = unsearched_build(status) {
        let beside = beside.display();
        format!(
            "the plugins in {beside} are not searched; pass `--plugins {beside}`, or install them."
        )
    } else if !machine.gpus.is_empty() {
        format!("this machine has a GPU that no plugin offers; put its backend in {folder}.")
    } else if chosen.is_some() {
        format!(
            "no GPU was found, so the CPU is in use. On a machine that has one, put its backend in {folder}."
        )
    } else {
        format!(
            "no device that the policy allows was found; put a backend in {folder}, or change the policy."
        )
    }
}
