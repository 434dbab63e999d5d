//! A build that crashed the process is passed over at the next start. Any other end blames no build.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Command;

use hotbay::{Host, KernelSource, Stream, args};
use hotbay_test_support::{
    CPlugin, Fixture, Ran, Site, Switch, answer_of, hotbay_path, stay_in_process, stream_on,
};
use serde_json::json;

use crate::{assert_mentions, code, compile, list, listed, named_kernel, quiet};

/// A site with a sound build, and a newer one that does `what` at `place` while the switch is on.
fn site_with(place: &str, what: &str) -> (Site, Switch) {
    stay_in_process("a worker's crash is not the program's");
    let site = Site::new();
    let switch = Switch::new(&site, "crash");
    site.configure(quiet(json!({})));
    site.install("libold.so", &Fixture::new(1).bytes());
    site.install("libnew.so", &Fixture::new(2).fault_while(switch.path(), place, what).bytes());
    (site, switch)
}

fn is_quarantined(site: &Site) -> bool {
    site.run(&["quarantine", "list", "--json"]).exits(0).json() != json!([])
}

#[test]
fn a_crash_in_the_build_or_in_what_it_called_has_it_passed_over_at_the_next_start() {
    for what in ["segfault", "segfault-in-libc", "call-null", "abort", "abort-on-thread"] {
        let (site, switch) = site_with("run", what);
        let mut running = site.serve(&["--no-builtin", "--exercise", "--resident", "1MiB"]);
        running.events.expect("exercising");
        let _on = switch.on();
        assert!(running.events.until_the_end().iter().all(|event| event["event"] != "summary"));
        drop(running);

        let events =
            site.run(&["run", "--once", "--exercise", "--json", "--no-builtin"]).exits(0).events();
        let rejected = events.iter().find(|event| event["event"] == "rejected").expect(what);
        assert_eq!((code(rejected), &rejected["version"]), ("quarantined", &json!("1.2.0")));
        assert_mentions(rejected, "it crashed the process, with signal");
        assert_eq!(fs::read_dir(site.path("state/running")).unwrap().count(), 0);
    }
}

#[test]
fn a_constructor_that_crashes_only_in_the_host_is_passed_over() {
    stay_in_process("a worker's crash is not the program's");
    let site = Site::new();
    site.install("libold.so", &CPlugin::new(1).bytes());
    site.install(
        "libnew.so",
        &CPlugin::new(2).define("CONSTRUCTOR", "if (!getenv(\"HOTBAY_PROBE\")) abort()").bytes(),
    );
    assert_eq!(site.run(&["list", "--no-builtin"]).code, None);
    assert_eq!(code(listed(&list(&site), "libnew.so")), "quarantined");
}

#[test]
fn a_signal_from_outside_blames_no_build_even_inside_a_call_to_it() {
    for signal in [libc::SIGKILL, libc::SIGTERM, libc::SIGINT, libc::SIGABRT] {
        let (site, switch) = site_with("run", "count");
        let mut running = site.serve(&["--no-builtin", "--exercise", "--resident", "1MiB"]);
        running.events.expect("exercising");
        let _on = switch.on();
        switch.wait_for_arrival();
        let (status, _) = running.stop(signal);
        assert_eq!(status.is_some(), [libc::SIGTERM, libc::SIGINT].contains(&signal));
        assert!(!is_quarantined(&site), "signal {signal}");
        assert_eq!(fs::read_dir(site.path("state/running")).unwrap().count(), 0);
    }
}

#[test]
fn the_config_can_turn_it_off() {
    let (site, _) = site_with("run", "count");
    site.configure(json!({ "remember_crashes": false }));
    site.install(
        "libnew.so",
        &CPlugin::new(2).define("CONSTRUCTOR", "if (!getenv(\"HOTBAY_PROBE\")) abort()").bytes(),
    );
    assert_eq!(site.run(&["list", "--no-builtin"]).code, None);
    assert!(!is_quarantined(&site));
}

/// Names the site in the process that a test starts to play the program.
const SITE: &str = "HOTBAY_TEST_CRASH_SITE";

/// Runs the calling test again as a program, which calls `before`, starts a host on the site, turns
/// the switch on and calls `then`. Returns the site, and the signal or else the status of its end.
fn as_program(
    (remembers, what): (bool, &str),
    before: impl FnOnce(),
    then: impl FnOnce(&Stream),
) -> (Site, Result<i32, i32>) {
    if let Some(dir) = std::env::var_os(SITE).map(PathBuf::from) {
        before();
        let builder = Host::builder().builtin(false).probe_command(hotbay_path(), &[]);
        let builder = builder.plugin_dir(dir.join("plugins")).config_file(dir.join("config.json"));
        let host =
            if remembers { builder.remember_crashes(true) } else { builder }.start().unwrap();
        let stream = stream_on(&host, "fix:0");
        fs::write(dir.join("crash"), "").unwrap();
        then(&stream);
        std::process::exit(42);
    }
    let (site, _) = site_with("answer", what);
    let mut program = Command::new(std::env::current_exe().unwrap());
    program.args(["--exact", std::thread::current().name().unwrap()]).env(SITE, site.path(""));
    let status = program.current_dir(site.path("")).output().unwrap().status;
    (site, status.code().ok_or_else(|| status.signal().unwrap()))
}

fn call(stream: &Stream) {
    answer_of(stream).unwrap();
}

fn handle(signal: i32, handler: extern "C" fn(i32)) {
    // SAFETY: each handler here makes only calls that a handler may.
    unsafe { libc::signal(signal, handler as libc::sighandler_t) };
}

#[test]
fn a_program_remembers_nothing_unless_it_asks() {
    let (site, end) = as_program((false, "segfault"), || (), call);
    assert_eq!((end, site.path("state").exists()), (Err(libc::SIGSEGV), false));
}

#[test]
fn the_programs_own_handler_still_runs() {
    extern "C" fn report(_: i32) {
        // SAFETY: `_exit` has no precondition.
        unsafe { libc::_exit(77) }
    }
    let (site, end) = as_program((true, "segfault"), || handle(libc::SIGSEGV, report), call);
    assert_eq!((end, is_quarantined(&site)), (Ok(77), true));
}

#[test]
fn a_signal_that_the_programs_handler_recovers_from_leaves_no_mark() {
    extern "C" fn recover(_: i32) {}
    let killed_later = |stream: &Stream| {
        call(stream);
        // SAFETY: `raise` has no precondition.
        unsafe { libc::raise(libc::SIGKILL) };
    };
    let (site, end) = as_program((true, "trap"), || handle(libc::SIGTRAP, recover), killed_later);
    assert_eq!((end, is_quarantined(&site)), (Err(libc::SIGKILL), false));
}

#[test]
fn the_same_signal_with_no_handler_leaves_one() {
    let (site, end) = as_program((true, "trap"), || (), call);
    assert_eq!((end, is_quarantined(&site)), (Err(libc::SIGTRAP), true));
}

#[test]
fn a_crash_in_the_programs_own_code_blames_no_build() {
    let (site, end) = as_program((true, "count"), || (), |_| std::process::abort());
    assert_eq!((end, is_quarantined(&site)), (Err(libc::SIGABRT), false));
}

#[test]
fn a_crash_in_the_programs_own_kernel_blames_no_build() {
    let run_off_the_end = |stream: &Stream| {
        let source =
            KernelSource::map("out = t[1ull << 44]").table::<u32>("t").output::<u32>("out");
        let (table, mut out) = (stream.upload(&[1_u32]).unwrap(), stream.alloc::<u32>(1).unwrap());
        stream.run(&compile(stream, &source), 1, args![&table, &mut out]).unwrap();
        stream.synchronize().unwrap();
    };
    let (site, end) = as_program((true, "count"), || (), run_off_the_end);
    assert_eq!((end, is_quarantined(&site)), (Err(libc::SIGSEGV), false));
}

#[test]
fn a_program_that_has_kernels_does_not_shield_a_build_that_aborts() {
    let with_kernel = |stream: &Stream| {
        let _kernel = compile(stream, &named_kernel("idle"));
        call(stream);
    };
    let (site, end) = as_program((true, "abort"), || (), with_kernel);
    assert_eq!((end, is_quarantined(&site)), (Err(libc::SIGABRT), true));
}

#[test]
fn exiting_with_a_live_host_blames_no_build_even_if_the_build_then_crashes() {
    static STREAM: std::sync::OnceLock<Stream> = std::sync::OnceLock::new();
    extern "C" fn late() {
        call(STREAM.get().unwrap());
    }
    // SAFETY: the handler lasts as long as the process.
    let register = || assert_eq!(unsafe { libc::atexit(late) }, 0);
    let (site, end) =
        as_program((true, "segfault"), register, |stream| STREAM.set(stream.clone()).unwrap());
    assert_eq!((end, is_quarantined(&site)), (Err(libc::SIGSEGV), false));
    assert_eq!(Ran::of(&mut site.command(&["quarantine", "list"])).stderr, "");
}
