//! Sentence embeddings with all-MiniLM-L6-v2, on whatever device the machine has.
//!
//! ```sh
//! cargo build --release && cargo run --release --example embed -- --plugins target/release
//! ```
//!
//! Type some lines, and replace a plugin meanwhile. Nothing here handles that: the weights stay on
//! the device, and the next line runs on the new build.

#[path = "../common/files.rs"]
mod files;
#[path = "../common/hosting.rs"]
mod hosting;
mod kernels;
mod model;
mod weights;

use std::io::{self, BufRead, Write};
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use clap::Parser;

use hosting::Result;
use model::Model;

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
/// The most lines that are embedded before any of them is answered.
const LINES_AT_ONCE: usize = 256;
const MATCHES: usize = 3;

/// Reads lines, and prints for each the earlier lines that are nearest in meaning. Only a
/// line's first 256 tokens count.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    common: hosting::Args,
    /// Print each line's embedding instead, as a JSON array
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    hotbay::probe_hook();
    hosting::exit_code(run(Args::parse()))
}

fn run(args: Args) -> Result<()> {
    let folder = files::Folder::find(MODEL, args.common.model.as_deref())?;
    let (_host, stream) = args.common.start()?;
    let model = Model::load(&folder, stream)?;
    eprintln!("ready");

    let (input, mut out, mut earlier) = (read_lines(), io::stdout().lock(), Vec::new());
    while let Ok(first) = input.recv() {
        // A person gets an answer to each line, and a file is taken in batches.
        let waiting = [first].into_iter().chain(input.try_iter()).take(LINES_AT_ONCE);
        let lines = waiting.collect::<io::Result<Vec<_>>>()?;
        for (embedding, line) in model.embed(&lines)?.into_iter().zip(lines) {
            if args.json {
                writeln!(out, "{}", serde_json::to_string(&embedding)?)?;
                continue;
            }
            writeln!(out, "{line}")?;
            for (cosine, other) in nearest(&embedding, &earlier) {
                writeln!(out, "  {cosine:5.2}  {other}")?;
            }
            earlier.push((embedding, line));
        }
    }
    Ok(())
}

fn read_lines() -> Receiver<io::Result<String>> {
    let (sender, receiver) = mpsc::sync_channel(LINES_AT_ONCE);
    let text = |line: Vec<u8>| String::from_utf8_lossy(&line).trim().to_owned();
    thread::spawn(move || {
        io::stdin().lock().split(b'\n').try_for_each(|line| sender.send(line.map(text)))
    });
    receiver
}

/// Embeddings have a length of 1, so a dot product is a cosine.
fn nearest<'a>(embedding: &[f32], others: &'a [(Vec<f32>, String)]) -> Vec<(f32, &'a str)> {
    let cosine = |other: &[f32]| embedding.iter().zip(other).map(|(a, b)| a * b).sum();
    let mut ranked: Vec<(f32, &str)> =
        others.iter().map(|(other, line)| (cosine(other), line.as_str())).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranked.truncate(MATCHES);
    ranked
}
