//! `hotbay bench`.

mod arrays;
mod calls;
mod clock;
mod figure;
mod memory;
mod named;
mod products;
mod recovery;
mod requests;
mod start;
mod swaps;
mod tokens;

use std::path::PathBuf;

use hotbay::{Accelerator, Builder, Code, Error, ErrorKind, Host, PluginStatus, Result, Stream};

use crate::output::{Output, Progress};
use crate::{Common, Outcome};
use figure::{Figure, Line, Work};
use products::Product;

type Benchmark = dyn Fn(&Setting) -> Result<Figure>;
type Plain = fn(&Setting) -> Result<Figure>;

/// The many [`Product`]s come after these, and run only when they are asked for.
const BENCHMARKS: [(&str, Plain); 34] = [
    ("call-bare", calls::bare),
    ("call-host", |setting| calls::hosted(setting, 1)),
    ("call-named", named::call),
    ("call-host-2-threads", |setting| calls::hosted(setting, 2)),
    ("call-shared-2-threads", |setting| calls::shared_by_threads(setting, 2)),
    ("call-shared-10-streams", |setting| calls::shared_by_streams(setting, 10)),
    ("call-shared-10000-streams", |setting| calls::shared_by_streams(setting, 10_000)),
    ("request-beside-queue", |setting| requests::beside_queue(setting, false)),
    ("request-beside-queue-swapping", |setting| requests::beside_queue(setting, true)),
    ("swap-pause-4mib", |setting| swaps::pause(setting, 1000, 4 << 20)),
    ("swap-pause-4gib", |setting| swaps::pause(setting, 1000, 4 << 30)),
    ("swap-pause-100k-buffers", |setting| swaps::pause(setting, 100_000, 4 << 20)),
    ("matmul-f32-64", |setting| arrays::matmul::<f32>(setting, 64)),
    ("matmul-f32-256", |setting| arrays::matmul::<f32>(setting, 256)),
    ("matmul-f32-1024", |setting| arrays::matmul::<f32>(setting, 1024)),
    ("matmul-f32-2048", |setting| arrays::matmul::<f32>(setting, 2048)),
    ("matmul-f64-64", |setting| arrays::matmul::<f64>(setting, 64)),
    ("matmul-f64-256", |setting| arrays::matmul::<f64>(setting, 256)),
    ("matmul-f64-1024", |setting| arrays::matmul::<f64>(setting, 1024)),
    ("matmul-f64-2048", |setting| arrays::matmul::<f64>(setting, 2048)),
    ("sum-f32-16m", |setting| arrays::sum(setting, 1 << 24)),
    ("map-f32-16m", |setting| arrays::map(setting, 1 << 24)),
    ("launch-and-wait", |setting| arrays::map(setting, 1)),
    ("axpy-f32-16m", |setting| arrays::axpy(setting, 1 << 24)),
    ("copy-256mib", |setting| arrays::copy(setting, 256 << 20)),
    ("memory-bandwidth", |setting| memory::copy(setting, 256 << 20)),
    ("read-bandwidth", |setting| memory::read(setting, 256 << 20)),
    ("token-alone", |setting| tokens::token(setting, false, false)),
    ("token-beside-prompt", |setting| tokens::token(setting, false, true)),
    ("linear-token-alone", |setting| tokens::token(setting, true, false)),
    ("linear-token-beside-prompt", |setting| tokens::token(setting, true, true)),
    ("start-warm", start::warm),
    ("recovery-64mib", |setting| recovery::after_kill(setting, 64 << 20)),
    ("recovery-4gib", |setting| recovery::after_kill(setting, 4 << 30)),
];

/// With `--isolate`, each benchmark runs this many times each way, in turns.
const TURNS: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// The device, such as cpu:0 [default: the best]
    #[arg(long, value_name = "ID")]
    device: Option<String>,
    /// Run only the benchmark of this name, or else those whose name contains it; repeatable
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Be the new process whose first result is timed
    #[arg(long, hide = true)]
    child: bool,
}

/// What the benchmarks run on.
struct Setting<'a> {
    common: &'a Common,
    stream: Stream,
    accelerator: Accelerator,
    host: Host,
}

impl<'a> Setting<'a> {
    fn start(common: &'a Common, builder: Builder, args: &Args) -> Result<Self> {
        let (host, accelerator) = select(builder, args)?;
        // Another backend that is still starting would take a processor from the first benchmark.
        host.accelerators().list();
        Ok(Self {
            common,
            stream: accelerator.create_context()?.create_stream()?,
            accelerator,
            host,
        })
    }

    fn status(&self) -> Option<PluginStatus> {
        self.host.status().plugins.into_iter().find(|plugin| plugin.id == self.accelerator.plugin())
    }

    /// The plugin that serves the device, unless its backend is built in.
    fn file(&self) -> Option<PathBuf> {
        self.status()?.serving?.path
    }

    /// Leaves a benchmark out, unless the device has room for `bytes` and a quarter more.
    fn need_room(&self, bytes: usize) -> Result<()> {
        if self.accelerator.free_memory().is_ok_and(|free| free < bytes as u64 / 4 * 5) {
            return Err(left_out("the device has too little free memory"));
        }
        Ok(())
    }
}

fn left_out(reason: &str) -> Error {
    Error::new(Code::UNSUPPORTED, reason, "")
}

fn ensure_right(is_right: bool, what: &str) -> Result<()> {
    let wrong = || Error::new(Code::WRONG_ANSWER, what, "tell the backend's author");
    if is_right { Ok(()) } else { Err(wrong()) }
}

/// The benchmarks that `--only` asks for, or else the usual ones.
fn choose(only: &[String], is_isolated: bool) -> Result<Vec<(String, Box<Benchmark>)>> {
    let mut all: Vec<(String, Box<Benchmark>)> = Vec::new();
    all.extend(BENCHMARKS.map(|(name, run)| (name.to_owned(), Box::new(run) as _)));
    for product in Product::all().filter(|_| !only.is_empty()) {
        all.push((product.to_string(), Box::new(move |setting| product.run(setting))));
    }
    if let Some(text) = only.iter().find(|text| all.iter().all(|(name, _)| !name.contains(*text))) {
        let names = BENCHMARKS.map(|(name, _)| name).join(", ");
        let others = "and those like product-f32-1x576x3072";
        let message = format!("no benchmark's name contains {text:?}; they are {names}, {others}");
        return Err(Error::new(Code::INVALID_ARGUMENT, message, crate::USAGE));
    }
    let parts: Vec<_> =
        only.iter().filter(|text| all.iter().all(|(name, _)| name != *text)).collect();
    all.retain(|(name, _)| {
        let is_usual = is_isolated || !name.starts_with("recovery");
        only.contains(name)
            || is_usual && (only.is_empty() || parts.iter().any(|it| name.contains(*it)))
    });
    Ok(all)
}

fn select(builder: Builder, args: &Args) -> Result<(Host, Accelerator)> {
    let host = builder.start()?;
    let all = host.accelerators();
    let accelerator = args.device.as_ref().map_or_else(|| all.best(), |id| all.by_id(id))?;
    Ok((host, accelerator))
}

pub fn run(common: &Common, args: &Args, out: &Output) -> Outcome {
    if args.child {
        return start::child(common, args, out);
    }
    let chosen = choose(&args.only, common.isolate)?;
    let setting = Setting::start(common, common.builder(), args)?;
    let plain = Common { isolate: false, ..common.clone() };
    let peer = common.isolate.then(|| Setting::start(&plain, plain.builder().isolate(false), args));
    let (peer, progress, mut results) = (peer.transpose()?, Progress::new(), Vec::new());
    for (name, benchmark) in &chosen {
        progress.show(name);
        match measure(name, benchmark, &setting, peer.as_ref()) {
            Ok(line) => results.push(line),
            Err(error) if is_beyond_the_device(&error) => {
                tracing::warn!("{name} was left out: {}", error.message());
            }
            Err(error) => {
                let message = format!("{name}: {}", error.message());
                return Err(Error::new(error.code().clone(), message, error.help()));
            }
        }
    }
    drop(progress);
    if results.is_empty() {
        let message = format!("{} can run none of these benchmarks", setting.accelerator.id());
        return Err(Error::new(Code::UNSUPPORTED, message, "choose others, or another device"));
    }
    figure::print(&results, peer.is_some(), out);
    Ok(true)
}

/// Runs a benchmark on `setting`, and in turns on the `peer` that is not isolated, if there is one.
fn measure(
    name: &str,
    benchmark: &Benchmark,
    setting: &Setting,
    peer: Option<&Setting>,
) -> Result<Line> {
    let Some(peer) = peer.filter(|_| !name.starts_with("recovery")) else {
        return Ok(Line { name: name.to_owned(), figure: benchmark(setting)?, in_process: None });
    };
    let (mut own, mut peers) = (Vec::new(), Vec::new());
    for _ in 0..TURNS {
        own.push(benchmark(setting)?);
        peers.push(benchmark(peer)?);
    }
    Ok(Line {
        name: name.to_owned(),
        figure: Figure::median(own),
        in_process: Some(Figure::median(peers)),
    })
}

fn is_beyond_the_device(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::OutOfMemory)
        || *error.code() == Code::RESTART_REQUIRED
}
