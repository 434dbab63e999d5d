//! Streams text from SmolLM2-135M-Instruct, or another Llama model, on whatever device the machine has.
//!
//! ```sh
//! cargo build --release && cargo run --release --example generate -- --plugins target/release
//! ```
//!
//! Type a question. Meanwhile drop the attention plugin in, or replace the backend: nothing here handles
//! that. With `--isolate`, kill the worker too. The one loop in `redo` is all that this takes.

#[path = "../common/files.rs"]
mod files;
#[path = "../common/hosting.rs"]
mod hosting;
mod kernels;
mod model;
mod weights;

use std::io::{self, BufRead, Write};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use hotbay::Code;
use tokenizers::Tokenizer;

use files::Folder;
use hosting::Result;
use model::Model;
use weights::Format;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// A step that kills this many workers in a row is given up.
const ATTEMPTS: usize = 5;

/// Answers a prompt, or else each line of its input, with the likeliest token at each step.
#[derive(Parser)]
struct Args {
    /// What to ask
    prompt: Option<String>,
    #[command(flatten)]
    common: hosting::Args,
    /// Convert the weights to this type [default: map them from the file as they are]
    #[arg(long, value_name = "TYPE")]
    weights: Option<Format>,
    /// The most tokens in an answer
    #[arg(long, value_name = "COUNT", default_value_t = 256)]
    tokens: usize,
    /// Continue the text as it stands, with no chat around it and no end before --tokens
    #[arg(long)]
    raw: bool,
    /// Use only built-in ops and portable kernels, though named ops are provided
    #[arg(long)]
    built_in: bool,
    /// Print lines of JSON instead: the prompt's tokens, each new token, and the times
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    hotbay::probe_hook();
    hosting::exit_code(run(Args::parse()))
}

fn run(args: Args) -> Result<()> {
    let folder = Folder::find(MODEL, args.common.model.as_deref())?;
    let (_host, stream) = args.common.start()?;
    let tokenizer = folder.read(files::TOKENIZER, |file| Tokenizer::from_bytes(file))?;
    let model = Model::load(&folder, stream, args.weights, !args.built_in)?;
    model.check_vocabulary(tokenizer.get_vocab_size(true))?;
    eprintln!("ready");
    if let Some(prompt) = &args.prompt {
        return answer(&args, &tokenizer, &model, &encode(&args, &tokenizer, &model, prompt)?);
    }
    for line in io::stdin().lock().split(b'\n') {
        match encode(&args, &tokenizer, &model, String::from_utf8_lossy(&line?).trim()) {
            Ok(prompt) => answer(&args, &tokenizer, &model, &prompt)?,
            Err(error) => eprintln!("that line is skipped: {error}"),
        }
    }
    Ok(())
}

/// A step writes only its own rows of the cache, so doing it again after a worker's death is safe.
fn redo<T>(mut step: impl FnMut() -> hotbay::Result<T>) -> hotbay::Result<T> {
    for _ in 1..ATTEMPTS {
        match step() {
            Err(error) if *error.code() == Code::BACKEND_CRASHED => eprintln!("redoing a step"),
            outcome => return outcome,
        }
    }
    step()
}

/// It fails if the model cannot read the prompt.
fn encode(args: &Args, tokenizer: &Tokenizer, model: &Model, prompt: &str) -> Result<Vec<u32>> {
    let text = match args.raw || tokenizer.token_to_id("<|im_start|>").is_none() {
        true => prompt.to_owned(),
        false => format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"),
    };
    let tokens = tokenizer.encode_fast(text, true)?.get_ids().to_vec();
    model.room_after(&tokens).map(|_| tokens)
}

fn answer(args: &Args, tokenizer: &Tokenizer, model: &Model, prompt: &[u32]) -> Result<()> {
    let (room, mut out) = (model.room_after(prompt)?.min(args.tokens), io::stdout().lock());
    let mut cache = redo(|| model.cache(prompt.len() + room))?;
    if args.json {
        writeln!(out, "{}", serde_json::json!({ "prompt": prompt }))?;
    }

    let (start, mut token) = (Instant::now(), 0);
    for part in prompt.chunks(model::MOST_AT_ONCE) {
        token = redo(|| model.next_token(part, &mut cache))?;
    }
    let (read, mut words, mut steps) = (start.elapsed(), tokenizer.decode_stream(true), 0);
    while steps < room && (args.raw || !model.is_end(token)) {
        match args.json {
            true => writeln!(out, "{}", serde_json::json!({ "token": token }))?,
            false => write!(out, "{}", words.step(token)?.unwrap_or_default())?,
        }
        out.flush()?;
        (token, steps) = (redo(|| model.next_token(&[token], &mut cache))?, steps + 1);
    }

    let reading = prompt.len() as f64 / read.as_secs_f64();
    let decoding = steps as f64 / (start.elapsed() - read).as_secs_f64();
    let providers = model.providers();
    if args.json {
        let summary =
            serde_json::json!({ "reading": reading, "decoding": decoding, "providers": providers });
        return Ok(writeln!(out, "{summary}")?);
    }
    writeln!(out)?;
    eprintln!(
        "tokens a second: {reading:.0} read, {decoding:.1} written; named ops by {providers:?}"
    );
    Ok(())
}
