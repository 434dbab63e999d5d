//! The process around the host: its affinity, its cgroup, a fork, and its exit.

use std::fs;
use std::process::Command;

use hotbay::Code;
use hotbay_test_support::{Ran, Site, answer_of};
use serde_json::Value;

use crate::Rig;

fn cpu_under(site: &Site, wrapper: &[&str]) -> Value {
    Ran::of(&mut site.wrapped(wrapper, &["devices", "--json"])).exits(0).json()[0].clone()
}

#[test]
fn the_thread_count_follows_the_affinity_mask() {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let first = allowed.trim().split(['-', ',']).next().unwrap();
    let site = Site::with_cpu();
    assert_eq!(cpu_under(&site, &["taskset", "-c", first])["details"]["threads"], 1);
    assert_eq!(
        cpu_under(&site, &[])["details"]["threads"],
        std::thread::available_parallelism().unwrap().get()
    );
}

#[test]
#[ignore = "needs the right to mount, in a namespace of its own"]
fn threads_and_memory_follow_a_simulated_cgroup() {
    // The limits are files in a private mount, in the layouts of both versions of cgroups.
    let script = r#"mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory cpu &&
        touch cgroup.controllers && echo 50000 100000 > cpu.max && echo 536870912 > memory.max &&
        echo 50000 > cpu/cpu.cfs_quota_us && echo 100000 > cpu/cpu.cfs_period_us &&
        echo 536870912 > memory/memory.limit_in_bytes && exec "$0" "$@""#;
    let cpu = cpu_under(
        &Site::with_cpu(),
        &["unshare", "--map-root-user", "--mount", "--cgroup", "sh", "-c", script],
    );
    assert_eq!([&cpu["details"]["threads"], &cpu["total_memory"]], [1, 512 << 20]);
}

#[test]
fn in_a_forked_child_calls_fail_and_drops_do_nothing() {
    let rig = Rig::plain();
    let buffer = rig.stream.upload(&[1_u8]).unwrap();
    let event = rig.stream.record().unwrap();
    // SAFETY: the child uses only hotbay's handles and the allocator, which glibc makes safe.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let calls = [
            rig.stream.download(&buffer).map(drop),
            rig.stream.alloc::<u8>(1).map(drop),
            event.wait(),
            rig.host.reload("fix").map(drop),
            rig.host.accelerators().best().map(drop),
        ];
        let refused = calls
            .iter()
            .all(|call| call.as_ref().is_err_and(|error| *error.code() == Code::UNAVAILABLE));
        drop((buffer, event, rig.stream, rig.host));
        // SAFETY: `_exit` has no precondition.
        unsafe { libc::_exit(if refused { 0 } else { 1 }) };
    }
    let mut status = -1;
    // SAFETY: the child is ours, and `status` can be written.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    assert_eq!((rig.stream.download(&buffer), answer_of(&rig.stream)), (Ok(vec![1]), Ok(1)));
    assert_eq!(
        fs::read_dir(rig.site.path("tmp")).unwrap().count(),
        1,
        "the private copy is still there"
    );
}

#[test]
fn exiting_with_live_handles_and_work_in_flight_is_clean() {
    const CHILD: &str = "HOTBAY_TEST_EXIT_IN";
    if let Some(dir) = std::env::var_os(CHILD) {
        let host = hotbay::Host::builder()
            .config(serde_json::json!({}))
            .plugin_dir(dir)
            .builtin(false)
            .start()
            .unwrap();
        let _traffic = hotbay_test_support::Traffic::on(&host, "fix:0");
        host.reload("fix").unwrap();
        std::process::exit(42);
    }
    let site = Site::new();
    site.install("libfix.so", &hotbay_test_support::Fixture::new(1).bytes());
    let mut again = Command::new(std::env::current_exe().unwrap());
    again
        .args(["--exact", "process_limits::exiting_with_live_handles_and_work_in_flight_is_clean"]);
    Ran::of(again.env(CHILD, site.path("plugins")).env("TMPDIR", site.path("tmp"))).exits(42);
}
