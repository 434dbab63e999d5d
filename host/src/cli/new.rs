//! `hotbay new`: a working backend or op plugin to start from, with the SDK or the header beside it.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use hotbay::plugin_api::sources;
use hotbay::{Code, Error};
use serde_json::json;

use crate::Outcome;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// The folder to write; it must be empty or absent
    dir: PathBuf,
    /// The plugin's id: up to 64 of a-z, 0-9, - and _, starting with a letter
    #[arg(long, value_parser = id)]
    id: String,
    /// What it provides
    #[arg(long, default_value = "backend")]
    kind: Kind,
    /// The language
    #[arg(long, default_value = "rust")]
    lang: Language,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Kind {
    /// Devices, their memory and built-in ops
    Backend,
    /// One named op, which works on other backends' memory
    Op,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
    Rust,
    C,
    /// C++, built with CMake into a bundle
    Cpp,
}

fn id(text: &str) -> Result<String, &'static str> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
    (text.starts_with(|c: char| c.is_ascii_lowercase())
        && text.len() <= 64
        && text.chars().all(plain))
    .then(|| text.to_owned())
    .ok_or("an id is up to 64 of a-z, 0-9, - and _, starting with a letter")
}

const OP_MANIFEST: &str = include_str!("new/op/manifest.json");

/// The files to write, the command that builds them, and the plugin that it makes.
struct Scaffold {
    files: Vec<(String, String)>,
    build: &'static str,
    plugin: String,
}

impl Scaffold {
    /// It is `None` if there is no such scaffold.
    fn new(id: &str, kind: Kind, language: Language) -> Option<Self> {
        let name = id.replace('-', "_");
        let library = format!("{DLL_PREFIX}{name}{DLL_SUFFIX}");
        let filled = |path: &str, template: &str| {
            let text = template
                .replace("@MANIFEST@", OP_MANIFEST.trim_end())
                .replace("@KIND@", if kind == Kind::Op { "op" } else { "backend" })
                .replace("@ID@", id)
                .replace("@CRATE@", &name)
                .replace("@LIBRARY@", &library);
            (path.to_owned(), text.replace("@VERSION@", sources::VERSION))
        };
        Some(match language {
            Language::C if kind == Kind::Op => Self {
                files: vec![
                    filled("op.c", include_str!("new/op/op.c")),
                    filled("Makefile", include_str!("new/c/Makefile")),
                    filled("hotbay.h", sources::HEADER),
                    filled("hotbay_op.h", sources::OP_HEADER),
                    filled(".gitignore", "/lib@CRATE@.so\n/@CRATE@.dll\n"),
                ],
                build: "make",
                plugin: library,
            },
            Language::Cpp if kind == Kind::Op => return None,
            Language::C => Self {
                files: vec![
                    filled("backend.c", include_str!("new/c/backend.c")),
                    filled("Makefile", include_str!("new/c/Makefile")),
                    filled("hotbay.h", sources::HEADER),
                    filled(".gitignore", "/lib@CRATE@.so\n/@CRATE@.dll\n"),
                ],
                build: "make",
                plugin: library,
            },
            Language::Cpp => Self {
                files: vec![
                    filled("backend.cpp", include_str!("new/cpp/backend.cpp")),
                    filled("CMakeLists.txt", include_str!("new/cpp/CMakeLists.txt")),
                    filled("bundle.cmake", include_str!("new/cpp/bundle.cmake")),
                    filled("exports.map", include_str!("new/cpp/exports.map")),
                    filled("hotbay.h", sources::HEADER),
                    filled(".gitignore", "/build\n/dist\n"),
                ],
                build: "cmake -B build && cmake --build build && cmake --install build",
                plugin: format!("dist/{id}.hotbay"),
            },
            Language::Rust => {
                let (manifest, code) = match kind {
                    Kind::Backend => {
                        (include_str!("new/rust/manifest.json"), include_str!("new/rust/lib.rs"))
                    }
                    Kind::Op => (OP_MANIFEST, include_str!("new/op/lib.rs")),
                };
                let own = [
                    filled("Cargo.toml", include_str!("new/rust/package.toml")),
                    filled("manifest.json", manifest),
                    filled("src/lib.rs", code),
                    filled(".gitignore", "/target\n"),
                    filled("hotbay-plugin-api/Cargo.toml", sources::CARGO_TOML),
                ];
                let sdk = (sources::FILES.iter())
                    .map(|(path, text)| (format!("hotbay-plugin-api/{path}"), (*text).to_owned()));
                Self {
                    files: own.into_iter().chain(sdk).collect(),
                    build: "cargo build --release",
                    plugin: format!("target/release/{library}"),
                }
            }
        })
    }
}

pub fn run(Args { dir, id, kind, lang }: &Args, out: &Output) -> Outcome {
    let Scaffold { files, build, plugin } = Scaffold::new(id, *kind, *lang).ok_or_else(|| {
        let message =
            "an op plugin is written with --lang rust or c; the one in C also compiles as C++";
        Error::new(Code::INVALID_ARGUMENT, message, crate::USAGE)
    })?;
    let unwritable = |path: &Path, error: io::Error| {
        let message = format!("{} cannot be written: {error}", path.display());
        Error::new(Code::UNAVAILABLE, message, "check the path and its permissions")
    };
    fs::create_dir_all(dir).map_err(|error| unwritable(dir, error))?;
    // A repository that was just made counts as empty.
    let mut entries = fs::read_dir(dir).map_err(|error| unwritable(dir, error))?.flatten();
    if entries.any(|entry| entry.file_name() != ".git") {
        let message = format!("{} is not empty", dir.display());
        return Err(Error::new(Code::INVALID_ARGUMENT, message, "name a new or empty folder"));
    }
    for (path, text) in &files {
        let path = dir.join(path);
        fs::create_dir_all(path.parent().unwrap_or(dir))
            .and_then(|()| File::create_new(&path)?.write_all(text.as_bytes()))
            .map_err(|error| unwritable(&path, error))?;
    }
    if out.json {
        let dir = dir.to_string_lossy();
        out.document(&json!({ "dir": dir, "id": id, "build": build, "plugin": plugin }));
    } else {
        let what = if *kind == Kind::Op { "op plugin" } else { "backend" };
        out.line(format!("wrote the {what} \"{id}\" to {}. In that folder, run:", dir.display()));
        out.lines("  ", &format!("{build}\nhotbay check {plugin}\nhotbay install {plugin}"));
    }
    Ok(true)
}
