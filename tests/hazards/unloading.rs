//! Old code is really unmapped, or else it is reported.

use std::fs;
use std::sync::Barrier;

use hotbay::args;
use hotbay_test_support::{
    Brake, CPlugin, Fixture, Site, answer_of, is_isolated_run, stay_in_process, stream_on,
};
use serde_json::json;

use crate::Rig;

/// The private copies of this site's plugins that are mapped.
pub(crate) fn mapped(site: &Site) -> usize {
    mapped_here(site) + if is_isolated_run() { site.workers().len() } else { 0 }
}

pub(crate) fn mapped_here(site: &Site) -> usize {
    let (maps, staging) = (fs::read_to_string("/proc/self/maps").unwrap(), site.path("tmp"));
    maps.lines()
        .filter(|line| line.contains(staging.to_str().unwrap()) && line.contains("r-xp"))
        .count()
}

#[test]
fn thread_locals_on_the_programs_threads_neither_pin_nor_crash() {
    stay_in_process("only code in the program can be retained");
    let mut rig = Rig::plain();
    let barrier = Barrier::new(9);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                // The fixture uses a thread-local with a destructor, and `thread::current()`.
                let answer = answer_of(&rig.stream);
                barrier.wait();
                barrier.wait();
                assert_eq!(answer, Ok(1));
            });
        }
        barrier.wait();
        let (reloaded, images) = (rig.host.reload("fix"), mapped(&rig.site));
        // The threads now end, with their destructors' code gone.
        barrier.wait();
        assert_eq!((reloaded.is_ok(), images), (true, 1));
    });
    assert!(rig.events.all("retained").is_empty());
    let Rig { stream, host, site, .. } = rig;
    drop((stream, host));
    assert_eq!(mapped(&site), 0);
}

#[test]
fn thread_local_destructors_still_run_while_the_plugin_is_loaded() {
    stay_in_process("only code in the program can be retained");
    let rig = Rig::plain();
    let destroyed = || {
        rig.host.accelerators().refresh().unwrap();
        rig.host.status().plugins[0].metrics.backend["visits_ended"]
    };
    let before = destroyed();
    for _ in 0..20 {
        let stream = rig.stream.clone();
        std::thread::spawn(move || answer_of(&stream)).join().unwrap().unwrap();
    }
    assert!(destroyed() >= before + 20.0);
}

#[test]
fn a_handle_in_a_thread_local_is_dropped_safely_as_its_thread_ends() {
    thread_local!(static KEPT: std::cell::RefCell<Option<hotbay::Buffer<u8>>> = const { std::cell::RefCell::new(None) });
    let rig = Rig::plain();
    let stream = rig.stream.clone();
    // Registered before the host's own destructor, so it runs after it.
    std::thread::spawn(move || KEPT.with(|kept| *kept.borrow_mut() = stream.upload(&[1]).ok()))
        .join()
        .unwrap();
    let status = rig.host.status().plugins.remove(0);
    assert_eq!((status.metrics.memory_bytes, status.metrics.errors), (0, 0));
}

#[test]
fn a_plugin_whose_thread_lives_on_is_retained() {
    stay_in_process("only code in the program can be retained");
    let mut rig = Rig::fixture(json!({}), |_| Fixture::new(1).script("leaks_thread", json!(true)));
    rig.deploy(&Fixture::new(2));
    let retained = rig.events.expect("retained");
    assert!(retained["reason"].as_str().unwrap().contains("thread"));
    assert_eq!((&retained["generation"], rig.answer(), mapped(&rig.site)), (&json!(1), 2, 2));
    assert_eq!(rig.host.status().plugins[0].retained, 1);
}

#[test]
fn what_is_dropped_during_a_swap_does_not_have_a_healthy_build_retained() {
    let mut rig = Rig::manual(Site::new(), json!({ "drain_seconds": 1e6 }), Fixture::new(1));
    let brake = Brake::on(&rig.stream);
    let (swap, held) = rig.swap_until_a_call_is_held();
    // A buffer is dropped while its stream is inside a call, and then the stream goes too.
    let passing = rig.new_stream();
    let buffer = passing.upload(&[1_u8]).unwrap();
    // SAFETY: the closure uses no address, and only drops a handle.
    unsafe { passing.lease(args![], |_| drop(buffer)) }.unwrap();
    drop((passing, brake));
    swap.wait().unwrap();
    held.call.join().unwrap();
    rig.events.expect_state("unloaded");
    assert_eq!(rig.events.all("retained"), [] as [serde_json::Value; 0]);
    assert_eq!((rig.status().retained, mapped(&rig.site)), (0, 1));
}

#[test]
fn a_plugin_that_the_loader_keeps_is_retained() {
    stay_in_process("only code in the program can be retained");
    let site = Site::new();
    site.install("libx.so", &CPlugin::new(1).flags(&["-Wl,-z,nodelete"]).bytes());
    let (host, mut events) = site.host();
    host.reload("plain").unwrap();
    assert!(events.expect("retained")["reason"].as_str().unwrap().contains("loader"));
}

#[test]
fn a_plugin_that_the_process_still_points_into_is_retained() {
    stay_in_process("only code in the program can be retained");
    let cases = [
        (
            "if (!getenv(\"X_THREADS\")) putenv(\"X_THREADS=1\")",
            "the environment variable X_THREADS",
        ),
        (
            "extern void *signal(int, void *); static int once; if (!getenv(\"X_DONE\")) signal(10, &once); setenv(\"X_DONE\", \"\", 1)",
            "the handler of signal 10",
        ),
        (
            "static char room[99]; if (!getenv(\"X_DONE\")) setvbuf(stdin, room, _IOFBF, 99); setenv(\"X_DONE\", \"\", 1)",
            "standard input",
        ),
    ];
    for (constructor, words) in cases {
        let site = Site::new();
        let build = |answer| CPlugin::new(answer).define("CONSTRUCTOR", constructor).bytes();
        site.install("libx.so", &build(1));
        let mut running = site.serve(&["--no-builtin"]);
        running.events.expect("ready");
        // Starting the next trial reads the whole environment.
        for answer in 2..5 {
            site.install("libx.so", &build(answer));
            running.events.expect_state("unloaded");
        }
        let retained = running.events.all("retained");
        assert!(
            retained.len() == 1 && retained[0]["reason"].as_str().unwrap().contains(words),
            "{retained:?}"
        );
        assert_eq!(running.stop(libc::SIGTERM).0, Some(0));
        let check = site.run(&["check", "--only", "unload", "plugins/libx.so"]).exits(1);
        assert!(check.stdout.contains(words), "{check:?}");
    }
}

#[test]
fn a_plugin_takes_none_of_the_processs_thread_keys() {
    stay_in_process("only code in the program can be retained");
    // So retained images cannot use them up. In a process of its own, since keys are global.
    let site = Site::new();
    site.install("libfix.so", &Fixture::new(1).script("leaks_thread", json!(true)).bytes());
    let source = r#"
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <stdio.h>
        int pthread_key_create(unsigned *key, void (*destructor)(void *)) {
            Dl_info caller;
            dladdr(__builtin_return_address(0), &caller);
            fprintf(stderr, "key for %s\n", caller.dli_fname);
            return ((int (*)(unsigned *, void (*)(void *)))dlsym(RTLD_NEXT, "pthread_key_create"))(key, destructor);
        }"#;
    fs::write(site.path("spy.so"), CPlugin::library(source, &["-ldl"])).unwrap();
    let mut command = site.command(&["run", "--once", "--no-builtin"]);
    let ran = hotbay_test_support::Ran::of(command.env("LD_PRELOAD", site.path("spy.so"))).exits(0);
    let callers: Vec<_> = ran.stderr.lines().filter(|line| line.starts_with("key for")).collect();
    assert!(
        !callers.is_empty() && callers.iter().all(|caller| !caller.contains("libfix")),
        "{callers:?}"
    );
    assert!(ran.stdout.contains("retained"));
}

#[test]
fn the_last_handle_unloads_a_backend_that_outlived_its_host() {
    let Rig { stream, host, site, .. } = Rig::plain();
    let buffer = stream_on(&host, "fix:0").upload(&[1_u8]).unwrap();
    drop(host);
    assert_eq!(*stream.download(&buffer).unwrap_err().code(), hotbay::Code::UNAVAILABLE);
    drop(stream);
    assert_eq!(mapped(&site), 1);
    std::thread::spawn(move || drop(buffer)).join().unwrap();
    assert_eq!(mapped(&site), 0);
    assert_eq!(fs::read_dir(site.path("tmp")).unwrap().count(), 0);
}
