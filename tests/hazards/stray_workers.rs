//! Workers as processes: they end with their host, leave nothing behind, and need little of the system.

use std::fs;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use hotbay::{Code, Host};
use hotbay_test_support::{
    Events, Fixture, Ran, Running, Site, answer_of, in_own_process, in_own_process_under, signal,
    stream_on, wait_until,
};
use serde_json::json;

use crate::{Rig, assert_mentions};

/// A line of `/proc/<pid>/status`, as a number.
pub(crate) fn status_of(pid: u32, name: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    value.trim().trim_end_matches(" kB").parse().unwrap()
}

fn site_with(build: &Fixture) -> Site {
    let site = Site::isolated();
    site.install("libfix.so", &build.bytes());
    site
}

#[test]
fn a_worker_ends_with_a_host_that_is_killed_even_if_it_hangs() {
    let site = Site::isolated();
    let hang = hotbay_test_support::Switch::new(&site, "hang");
    site.install("libfix.so", &Fixture::new(1).fault_while(hang.path(), "health", "hang").bytes());
    site.configure(json!({ "health_seconds": 0.01 }));
    let mut running = site.serve(&["--no-builtin"]);
    running.events.expect("ready");
    let _hanging = hang.on();
    hang.wait_for_arrival();
    assert_eq!(site.workers().len(), 1);
    running.stop(libc::SIGKILL);
    wait_until("the worker has ended", || site.workers().is_empty());
}

#[test]
fn ctrl_c_is_the_hosts_to_handle_and_the_exercise_outlives_a_kill() {
    let site = site_with(&Fixture::new(1));
    let mut command =
        site.command(&["run", "--json", "--exercise", "--no-builtin", "--resident=1MiB"]);
    let mut running = Running::start(command.process_group(0));
    running.events.expect("exercising");
    assert!(signal(site.workers()[0], libc::SIGKILL));
    running.events.expect("recovered");
    // A worker ignores the signal even if it is sent it.
    assert!(signal(site.workers()[0], libc::SIGINT));
    // SAFETY: the call takes no pointer. As a terminal does, it signals the command's whole group.
    assert_eq!(unsafe { libc::killpg(running.id() as i32, libc::SIGINT) }, 0);
    let (status, events) = running.stop(0);
    let summary = events.last().unwrap();
    assert_eq!(
        (status, &summary["failed"], &summary["wrong"]),
        (Some(0), &json!(0), &json!(0)),
        "{summary}"
    );
    assert_eq!(events.iter().filter(|event| event["event"] == "crashed").count(), 1);
    assert_eq!((site.workers(), fs::read_dir(site.path("tmp")).unwrap().count()), (Vec::new(), 0));
}

#[test]
fn a_worker_outlives_the_thread_that_started_it_and_leaves_no_zombie() {
    let site = site_with(&Fixture::new(1));
    let (host, _) = std::thread::scope(|scope| scope.spawn(|| site.host()).join().unwrap());
    assert_eq!(answer_of(&stream_on(&host, "fix:0")), Ok(1));
    let status = host.status().plugins.remove(0);
    assert_eq!(status.crashes, 0);
    drop(host);
    assert!(!fs::exists(format!("/proc/{}", status.worker_pid.unwrap())).unwrap());
    assert_eq!(fs::read_dir(site.path("tmp")).unwrap().count(), 0);
}

#[test]
fn an_idle_worker_sleeps_and_its_core_would_have_no_buffers() {
    let (rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1));
    let (_stock, worker) = (rig.stock(), rig.status().worker_pid.unwrap());
    let wakings = || -> u64 {
        let threads = fs::read_dir(format!("/proc/{worker}/task")).unwrap().flatten();
        let counts = threads.filter_map(|it| fs::read_to_string(it.path().join("schedstat")).ok());
        counts.map(|line| line.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    assert!(wakings() > 0, "this kernel counts each thread's time");
    // Nothing happens that could be waited for, so two looks some time apart must agree.
    wait_until("the worker uses no processor time", || {
        let before = wakings();
        std::thread::sleep(Duration::from_millis(300));
        wakings() == before
    });
    let maps = fs::read_to_string(format!("/proc/{worker}/smaps")).unwrap();
    let flags =
        maps.split("hotbay-buffers").nth(1).unwrap().lines().find(|it| it.starts_with("VmFlags"));
    assert!(flags.unwrap().contains(" dd"), "{flags:?}");
}

#[test]
fn freed_memory_goes_back_to_the_system() {
    let (rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1));
    let worker = rig.status().worker_pid.unwrap();
    // This keeps the block in use.
    let _neighbour = rig.stream.upload(&[1_u8]).unwrap();
    let mut buffers: Vec<_> = [8 << 20]
        .into_iter()
        .chain([1000; 2000])
        .map(|len| rig.stream.alloc::<u8>(len).unwrap())
        .collect();
    buffers.iter_mut().for_each(|buffer| rig.stream.fill(buffer, 1).unwrap());
    rig.stream.synchronize().unwrap();
    assert!(status_of(worker, "RssShmem") > 10_000);
    drop(buffers);
    wait_until("the pages have gone", || status_of(worker, "RssShmem") < 500);
    let too_much = rig.stream.context().alloc::<u8>(1 << 50);
    assert_eq!(*too_much.unwrap_err().code(), Code::OUT_OF_MEMORY);
}

#[test]
fn with_sigchld_ignored_a_crash_is_still_told_from_a_kill() {
    in_own_process(|| {
        // SAFETY: this only changes how the process takes a signal.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
        for (what, words) in [("segfault", "SIGSEGV"), ("exit", "called `exit`")] {
            let (mut rig, switch) =
                Rig::isolated(json!({}), |it| Fixture::new(1).fault_when_armed(it, "answer", what));
            switch.arm();
            answer_of(&rig.stream).unwrap_err();
            assert_mentions(&rig.events.expect("crashed"), words);
            rig.events.expect("recovered");
            rig.kill_worker();
            assert_mentions(&rig.events.all("crashed")[1], "as when it is killed");
            assert_eq!(rig.answer(), 1);
        }
    });
}

/// Many buffers and streams, more bytes than a container's `/dev/shm` has, a death and a swap.
fn use_much() {
    let (mut rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1));
    let streams = [(); 100].map(|()| rig.new_stream());
    let mut buffers: Vec<_> = (0..100).map(|_| rig.stream.alloc::<u8>(1 << 20).unwrap()).collect();
    for (stream, buffer) in streams.iter().zip(&mut buffers) {
        stream.fill(buffer, 7).and_then(|()| stream.synchronize()).unwrap();
    }
    rig.kill_worker();
    rig.host.reload("fix").unwrap();
    for (stream, buffer) in streams.iter().zip(&buffers) {
        assert_eq!(
            (answer_of(stream), stream.download(buffer.slice(..1).unwrap())),
            (Ok(1), Ok(vec![7]))
        );
    }
}

#[test]
fn few_descriptors_are_enough() {
    in_own_process_under(&["sh", "-c", r#"ulimit -n 32 && exec "$0" "$@""#], use_much);
}

#[test]
#[ignore = "needs the right to mount, in a namespace of its own"]
fn a_small_dev_shm_is_enough() {
    let script = r#"mount -t tmpfs -o size=64m none /dev/shm && exec "$0" "$@""#;
    in_own_process_under(&["unshare", "--map-root-user", "--mount", "sh", "-c", script], use_much);
}

#[test]
fn a_program_with_no_probe_is_told_what_isolation_needs() {
    let site = site_with(&Fixture::new(1));
    let builder = Host::builder().builtin(false).plugin_dir(site.path("plugins"));
    let (host, mut events) = Events::start(builder.config_file(site.path("config.json")));
    assert_mentions(&events.all("error")[0], "probe_hook");
    assert_eq!(host.accelerators().count(), 0);
}

#[test]
fn the_flag_isolates_the_built_in_backend_and_the_benchmark_compares_both_ways() {
    let site = Site::isolated();
    site.configure(json!({ "isolation": "none" }));
    let args = ["bench", "--isolate", "--json", "--only=matmul-f32-64", "--only=recovery-64mib"];
    let results = Ran::of(&mut site.command(&args)).exits(0).json();
    assert!(results[0]["in_process_seconds"].as_f64() > Some(0.0), "{results}");
    assert_eq!(results[1]["name"], "recovery-64mib");
}
