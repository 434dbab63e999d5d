//! The host is a guest in a process whose floating-point mode, signals, paths, clock and limits are
//! the program's own.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use hotbay_test_support::{CPlugin, Ran, Shipment, Site};
use serde_json::json;

use crate::bad_arrays::{npy, read_npy};
use crate::{Rig, code};

/// Has `command` start with this C code loaded, which stands in for the program's own.
fn preloaded(site: &Site, mut command: Command, source: &str) -> Ran {
    fs::write(site.path("own.so"), CPlugin::library(source, &["-lm", "-ldl"])).unwrap();
    Ran::of(command.env("LD_PRELOAD", site.path("own.so")))
}

#[test]
fn traps_on_floating_point_never_fire_in_the_hosts_work() {
    let traps = "int feenableexcept(int);
                 __attribute__((constructor)) static void on(void) { feenableexcept(1 | 4 | 8); }";
    let site = Site::with_cpu();
    site.configure(json!({ "trial_seconds": 0.3 }));
    preloaded(&site, site.command(&["run", "--once", "--no-builtin"]), traps).exits(0);
    fs::write(site.path("x.npy"), npy("<f4", &[1], &[f32::MAX])).unwrap();
    let overflow = site.command(&["compute", "add", "x.npy", "x.npy", "-o", "y.npy"]);
    preloaded(&site, overflow, traps).exits(0);
    assert_eq!(read_npy::<f32>(&site.path("y.npy")).1, [f32::INFINITY]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn no_answer_depends_on_the_mode_of_the_thread_that_computes_it() {
    /// Rounds up, and takes tiny numbers for zero, as `-ffast-math` does.
    const ODD_MODE: u32 = 0x1f80 | 0x4000 | 0x8040;
    fn swap_mode(mode: u32) -> u32 {
        let mut earlier = 0;
        // SAFETY: the mode is valid, and this test computes nothing itself while it holds.
        unsafe {
            std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut earlier, in(reg) &mode)
        };
        earlier & !0x3f
    }
    let (a, b) = ([1.0_f32, 1e-45], [1e-10_f32, 1e-45]);
    let default = swap_mode(ODD_MODE);
    let rig = Rig::cpu();
    // The first is done on this thread, and the second on the backend's.
    let sums = [1, 1 << 19].map(|times| {
        let [a, b] = [a, b].map(|values| rig.stream.upload(&values.repeat(times)).unwrap());
        let mut sum = rig.stream.alloc::<f32>(2 * times).unwrap();
        rig.stream.add(&a, &b, &mut sum).unwrap();
        bytemuck::cast_vec::<f32, u32>(rig.stream.download(sum.slice(..2).unwrap()).unwrap())
    });
    assert_eq!(swap_mode(default), ODD_MODE, "the program keeps its mode");
    assert_eq!(sums, [[1.0_f32.to_bits(), 2]; 2]);
}

#[test]
fn a_program_that_ignores_its_children_can_compile_and_check() {
    let site = Site::with_cpu();
    site.configure(json!({ "plugins": { "cpu": { "config": { "cache_dir": "empty" } } } }));
    fs::write(site.path("x.npy"), npy("<f4", &[1], &[2.0_f32])).unwrap();
    fs::write(site.path("libx.so"), CPlugin::new(1).bytes()).unwrap();
    let run = |args: &[&str]| Ran::of(&mut site.wrapped(&["env", "--ignore-signal=CHLD"], args));
    run(&["compute", "map", "out = x + 1", "x=x.npy", "-o", "y.npy"]).exits(0);
    assert_eq!(read_npy::<f32>(&site.path("y.npy")).1, [3.0]);
    let wrong = run(&["compute", "map", "out = y", "x=x.npy", "-o", "y.npy", "--json"]).exits(1);
    assert_eq!(code(&wrong.json()), "compile-error");
    run(&["check", "libx.so", "--only", "swap"]).exits(0);
}

#[test]
fn no_path_needs_to_be_utf_8() {
    let site = Site::new();
    let odd = site.path(OsStr::from_bytes(b"caf\xe9"));
    let plugin = odd.join("plugins").join(OsStr::from_bytes(b"lib\xff.so"));
    fs::create_dir(&odd).unwrap();
    fs::rename(Shipment::new(1, "libodd.so.1", 1).write(&site.path("made")), odd.join("plugins"))
        .unwrap();
    fs::rename(odd.join("plugins/libx.so"), &plugin).unwrap();
    let config = json!({ "plugin_dirs": ["plugins"], "cache_dir": "cache", "state_dir": "state", "require_trial": true });
    fs::write(odd.join("config.json"), config.to_string()).unwrap();
    let command = |args: &[&str]| {
        let mut command = site.command(args);
        command
            .env_remove("HOTBAY_PLUGINS")
            .env("HOTBAY_CONFIG", odd.join("config.json"))
            .env("TMPDIR", &odd);
        command
    };
    for flags in [&[][..], &["--isolate"]] {
        Ran::of(command(&["run", "--once", "--json", "--no-builtin"]).args(flags)).exits(0);
    }
    assert_eq!(fs::read_dir(odd.join("cache/probes")).unwrap().count(), 1, "the trial has passed");
    Ran::of(command(&["check", "--only", "swap,unload"]).arg(&plugin)).exits(0);

    // A plugin's settings are JSON, which cannot hold such a path.
    let config = json!({ "plugins": { "cpu": { "config": { "cache_dir": "kernels" } } } });
    fs::write(odd.join("config.json"), config.to_string()).unwrap();
    assert!(Ran::of(&mut command(&["devices"])).exits(2).stderr.contains("not UTF-8"));
}

#[test]
fn a_clock_before_1970_stops_nothing() {
    let clock = "#define _GNU_SOURCE
        #include <dlfcn.h>
        #include <time.h>
        int clock_gettime(clockid_t id, struct timespec *time) {
            int status = ((int (*)(clockid_t, struct timespec *))dlsym(RTLD_NEXT, __func__))(id, time);
            if (id == CLOCK_REALTIME) time->tv_sec = -1000;
            return status;
        }";
    let site = Site::new();
    let made = Shipment::new(1, "libold.so.1", 1).write(&site.path("plugins"));
    let library = fs::File::open(made.join("lib/libold.so.1")).unwrap();
    library.set_modified(std::time::UNIX_EPOCH - std::time::Duration::from_secs(1000)).unwrap();
    site.configure(json!({ "require_trial": true }));
    preloaded(&site, site.command(&["run", "--once", "--no-builtin"]), clock).exits(0);
    let ran = preloaded(&site, site.command(&["run", "--once", "--no-builtin", "--json"]), clock);
    let events = ran.exits(0).events();
    assert!(events.iter().all(|event| event["time"].as_str().unwrap().starts_with("1970")));
}

#[test]
fn running_out_of_threads_at_any_point_is_an_error_and_no_panic() {
    let site = Site::new();
    site.install("libx.so", &CPlugin::new(1).bytes());
    let limit = "#define _GNU_SOURCE
        #include <dlfcn.h>
        #include <stdlib.h>
        int pthread_create(void *a, void *b, void *c, void *d) {
            static int made;
            if (__atomic_fetch_add(&made, 1, 0) >= atoi(getenv(\"THREADS\"))) return 11;
            return ((int (*)(void *, void *, void *, void *))dlsym(RTLD_NEXT, __func__))(a, b, c, d);
        }";
    fs::write(site.path("own.so"), CPlugin::library(limit, &["-ldl"])).unwrap();
    let works_with = |threads: u32| {
        let mut command =
            site.command(&["run", "--once", "--exercise", "--resident", "1KiB", "--no-builtin"]);
        let ran = Ran::of(
            command.env("LD_PRELOAD", site.path("own.so")).env("THREADS", threads.to_string()),
        );
        assert!(
            matches!(ran.code, Some(0 | 1)) && !ran.stderr.contains("panicked"),
            "{threads}: {ran:?}"
        );
        ran.code == Some(0)
    };
    assert!((0..100).find(|&threads| works_with(threads)) > Some(3));
}
