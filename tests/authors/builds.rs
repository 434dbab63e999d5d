//! Plugins built from what `hotbay new` writes, and what `hotbay check` says about them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hotbay_test_support::{Ran, Site, hotbay_path};
use serde_json::Value;

/// Text to find, exactly once, and what to put in its place.
pub type Patch<'a> = (&'a str, &'a str);

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

pub fn patch(file: &Path, patches: &[Patch]) {
    let mut text = fs::read_to_string(file).unwrap();
    for (old, new) in patches {
        assert_eq!(text.matches(old).count(), 1, "{old:?} in {}", file.display());
        text = text.replace(old, new);
    }
    fs::write(file, text).unwrap();
}

/// Runs `hotbay new` in a fresh folder of the site.
pub fn scaffold(site: &Site, id: &str, language: &str) -> PathBuf {
    let dir = tempfile::tempdir_in(site.path("")).unwrap().keep();
    site.run(&["new", dir.to_str().unwrap(), "--id", id, "--lang", language]).exits(0);
    dir
}

/// Compiles `backend.c` in `dir`, without `make`. It may include the files beside these tests.
pub fn compile(dir: &Path, flags: &[&str]) -> PathBuf {
    let mut cc = Command::new("cc");
    cc.args(["-std=gnu11", "-shared", "-fPIC", "-pthread", "-o", "libacme.so", "backend.c", "-I."]);
    cc.arg("-I").arg(repository("tests/authors")).args(flags).args(["-lm", "-ldl"]);
    Ran::of(cc.current_dir(dir)).exits(0);
    dir.join("libacme.so")
}

/// The C scaffold with the id `acme`, patched.
pub fn c_backend(site: &Site, patches: &[Patch]) -> PathBuf {
    let dir = scaffold(site, "acme", "c");
    patch(&dir.join("backend.c"), patches);
    compile(&dir, &[])
}

/// Builds a Rust scaffold whose id is `acme`, with this Cargo or the one in `toolchain`.
pub fn cargo_build(dir: &Path, toolchain: Option<&Path>) -> PathBuf {
    let name = if toolchain.is_some() { "scaffold-other-rustc" } else { "scaffold" };
    let target = hotbay_path().with_file_name(name);
    // All scaffolds share their built dependencies, so Cargo must see one at a time, and as new.
    let turn = fs::File::create(target.with_extension("lock")).unwrap();
    turn.lock().unwrap();
    fs::write(dir.join("src/lib.rs"), fs::read(dir.join("src/lib.rs")).unwrap()).unwrap();
    let mut cargo = Command::new(toolchain.map_or(env!("CARGO").into(), |bin| bin.join("cargo")));
    cargo.args(["build", "--release"]).current_dir(dir).env("CARGO_TARGET_DIR", &target);
    // Optimizing the dependencies would double the time.
    cargo.args(["--config", "profile.release.package.'*'.opt-level=0"]);
    cargo.envs(toolchain.map(|bin| ("RUSTC", bin.join("rustc"))));
    let built = Ran::of(&mut cargo).exits(0);
    assert!(!built.stderr.contains("generated"), "it has warnings:\n{}", built.stderr);
    fs::copy(target.join("release/libacme.so"), dir.join("libacme.so")).unwrap();
    dir.join("libacme.so")
}

/// The JSON of `hotbay check`.
pub struct Findings(pub Value);

impl Findings {
    /// Runs the suite, and asserts that its counts and its exit status agree with its list.
    pub fn of(site: &Site, plugin: &Path, flags: &[&str]) -> Self {
        let ran = site.run(&[&["check", "--json", plugin.to_str().unwrap()], flags].concat());
        let findings = Self(ran.json());
        for result in ["passed", "failed", "skipped"] {
            assert_eq!(findings.0[result], findings.named(result).len());
        }
        ran.exits(i32::from(!findings.named("failed").is_empty()));
        findings
    }

    fn with(&self, key: &str, value: &str) -> Vec<&Value> {
        self.0["checks"].as_array().unwrap().iter().filter(|check| check[key] == value).collect()
    }

    pub fn named(&self, result: &str) -> Vec<&str> {
        self.with("result", result).iter().map(|check| check["name"].as_str().unwrap()).collect()
    }

    /// Asserts that nothing failed, and that these checks ran.
    #[track_caller]
    pub fn pass(&self, names: &[&str]) {
        assert_eq!(self.with("result", "failed"), Vec::<&Value>::new());
        for name in names {
            assert!(self.named("passed").contains(name), "{name}: {:?}", self.with("name", name));
        }
    }

    /// Asserts that the check `name` failed, with `words` in its message.
    #[track_caller]
    pub fn fail(&self, name: &str, words: &str) {
        let failed = self.with("result", "failed");
        let is_it = |check: &&Value| {
            check["name"] == name && check["message"].as_str().unwrap().contains(words)
        };
        assert!(failed.iter().any(is_it), "{name} did not fail with {words:?}: {failed:#?}");
    }
}
