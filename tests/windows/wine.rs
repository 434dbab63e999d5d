//! Making Windows programs, and running them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hotbay_test_support::{CPlugin, Ran, Running, Site};
use serde_json::Value;

pub const MINGW: &str = "x86_64-w64-mingw32-gcc";

/// A file of the cross-build.
pub fn built(name: &str) -> PathBuf {
    let dir = std::env::var_os("HOTBAY_TEST_WINDOWS_BUILD").expect("run this through .ci/windows");
    Path::new(&dir).join(name)
}

pub fn with_cpu() -> Site {
    let site = Site::new();
    site.install("hotbay_cpu.dll", &fs::read(built("hotbay_cpu.dll")).unwrap());
    site
}

/// Compiles `source` to the file `name` in the site, and returns its bytes.
pub fn compile(site: &Site, name: &str, source: &str, flags: &[&str]) -> Vec<u8> {
    fs::write(site.path("source.c"), source).unwrap();
    let mut gcc = Command::new(MINGW);
    gcc.current_dir(site.path("")).args(["source.c", "-o", name]).args(flags);
    Ran::of(gcc.args(name.ends_with(".dll").then_some("-shared"))).exits(0);
    fs::read(site.path(name)).unwrap()
}

pub fn dll(site: &Site, plugin: &CPlugin, flags: &[&str]) -> Vec<u8> {
    compile(site, "built.dll", &plugin.source(), flags)
}

/// What Windows programs call a path.
pub fn windows_path(path: &Path) -> String {
    format!("Z:{}", path.display()).replace('/', "\\")
}

/// A Windows program, run in the site's folder.
pub fn program(site: &Site, program: impl AsRef<Path>, args: &[&str]) -> Command {
    assert!(std::env::var_os("WINEPREFIX").is_some(), "run this through .ci/windows");
    let mut command = Command::new("wine");
    command.arg(program.as_ref()).args(args).current_dir(site.path("")).env_remove("RUST_LOG");
    command
        .env("HOTBAY_PLUGINS", windows_path(&site.path("plugins")))
        .env("HOTBAY_CONFIG", windows_path(&site.path("config.json")))
        .env("HOTBAY_CACHE_DIR", windows_path(&site.path("cache")));
    command
}

pub fn hotbay(site: &Site, args: &[&str]) -> Ran {
    Ran::of(&mut program(site, built("hotbay.exe"), args))
}

pub fn list(site: &Site) -> Value {
    hotbay(site, &["list", "--json", "--no-builtin"]).exits(0).json()
}

/// Starts `hotbay run`, and waits for its first scan to settle.
pub fn serve(site: &Site, args: &[&str]) -> Running {
    let args = [&["run", "--json", "--no-builtin"], args].concat();
    let mut running = Running::start(&mut program(site, built("hotbay.exe"), &args));
    running.events.expect("ready");
    running
}

/// Runs a command of Windows' shell. Unlike a Linux program, it is held to Windows' file locks.
#[track_caller]
pub fn shell(site: &Site, words: &[&str]) {
    Ran::of(&mut program(site, "cmd", &[&["/c"], words].concat())).exits(0);
}
