//! The commands of the page on debugging find a planted bug, in the host's process and in a worker.

use std::fs;
use std::process::Command;

use hotbay_test_support::{Ran, Site, hotbay_path, snippets};

use crate::builds::{Findings, c_backend, patch, scaffold};

const LOOP: &str = "    for (uint64_t i = 0; i < add->len; i++) out[i] = a[i] + b[i];";
/// The known answers have no call of this length, and the exercise and the suite both have.
const CRASH: &str = "if (add->len >= 1024) *(volatile int *)0 = 1;";

/// A site whose plugin directory is the scaffold's folder, with `code` in the scaffold's op.
fn built_with(site: Site, code: &str) -> Site {
    fs::rename(scaffold(&site, "acme", "c"), site.path("plugins")).unwrap();
    patch(&site.plugin("backend.c"), &[(LOOP, &format!("{code}\n{LOOP}"))]);
    Ran::of(Command::new("make").current_dir(site.path("plugins"))).exits(0);
    site
}

fn both_ways(code: &str) -> [Site; 2] {
    [Site::new(), Site::isolated()].map(|site| built_with(site, code))
}

/// Runs the page's block that has `words` in it, and returns all that it prints.
fn follow(site: &Site, words: &str, edit: impl Fn(&str) -> String) -> String {
    let blocks = snippets("docs/debugging.md", "sh");
    let block = edit(blocks.iter().find(|block| block.contains(words)).unwrap());
    let script = format!(
        "exec 2>&1; cd plugins; PATH={}:$PATH\n{block}",
        hotbay_path().with_file_name("").display()
    );
    Ran::of(&mut site.wrapped(&["bash", "-c", &script], &[])).stdout
}

#[track_caller]
fn assert_stopped_in_the_op(printed: &str) {
    let top = printed.lines().rfind(|line| line.starts_with("#0 ")).unwrap_or_default();
    assert!(top.contains("run (") && top.contains("backend.c:"), "{printed}");
}

#[test]
fn one_check_runs_by_its_name_and_a_plugins_output_is_passed_on() {
    let site = Site::new();
    let plugin =
        c_backend(&site, &[(LOOP, &format!("puts(\"it adds\"); fflush(stdout);\n{LOOP}"))]);
    let here = Findings::of(&site, &plugin, &["--here", "memory/fill"]);
    assert_eq!(here.named("passed"), ["manifest/valid", "manifest/config", "memory/fill"]);
    let check = |flags: &[&str]| site.run(&[&["check", plugin.to_str().unwrap()], flags].concat());
    for name in ["memory/fil", "nothing"] {
        assert!(check(&["--here", name]).exits(2).stderr.contains(&format!("no check {name}")));
    }
    let ran = check(&["--only", "devices"]).exits(0);
    assert!(ran.stderr.contains("it adds") && !ran.stdout.contains("it adds"), "{ran:?}");
}

#[test]
#[ignore = "needs gdb, make, curl and jq"]
fn gdb_stops_in_one_check_in_a_host_and_in_a_worker() {
    assert_stopped_in_the_op(&follow(&built_with(Site::new(), CRASH), "--here", str::to_owned));
    for site in both_ways("") {
        let mut host = site.serve(&["--no-builtin", "--exercise", "--listen", "127.0.0.1:0"]);
        let address = host.events.expect("listening")["address"].as_str().unwrap().to_owned();
        host.events.expect("exercising");
        let edit = |block: &str| {
            block.replace("localhost:9464", &address).replace("$HOST_PID", &host.id().to_string())
        };
        assert_stopped_in_the_op(&follow(&site, "worker_pid", edit));
    }
}

#[test]
#[ignore = "needs gdb, make, objcopy, and cores in the current folder"]
fn a_core_has_its_symbols_after_a_restart_and_only_four_copies_are_kept_for_cores() {
    let roots = |site: &Site| {
        let entries = fs::read_dir(site.path("tmp")).unwrap().flatten();
        entries.filter(|it| it.file_name().to_string_lossy().starts_with("hotbay-stage-")).count()
    };
    for site in both_ways(CRASH) {
        follow(&site, "objcopy", str::to_owned);
        assert_stopped_in_the_op(&follow(&site, "ulimit", str::to_owned));
        assert_eq!(roots(&site), 1);
        // The limit is not 0, and yet is too low for a core.
        follow(&site, "ulimit", |block| {
            block.replace("unlimited", "1").replace("gdb", ":").repeat(5)
        });
        assert_eq!(roots(&site), 4);
    }
}

#[test]
#[ignore = "needs make and libasan"]
fn a_sanitizers_report_is_whole_and_a_clean_plugin_passes() {
    let clean = follow(&built_with(Site::new(), ""), "fsanitize", str::to_owned);
    assert!(clean.contains(" passed, 0 failed") && !clean.contains("Sanitizer"), "{clean}");

    let only_ops = |block: &str| block.replace("check libacme.so", "check libacme.so --only ops");
    let overrun = "if (add->len >= 1024) { volatile char *volatile p = malloc(8); p[8] = 1; }";
    for site in both_ways(overrun) {
        let printed = follow(&site, "fsanitize", only_ops);
        let (checked, served) =
            printed.rsplit_once(" skipped\n").unwrap_or_else(|| panic!("{printed}"));
        for part in [checked, served] {
            assert!(part.contains("ERROR: AddressSanitizer: heap-buffer-overflow"), "{printed}");
            assert!(
                part.contains("allocated by thread") && part.contains("backend.c:"),
                "{printed}"
            );
        }
        assert!(
            checked.contains("it printed \"SUMMARY: AddressSanitizer: heap-buffer"),
            "{printed}"
        );
    }
}

#[test]
#[ignore = "needs make and perf"]
fn perf_names_the_plugins_functions_after_the_host_has_ended() {
    for site in both_ways("for (volatile int n = 0; n < 3000000 * (add->len == 1024); n++);") {
        let printed = follow(&site, "perf record", str::to_owned);
        let is_it = |line: &str| {
            line.contains("libacme.so") && line.split_whitespace().any(|it| it == "run")
        };
        assert!(printed.lines().any(is_it), "{printed}");
        assert!(!site.path("tmp").read_dir().unwrap().any(|it| it.unwrap().path().is_dir()));
    }
}
