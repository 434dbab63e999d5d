//! What both examples do with the host: start it, choose a device, and print its news.

use std::io::{self, ErrorKind::BrokenPipe};
use std::path::PathBuf;
use std::process::ExitCode;

use hotbay::{Criteria, DataType, EventKind, Host, Language, OpName, Stream};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A folder with config.json, tokenizer.json and model.safetensors [default: download them]
    #[arg(long, value_name = "DIR")]
    pub model: Option<PathBuf>,
    /// A plugins directory to follow; repeatable
    #[arg(long, value_name = "DIR")]
    plugins: Vec<PathBuf>,
    /// The device, such as cpu:0 [default: the best]
    #[arg(long, value_name = "ID")]
    device: Option<String>,
    /// Run each plugin in a worker process
    #[arg(long)]
    isolate: bool,
}

impl Args {
    pub fn start(&self) -> Result<(Host, Stream)> {
        let builder =
            self.plugins.iter().fold(Host::builder(), |builder, dir| builder.plugin_dir(dir));
        let builder = if self.isolate { builder.isolate(true) } else { builder };
        let news = builder.subscribe().filter(|event| {
            matches!(event.kind, EventKind::Swapped(_)) || event.kind.error().is_some()
        });
        std::thread::spawn(|| news.for_each(|event| eprintln!("{event}")));
        let host = builder.watch(true).start()?;

        let needs = Criteria::new()
            .data_type(DataType::F32)
            .op(OpName::MATMUL)
            .language(Language::PORTABLE);
        let device = match &self.device {
            Some(id) => host.accelerators().by_id(id)?,
            None => host.accelerators().select(&needs)?,
        };
        eprintln!("using {} ({})", device.id(), device.name());
        Ok((host, device.create_context()?.create_stream()?))
    }
}

/// Reports a failure. A reader that has gone away is none.
pub fn exit_code(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
