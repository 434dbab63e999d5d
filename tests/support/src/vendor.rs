//! Builds of the C fixture as a vendor ships them: a folder with the plugin, a library and data.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::{CPlugin, Ran};

/// A plugin whose [`answer_of`](crate::answer_of) is its library's number plus that in `data/number`.
///
/// A process keeps every library that it has loaded, so each test needs a soname of its own.
#[derive(Clone)]
#[must_use]
pub struct Shipment {
    plugin: CPlugin,
    soname: String,
    library_number: u32,
}

/// Finds the file by the plugin's own place, as vendors' code does.
const DATA: &str = r#"({ \
    Dl_info me; char path[4096]; int number = 0; \
    dladdr(manifest, &me); \
    sprintf(path, "%.*s/data/number", (int)(strrchr(me.dli_fname, '/') - me.dli_fname), me.dli_fname); \
    FILE *file = fopen(path, "r"); \
    if (!file || fscanf(file, "%d", &number) != 1) abort(); \
    fclose(file); \
    number; })"#;

impl Shipment {
    /// Version `1.<version>.0`, with data that adds nothing.
    pub fn new(version: u64, soname: &str, library_number: u32) -> Self {
        let plugin =
            (CPlugin::new(version).flags(&["-D_GNU_SOURCE", "-include", "dlfcn.h", "-ldl"]))
                .define("ANSWER", &format!("sibling_answer() + {DATA}"));
        Self { plugin, soname: soname.to_owned(), library_number }
    }

    /// Sets a key of the manifest.
    pub fn manifest(self, key: &str, value: Value) -> Self {
        Self { plugin: self.plugin.manifest(key, value), ..self }
    }

    /// A library whose `sibling_answer` is `number`.
    pub fn library(soname: &str, number: u32) -> Vec<u8> {
        let source = format!("int sibling_answer(void) {{ return {number}; }}");
        CPlugin::library(&source, &[&format!("-Wl,-soname,{soname}")])
    }

    /// Writes `libx.so`, `lib/SONAME` and `data/number` into the folder `dir`.
    pub fn write(&self, dir: &Path) -> PathBuf {
        ["lib", "data"].iter().for_each(|it| fs::create_dir_all(dir.join(it)).unwrap());
        let library = dir.join("lib").join(&self.soname);
        fs::write(&library, Self::library(&self.soname, self.library_number)).unwrap();
        fs::write(dir.join("data/number"), "0").unwrap();
        let plugin =
            self.plugin.clone().flags(&[library.to_str().unwrap(), "-Wl,-rpath,$ORIGIN/lib"]);
        fs::write(dir.join("libx.so"), plugin.bytes()).unwrap();
        dir.to_owned()
    }

    /// [`write`](Self::write), with a manifest that asks for a seal, and the seal.
    pub fn write_sealed(&self, dir: &Path) -> PathBuf {
        seal(&self.clone().manifest("sealed_bundle", json!(true)).write(dir));
        dir.to_owned()
    }
}

/// Writes a bundle's `SHA256SUMS`, as the manual says to.
pub fn seal(bundle: &Path) {
    let script = crate::snippets("docs/bundles.md", "sh").remove(0);
    Ran::of(Command::new("sh").args(["-c", &script]).current_dir(bundle)).exits(0);
}
