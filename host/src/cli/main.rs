//! The `hotbay` command: a thin client of the library, with one file for each command.

mod bench;
mod check;
#[path = "../child.rs"]
mod child;
mod compute;
mod devices;
mod doctor;
mod inspect;
mod install;
mod list;
mod new;
mod ops;
mod output;
mod quarantine;
mod run;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{CommandFactory, Parser, Subcommand};
use hotbay::{Builder, Code, Host, Policy, Result};

use output::Output;

/// Finds, checks, runs and hot-swaps compute backends.
#[derive(Parser)]
#[command(name = "hotbay", version)]
struct Cli {
    #[command(flatten)]
    common: Common,
    #[command(subcommand)]
    command: Command,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Common options")]
struct Common {
    /// A plugins directory; repeatable [default: HOTBAY_PLUGINS, else the config's plugin_dirs,
    /// else plugins/ beside the executable and in the user's data directory]
    #[arg(long, global = true, value_name = "DIR")]
    plugins: Vec<PathBuf>,
    /// The host's settings [default: HOTBAY_CONFIG, else hotbay/config.json in the user's config
    /// directory]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Which devices may be used [default: the config's, else prefer-gpu]
    #[arg(long, global = true, value_parser = policies())]
    policy: Option<Policy>,
    /// Leave out the compiled-in CPU backend, and the plugins that came with Python packages
    #[arg(long, global = true)]
    no_builtin: bool,
    /// Run each backend in a worker process, where it may crash or hang (Linux)
    #[arg(long, global = true)]
    isolate: bool,
    /// Print JSON, and nothing else, on standard output
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Host the plugin directories and follow their changes, until SIGINT or SIGTERM
    Run(run::Args),
    /// Show every file found, and what became of it when started
    List,
    /// Show every accelerator
    Devices,
    /// Show each named op, its signature and its providers, best first
    Ops {
        /// Show only this op, in more detail
        name: Option<String>,
    },
    /// Show a plugin's manifest, running none of its code
    Inspect {
        /// The plugin, or its bundle
        file: PathBuf,
    },
    /// Print the JSON Schema of the config file, or of one plugin's settings
    Schema {
        /// The plugin's id
        id: Option<String>,
    },
    /// Say why each backend and device is or is not in use, and what to do next
    Doctor,
    /// Run an operation on .npy arrays
    Compute(compute::Args),
    /// Measure calls, swaps, ops, kernels and start-up on one device
    Bench(bench::Args),
    /// Write a working backend or op plugin to start from
    New(new::Args),
    /// Run the conformance suite on a plugin, in child processes
    Check(check::Args),
    /// Show or change the builds that must not run; running hosts follow
    #[command(subcommand)]
    Quarantine(quarantine::Command),
    /// Admit and try a plugin, then put it in the plugins directory atomically
    Install {
        /// The plugin, or its bundle
        file: PathBuf,
    },
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn policies() -> impl TypedValueParser<Value = Policy> {
    PossibleValuesParser::new(["prefer-gpu", "require-gpu", "cpu-only"])
        .try_map(|name| serde_json::from_value::<Policy>(name.into()))
}

impl Common {
    fn builder(&self) -> Builder {
        let mut builder = self.plugins.iter().fold(Host::builder(), Builder::plugin_dir);
        // The Python package's launcher sets it.
        if let Some(dirs) = std::env::var_os("HOTBAY_PACKAGE_PLUGINS").filter(|_| !self.no_builtin)
        {
            builder = std::env::split_paths(&dirs).fold(builder, Builder::package_dir);
        }
        if let Some(file) = &self.config {
            builder = builder.config_file(file);
        }
        if let Some(policy) = self.policy {
            builder = builder.policy(policy);
        }
        if self.isolate {
            builder = builder.isolate(true);
        }
        builder.builtin(!self.no_builtin).remember_crashes(true)
    }

    /// The arguments that give another process the same builder.
    fn host_arguments(&self) -> Vec<OsString> {
        let dirs = self.plugins.iter().map(|dir| ("--plugins=", dir.into()));
        let config = self.config.iter().map(|file| ("--config=", file.into()));
        let policy = self.policy.iter().map(|policy| ("--policy=", policy.to_string().into()));
        let no_builtin = self.no_builtin.then(|| ("--no-builtin", OsString::new()));
        let isolate = self.isolate.then(|| ("--isolate", OsString::new()));
        let pairs = dirs.chain(config).chain(policy).chain(no_builtin).chain(isolate);
        pairs.map(|(flag, value)| [flag.into(), value].into_iter().collect()).collect()
    }
}

/// Whether the job was done. An `Err` is printed; a `false` has been explained already.
type Outcome = Result<bool>;

fn main() -> ExitCode {
    hotbay::probe_hook();
    let Cli { common, command } = Cli::parse();
    // A command that shows the events itself does not log them as well.
    start_logging(match command {
        Command::Run(_) | Command::Doctor | Command::Check(_) => "warn,hotbay::event=off",
        Command::List => "warn,hotbay::event=off,hotbay::event::warning=warn",
        _ => "warn",
    });
    if matches!(command, Command::Check(_) | Command::Bench(_) | Command::Doctor) {
        keep_exit_statuses();
    }
    let (builder, out) = (common.builder(), &Output::new(common.json));
    let outcome = match command {
        Command::Run(args) => run::run(builder, &args, out),
        Command::List => list::run(builder, out),
        Command::Devices => devices::run(builder, out),
        Command::Ops { name } => ops::run(builder, name.as_deref(), out),
        Command::Inspect { file } => inspect::run(&file, out),
        Command::Schema { id } => {
            builder.config_schema(id.as_deref()).map(|schema| out.document(&schema)).map(|()| true)
        }
        Command::Doctor => doctor::run(builder, out),
        Command::Compute(args) => compute::run(builder, args, out),
        Command::Bench(args) => bench::run(&common, &args, out),
        Command::New(args) => new::run(&args, out),
        Command::Check(args) => check::run(&common, &args, out),
        Command::Install { file } => install::run(&builder, &file, out),
        Command::Quarantine(command) => quarantine::run(&builder, &command, out),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "hotbay", &mut script);
            out.raw(&script);
            Ok(true)
        }
    };
    match outcome.and_then(|done| out.finish().map(|()| done)) {
        Ok(done) => ExitCode::from(u8::from(!done)),
        Err(error) => {
            out.failure(&error);
            let is_misuse = [Code::BAD_CONFIG, Code::UNKNOWN_PLUGIN].contains(error.code())
                || error.help() == USAGE;
            ExitCode::from(if is_misuse { 2 } else { 1 })
        }
    }
}

/// The help of an error in the command line that clap cannot see.
const USAGE: &str = "run it with --help to see how it is used";

fn no_thread(cause: std::io::Error) -> hotbay::Error {
    let message = format!("a thread could not start: {cause}");
    hotbay::Error::new(Code::UNAVAILABLE, message, "raise the limit on processes or memory")
}

/// A parent that ignores `SIGCHLD` passes that on, and the system then drops every child's status.
fn keep_exit_statuses() {
    // SAFETY: this only gives a signal its default action.
    #[cfg(unix)]
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL)
    };
}

fn start_logging(default: &str) {
    use tracing_subscriber::EnvFilter;
    tracing_subscriber::fmt()
        .with_env_filter(
            EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(default)),
        )
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .log_internal_errors(false)
        .init();
}
