//! Builds of the C fixture plugin, and of other small libraries.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::Ran;

/// One build of `plugin.c`, with the id `plain`.
#[derive(Clone)]
#[must_use]
pub struct CPlugin {
    manifest: Value,
    text: Option<Vec<u8>>,
    prologue: String,
    flags: Vec<String>,
}

impl CPlugin {
    /// Version `1.<answer>.0`, whose [`answer_of`](crate::answer_of) is `answer`.
    pub fn new(answer: u64) -> Self {
        let manifest = json!({ "abi": 1, "id": "plain", "version": format!("1.{answer}.0") });
        Self {
            manifest,
            text: None,
            prologue: format!("#define ANSWER {answer}\n"),
            flags: Vec::new(),
        }
    }

    /// Sets a key of the manifest.
    pub fn manifest(mut self, key: &str, value: Value) -> Self {
        self.manifest[key] = value;
        self
    }

    /// Sets the manifest's very bytes.
    pub fn manifest_text(self, text: impl Into<Vec<u8>>) -> Self {
        Self { text: Some(text.into()), ..self }
    }

    /// Sets one of the file's macros.
    pub fn define(mut self, name: &str, value: &str) -> Self {
        self.prologue += &format!("#undef {name}\n#define {name} {value}\n");
        self
    }

    /// Adds flags for the compiler.
    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(|&flag| flag.to_owned()));
        self
    }

    /// Its C source.
    pub fn source(&self) -> String {
        let text = self.text.clone().unwrap_or_else(|| self.manifest.to_string().into());
        let literal: String = text.iter().map(|byte| format!("\\{byte:03o}")).collect();
        format!("{}#define MANIFEST \"{literal}\"\n{}", self.prologue, include_str!("plugin.c"))
    }

    /// The plugin file.
    pub fn bytes(&self) -> Vec<u8> {
        Self::library(&self.source(), &self.flags.iter().map(String::as_str).collect::<Vec<_>>())
    }

    /// Compiles any C source to a shared library.
    pub fn library(source: &str, flags: &[&str]) -> Vec<u8> {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("source.c"), source).unwrap();
        let mut cc = Command::new("cc");
        Ran::of(
            cc.current_dir(&dir).args(["-shared", "-fPIC", "source.c", "-o", "built"]).args(flags),
        )
        .exits(0);
        fs::read(dir.path().join("built")).unwrap()
    }
}
