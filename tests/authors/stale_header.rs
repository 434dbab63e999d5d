//! `hotbay.h` says what the Rust definitions say, to C and to C++.

use std::fs;
use std::process::Command;

use hotbay_test_support::{Ran, Site};

use crate::builds::repository;

#[test]
#[ignore = "needs cbindgen"]
fn the_header_is_current() {
    let generated = Ran::of(&mut Command::new(repository("plugin-api/header/generate"))).exits(0);
    assert!(
        generated.stdout == fs::read_to_string(repository("plugin-api/include/hotbay.h")).unwrap(),
        "run `plugin-api/header/generate > plugin-api/include/hotbay.h`"
    );
}

/// The manifest must come through a strict compiler and a linker that drops what is unused.
fn builds_cleanly(compiler: &str, language: &[&str]) {
    let site = Site::new();
    let source = r#"
        #include <stdbool.h>
        #include "hotbay.h"
        #include "hotbay.h"
        HOTBAY_MANIFEST(HOTBAY_JSON({"abi": 1, "id": "strict", "version": "1.0.0", "capabilities": {"jit": true}}));
        const void *hotbay_plugin_query(HotbayBytes name, uint64_t *size) {
            *size = sizeof(HotbayOpsTable);
            return hotbay_is(name, HOTBAY_OPS_INTERFACE) ? size : NULL;
        }
    "#;
    fs::write(site.path("source"), source).unwrap();
    let mut compile = Command::new(compiler);
    compile.args([
        "-Wall",
        "-Wextra",
        "-Wconversion",
        "-pedantic",
        "-Werror",
        "-O2",
        "-shared",
        "-fPIC",
    ]);
    compile.args([
        "-fvisibility=hidden",
        "-fdata-sections",
        "-Wl,--gc-sections",
        "-o",
        "libstrict.so",
    ]);
    // The link fails unless the entry point has its C name.
    compile.arg("-Wl,--require-defined=hotbay_plugin_query");
    compile.arg("-I").arg(repository("plugin-api/include")).args(language).arg("source");
    Ran::of(compile.current_dir(site.path(""))).exits(0);
    assert_eq!(hotbay::inspect(site.path("libstrict.so")).unwrap()["capabilities"]["jit"], true);
}

#[test]
fn it_is_c11() {
    builds_cleanly("cc", &["-std=c11", "-xc"]);
}

#[test]
#[ignore = "needs g++"]
fn it_is_cpp17() {
    builds_cleanly("g++", &["-std=c++17", "-xc++"]);
}
