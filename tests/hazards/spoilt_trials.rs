//! A trial that could not be run, or whose pass has gone stale, is no verdict on the build.

use std::fs;

use hotbay::Code;
use hotbay_test_support::{CPlugin, Events, Fixture, Ran, Site, Switch};
use serde_json::json;

use crate::{Rig, assert_mentions, code, list, quiet};

/// A build whose constructor runs `code` in each trial, and not in the host.
fn in_trials(code: &str) -> CPlugin {
    CPlugin::new(2).define("CONSTRUCTOR", &format!("if (getenv(\"HOTBAY_PROBE\")) {{ {code} }}"))
}

#[test]
fn a_trial_that_is_killed_from_outside_is_run_again_and_blames_nobody() {
    let site = Site::new();
    site.configure(json!({ "retry_seconds": 0.02 }));
    site.install("libplain.so", &CPlugin::new(1).bytes());
    let mut rig = Rig::start(site, "plain:0");
    let killer = Switch::new(&rig.site, "killer");
    let kill = format!("extern int raise(int); if (!access({:?}, F_OK)) raise(9);", killer.path());
    let on = killer.on();
    rig.site.install("libplain.so", &in_trials(&kill).bytes());
    let refusal = rig.events.expect("swap-failed");
    assert_eq!((code(&refusal), rig.answer()), ("untried", 1));
    assert_mentions(&refusal, "killed from outside (signal: 9 (SIGKILL))");
    drop(on);
    rig.events.expect("swapped");
    assert_eq!(rig.answer(), 2);
}

#[test]
fn one_kill_does_not_even_fail_a_start() {
    let site = Site::new();
    let once = format!("extern int raise(int); if (!unlink({:?})) raise(15);", site.path("once"));
    fs::write(site.path("once"), "").unwrap();
    site.install("libplain.so", &in_trials(&once).bytes());
    let events = site.run(&["run", "--once", "--json", "--no-builtin"]).exits(0).events();
    let warning = events.iter().find(|event| event["event"] == "warning").unwrap();
    assert_mentions(warning, "SIGTERM");
}

#[test]
fn a_flood_of_output_fills_no_disk_and_its_end_is_quoted() {
    let site = Site::new();
    let flood = "static char mib[1 << 20]; for (int n = 0; n < 200; n++) fwrite(mib, sizeof mib, 1, stdout); \
                 puts(\"the end\"); fflush(stdout); abort();";
    site.install("libplain.so", &in_trials(flood).bytes());
    // No file may grow past 1 MiB.
    let limited = ["sh", "-c", "ulimit -f 2048; exec \"$@\"", "sh"];
    let files = Ran::of(&mut site.wrapped(&limited, &["list", "--json", "--no-builtin"])).json();
    assert_mentions(&files[0], "SIGABRT");
    assert_mentions(&files[0], "the end");
}

#[test]
fn a_device_that_is_busy_in_the_trial_gives_one_rule_to_install_and_to_a_swap() {
    for (place, what) in [("alloc", "out-of-memory"), ("start", "unavailable")] {
        let mut rig = Rig::fixture(quiet(json!({ "require_trial": true })), |_| Fixture::new(1));
        let build = Fixture::new(2).fault_in_trials(place, what);
        fs::write(rig.site.path("libfix.so"), build.bytes()).unwrap();
        let install = ["install", "--json", "--plugins", "elsewhere", "libfix.so"];
        assert_eq!(code(&rig.site.run(&install).exits(1).json()), "untried");
        rig.deploy(&build);
        assert_eq!((code(&rig.events.expect("swap-failed")), rig.answer()), ("untried", 1));

        rig.site.configure(quiet(json!({})));
        assert_eq!(rig.site.run(&install).exits(0).json()["warnings"][0]["code"], "untried");
        assert_eq!(code(&rig.events.expect("warning")), "untried");
        rig.events.expect("swapped");
        assert_eq!((rig.answer(), rig.status().warnings[0].code()), (2, &Code::UNTRIED));
    }
}

#[test]
fn require_trial_refuses_every_file_in_a_program_that_cannot_run_one() {
    let site = Site::new();
    site.configure(json!({ "require_trial": true }));
    site.install("libplain.so", &CPlugin::new(1).bytes());
    let (_host, mut events) = Events::start(site.builder_without_trial());
    assert_eq!(code(&events.all("error")[0]), "untried");
    assert_mentions(&events.all("error")[0], "probe_hook");
}

#[test]
fn a_device_too_slow_for_all_the_cases_passes_with_a_warning() {
    let site = Site::new();
    site.configure(json!({ "trial_seconds": 0.001 }));
    site.install("libfix.so", &Fixture::new(1).bytes());
    // The second start takes the first one's word for it.
    for _ in 0..2 {
        let (_host, mut events) = Events::start(site.builder());
        assert_mentions(&events.all("warning")[0], "left out for lack of time");
    }
}

#[test]
fn a_fault_in_the_trial_keeps_the_build_out_of_the_host() {
    for what in ["fault", "device-lost"] {
        let mut rig = Rig::fixture(quiet(json!({})), |_| Fixture::new(1));
        rig.deploy(&Fixture::new(2).fault_in_trials("run", what));
        assert_mentions(&rig.events.expect("swap-failed"), "scripted at run");
        assert_eq!((rig.answer(), rig.host.is_live()), (1, true));
    }
}

#[test]
fn a_pass_is_forgotten_when_a_library_that_the_trial_loaded_changes() {
    let [sound, trapping] = ["", "__builtin_trap()"]
        .map(|body| CPlugin::library(&format!("void warm_up(void) {{ {body}; }}"), &[]));
    // The library is opened at run time, as a driver is.
    let open = "extern void *dlopen(const char *, int); extern void *dlsym(void *, const char *); \
                ((void (*)(void))dlsym(dlopen(\"libvendor.so\", 2), \"warm_up\"))()";
    // It is upgraded in place, or another turns up earlier on the loader's path.
    for upgraded in ["second/libvendor.so", "first/libvendor.so"] {
        let site = Site::new();
        site.install("libplain.so", &CPlugin::new(1).define("CONSTRUCTOR", open).bytes());
        let folders = ["first", "second"].map(|name| site.path(name));
        folders.iter().for_each(|folder| fs::create_dir(folder).unwrap());
        let start = || {
            let mut command = site.command(&["list", "--json", "--no-builtin"]);
            let search_path = std::env::join_paths(&folders).unwrap();
            Ran::of(command.env("LD_LIBRARY_PATH", search_path)).exits(0).json()[0].clone()
        };
        site.put(&site.path("second/libvendor.so"), &sound);
        assert_eq!(start()["state"], "running");
        site.put(&site.path(upgraded), &trapping);
        assert_eq!(code(&start()), "probe-crashed");
    }
}

#[test]
fn a_pass_does_not_hold_for_a_processor_with_other_features() {
    let site = Site::new();
    let picky = "if (getenv(\"GLIBC_TUNABLES\")) __builtin_trap()";
    site.install("libplain.so", &CPlugin::new(1).define("CONSTRUCTOR", picky).bytes());
    assert_eq!(list(&site)[0]["state"], "running");
    // The processor is simulated, by glibc's setting that hides one of its features.
    let mut older = site.command(&["list", "--json", "--no-builtin"]);
    let files = Ran::of(older.env("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-AVX2")).exits(0).json();
    assert_eq!(code(&files[0]), "probe-crashed");
}
