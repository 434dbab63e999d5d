//! The release archive works wherever it is unpacked.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hotbay_test_support::{Ran, Site, built_library, hotbay_path};

use crate::builds::repository;

fn release(site: &Site, built: &Path, plugins: &[&str]) -> Ran {
    let mut script = Command::new(repository("scripts/release"));
    Ran::of(
        script
            .arg("--from")
            .arg(built)
            .args(["--out", "out dir"])
            .args(plugins)
            .current_dir(site.path("")),
    )
}

/// Unpacks the archive and runs it with no settings. Returns the plugin files that it has.
fn unpack_and_run(site: &Site, archive: &str) -> Vec<PathBuf> {
    let place = site.path("any where");
    fs::create_dir(&place).unwrap();
    Ran::of(
        Command::new("tar").arg("-xf").arg(site.path(archive.trim_end())).arg("-C").arg(&place),
    )
    .exits(0);
    let root = fs::read_dir(&place).unwrap().next().unwrap().unwrap().path();
    assert_eq!(
        fs::read(root.join("include/hotbay.h")).unwrap(),
        hotbay::plugin_api::sources::HEADER.as_bytes()
    );
    assert!(root.join("schemas/manifest.json").exists());

    let run = |args: &[&str]| {
        let mut command = Command::new(root.join("hotbay"));
        command
            .args(args)
            .args(["--json", "--no-builtin"])
            .env_clear()
            .env("HOME", site.path("home"));
        command
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOTBAY_CACHE_DIR", Site::kernel_cache());
        Ran::of(command.current_dir("/")).exits(0)
    };
    let events = run(&["run", "--once"]).events();
    assert!(events.iter().any(|event| event["plugin"] == "cpu" && event["to"] == "running"));
    assert!(events.iter().all(|event| event["event"] != "rejected"), "{events:?}");
    let listed = run(&["list"]).json();
    let files =
        listed.as_array().unwrap().iter().map(|file| Path::new(file["path"].as_str().unwrap()));
    files.map(|file| file.strip_prefix(&root).unwrap().to_owned()).collect()
}

#[test]
#[ignore = "needs bash, tar and gzip"]
fn an_archive_of_this_build_loads_its_own_plugins() {
    let site = Site::new();
    let built = site.path("built");
    fs::create_dir(&built).unwrap();
    fs::copy(hotbay_path(), built.join("hotbay")).unwrap();
    assert!(release(&site, &built, &["cpu"]).exits(1).stderr.contains("libhotbay_cpu.so"));
    fs::copy(built_library("hotbay_cpu"), built.join("libhotbay_cpu.so")).unwrap();
    let archive = release(&site, &built, &["cpu"]).exits(0).stdout;
    assert_eq!(unpack_and_run(&site, &archive), [Path::new("plugins/libhotbay_cpu.so")]);
    assert!(release(&site, &built, &["cpu"]).exits(1).stderr.contains("exists"));
}

#[test]
#[ignore = "needs `cargo build --release`, bash, tar and gzip"]
fn an_archive_of_the_release_build_has_every_plugin() {
    let site = Site::new();
    let built = hotbay_path().parent().unwrap().with_file_name("release");
    let files = unpack_and_run(&site, &release(&site, &built, &[]).exits(0).stdout);
    let names = fs::read_dir(&built).unwrap().map(|entry| entry.unwrap().file_name());
    let plugins = names.filter(|name| hotbay::inspect(built.join(name)).is_ok());
    let mut expected: Vec<_> = plugins.map(|name| Path::new("plugins").join(name)).collect();
    expected.sort();
    assert_eq!(files, expected);
}
