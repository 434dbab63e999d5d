//! `hotbay check`: the conformance suite.
//!
//! Each group of checks runs in a child process of its own. `hosted` puts the plugin in a real
//! host. The other groups call the ABI themselves, since a host hides what a backend gets wrong.

mod child;
mod report;
mod rig;
mod session;

mod arguments;
mod devices;
mod handover;
mod hosted;
mod kernels;
mod leaks;
mod lifecycle;
mod memory;
mod named;
mod ops;
mod soak;
mod streams;
mod threads;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueEnum;
use hotbay::plugin_api::Manifest;
use hotbay::{BackendKind, Builder, Code, Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::output::{Output, Progress};
use crate::{Common, Outcome};
use report::{Check, Reporter, Verdict};
pub use report::{Checked, Stop};
pub use rig::Rig;

#[derive(clap::Args)]
pub struct Args {
    /// The plugin, or its bundle
    file: PathBuf,
    /// Run only these groups, after the manifest and loading
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    only: Vec<Group>,
    /// How long one check may take
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Leave out the large cases, for a simulator or another very slow device
    #[arg(long)]
    small: bool,
    /// Also run random cases on several streams of each device, for this long
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    soak: Option<u32>,
    /// Run only this check or group, such as memory/fill, and in this process, for a debugger
    #[arg(long, value_name = "NAME", conflicts_with = "only")]
    here: Option<String>,
    /// Be the child that runs one group, as its standard input asks
    #[arg(long, hide = true, value_name = "SCRATCH")]
    child: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
enum Group {
    Load,
    Devices,
    Lifecycle,
    Memory,
    Streams,
    Ops,
    Kernels,
    Named,
    Arguments,
    Threads,
    Handover,
    Leaks,
    Swap,
    Unload,
    /// `--soak` asks for it.
    #[value(skip)]
    Soak,
}

impl Group {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The group of the check that has this name.
    fn of(check: &str) -> Result<Self> {
        let group = check.split('/').next().unwrap_or_default();
        Self::from_str(group, false).map_err(|_| no_such_check(check))
    }

    /// An op plugin has no devices, so the groups that are about those are left out.
    fn is_for_op_plugins(self) -> bool {
        matches!(self, Self::Load | Self::Named | Self::Swap | Self::Unload)
    }

    fn run(self, subject: &Subject, report: &Reporter) {
        let suite = match self {
            _ if subject.manifest.op_memory.is_some() && !self.is_for_op_plugins() => {
                return report.around(|| report::skip("an op plugin has no devices"));
            }
            Self::Load => return hosted::load(subject, report),
            Self::Swap => return hosted::swap(subject, report),
            Self::Unload => return hosted::unload(subject, report),
            Self::Named => return named::run(subject, report),
            Self::Devices => devices::run,
            Self::Lifecycle => lifecycle::run,
            Self::Memory => memory::run,
            Self::Streams => streams::run,
            Self::Ops => ops::run,
            Self::Kernels => kernels::run,
            Self::Arguments => arguments::run,
            Self::Threads => threads::run,
            Self::Handover => handover::run,
            Self::Leaks => leaks::run,
            Self::Soak => soak::run,
        };
        report.around(|| suite(&session::Plugin::load(subject)?, report));
    }
}

/// The plugin under test.
#[derive(Clone, Serialize, Deserialize)]
pub struct Subject {
    /// It passes to a child among its arguments, as does `scratch`, since it need not be UTF-8.
    #[serde(skip)]
    file: PathBuf,
    manifest: Manifest,
    /// Its settings, with their defaults.
    config: Value,
    /// For an op plugin that is not for the host's memory: the file and the settings of the user's
    /// backend whose devices it works on.
    ground: Option<(OsString, Value)>,
    /// A folder that is removed when the suite ends.
    #[serde(skip)]
    scratch: PathBuf,
    timeout: Duration,
    /// The large cases are left out.
    is_small: bool,
    /// How long the soak lasts on each device.
    soak: Duration,
}

/// Loads `file` into this process, and lends `work` a stream on one of its devices.
pub fn on_bare_device<T>(
    builder: &Builder,
    file: &Path,
    stable_id: &str,
    work: impl FnOnce(&Rig) -> Checked<T>,
) -> Checked<T> {
    let subject = Subject {
        file: file.to_owned(),
        manifest: serde_json::from_value(hotbay::inspect(file)?).expect("`inspect` has checked it"),
        config: builder.plugin_config(file)?,
        ground: None,
        scratch: PathBuf::new(),
        timeout: Duration::MAX,
        is_small: false,
        soak: Duration::ZERO,
    };
    session::need_overlap(&subject)?;
    let plugin = session::Plugin::load(&subject)?;
    let session = session::Session::running(&plugin)?;
    work(&Rig::new(&session, session.device(stable_id)?)?)
}

pub fn run(common: &Common, args: &Args, out: &Output) -> Outcome {
    let builder = common.builder();
    if let Some(scratch) = &args.child {
        child::serve(&args.file, scratch);
    }
    let here = args.here.as_deref().map(|name| Group::of(name).map(|it| (it, name))).transpose()?;
    let mut checks = Vec::new();
    let mut record = |group: &str, found: Vec<Check>| {
        if !out.json {
            show(group, &found, out);
        }
        let passed = found.iter().all(|check| check.result != Verdict::Failed);
        checks.extend(found);
        passed
    };
    let scratch = tempfile::Builder::new().prefix("hotbay-check-").tempdir().map_err(no_child)?;
    let manifest = hotbay::inspect(&args.file);
    let config = manifest.is_ok().then(|| builder.plugin_config(&args.file));
    let judged = |name, found: &Result<Value>| {
        Check::new(name, None, found.clone().map(drop).map_err(Stop::from))
    };
    let mut found = vec![judged("manifest/valid", &manifest)];
    found.extend(config.iter().map(|config| judged("manifest/config", config)));
    record("manifest", found);

    let subject = match (manifest, config) {
        (Ok(manifest), Some(Ok(config))) => Some(Subject {
            file: std::path::absolute(&args.file).map_err(no_child)?,
            ground: if manifest["op_memory"] == "cuda" { cuda_backend(common)? } else { None },
            manifest: serde_json::from_value(manifest).expect("`inspect` has checked it"),
            config,
            scratch: scratch.path().to_owned(),
            timeout: Duration::from_secs(args.timeout.into()),
            is_small: args.small,
            soak: Duration::from_secs(args.soak.unwrap_or(0).into()),
        }),
        _ => None,
    };
    let mut subject = subject.as_ref();
    let manifest = subject.map(|subject| &subject.manifest);
    let applies = |group: &Group| match manifest {
        Some(manifest) if manifest.op_memory.is_some() => group.is_for_op_plugins(),
        _ => *group != Group::Named || manifest.is_some_and(|it| !it.named_ops.is_empty()),
    };
    let is_wanted = |group: &Group| match here {
        Some((named, _)) => *group == named,
        None => {
            *group == Group::Load
                || args.only.is_empty() && applies(group)
                || args.only.contains(group)
        }
    };
    let groups = Group::value_variants().iter().copied().filter(is_wanted);
    for group in groups.chain(args.soak.map(|_| Group::Soak)) {
        let name = group.name();
        let found = match (subject, here) {
            (Some(subject), Some((_, check))) => {
                let found = child::run_here(group, check, subject).map_err(no_child)?;
                Some(found).filter(|found| !found.is_empty()).ok_or_else(|| no_such_check(check))?
            }
            (Some(subject), None) => {
                let progress = Progress::new();
                progress.show(&format!("checking {name}"));
                child::run(group, subject).map_err(no_child)?
            }
            (None, _) => vec![Check::new(&name, None, report::skip("the plugin does not load"))],
        };
        if !record(&name, found) && group == Group::Load {
            subject = None;
        }
    }

    let [passed, failed, skipped] = tally(&checks);
    if out.json {
        out.document(
            &json!({ "passed": passed, "failed": failed, "skipped": skipped, "checks": checks }),
        );
    } else {
        out.line(format!("{passed} passed, {failed} failed, {skipped} skipped"));
    }
    Ok(failed == 0)
}

/// The CUDA backend that serves in the user's own host, if one does.
fn cuda_backend(common: &Common) -> Result<Option<(OsString, Value)>> {
    let (host, builder) = (common.builder().start()?, common.builder());
    let device = host
        .accelerators()
        .list()
        .into_iter()
        .find(|it| it.capabilities().kinds.contains(&BackendKind::CUDA));
    let mut plugins = host.status().plugins.into_iter();
    let plugin = plugins.find(|plugin| device.as_ref().is_some_and(|it| it.plugin() == plugin.id));
    let file = plugin.and_then(|plugin| plugin.serving?.path);
    file.map(|file| {
        Ok((std::path::absolute(&file).map_err(no_child)?.into(), builder.plugin_config(&file)?))
    })
    .transpose()
}

fn no_such_check(name: &str) -> Error {
    let message = format!("there is no check {name}; `hotbay check --json` lists them all");
    Error::new(Code::INVALID_ARGUMENT, message, crate::USAGE)
}

fn no_child(cause: std::io::Error) -> Error {
    let message = format!("the checks could not be started: {cause}");
    Error::new(Code::UNAVAILABLE, message, "see that TMPDIR is writable and processes can start")
}

fn tally(checks: &[Check]) -> [usize; 3] {
    [Verdict::Passed, Verdict::Failed, Verdict::Skipped]
        .map(|verdict| checks.iter().filter(|check| check.result == verdict).count())
}

/// One line for the group, then each failure, and each reason for skipping once.
fn show(group: &str, checks: &[Check], out: &Output) {
    let [passed, failed, skipped] = tally(checks);
    let word = match (passed, failed) {
        (0, 0) => "skip",
        (_, 0) => "ok",
        _ => "FAIL",
    };
    let counts = [(passed, "passed"), (failed, "failed"), (skipped, "skipped")];
    let counts = counts.iter().filter(|(count, _)| *count > 0);
    let counts: Vec<_> = counts.map(|(count, what)| format!("{count} {what}")).collect();
    out.line(format!("{word:<5} {group:<10} {}", counts.join(", ")));
    let mut reasons = Vec::new();
    for Check { name, device, result, message } in checks {
        if *result == Verdict::Failed {
            let on = device.as_ref().map_or_else(String::new, |device| format!(" on {device}"));
            out.lines("        ", &format!("{name}{on}: {message}"));
        } else if *result == Verdict::Skipped && !reasons.contains(&message) {
            out.lines("        ", &format!("skipped: {message}"));
            reasons.push(message);
        }
    }
}
