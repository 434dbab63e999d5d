//! hotbay's side of the timings in `scripts/gpu-check`, on `cuda:0`.
//!
//! It reads one request from each line, as JSON, and answers on one line with the `seconds` that
//! one call took, or with an `error`. `scripts/gpu_check/jobs.py` describes the jobs.

mod bare;
mod jobs;

use std::time::Instant;

use hotbay::{Host, Stream};
use serde::Deserialize;
use serde_json::json;

use jobs::{Job, Work};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Deserialize)]
struct Request {
    job: Job,
    calls: u32,
}

/// The latest job stays prepared, since it is asked for several times.
fn time(stream: &Stream, prepared: &mut Option<(Job, Work)>, line: &str) -> Result<f64> {
    let Request { job, calls } = serde_json::from_str(line)?;
    if prepared.take_if(|(own, _)| *own != job).is_some() {
        stream.context().accelerator().trim_pool()?;
    }
    let (job, work) = match prepared {
        Some(prepared) => prepared,
        None => {
            let work = job.prepare(stream)?;
            prepared.insert((job, work))
        }
    };
    stream.synchronize()?;
    let start = Instant::now();
    work(stream, calls)?;
    if !job.queueing_only {
        stream.synchronize()?;
    }
    let seconds = start.elapsed().as_secs_f64();
    stream.synchronize()?;
    Ok(seconds / f64::from(calls))
}

fn main() -> Result<()> {
    hotbay::probe_hook();
    let config = std::env::args_os().nth(1).ok_or("give the host's config file")?;
    let host = Host::builder().config_file(config).start()?;
    let stream = host.accelerators().by_id("cuda:0")?.create_context()?.create_stream()?;
    let mut prepared = None;
    for line in std::io::stdin().lines() {
        match time(&stream, &mut prepared, &line?) {
            Ok(seconds) => println!("{}", json!({ "seconds": seconds })),
            Err(error) => println!("{}", json!({ "error": error.to_string() })),
        }
    }
    Ok(())
}
