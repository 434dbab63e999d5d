//! A newcomer's first steps: `hotbay new`, a build, `hotbay check`, and the guide.

use std::fs;
use std::path::Path;
use std::process::Command;

use hotbay_test_support::{Ran, Site, built_library};
use serde_json::json;

use crate::builds::{Findings, c_backend, cargo_build, compile, patch, scaffold};

/// What both scaffolds offer.
pub const OFFERED: [&str; 6] = [
    "ops/add/f32",
    "memory/copy",
    "handover/commit",
    "leaks/handover",
    "swap/under-traffic",
    "unload/unmapped",
];

#[test]
fn the_c_scaffold_conforms() {
    let site = Site::new();
    let plugin = compile(&scaffold(&site, "acme", "c"), &["-Wl,--gc-sections"]);
    let findings = Findings::of(&site, &plugin, &[]);
    findings.pass(&OFFERED);
    assert!(findings.named("skipped").contains(&"ops/matmul/f32"));
}

#[test]
fn the_cpu_plugin_conforms_and_skips_only_native_kernels() {
    let findings = Findings::of(&Site::new(), &built_library("hotbay_cpu"), &[]);
    findings.pass(&OFFERED);
    assert_eq!(findings.named("skipped"), ["kernels/native"]);
}

#[test]
fn a_backend_that_cannot_overlap_is_not_asked_to() {
    let site = Site::new();
    let plugin = c_backend(&site, &[(r#""abi": 1,"#, r#""abi": 1, "swap": "restart","#)]);
    let findings = Findings::of(&site, &plugin, &[]);
    findings.pass(&["unload/unmapped"]);
    for name in ["lifecycle/two-instances", "handover/commit", "swap/under-traffic"] {
        assert!(findings.named("skipped").contains(&name), "{name}");
    }
}

#[test]
fn check_gives_the_plugin_its_settings_but_ignores_pins() {
    let site = Site::new();
    let plugin = c_backend(&site, &[]);
    let section =
        json!({ "version": "^9", "enabled": false, "config": { "max_buffer_bytes": 5000 } });
    site.configure(json!({ "plugins": { "acme": section } }));
    let ran = site.run(&["check", plugin.to_str().unwrap(), "--only", "memory"]).exits(1);
    assert!(ran.stdout.contains("ok    load"), "{ran:?}");
    assert!(
        ran.stdout
            .contains("memory/upload on acme:0: size 65537: `alloc` answered \"out of memory\""),
        "{ran:?}"
    );
}

#[test]
fn new_overwrites_nothing() {
    let site = Site::new();
    fs::create_dir(site.path("mine")).unwrap();
    fs::write(site.path("mine/backend.c"), "my work").unwrap();
    for dir in ["mine", "mine/backend.c"] {
        let ran = site.run(&["new", dir, "--id", "acme", "--lang", "c"]).exits(1);
        assert!(ran.stderr.contains(dir), "{ran:?}");
    }
    assert_eq!(fs::read_dir(site.path("mine")).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(site.path("mine/backend.c")).unwrap(), "my work");
}

#[test]
fn new_refuses_an_id_that_a_host_would() {
    let site = Site::new();
    for id in ["Acme", "9lives", "a/b", "a\"b", "", &"a".repeat(65)] {
        site.run(&["new", "out", "--id", id]).exits(2);
    }
    assert!(!site.path("out").exists());
}

#[test]
#[ignore = "needs make"]
fn make_builds_the_file_that_new_names() {
    let site = Site::new();
    let written =
        site.run(&["new", "my npu", "--id", "my-npu", "--lang", "c", "--json"]).exits(0).json();
    assert_eq!((&written["build"], &written["plugin"]), (&json!("make"), &json!("libmy_npu.so")));
    assert_eq!(Ran::of(Command::new("make").current_dir(site.path("my npu"))).exits(0).stderr, "");
    Findings::of(&site, &site.path("my npu/libmy_npu.so"), &[]).pass(&OFFERED);
}

#[test]
#[ignore = "builds the SDK's dependencies again, from the registry"]
fn the_rust_scaffold_conforms() {
    let site = Site::new();
    let dir = scaffold(&site, "acme", "rust");
    assert!(
        fs::read_to_string(dir.join("src/lib.rs")).unwrap().contains("#![forbid(unsafe_code)]")
    );
    Findings::of(&site, &cargo_build(&dir, None), &[]).pass(&OFFERED);
}

#[test]
#[ignore = "builds the SDK's dependencies again, from the registry"]
fn a_rust_backend_can_refuse_to_be_unmapped() {
    let site = Site::new();
    let dir = scaffold(&site, "acme", "rust");
    patch(
        &dir.join("src/lib.rs"),
        &[("    type Config =", "    const CAN_UNLOAD: bool = false;\n    type Config =")],
    );
    let plugin = site.install("libacme.so", &fs::read(cargo_build(&dir, None)).unwrap());
    let events = site.run(&["run", "--once", "--json", "--no-builtin"]).exits(0).events();
    let retained = events.iter().find(|event| event["event"] == "retained").unwrap();
    assert_eq!(retained["reason"], "the backend asks to stay mapped");
    assert_eq!(
        Findings::of(&site, &plugin, &["--only", "unload"]).named("skipped"),
        ["unload/unmapped"]
    );
}

fn follow_the_guide(dir: &Path) -> usize {
    apply_diffs("docs/authors.md", dir)
}

/// Applies each of a page's diffs whose file is in `dir`. Returns how many there were.
pub fn apply_diffs(page: &str, dir: &Path) -> usize {
    let mut applied = 0;
    for diff in hotbay_test_support::snippets(page, "diff") {
        let (file, hunks) = diff.strip_prefix("--- ").unwrap().split_once('\n').unwrap();
        if !dir.join(file).exists() {
            continue;
        }
        for hunk in hunks.split("@@\n") {
            let without = |mark| {
                let kept = hunk.lines().filter(|line| !line.starts_with(mark));
                kept.map(|line| format!("{}\n", &line[1..])).collect::<String>()
            };
            patch(&dir.join(file), &[(&without('+'), &without('-'))]);
        }
        applied += 1;
    }
    applied
}

#[test]
fn the_guide_adds_an_op_in_c() {
    let site = Site::new();
    let dir = scaffold(&site, "acme", "c");
    assert_eq!(follow_the_guide(&dir), 1);
    Findings::of(&site, &compile(&dir, &[]), &[]).pass(&["ops/add/f32", "ops/mul/f32"]);
}

#[test]
#[ignore = "builds the SDK's dependencies again, from the registry"]
fn the_guide_adds_an_op_in_rust() {
    let site = Site::new();
    let dir = scaffold(&site, "acme", "rust");
    assert_eq!(follow_the_guide(&dir), 2);
    Findings::of(&site, &cargo_build(&dir, None), &[]).pass(&["ops/add/f32", "ops/mul/f32"]);
}
