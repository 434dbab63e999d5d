//! Replacing files that a host is using.

use std::fs;

use hotbay_test_support::{CPlugin, Running, Site};
use serde_json::json;

use crate::wine::{built, compile, dll, hotbay, list, program, serve, shell, with_cpu};
use crate::{assert_error, is_about};

/// The CPU plugin, with another version of five characters.
fn cpu_version(version: &str) -> Vec<u8> {
    let mut bytes = fs::read(built("hotbay_cpu.dll")).unwrap();
    let [old, new] = [env!("CARGO_PKG_VERSION"), version].map(|v| format!(r#""version": "{v}""#));
    let places = bytes.windows(old.len()).enumerate().filter(|(_, text)| *text == old.as_bytes());
    for at in places.map(|(at, _)| at).collect::<Vec<_>>() {
        bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
    }
    bytes
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn the_original_is_overwritten_and_installed_over_under_traffic() {
    let site = with_cpu();
    let mut host = serve(&site, &["--exercise", "--resident", "2MiB"]);
    host.events.expect("exercising");
    fs::write(site.path("next.dll"), cpu_version("8.0.0")).unwrap();
    shell(&site, &["copy", "/y", "next.dll", "plugins\\hotbay_cpu.dll"]);
    let first = host.events.expect("swapped");
    fs::write(site.path("hotbay_cpu.dll"), cpu_version("9.0.0")).unwrap();
    hotbay(&site, &["install", "hotbay_cpu.dll"]).exits(0);
    let second = host.events.expect("swapped");
    for (swap, version) in [(first, "8.0.0"), (second, "9.0.0")] {
        assert!(swap["version"] == version && swap["buffers"].as_u64() > Some(0), "{swap}");
        assert_eq!(swap["bytes_copied"], 0);
    }

    // Wine passes it on as Ctrl-C.
    let (code, events) = host.stop(libc::SIGINT);
    let summary = events.last().unwrap();
    assert_eq!([&summary["failed"], &summary["wrong"], &summary["swaps"]], [0, 0, 2], "{summary}");
    assert!(code == Some(0) && summary["calls"].as_u64() > Some(0), "{code:?} {summary}");
    assert!(events.iter().any(|event| event["event"] == "retained"));
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn a_loaded_plugin_and_its_library_can_be_renamed_and_deleted() {
    let site = Site::new();
    let acme = compile(&site, "acme.dll", "int sibling_answer(void) { return 1; }", &[]);
    site.install("acme.dll", &acme);
    let plugin = CPlugin::new(1).define("ANSWER", "sibling_answer()");
    site.install("x.dll", &dll(&site, &plugin, &["acme.dll"]));
    let mut host = serve(&site, &[]);
    assert_eq!(host.events.all("ready")[0]["devices"], json!(["plain:0"]));
    shell(&site, &["del", "plugins\\acme.dll"]);
    shell(&site, &["move", "plugins\\x.dll", "gone.dll"]);
    assert_eq!(fs::read_dir(site.path("plugins")).unwrap().count(), 0);
    assert_eq!(host.stop(libc::SIGINT).0, Some(0));
}

/// Copies `next.dll` over the plugin, sharing it with nobody until the file `go` appears.
const SLOW_COPY: &str = r#"
#include <stdio.h>
#include <windows.h>
int main(void) {
    static char bytes[1 << 20];
    DWORD len = fread(bytes, 1, sizeof bytes, fopen("next.dll", "rb"));
    HANDLE file = CreateFileA("plugins\\x.dll", GENERIC_WRITE, 0, NULL, CREATE_ALWAYS, 0, NULL);
    if (!WriteFile(file, bytes, len, &len, NULL)) return 1;
    puts("{\"event\": \"holding\"}");
    fflush(stdout);
    while (GetFileAttributesA("go") == INVALID_FILE_ATTRIBUTES) Sleep(10);
}"#;

#[test]
#[ignore = "needs Wine and the Windows build"]
fn a_file_that_a_copy_holds_is_taken_when_it_is_let_go() {
    let site = Site::new();
    site.install("x.dll", &dll(&site, &CPlugin::new(1), &[]));
    compile(&site, "next.dll", &CPlugin::new(2).source(), &[]);
    compile(&site, "slow.exe", SLOW_COPY, &[]);
    let mut host = serve(&site, &[]);
    let mut copy = Running::start(&mut program(&site, "slow.exe", &[]));
    copy.events.expect("holding");
    let rejected = host.events.expect_where("rejected", |event| is_about(event, "x.dll"));
    assert_error(&rejected, "unreadable", "let the copy finish");
    fs::write(site.path("go"), "").unwrap();
    assert_eq!(host.events.expect("swapped")["version"], "1.2.0");
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn copies_are_cleared_once_their_host_is_gone_and_no_sooner() {
    let site = Site::new();
    site.install("x.dll", &dll(&site, &CPlugin::new(1), &[]));
    let roots = || -> Vec<_> {
        fs::read_dir(site.path("tmp")).unwrap().map(|entry| entry.unwrap().path()).collect()
    };
    let host = serve(&site, &[]);
    let [own] = &roots()[..] else { panic!("{:?}", roots()) };
    list(&site);
    assert!(own.join("lock").exists());
    host.stop(libc::SIGKILL);
    list(&site);
    assert!(!own.exists() && roots().len() <= 1, "{:?}", roots());
}
