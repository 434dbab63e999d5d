//! `hotbay install` lets in only what a host would run, and loses nothing that was there.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use hotbay_test_support::{Fixture, Ran, Site};
use serde_json::json;

use crate::builds::{c_backend, compile, scaffold};

fn install(site: &Site, file: &Path) -> Ran {
    site.run(&["install", "--json", file.to_str().unwrap()])
}

/// A file called `libfix.so`, outside the plugin directory.
fn build(site: &Site, bytes: &[u8]) -> PathBuf {
    let path = tempfile::tempdir_in(site.path("")).unwrap().keep().join("libfix.so");
    fs::write(&path, bytes).unwrap();
    path
}

fn installed(site: &Site) -> Vec<String> {
    let entries = fs::read_dir(site.path("plugins")).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_bad_build_leaves_the_directory_as_it_was() {
    let site = Site::new();
    let good = Fixture::new(1).bytes();
    site.install("libfix.so", &good);
    site.configure(json!({ "plugins": { "fix": { "version": "<1.9" } } }));
    for (bytes, code) in [
        (b"text".to_vec(), "not-a-plugin"),
        (good[..good.len() / 2].to_vec(), "truncated"),
        (Fixture::new(9).bytes(), "version-not-allowed"),
        (Fixture::new(2).fault("start", "abort").bytes(), "probe-crashed"),
        (Fixture::new(2).fault("arithmetic", "fault").bytes(), "wrong-answer"),
        (Fixture::new(2).fault("initialize", "panic").bytes(), "panic"),
        (Fixture::new(2).fault("run", "fault").bytes(), "backend-fault"),
    ] {
        let file = build(&site, &bytes);
        let ran = install(&site, &file).exits(1);
        assert_eq!(ran.json()["error"]["code"], code);
        assert!(ran.stderr.contains(file.to_str().unwrap()), "{ran:?}");
        assert_eq!(installed(&site), ["libfix.so"]);
        assert!(fs::read(site.plugin("libfix.so")).unwrap() == good);
    }
}

#[test]
fn the_replaced_build_is_kept_and_can_be_put_back() {
    let site = Site::new();
    let [first, second] = [1, 2].map(|answer| Fixture::new(answer).bytes());
    assert_eq!(install(&site, &build(&site, &first)).exits(0).json()["previous"], json!(null));
    let upgraded = install(&site, &build(&site, &second)).exits(0).json();
    assert_eq!(upgraded["version"], "1.2.0");
    // The same build again must not push out the one to go back to.
    install(&site, &site.plugin("libfix.so")).exits(0);
    let previous = Path::new(upgraded["previous"].as_str().unwrap());
    install(&site, previous).exits(0);
    assert!(fs::read(site.plugin("libfix.so")).unwrap() == first);
    assert!(fs::read(previous).unwrap() == second);
    assert_eq!(installed(&site), [".previous", "libfix.so"]);
}

#[test]
fn another_file_of_that_name_is_not_replaced() {
    let site = Site::new();
    for theirs in [Fixture::gpu(1).bytes(), b"notes".to_vec()] {
        site.install("libfix.so", &theirs);
        let ran = install(&site, &build(&site, &Fixture::new(1).bytes())).exits(1);
        assert!(ran.stderr.contains("is not a build of \"fix\""), "{ran:?}");
        assert!(fs::read(site.plugin("libfix.so")).unwrap() == theirs);
    }
}

#[test]
fn a_build_that_will_not_run_yet_is_installed_with_a_warning() {
    let site = Site::new();
    let driverless = build(&site, &Fixture::new(1).fault("initialize", "no-driver").bytes());
    assert_eq!(install(&site, &driverless).exits(0).json()["warnings"][0]["code"], "no-driver");
    site.install("libnewer.so", &Fixture::new(5).bytes());
    let older = build(&site, &Fixture::new(2).bytes());
    let ran = site.run(&["install", older.to_str().unwrap()]).exits(0);
    assert!(ran.stdout.contains("libnewer.so, version 1.5.0, outranks it"), "{ran:?}");
}

#[test]
fn a_library_that_would_be_left_behind_is_named() {
    let site = Site::new();
    let dir = scaffold(&site, "acme", "c");
    let vendor = ["-shared", "-o", "libvendor.so", "-xc", "/dev/null"];
    Ran::of(Command::new("cc").args(vendor).current_dir(&dir)).exits(0);
    let plugin = compile(&dir, &["-L.", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-lvendor"]);
    site.run(&["check", plugin.to_str().unwrap(), "--only", "memory"]).exits(0);
    let ran = install(&site, &plugin).exits(1);
    assert!(ran.stderr.contains("it needs libvendor.so"), "{ran:?}");
    fs::copy(dir.join("libvendor.so"), site.plugin("libvendor.so")).unwrap();
    install(&site, &plugin).exits(0);
}

#[test]
fn a_directory_that_a_host_would_refuse_is_refused() {
    let site = Site::new();
    fs::set_permissions(site.path("plugins"), fs::Permissions::from_mode(0o777)).unwrap();
    assert_eq!(
        install(&site, &c_backend(&site, &[])).exits(1).json()["error"]["code"],
        "world-writable"
    );
    assert_eq!(installed(&site), [""; 0]);
}

#[test]
fn with_no_directory_named_it_goes_where_a_host_looks() {
    let site = Site::new();
    // No host would look at this name.
    fs::rename(c_backend(&site, &[]), site.path("a.out")).unwrap();
    let run = |args: &[&str]| Ran::of(site.command(args).env_remove("HOTBAY_PLUGINS")).exits(0);
    run(&["install", "a.out"]);
    assert!(site.path("home/.local/share/hotbay/plugins/libacme.so").exists());
    assert!(run(&["devices"]).stdout.contains("acme:0"));
}
