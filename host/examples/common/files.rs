//! A model's files: reading them, and fetching them from Hugging Face.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hotbay::MappedFile;

use crate::Result;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const WEIGHTS: &str = "model.safetensors";

pub struct Folder {
    path: PathBuf,
    /// The name of the model that the example is written for.
    model: &'static str,
}

impl Folder {
    /// The folder that the user has named, or else the model's own in the user's cache.
    pub fn find(model: &'static str, named: Option<&Path>) -> Result<Self> {
        Ok(Self { path: named.map_or_else(|| download(model), |it| Ok(it.to_owned()))?, model })
    }

    /// Maps one file of the model. A failure, of `parse` too, names the file.
    pub fn read<T>(&self, name: &str, parse: impl FnOnce(&MappedFile) -> Result<T>) -> Result<T> {
        let path = self.path.join(name);
        // SAFETY: a download is renamed into place, and the user is not to rewrite a model that is in use.
        let file = unsafe { MappedFile::open(&path) };
        let parsed = file
            .map_err(|error| error.message().into())
            .and_then(|file| parse(&file).map_err(|error| format!("{}: {error}", path.display())));
        let help = format!("`--model` takes a folder with files like those of {}", self.model);
        parsed.map_err(|error| format!("{error}\n  help: {help}").into())
    }
}

/// Fetches what the cache lacks, with `curl`.
fn download(model: &str) -> Result<PathBuf> {
    let home = directories::BaseDirs::new().ok_or("there is no home folder; pass `--model`")?;
    let folder = home.cache_dir().join("hotbay").join("models").join(model);
    let hub = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".to_owned());
    fs::create_dir_all(&folder)?;
    for name in [CONFIG, TOKENIZER, WEIGHTS].into_iter().filter(|name| !folder.join(name).exists())
    {
        let url = format!("{hub}/{model}/resolve/main/{name}");
        eprintln!("fetching {url}");
        // It gets its name only once it is whole.
        let partial = tempfile::NamedTempFile::new_in(&folder)?.into_temp_path();
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--location", "--silent", "--show-error", "--retry", "3", &url]);
        if !curl.arg("--output").arg(&partial).status().is_ok_and(|status| status.success()) {
            let help = "install curl and check the network, or pass `--model`";
            return Err(format!("{url} could not be fetched\n  help: {help}").into());
        }
        partial.persist(folder.join(name))?;
    }
    Ok(folder)
}
