//! Workers die at random moments, between and during swaps, under threads that check every answer
//! against a model. `HOTBAY_SOAK_DEATHS` sets how many die.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use hotbay::{Buffer, Code, Frozen, Kernel, KernelSource, Result, Stream, args};
use hotbay_test_support::{Fixture, in_own_process, signal, wait_until};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::json;

use crate::stray_workers::status_of;
use crate::{Rig, compile};

const LEN: usize = 2000;
const WARM_UP: u64 = 20;
const DEATHS_FOR_EACH_SWAP: u64 = 5;

#[derive(Default)]
struct Tally {
    right_answers: AtomicU64,
    interrupted: AtomicU64,
    is_over: AtomicBool,
}

impl Tally {
    /// No call may fail for any other reason than a death.
    #[track_caller]
    fn unless_crashed<T>(&self, outcome: Result<T>) -> Option<T> {
        let error = outcome.as_ref().err();
        assert!(error.is_none_or(|it| *it.code() == Code::BACKEND_CRASHED), "{error:?}");
        self.interrupted.fetch_add(error.is_some().into(), Relaxed);
        outcome.ok()
    }
}

/// Ends the other threads, even if this one panics.
struct Ending<'a>(&'a Tally);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Relaxed);
    }
}

/// Element `i` of `sum` is `i` times the model. A call that is taken changes the model, so any read
/// that succeeds must agree with it, whatever has failed in between.
fn compute(
    [stream, side]: &[Stream; 2],
    (weights, kernel): (&Frozen<u32>, &Kernel),
    sum: &mut Buffer<u32>,
    tally: &Tally,
) {
    let (_ending, mut model) = (Ending(tally), None);
    while !tally.is_over.load(Relaxed) {
        let Some(times) = &mut model else {
            model = tally.unless_crashed(stream.fill(&mut *sum, 0)).map(|()| 0_u32);
            continue;
        };
        for _ in 0..3 {
            let queued = stream.run(kernel, LEN, args![weights, &mut *sum]);
            *times += u32::from(tally.unless_crashed(queued).is_some());
        }
        let read = side.alloc(LEN).and_then(|mut copy| {
            side.copy(&*sum, &mut copy)?;
            side.download(&copy)
        });
        match tally.unless_crashed(read) {
            Some(got) => {
                assert!(
                    got.into_iter().eq((0..LEN as u32).map(|i| i.wrapping_mul(*times))),
                    "a wrong answer"
                );
                tally.right_answers.fetch_add(1, Relaxed);
            }
            None => {
                tally.unless_crashed(stream.synchronize());
                model = None;
            }
        }
    }
}

#[derive(Debug)]
struct Held {
    resident_kib: u64,
    heap_kib: usize,
    threads: u64,
    descriptors: usize,
    shared_mappings: usize,
    children: usize,
}

fn held() -> Held {
    let (own, maps) = (std::process::id(), fs::read_to_string("/proc/self/maps").unwrap());
    // This counts zombies too.
    let is_child = |entry: &fs::DirEntry| {
        let status = fs::read_to_string(entry.path().join("status"));
        status.is_ok_and(|status| status.contains(&format!("\nPPid:\t{own}\n")))
    };
    Held {
        resident_kib: status_of(own, "VmRSS"),
        // SAFETY: `mallinfo2` has no precondition.
        heap_kib: unsafe { libc::mallinfo2() }.uordblks / 1024,
        threads: status_of(own, "Threads"),
        descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
        shared_mappings: maps.matches("/memfd:").count(),
        children: fs::read_dir("/proc").unwrap().flatten().filter(is_child).count(),
    }
}

#[test]
fn deaths_among_swaps_give_no_wrong_answer_lose_no_buffer_and_leak_nothing() {
    in_own_process(|| {
        let deaths = std::env::var("HOTBAY_SOAK_DEATHS").map_or(60, |count| count.parse().unwrap());
        let config =
            json!({ "retry_seconds": 0.001, "probation_seconds": 0, "health_seconds": 0.05 });
        let (Rig { stream, host, site, .. }, _) = Rig::isolated(config, |_| Fixture::new(1));
        let values: Vec<u32> = (0..LEN as u32).collect();
        let weights = stream.upload(&values).unwrap().freeze().unwrap();
        let untouched = stream.upload(&[7_u8; 100_000]).unwrap();
        // The loop has the work queued, so that a death can come in the middle of it.
        let body = "for (int n = 0; n < 100; n++) sum += n == 50 ? x : 0";
        let kernel =
            compile(&stream, &KernelSource::map(body).input::<u32>("x").in_out::<u32>("sum"));
        let new_stream = || stream.context().create_stream().unwrap();
        let mut workers =
            [(); 2].map(|()| ([new_stream(), new_stream()], stream.alloc(LEN).unwrap()));
        let (status, mut random) =
            (|| host.status().plugins.remove(0), TestRng::deterministic_rng(RngAlgorithm::ChaCha));

        let mut soak = |deaths: u64| {
            let (tally, before) = (&Tally::default(), status());
            thread::scope(|scope| {
                let _ending = Ending(tally);
                for (streams, sum) in &mut workers {
                    scope.spawn(|| compute(streams, (&weights, &kernel), sum, tally));
                }
                scope.spawn(|| {
                    let _ending = Ending(tally);
                    while !tally.is_over.load(Relaxed) {
                        let now = status();
                        if (now.swaps - before.swaps) * DEATHS_FOR_EACH_SWAP
                            <= now.crashes - before.crashes
                        {
                            let swap = tally.unless_crashed(host.reload("fix"));
                            assert!(swap.is_none_or(|swap| swap.bytes_copied == 0));
                        }
                        thread::sleep(Duration::from_millis(5));
                    }
                });
                while status().crashes < before.crashes + deaths && !tally.is_over.load(Relaxed) {
                    thread::sleep(Duration::from_micros(random.random_range(0..40_000)));
                    // Deaths can keep every swap from succeeding, so they wait if swaps fall behind.
                    let now = status();
                    if (now.swaps - before.swaps + 1) * 3 * DEATHS_FOR_EACH_SWAP
                        < now.crashes - before.crashes
                    {
                        continue;
                    }
                    // Now and then it is any worker: one that is starting, being checked or being retired.
                    let any = random
                        .random_ratio(1, 4)
                        .then(|| site.workers())
                        .filter(|all| !all.is_empty());
                    let victim = any
                        .map(|all| all[random.random_range(0..all.len())])
                        .or(status().worker_pid);
                    let signals = [libc::SIGKILL, libc::SIGTERM, libc::SIGSEGV, libc::SIGABRT];
                    if let Some(victim) = victim {
                        signal(victim, signals[random.random_range(0..signals.len())]);
                    }
                }
            });
            // A new generation settles whatever the last deaths have left.
            wait_until("a swap succeeds", || host.reload("fix").is_ok());
            wait_until("one worker is left", || held().children == 1);
            (
                status().swaps - before.swaps,
                tally.right_answers.load(Relaxed),
                tally.interrupted.load(Relaxed),
            )
        };
        soak(WARM_UP);
        let before = held();
        let (swaps, right_answers, interrupted) = soak(deaths);
        // A health check in progress has threads and streams of its own.
        let mut after = held();
        wait_until(&format!("no more is held than {before:?}"), || {
            after = held();
            after.threads <= before.threads + 2
                && after.descriptors <= before.descriptors
                && after.shared_mappings <= before.shared_mappings
        });
        println!(
            "{deaths} deaths, {swaps} swaps, {right_answers} right answers, {interrupted} calls interrupted"
        );
        println!("before: {before:?}\nafter:  {after:?}");
        assert!(after.resident_kib < before.resident_kib + 16 * 1024);
        assert!(after.heap_kib < before.heap_kib + 256 + deaths as usize / 8);
        assert!(stream.download(&weights).unwrap() == values);
        assert!(stream.download(&untouched).unwrap() == [7; 100_000]);
        // The hard paths were reached, and not just once by luck.
        assert!(swaps >= deaths / 20 && interrupted >= deaths / 4 && right_answers >= deaths);
    });
}
