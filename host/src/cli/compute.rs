//! `hotbay compute`: an operation on `.npy` arrays, with NumPy's rules for shapes.

mod array;
mod job;
mod map;
mod npy;

use std::path::PathBuf;

use hotbay::{Builder, Code, Error};
use serde_json::json;

use crate::Outcome;
use crate::output::{Output, Progress};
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
    let output = output.ok_or_else(|| misuse("name the file to write with -o"))?;
    let host = builder.start()?;
    let progress = Progress::new();
    progress.show("reading the arrays");
    let job = Job::read(op)?;
    let destination = npy::Destination::open(&output)?;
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
    drop(progress);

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
            "wrote {}: {result}, computed on {} in {time:.1?}",
            output.display(),
            accelerator.id()
        ));
    }
    Ok(true)
}
