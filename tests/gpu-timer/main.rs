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
fn time(stream: &Stream, prepared: &mut Option<(Job, Work)>, request: Request) -> Result<f64> {
    let Request { job, calls } = request;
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

/// Without cuBLAS the products would be timed on the built-in kernel, with no word of it.
fn cublas_serves(host: &Host, stream: &Stream) -> Result<bool> {
    stream.context().accelerator().check_known_answers()?;
    host.accelerators().refresh()?;
    let mut plugins = host.status().plugins.into_iter();
    Ok(plugins.any(|it| it.metrics.backend.get("cublas_calls").is_some_and(|&calls| calls > 0.0)))
}

fn main() -> Result<()> {
    hotbay::probe_hook();
    let config = std::env::args_os().nth(1).ok_or("give the host's config file")?;
    let host = Host::builder().config_file(config).start()?;
    let stream = host.accelerators().by_id("cuda:0")?.create_context()?.create_stream()?;
    let (mut prepared, has_cublas) = (None, cublas_serves(&host, &stream)?);
    for line in std::io::stdin().lines() {
        let request: Request = serde_json::from_str(&line?)?;
        let timed = match request.job.kind == "matmul" && !has_cublas {
            true => Err("cuBLAS was not found, or does not start".into()),
            false => time(&stream, &mut prepared, request),
        };
        match timed {
            Ok(seconds) => println!("{}", json!({ "seconds": seconds })),
            Err(error) => println!("{}", json!({ "error": error.to_string() })),
        }
    }
    Ok(())
}
