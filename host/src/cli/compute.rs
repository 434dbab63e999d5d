//! `hotbay compute`: an operation on `.npy` arrays, with NumPy's rules for shapes.

mod array;
mod call;
mod job;
mod map;
mod npy;

use std::path::{Path, PathBuf};
use std::time::Duration;

use hotbay::{Accelerator, Builder, Code, Criteria, Error, Host, Result};
use serde_json::json;

use crate::Outcome;
use crate::output::{Output, Progress};
use call::Call;
use job::Job;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    op: Op,
    /// The .npy file to write (required). It is replaced only once the result is complete
    #[arg(short, long, global = true, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The device, such as cpu:0 [default: the best that has the operation]
    #[arg(long, global = true, value_name = "ID")]
    device: Option<String>,
}

#[derive(clap::Subcommand)]
enum Op {
    /// The matrix product, as `a @ b`
    Matmul { a: PathBuf, b: PathBuf },
    /// a + b
    Add { a: PathBuf, b: PathBuf },
    /// a * b, element by element
    Mul { a: PathBuf, b: PathBuf },
    /// alpha * x + y
    #[command(allow_negative_numbers = true)]
    Axpy { alpha: String, x: PathBuf, y: PathBuf },
    /// The sum of all elements
    Sum(Reduce),
    /// The greatest element
    Max(Reduce),
    /// A portable kernel, such as: 'out = a * x + tanh(y)' a=2 x=X.npy y=Y.npy
    Map {
        /// C statements that set `out`
        body: String,
        /// A number or a .npy file for each name in the body
        #[arg(value_name = "NAME=VALUE", required = true)]
        bindings: Vec<String>,
    },
    /// A named op, such as: acme.scale/1 x=X.npy factor=3
    Call {
        /// The op's name, as `hotbay ops` shows it
        name: String,
        /// A .npy file for each operand, and a value for each attribute or scalar. An output that is
        /// named here is written to that file, in place of the one of -o
        #[arg(value_name = "NAME=VALUE")]
        bindings: Vec<String>,
    },
}

#[derive(clap::Args)]
struct Reduce {
    x: PathBuf,
    /// One result for each row: reduce the last axis only
    #[arg(long)]
    per_row: bool,
}

fn misuse(message: impl Into<String>) -> Error {
    Error::new(Code::INVALID_ARGUMENT, message, crate::USAGE)
}

pub fn run(builder: Builder, Args { op, output, device }: Args, out: &Output) -> Outcome {
    let (host, accelerator, written, time) = match op {
        Op::Call { name, bindings } => {
            let host = builder.start()?;
            let call = Call::read(&host, &name, &bindings, output.as_deref())?;
            let devices = match device {
                Some(id) => vec![host.accelerators().by_id(&id)?],
                None => selectable(&host),
            };
            let (op, stream) = call.find(devices)?;
            let (written, time) = call.run(&op, &stream)?;
            (host, stream.context().accelerator().clone(), written, time)
        }
        op => {
            let output = output.ok_or_else(|| misuse("name the file to write with -o"))?;
            let host = builder.start()?;
            let (accelerator, written, time) = run_built_in(&host, op, &output, device)?;
            (host, accelerator, vec![written], time)
        }
    };
    report(&host, &accelerator, &written, time, out);
    Ok(true)
}

/// Best first.
fn selectable(host: &Host) -> Vec<Accelerator> {
    let verdicts = host.accelerators().explain(&Criteria::new()).into_iter();
    verdicts.filter(|verdict| verdict.qualified).map(|verdict| verdict.accelerator).collect()
}

/// Returns the device, a line about the file that was written, and the time of the operation alone.
fn run_built_in(
    host: &Host,
    op: Op,
    output: &Path,
    device: Option<String>,
) -> Result<(Accelerator, String, Duration)> {
    let progress = Progress::new();
    progress.show("reading the arrays");
    let job = Job::read(op)?;
    let destination = npy::Destination::open(output)?;
    progress.show("starting the backends");
    let accelerator = match device {
        Some(id) => host.accelerators().by_id(&id)?,
        None => host.accelerators().select(&job.criteria()).or_else(|error| {
            // The best device's own refusal says more: that it has no compiler, for one.
            host.accelerators().best().map_err(|_| error)
        })?,
    };
    progress.show("computing");
    let (result, time) = job.run(&accelerator.create_context()?.create_stream()?)?;
    progress.show("writing the result");
    destination.write(&result)?;
    Ok((accelerator, format!("{}: {result}", output.display()), time))
}

fn report(
    host: &Host,
    accelerator: &Accelerator,
    written: &[String],
    time: Duration,
    out: &Output,
) {
    let plugin = host.status().plugins.into_iter().find(|plugin| plugin.id == accelerator.plugin());
    let (version, sha256) =
        plugin.and_then(|plugin| plugin.serving).map(|build| (build.version, build.sha256)).unzip();
    if out.json {
        out.document(&json!({
            "device": accelerator.id(),
            "plugin": accelerator.plugin(),
            "version": version,
            "sha256": sha256.flatten(),
            "seconds": time.as_secs_f64(),
        }));
    } else {
        out.line(format!(
            "wrote {}, computed on {} in {time:.1?}",
            written.join(" and "),
            accelerator.id()
        ));
    }
}
