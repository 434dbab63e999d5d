//! Whatever lands in the plugin directory is refused with its own code, and the rest loads.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use hotbay::Code;
use hotbay_test_support::{CPlugin, Ran, Site, built_library};
use proptest::prelude::*;
use serde_json::json;

use crate::{assert_mentions, code, list, listed};

/// A constructor that leaves a file behind, to show that code has run.
pub(crate) fn leaves_trace(site: &Site) -> String {
    format!("fclose(fopen(\"{}\", \"w\"))", site.path("ran").display())
}

#[test]
fn what_is_no_plugin_is_refused_and_never_run() {
    let site = Site::with_cpu();
    let plugin = CPlugin::new(1).define("CONSTRUCTOR", &leaves_trace(&site)).bytes();
    let patched = |at: usize, byte| [&plugin[..at], &[byte], &plugin[at + 1..]].concat();
    let library = format!(
        "#include <stdio.h>\n__attribute__((constructor)) void f(void) {{ {}; }}",
        leaves_trace(&site)
    );
    let cases = [
        ("empty.so", Vec::new(), "not-a-plugin"),
        ("text.so", b"hello\n".to_vec(), "not-a-plugin"),
        ("script.so", b"/* GNU ld script */\nGROUP ( libc.so.6 )\n".to_vec(), "not-a-plugin"),
        ("library.so", CPlugin::library(&library, &[]), "not-a-plugin"),
        ("32-bit.so", patched(4, 1), "wrong-architecture"),
        (
            "arm.so",
            patched(18, if cfg!(target_arch = "aarch64") { 62 } else { 183 }),
            "wrong-architecture",
        ),
        ("windows.dll", [b"MZ".as_slice(), &[0; 500]].concat(), "wrong-architecture"),
        ("mac.dylib", [0xcf, 0xfa, 0xed, 0xfe, 7, 0, 0, 1].to_vec(), "wrong-architecture"),
        ("half.so", plugin[..plugin.len() / 2].to_vec(), "truncated"),
    ];
    cases.iter().for_each(|(name, bytes, _)| drop(site.install(name, bytes)));
    let list = list(&site);
    for (name, _, expected) in cases {
        let file = listed(&list, name);
        assert_eq!((&file["state"], code(file)), (&json!("rejected"), expected), "{name}");
        assert_mentions(file, name);
        assert_ne!(file["error"]["help"], "");
    }
    assert_eq!(listed(&list, "libhotbay_cpu.so")["state"], "running");
    assert!(!site.path("ran").exists());

    site.install("whole.so", &plugin);
    site.run(&["inspect", "plugins/whole.so"]).exits(0);
    assert!(!site.path("ran").exists());
    crate::list(&site);
    assert!(site.path("ran").exists(), "the trace would show nothing");
}

#[test]
fn what_is_no_file_is_skipped_with_a_reason() {
    let site = Site::with_cpu();
    symlink("nowhere", site.plugin("dangling.so")).unwrap();
    symlink("loop.so", site.plugin("loop.so")).unwrap();
    symlink("libhotbay_cpu.so/inside", site.plugin("unreadable.so")).unwrap();
    Ran::of(Command::new("mkfifo").arg(site.plugin("fifo.so"))).exits(0);
    fs::create_dir(site.plugin("folder.so")).unwrap();
    fs::write(site.plugin(OsStr::from_bytes(b"caf\xe9.so")), CPlugin::new(1).bytes()).unwrap();
    let list = list(&site);
    for name in ["dangling.so", "loop.so", "unreadable.so", "fifo.so", "folder.so"] {
        assert_eq!(code(listed(&list, name)), "unreadable", "{name}");
    }
    for name in ["libhotbay_cpu.so", "caf\u{fffd}.so"] {
        assert_eq!(listed(&list, name)["state"], "running", "{name}");
    }
    let events = site.run(&["run", "--once", "--json"]).exits(0).events();
    assert_eq!(events.iter().filter(|event| event["event"] == "rejected").count(), 5);
}

#[test]
fn a_plugin_cut_off_at_any_offset_is_truncated() {
    let site = Site::new();
    let (small, large) = (CPlugin::new(1).bytes(), fs::read(built_library("hotbay_cpu")).unwrap());
    for (whole, step) in [(small, 1), (large, 4099)] {
        let path = site.install("cut.so", &whole);
        hotbay::inspect(&path).unwrap();
        let file = File::options().write(true).open(&path).unwrap();
        for len in (1..whole.len()).rev().step_by(step) {
            file.set_len(len as u64).unwrap();
            assert_eq!(*hotbay::inspect(&path).unwrap_err().code(), Code::TRUNCATED, "at {len}");
        }
    }
}

#[test]
fn damage_anywhere_is_an_error_or_harmless_to_the_reader() {
    use proptest::test_runner::{Config, RngSeed, TestRunner};
    let (site, whole) = (Site::new(), CPlugin::new(1).bytes());
    // The header is at the start, and the table of sections at the end.
    let places = prop_oneof![0..700_usize, whole.len() - 2500..whole.len(), 0..whole.len()];
    let damage =
        prop::collection::vec((places, prop_oneof![Just(0), Just(0xff), any::<u8>()]), 1..8);
    let config = Config {
        cases: 1500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&damage, |damage| {
        let mut bytes = whole.clone();
        damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        match hotbay::inspect(site.install("damaged.so", &bytes)) {
            Ok(manifest) => prop_assert_eq!(&manifest["abi"], 1),
            Err(error) => {
                prop_assert!(error.message().contains("damaged.so") && !error.help().is_empty())
            }
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_huge_sparse_file_is_refused_in_little_memory() {
    let site = Site::new();
    for (name, start) in [("zeros.so", Vec::new()), ("padded.so", CPlugin::new(1).bytes())] {
        File::options()
            .write(true)
            .open(site.install(name, &start))
            .unwrap()
            .set_len(40 << 30)
            .unwrap();
    }
    // Reading either would take far more than 5 seconds of processor time, or 256 MiB.
    let limited = ["sh", "-c", r#"ulimit -t 5 && ulimit -d 262144 && exec "$0" "$@""#];
    let list =
        Ran::of(&mut site.wrapped(&limited, &["list", "--json", "--no-builtin"])).exits(0).json();
    assert_eq!(code(listed(&list, "zeros.so")), "not-a-plugin");
    assert_eq!(code(listed(&list, "padded.so")), "too-large");
}

#[test]
fn links_to_one_file_are_one_plugin() {
    let site = Site::new();
    site.install("libx.so.1.2", &CPlugin::new(1).bytes());
    symlink("libx.so.1.2", site.plugin("libx.so.1")).unwrap();
    symlink("libx.so.1", site.plugin("libx.so")).unwrap();
    let list = list(&site);
    assert_eq!(list.as_array().unwrap().len(), 1);
    assert_eq!(list[0]["state"], "running");
}

#[test]
fn what_everyone_may_write_is_refused_unless_allowed() {
    for open in ["plugins", "plugins/libx.so"] {
        let site = Site::new();
        site.install("libx.so", &CPlugin::new(1).bytes());
        fs::set_permissions(site.path(open), Permissions::from_mode(0o777)).unwrap();
        let file = &list(&site)[0];
        assert_eq!(code(file), "world-writable");
        assert_mentions(file, "allow_world_writable");
        site.configure(json!({ "allow_world_writable": true }));
        assert_eq!(list(&site)[0]["state"], "running");
    }
}

#[test]
fn a_table_of_another_shape_is_an_abi_mismatch() {
    let site = Site::new();
    let with_id = |id: &str| CPlugin::new(1).manifest("id", json!(id));
    site.install("longer.so", &with_id("longer").define("EXTRA_TABLE_BYTES", "8").bytes());
    site.install("null.so", &with_id("null").define("LAST_ENTRY", "NULL").bytes());
    // The same size, but abi_stable's description names another field.
    let mut renamed = fs::read(built_library("hotbay_cpu")).unwrap();
    let places: Vec<_> = (0..renamed.len())
        .filter(|&at| renamed[at] == b'h' && renamed[at..].starts_with(b"host_address"))
        .collect();
    places.into_iter().for_each(|at| renamed[at] = b'g');
    site.install("renamed.so", &renamed);
    let list = list(&site);
    for (name, words) in
        [("longer.so", "144 bytes, not 136"), ("null.so", "null"), ("renamed.so", "another layout")]
    {
        assert_eq!(code(listed(&list, name)), "abi-mismatch", "{list:#}");
        assert_mentions(listed(&list, name), words);
        assert_mentions(listed(&list, name), "upgrade the plugin");
    }
}

#[test]
fn only_listed_hashes_run() {
    let site = Site::new();
    site.install("good.so", &CPlugin::new(1).bytes());
    let hash = list(&site)[0]["sha256"].as_str().unwrap().to_owned();
    assert!(
        Ran::of(Command::new("sha256sum").arg(site.plugin("good.so"))).stdout.starts_with(&hash)
    );
    site.install("newer.so", &CPlugin::new(2).define("CONSTRUCTOR", &leaves_trace(&site)).bytes());
    site.configure(json!({ "plugins": { "plain": { "sha256": [hash.to_uppercase()] } } }));
    let list = list(&site);
    assert_eq!(code(listed(&list, "newer.so")), "hash-not-allowed");
    assert_eq!(listed(&list, "good.so")["state"], "running");
    assert!(!site.path("ran").exists());
}

#[test]
fn bytes_that_change_after_the_scan_are_not_loaded() {
    let site = Site::new();
    site.install("libx.so", &CPlugin::new(1).bytes());
    site.configure(json!({ "plugins": { "plain": { "sha256": [list(&site)[0]["sha256"]] } } }));
    let host = site.builder().auto_start(false).start().unwrap();
    host.accelerators().initialize().unwrap();
    site.install("libx.so", &CPlugin::new(1).define("CONSTRUCTOR", &leaves_trace(&site)).bytes());
    let error = host.step("plain", hotbay::Step::Load).unwrap_err();
    assert!(error.message().contains("changed"), "{error}");
    assert!(!site.path("ran").exists());
}
