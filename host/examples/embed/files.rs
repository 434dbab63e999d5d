//! The model's files: reading them, and fetching them from Hugging Face.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Result;

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const WEIGHTS: &str = "model.safetensors";

/// Reads one file of the model. A failure, of `parse` too, names the file.
pub fn read<T>(folder: &Path, name: &str, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let path = folder.join(name);
    let parsed = fs::read(&path).map_err(Into::into).and_then(|bytes| parse(&bytes));
    let help = format!("`--model` takes a folder with the files of {MODEL}");
    parsed.map_err(|error| format!("{}: {error}\n  help: {help}", path.display()).into())
}

/// The model's folder in the user's cache. What it lacks is fetched first, with `curl`.
pub fn download() -> Result<PathBuf> {
    let home = directories::BaseDirs::new().ok_or("there is no home folder; pass `--model`")?;
    let folder = home.cache_dir().join("hotbay").join("models").join(MODEL);
    let hub = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".to_owned());
    fs::create_dir_all(&folder)?;
    for name in [CONFIG, TOKENIZER, WEIGHTS].into_iter().filter(|name| !folder.join(name).exists())
    {
        let url = format!("{hub}/{MODEL}/resolve/main/{name}");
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
