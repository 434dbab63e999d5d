//! Any number of pending futures share a few threads. Each test has a process to itself, since it
//! counts threads or fills a pool.

use hotbay::{Code, Criteria, Task};
use hotbay_test_support::{
    Background, Brake, Fixture, PATIENCE, Site, Switch, in_own_process, thread_count,
};
use serde_json::json;

use crate::{Rig, named_kernel};

/// Far more than the pools have together, and far fewer than the tasks.
const MOST_THREADS: usize = 48;

/// Makes `count` tasks, and fails as soon as they have taken more than `most_threads` threads.
#[track_caller]
fn crowd<T>(count: usize, most_threads: usize, task: impl Fn() -> Task<T>) -> Vec<Task<T>> {
    let (before, mut tasks) = (thread_count(), Vec::new());
    while tasks.len() < count {
        tasks.extend((0..100).map(|_| task()));
        let taken = thread_count().saturating_sub(before);
        assert!(taken <= most_threads, "{} tasks took {taken} threads", tasks.len());
    }
    tasks
}

#[track_caller]
fn all_succeed<T>(tasks: Vec<Task<T>>) {
    for task in tasks {
        task.wait_timeout(PATIENCE).unwrap();
    }
}

#[test]
fn ten_thousand_waits_share_one_thread_and_end_with_the_work() {
    in_own_process(|| {
        let rig = Rig::manual_plain();
        let (other, brake) = (rig.new_stream(), Brake::on(&rig.stream));
        let on_the_stream = crowd(5000, 1, || rig.stream.synchronize_async());
        let on_events = crowd(5000, 1, || rig.stream.record().unwrap().wait_async());

        // The crowd holds up no wait for work that does end.
        let short = Brake::on(&other);
        let beside = vec![other.synchronize_async(), other.record().unwrap().wait_async()];
        drop(short);
        all_succeed(beside);

        assert_eq!(rig.stream.is_idle(), Ok(false));
        drop(brake);
        all_succeed(on_the_stream);
        all_succeed(on_events);
    });
}

#[test]
fn compiles_share_a_pool_and_one_that_waits_its_turn_is_cancelled_at_once() {
    in_own_process(|| {
        let site = Site::new();
        let (hang, unwanted) = (Switch::new(&site, "hang"), Switch::new(&site, "count").left_on());
        let build = Fixture::new(1).fault_while(hang.path(), "compile-slow", "hang");
        let rig = Rig::manual(site, json!({}), build.count(&unwanted, "compile-unwanted"));
        // SAFETY: the kernel writes only its own element.
        let compile = |name| unsafe { rig.stream.context().compile_async(&named_kernel(name)) };

        let hanging = hang.on();
        let tasks = crowd(200, MOST_THREADS, || compile("slow"));
        hang.wait_for_arrival();
        let last = compile("unwanted");
        last.cancel();
        assert_eq!(*last.wait().unwrap_err().code(), Code::CANCELLED);
        drop(hanging);
        all_succeed(tasks);
        assert_eq!(unwanted.arrivals(), 0);
    });
}

#[test]
fn requests_that_wait_for_a_slow_start_share_a_pool() {
    in_own_process(|| {
        let site = Site::new();
        let hang = Switch::new(&site, "hang");
        site.configure(json!({ "timeout_seconds": 1e6 }));
        site.install("libfix.so", &Fixture::new(1).hang_once(&hang, "start").bytes());
        let hanging = hang.on();
        let host = site.builder_without_trial().start().unwrap();
        hang.wait_for_arrival();

        let all = host.accelerators();
        let selections = crowd(200, MOST_THREADS, || all.select_async(&Criteria::new()));
        let starts = crowd(200, MOST_THREADS, || all.initialize_async());
        let refreshes = crowd(100, MOST_THREADS, || all.refresh_async());
        let last = (all.best_async(), all.initialize_async(), all.refresh_async());
        let cancelled = Background::start(move || {
            last.0.cancel();
            last.1.cancel();
            last.2.cancel();
            [last.0.wait().map(drop), last.1.wait(), last.2.wait()]
        });
        for outcome in cancelled.join() {
            assert_eq!(*outcome.unwrap_err().code(), Code::CANCELLED);
        }
        drop(hanging);
        all_succeed(selections);
        all_succeed(starts);
        all_succeed(refreshes);
    });
}
