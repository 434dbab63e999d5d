//! `hotbay bench`.

use std::time::Duration;

use hotbay::{Accelerator, Builder, Code, Error, Host, Result};
use serde_json::json;

use crate::Outcome;
use crate::output::{Output, Progress, row};

/// Each figure is the median of this many runs.
const RUNS: usize = 21;

/// Each benchmark's name, its number of buffers, and their size in all.
const SWAPS: [(&str, usize, usize); 3] = [
    ("swap-pause-4mib", 1000, 4 << 20),
    ("swap-pause-4gib", 1000, 4 << 30),
    ("swap-pause-100k-buffers", 100_000, 4 << 20),
];

#[derive(clap::Args)]
pub struct Args {
    /// The device, such as cpu:0 [default: the best]
    #[arg(long, value_name = "ID")]
    device: Option<String>,
    /// Run only the benchmarks whose name contains this
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
}

pub fn run(builder: Builder, args: &Args, out: &Output) -> Outcome {
    let chosen: Vec<_> = SWAPS.into_iter().filter(|(name, ..)| name.contains(&args.only)).collect();
    if chosen.is_empty() {
        let message = format!("no benchmark's name contains {:?}", args.only);
        return Err(Error::new(Code::INVALID_ARGUMENT, message, crate::USAGE));
    }
    let host = builder.start()?;
    let all = host.accelerators();
    let accelerator = args.device.as_ref().map_or_else(|| all.best(), |id| all.by_id(id))?;
    let (progress, mut results) = (Progress::new(), Vec::new());
    for (name, buffers, bytes) in chosen {
        progress.show(name);
        if accelerator.free_memory().is_ok_and(|free| free < bytes as u64 / 4 * 5) {
            tracing::warn!("{name} was left out: {} has too little free memory", accelerator.id());
            continue;
        }
        results.push((name, swap_pause(&host, &accelerator, buffers, bytes)?));
    }
    drop(progress);
    if out.json {
        let of = |(name, median): &(_, Duration)| json!({ "name": name, "median_seconds": median.as_secs_f64() });
        out.document(&results.iter().map(of).collect::<Vec<_>>());
    } else {
        let rows = results.iter().map(|(name, median)| row([name, &format!("{median:.1?}")]));
        out.table("", [row([&"NAME", &"MEDIAN"])].into_iter().chain(rows));
    }
    Ok(true)
}

/// How long the gates stay closed while the backend is swapped for itself, with no work in flight.
fn swap_pause(
    host: &Host,
    accelerator: &Accelerator,
    count: usize,
    bytes: usize,
) -> Result<Duration> {
    let stream = accelerator.create_context()?.create_stream()?;
    let len = bytes / count / size_of::<u32>();
    let filled = |value: u32| {
        let mut buffer = stream.alloc(len)?;
        stream.fill(&mut buffer, value).map(|()| buffer)
    };
    let buffers = (0..count as u32).map(filled).collect::<Result<Vec<_>>>()?;
    stream.synchronize()?;
    let pauses = (0..RUNS).map(|_| Ok(host.reload(accelerator.plugin())?.pause));
    let mut pauses = pauses.collect::<Result<Vec<_>>>()?;
    for (value, buffer) in (0..).zip(&buffers) {
        if stream.download(buffer.slice(len - 1..)?)? != [value] {
            let message = "a buffer lost its contents in a swap";
            return Err(Error::new(Code::WRONG_ANSWER, message, "tell the backend's author"));
        }
    }
    pauses.sort();
    Ok(pauses[RUNS / 2])
}
