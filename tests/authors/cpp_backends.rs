//! Backends in C++: the scaffold and its bundle, a vendor's library, and statics that builds share.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hotbay::Matmul;
use hotbay_test_support::{CPlugin, Ran, Site, Traffic, stream_on};
use serde_json::json;

use crate::builds::{Findings, patch, repository, scaffold};
use crate::first_backend::{OFFERED, apply_diffs};

fn shell(dir: &Path, script: &str) -> Ran {
    Ran::of(Command::new("sh").args(["-c", script]).current_dir(dir)).exits(0)
}

/// The statics of a template, and the C++ library's own, if that is linked in.
const STATICS: &str = "#include <sstream>
    template <class T> struct Tile { static inline int size = 1; };
    int say() { std::ostringstream text; text << Tile<int>::size++; return text.str().size(); }\n";

#[test]
#[ignore = "needs CMake and g++"]
fn the_scaffold_builds_into_a_bundle_that_conforms_and_shares_no_static() {
    let site = Site::new();
    let written =
        site.run(&["new", "my npu", "--id", "my-npu", "--lang", "cpp", "--json"]).exits(0).json();
    let dir = site.path("my npu");
    patch(
        &dir.join("backend.cpp"),
        &[("namespace {\n", &format!("{STATICS}int said = say();\nnamespace {{\n"))],
    );
    assert_eq!(shell(&dir, written["build"].as_str().unwrap()).stderr, "");
    let bundle = dir.join(written["plugin"].as_str().unwrap());
    Findings::of(&site, &bundle, &[]).pass(&[&OFFERED[..], &["swap/statics"]].concat());
    fs::remove_file(bundle.join("SHA256SUMS")).unwrap();
    assert!(
        site.run(&["install", bundle.to_str().unwrap()]).exits(1).stderr.contains("SHA256SUMS")
    );
}

#[test]
#[ignore = "needs g++"]
fn statics_that_builds_would_share_give_a_warning_whose_flags_cure_them() {
    let cured = "-fvisibility=hidden -fno-gnu-unique -static-libstdc++ -Wl,--exclude-libs,ALL";
    for flags in ["", "-fvisibility=hidden -fno-gnu-unique -static-libstdc++", cured] {
        let site = Site::new();
        fs::write(site.path("part.cpp"), format!("{STATICS}int said = say();")).unwrap();
        fs::write(site.path("plugin.c"), CPlugin::new(1).source()).unwrap();
        let build = format!(
            "cc -fPIC -c plugin.c && g++ -std=c++17 -shared -fPIC {flags} plugin.o part.cpp"
        );
        shell(&site.path(""), &format!("{build} -o plugins/libx.so"));
        let events = site.run(&["run", "--once", "--json", "--no-builtin"]).exits(0).events();
        let find = |name: &str| events.iter().find(|event| event["event"] == name);
        let findings = Findings::of(&site, &site.plugin("libx.so"), &["--only", "swap,unload"]);
        if flags == cured {
            assert_eq!((find("warning"), find("retained")), (None, None));
            findings.pass(&["swap/statics", "unload/unmapped"]);
        } else {
            let warning = &find("warning").unwrap()["error"];
            assert_eq!(warning["code"], "shared-statics");
            assert!(warning["help"].as_str().unwrap().contains("--exclude-libs,ALL"));
            findings.fail("swap/statics", "-fno-gnu-unique");
            assert_eq!(
                find("retained").is_some(),
                findings.named("failed").contains(&"unload/unmapped")
            );
        }
    }
}

/// Debian has several builds of OpenBLAS under one soname.
fn bundle_over(dir: &Path, openblas: &str) -> PathBuf {
    let library = format!("/usr/lib/x86_64-linux-gnu/openblas-{openblas}/libopenblas.so.0");
    shell(
        dir,
        &format!(
            "cmake -B build -DOPENBLAS={library} && cmake --build build && cmake --install build"
        ),
    );
    let bundle = dir.join("dist/acme.hotbay");
    assert!(fs::read(bundle.join("lib/libopenblas.so.0")).unwrap() == fs::read(library).unwrap());
    bundle
}

#[test]
#[ignore = "needs CMake, g++, and Debian's libopenblas-serial-dev and libopenblas0-pthread"]
fn a_bundle_over_openblas_upgrades_that_library_live_when_it_is_isolated() {
    let site = Site::isolated();
    let dir = scaffold(&site, "acme", "cpp");
    assert_eq!(apply_diffs("docs/bundles.md", &dir), 1);
    fs::copy(repository("tests/authors/blas_matmul.h"), dir.join("blas_matmul.h")).unwrap();
    patch(
        &dir.join("backend.cpp"),
        &[
            (r#""ops": ["add"]"#, r#""ops": ["add", "matmul"]"#),
            ("namespace {\n", "#include <cblas.h>\n#include <mutex>\nnamespace {\n"),
            (
                "bool can_run(HotbayOpCode op, const void *descriptor, uint64_t size) {",
                "#include \"blas_matmul.h\"\nbool can_run(HotbayOpCode op, const void *descriptor, uint64_t size) {\nif (can_multiply(op, descriptor, size)) return true;",
            ),
            (
                "        if (!can_run(op,",
                "if (can_multiply(op, descriptor, size)) return multiply(descriptor);\nif (!can_run(op,",
            ),
            (
                r#"{\"buffers\": " + std::to_string(buffers)"#,
                r#"{\"parallel\": " + std::to_string(openblas_get_parallel())"#,
            ),
        ],
    );
    site.configure(json!({ "trial_seconds": 10 }));
    let install = |bundle: PathBuf| site.run(&["install", bundle.to_str().unwrap()]).exits(0);
    let serial = bundle_over(&dir, "serial");
    Findings::of(&site, &serial, &["--only", "ops", "--small"]).pass(&["ops/matmul/f32"]);
    install(serial);

    let (host, mut events) = site.host();
    let (stream, traffic) = (stream_on(&host, "acme:0"), Traffic::of_copies(&host, "acme:0"));
    let (a, b) =
        (stream.upload(&[1.0_f32, 2.0]).unwrap(), stream.upload(&[10.0_f32, 100.0]).unwrap());
    let is_parallel = || {
        let mut c = stream.alloc::<f32>(1).unwrap();
        stream.matmul(Matmul::new(1, 2, 1), &a, &b, &mut c).unwrap();
        assert_eq!(stream.download(&c).unwrap(), [210.0]);
        host.accelerators().refresh().unwrap();
        let status = host.status().plugins.remove(0);
        let maps =
            fs::read_to_string(format!("/proc/{}/maps", status.worker_pid.unwrap())).unwrap();
        let mut blas =
            maps.lines().filter(|it| it.contains("libopenblas") || it.contains("libgfortran"));
        assert!(blas.all(|line| line.contains("acme.hotbay/lib/")), "{maps}");
        status.metrics.backend["parallel"] == 1.0
    };
    assert!(!is_parallel());
    install(bundle_over(&dir, "pthread"));
    assert_eq!(events.expect("swapped")["bytes_copied"], 0);
    assert!(is_parallel());
    host.roll_back("acme").unwrap();
    assert!(!is_parallel());
    traffic.finish();
}
