//! Bundles, whose libraries Windows' loader also knows by name alone.

use std::fs;
use std::path::PathBuf;

use hotbay_test_support::{CPlugin, Site, seal};

use crate::assert_error;
use crate::wine::{compile, dll, hotbay, serve};

/// It aborts unless it has its own library, and its data beside it.
fn bundle(site: &Site, version: u64, library: &str) -> PathBuf {
    let dir = site.path(format!("{version}/acme.hotbay"));
    fs::create_dir_all(dir.join("data")).unwrap();
    let source = format!("int sibling_answer(void) {{ return {version}; }}");
    fs::write(dir.join(library), compile(site, library, &source, &[])).unwrap();
    fs::write(dir.join("data/table"), "").unwrap();
    let looks = format!(
        "char path[999]; extern char __ImageBase; int GetModuleFileNameA(void *, char *, int); \
         GetModuleFileNameA(&__ImageBase, path, 900); strcpy(strrchr(path, 92), \"/data/table\"); \
         if (sibling_answer() != {version} || access(path, 0)) abort()"
    );
    let plugin = dll(site, &CPlugin::new(version).define("CONSTRUCTOR", &looks), &[library]);
    fs::write(dir.join("x.dll"), plugin).unwrap();
    seal(&dir);
    dir
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn one_is_checked_installed_and_swapped_unless_its_librarys_name_is_taken() {
    let site = Site::new();
    let install = |version, library| {
        bundle(&site, version, library);
        hotbay(&site, &["install", &format!("{version}\\acme.hotbay")]).exits(0);
    };
    install(1, "acme1.dll");
    hotbay(&site, &["check", "1\\acme.hotbay", "--only", "unload"]).exits(0);
    let mut host = serve(&site, &[]);
    install(2, "acme2.dll");
    assert_eq!(host.events.expect("swapped")["version"], "1.2.0");
    install(3, "acme2.dll");
    assert_error(&host.events.expect("swap-failed"), "restart-required", "another name");
}
