//! From `hotbay new --kind op` to a result, as an author and an operator go.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hotbay_test_support::{Ran, Site, built_library, npy};

use crate::builds::{Findings, cargo_build};

fn scaffold(site: &Site, language: &str) -> PathBuf {
    site.run(&["new", language, "--id", "acme", "--kind", "op", "--lang", language]).exits(0);
    site.path(language)
}

fn lines(dir: &Path, files: &[&str]) -> usize {
    files.iter().map(|file| fs::read_to_string(dir.join(file)).unwrap().lines().count()).sum()
}

fn assert_works(site: &Site, plugin: &Path) {
    let checks = ["examples", "shapes", "strides", "threads", "leaks"]
        .map(|it| format!("named/{it}/acme.scale/1"));
    let checks: Vec<_> = checks
        .iter()
        .map(String::as_str)
        .chain(["swap/under-traffic", "unload/unmapped"])
        .collect();
    Findings::of(site, plugin, &[]).pass(&checks);
    site.run(&["install", plugin.to_str().unwrap()]).exits(0);
    fs::write(site.path("x.npy"), npy("<f4", &[3], &[1.0_f32, -2.0, 0.5])).unwrap();
    for (bindings, factor) in [(&["x=x.npy"][..], 2.0_f32), (&["x=x.npy", "factor=3"], 3.0)] {
        site.run(&[&["compute", "call", "acme.scale/1", "-o", "out.npy"], bindings].concat())
            .exits(0);
        let expected = [factor, -2.0 * factor, 0.5 * factor].map(f32::to_le_bytes).concat();
        assert!(fs::read(site.path("out.npy")).unwrap().ends_with(&expected));
    }
}

#[test]
fn the_c_scaffold_is_short_and_works_as_c_and_needs_no_flag() {
    let site = Site::new();
    let dir = scaffold(&site, "c");
    assert!(lines(&dir, &["op.c"]) < 40);
    let flags =
        ["-std=c11", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror", "-shared", "-fPIC"];
    Ran::of(Command::new("cc").args(flags).args(["op.c", "-o", "libacme.so"]).current_dir(&dir))
        .exits(0);
    assert_works(&site, &dir.join("libacme.so"));
}

#[test]
#[ignore = "needs make and a C++ compiler"]
fn the_c_scaffold_builds_by_its_makefile_and_as_cpp() {
    let site = Site::new();
    let dir = scaffold(&site, "c");
    assert_eq!(Ran::of(Command::new("make").current_dir(&dir)).exits(0).stderr, "");
    Findings::of(&site, &dir.join("libacme.so"), &["--only", "load"]).pass(&["load/host"]);
    let flags = [
        "-x",
        "c++",
        "-Wall",
        "-Werror",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        "op.c",
        "-o",
        "libacme.so",
    ];
    Ran::of(Command::new("c++").args(flags).current_dir(&dir)).exits(0);
    assert_works(&site, &dir.join("libacme.so"));
}

#[test]
#[ignore = "needs Cargo's registry"]
fn the_rust_scaffold_is_short_and_safe_and_works() {
    let site = Site::new();
    let dir = scaffold(&site, "rust");
    assert!(lines(&dir, &["src/lib.rs", "manifest.json"]) < 40);
    assert!(!fs::read_to_string(dir.join("src/lib.rs")).unwrap().contains("unsafe"));
    assert_works(&site, &cargo_build(&dir, None));
}

#[test]
fn the_projects_own_op_plugins_conform() {
    for (file, op) in [("hotbay_attention", "hotbay.attention/1"), ("hotbay_top_k", "test.top_k/1")]
    {
        let checks = ["examples", "shapes", "strides", "empty-axes", "threads", "leaks"]
            .map(|it| format!("named/{it}/{op}"));
        Findings::of(&Site::new(), &built_library(file), &[])
            .pass(&checks.each_ref().map(String::as_str));
    }
}

#[test]
fn the_command_writes_each_output_and_checks_the_indices_itself() {
    let site = Site::new();
    site.install("libtopk.so", &fs::read(built_library("hotbay_top_k")).unwrap());
    fs::write(site.path("table.npy"), npy("<f8", &[2, 3], &[1.0, 3.0, 2.0, 6.0, 4.0, 5.0]))
        .unwrap();
    let call = |rows: &[i32], more: &[&str]| {
        fs::write(site.path("rows.npy"), npy("<i4", &[rows.len()], rows)).unwrap();
        site.run(
            &[&["compute", "call", "test.top_k/1", "table=table.npy", "rows=rows.npy"], more]
                .concat(),
        )
    };
    let whole = ["k=2", "first=0", "-o", "values.npy", "columns=columns.npy"];
    assert!(
        call(&[1], &whole)
            .exits(0)
            .stdout
            .contains("values.npy: f64[1, 2] and columns.npy: i64[1, 2]")
    );
    for (rows, more, status, words) in [
        (2, &whole[..], 1, "is no index from 0 to 1"),
        (-1, &whole, 1, "is no index from 0 to 1"),
        (0, &whole[..4], 2, "give `columns=FILE.npy`"),
        (0, &whole[1..], 1, "\"k\" is a required property"),
        (0, &["k=2", "-o", "values.npy", "columns=columns.npy"], 2, "give `first=NUMBER`"),
        (0, &[&whole[..], &["frist=1"]].concat(), 1, "/frist: unknown key"),
        (0, &[&whole[..], &["k=3"]].concat(), 2, "`k` is given twice"),
    ] {
        let ran = call(&[rows], more).exits(status);
        assert!(ran.stderr.contains(words), "{ran:?}");
    }
    assert!(
        fs::read(site.path("values.npy"))
            .unwrap()
            .ends_with(&[6.0_f64, 5.0].map(f64::to_le_bytes).concat())
    );
    assert!(
        fs::read(site.path("columns.npy"))
            .unwrap()
            .ends_with(&[0_i64, 2].map(i64::to_le_bytes).concat())
    );
}

#[test]
#[ignore = "needs release 1.0's command, as HOTBAY_TEST_OLD_COMMAND"]
fn a_1_0_host_passes_over_op_plugins() {
    let site = Site::with_cpu();
    site.install("libattention.so", &fs::read(built_library("hotbay_attention")).unwrap());
    site.install("liba.so", &hotbay_test_support::RowSum::new("a", 0).bytes());
    fs::write(
        site.path("old.json"),
        r#"{ "cache_dir": "cache", "staging_dir": "tmp", "plugin_dirs": ["plugins"] }"#,
    )
    .unwrap();
    let run = |arguments: &[&str]| {
        let mut old = Command::new(std::env::var_os("HOTBAY_TEST_OLD_COMMAND").unwrap());
        Ran::of(
            old.args(arguments).args(["--json", "--config", "old.json"]).current_dir(site.path("")),
        )
    };
    let events = run(&["run", "--once"]).exits(0).events();
    let of = |name: &'static str| events.iter().filter(move |event| event["event"] == name);
    assert_eq!(of("ready").next().unwrap()["devices"], serde_json::json!(["cpu:0"]));
    assert_eq!(
        of("error").map(|event| &event["error"]["code"]).collect::<Vec<_>>(),
        ["no-device"; 2]
    );
    assert_eq!(of("retained").count(), 0);
    assert_eq!(run(&["devices"]).exits(0).json().as_array().unwrap().len(), 1);
}
