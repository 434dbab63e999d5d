//! Lists the files that the `sources` feature embeds.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_SOURCES").is_none() {
        return Ok(());
    }
    println!("cargo::rerun-if-changed=src");
    let mut files = Vec::new();
    list("src", &mut files)?;
    files.sort();
    let entry = |file| {
        format!(r#"("{file}", include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/{file}"))),"#)
    };
    let entries: String = files.iter().map(entry).collect();
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    fs::write(out.join("sources.rs"), format!("&[{entries}]"))
}

fn list(dir: &str, files: &mut Vec<String>) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let path = format!("{dir}/{}", entry?.file_name().to_string_lossy());
        if Path::new(&path).is_dir() {
            list(&path, files)?;
        } else if path.ends_with(".rs") || path.ends_with(".h") {
            files.push(path);
        }
    }
    Ok(())
}
