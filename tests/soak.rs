//! Many swaps over queued work, beside health checks, fail no call and leak nothing. It has a
//! process to itself, since it counts what the process holds. `HOTBAY_SOAK_SWAPS` sets how many.

use std::fs;
use std::time::Duration;

use hotbay::EventKind;
use hotbay_test_support::{Fixture, Site, Switch, Traffic, answer_of, stream_on, wait_until};
use serde_json::json;

const WARM_UP: u64 = 60;

#[derive(Debug)]
struct Held {
    resident_kib: u64,
    /// The part of it that is allocated and not freed.
    heap_kib: usize,
    threads: usize,
    descriptors: usize,
    mappings: usize,
}

/// What the process holds with no traffic, which has threads and kernels that come and go.
fn held() -> Held {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    // Anonymous mappings are the C library's stock of heaps and stacks, counted as memory above.
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    Held {
        resident_kib: resident.trim().trim_end_matches(" kB").parse().unwrap(),
        // SAFETY: `mallinfo2` has no precondition.
        heap_kib: unsafe { libc::mallinfo2() }.uordblks / 1024,
        threads: fs::read_dir("/proc/self/task").unwrap().count(),
        descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
        mappings: maps.lines().filter(|line| line.contains('/')).count(),
    }
}

fn all_mappings() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

#[test]
fn swaps_under_traffic_fail_no_call_and_leak_nothing() {
    let swaps = std::env::var("HOTBAY_SOAK_SWAPS").map_or(100, |count| count.parse().unwrap());
    let site = Site::new();
    site.configure(json!({ "health_seconds": 1e6 }));
    let [checks, held_back] =
        ["checks", "held-back"].map(|name| Switch::new(&site, name).left_on());
    let build =
        |answer| Fixture::new(answer).count(&checks, "health").count(&held_back, "held-back");
    let builds = [1, 2].map(|answer| build(answer).bytes());
    site.install("libfix.so", &builds[0]);
    let host = site.builder().start().unwrap();
    host.accelerators().initialize().unwrap();
    let stream = stream_on(&host, "fix:0");
    let mut events = host.subscribe();

    let mut soak = |swaps: u64| {
        let (traffic, mut busy_swaps) = (Traffic::on(&host, "fix:0"), 0);
        site.configure(json!({ "health_seconds": 0.001 }));
        for build in (1..=swaps).map(|swap| swap % 2) {
            site.install("libfix.so", &builds[build as usize]);
            let swap = host.reload("fix").unwrap();
            assert_eq!(swap.bytes_copied, 0);
            busy_swaps += u64::from(json!(swap)["busy_streams"].as_u64() > Some(0));
            assert_eq!(answer_of(&stream).unwrap(), build + 1);
            for event in std::iter::from_fn(|| events.next_timeout(Duration::ZERO)) {
                let is_routine = matches!(
                    event.kind,
                    EventKind::State { .. } | EventKind::Swapped(_) | EventKind::Metrics { .. }
                );
                assert!(is_routine, "{event:?}");
            }
        }
        let rounds = traffic.finish();
        // This ends the health checks, and settles whatever the traffic dropped with work queued.
        site.configure(json!({ "health_seconds": 1e6 }));
        host.reload("fix").unwrap();
        (rounds, busy_swaps)
    };
    soak(WARM_UP);
    let (before, mappings_before) = (held(), all_mappings());
    let reached = || {
        let deferred_frees = json!(host.status().plugins[0].devices[0])["deferred_frees"].as_u64();
        [deferred_frees.unwrap_or(0), held_back.arrivals(), checks.arrivals()]
    };
    let reached_before = reached();
    let (rounds, busy_swaps) = soak(swaps);
    let [deferred_frees, waits, checks] = [0, 1, 2].map(|at| reached()[at] - reached_before[at]);
    // A thread that was joined may take a moment to leave the kernel's list.
    wait_until("no more threads than before", || held().threads <= before.threads);
    let (after, mappings_after) = (held(), all_mappings());

    let status = host.status().plugins.remove(0);
    println!("{swaps} swaps, {rounds} rounds, {} calls", status.metrics.calls);
    println!("{busy_swaps} swaps drained a queue, {deferred_frees} frees were deferred");
    println!("{waits} commands waited for another stream, {checks} health checks ran");
    println!(
        "before: {before:?}, {mappings_before} in all\nafter:  {after:?}, {mappings_after} in all"
    );
    assert_eq!((status.metrics.errors, status.failed_swaps, status.retained), (0, 0, 0));
    assert!(after.resident_kib < before.resident_kib + 16 * 1024);
    // A leak that would pass that bound in 10,000 swaps must show in a short run too.
    assert!(after.heap_kib < before.heap_kib + 256 + swaps as usize / 2);
    assert!(after.descriptors <= before.descriptors);
    assert!(after.mappings <= before.mappings);
    // glibc keeps up to 8 heaps for each processor and 40 MiB of stacks, each as two mappings.
    let stock = 2 * (8 * std::thread::available_parallelism().unwrap().get().min(4) + 20);
    assert!(mappings_after <= mappings_before + stock);

    // The hard paths were reached, and not just once by luck.
    assert!(waits >= swaps && checks >= swaps / 10);
    assert!(deferred_frees >= swaps && busy_swaps >= swaps / 10);
}
