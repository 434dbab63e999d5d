//! A forked child has none of the host's threads, and its locks may be held for good. So every
//! call there fails or answers at once.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hotbay::{Code, MemoryKind, Result};
use hotbay_test_support::{Brake, PATIENCE, Traffic, block_on, in_own_process};

use crate::Rig;

/// Runs `checks` in a forked child, and fails if they panic or do not return.
#[track_caller]
fn in_a_child(checks: impl FnOnce()) {
    // SAFETY: the child uses only hotbay's handles and the allocator, which glibc makes safe.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: `alarm` has no precondition. Its signal ends a child that hangs.
        unsafe { libc::alarm(PATIENCE.as_secs() as u32 / 2) };
        let failed = catch_unwind(AssertUnwindSafe(checks)).is_err();
        // SAFETY: `_exit` has no precondition.
        unsafe { libc::_exit(failed.into()) };
    }
    let mut status = -1;
    // SAFETY: the child is ours, and `status` can be written.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert!(
        libc::WIFEXITED(status),
        "the child hung or crashed: signal {}",
        libc::WTERMSIG(status)
    );
    assert_eq!(libc::WEXITSTATUS(status), 0, "a check failed in the child");
}

#[track_caller]
fn assert_unavailable<T>(outcome: Result<T>) {
    assert_eq!(outcome.err().map(|error| error.code().clone()), Some(Code::UNAVAILABLE));
}

fn assert_down(host: &hotbay::Host) {
    assert_eq!((host.is_live(), host.is_ready()), (false, false));
    let status = host.status();
    assert_eq!((status.live, status.ready, status.plugins.len()), (false, false, 0));
}

#[test]
fn the_host_says_that_it_is_down() {
    in_own_process(|| {
        let rig = Rig::manual_plain();
        in_a_child(|| assert_down(&rig.host));
        assert!(rig.host.is_live() && rig.host.is_ready());
    });
}

#[test]
fn the_advice_also_holds_for_a_gpu() {
    in_own_process(|| {
        let rig = Rig::manual_plain();
        in_a_child(|| assert!(rig.stream.synchronize().unwrap_err().help().contains("spawn")));
    });
}

#[test]
fn subscriptions_have_ended() {
    in_own_process(|| {
        let rig = Rig::manual_plain();
        let (mut earlier, mut awaited) = (rig.host.subscribe(), rig.host.subscribe());
        in_a_child(|| {
            assert!(earlier.has_ended() && rig.host.subscribe().has_ended());
            assert!(earlier.next().is_none() && block_on(awaited.next_async()).is_none());
        });
        assert!(!earlier.has_ended());
    });
}

#[test]
fn tasks_that_were_pending_fail() {
    in_own_process(|| {
        let rig = Rig::manual_plain();
        let brake = Brake::on(&rig.stream);
        let (event, stream) = (rig.stream.record().unwrap(), &rig.stream);
        let mut tasks =
            Some((stream.synchronize_async(), event.wait_async(), rig.host.reload_async("fix")));
        in_a_child(|| {
            let (synchronized, happened, swap) = tasks.take().unwrap();
            assert_unavailable(synchronized.wait());
            assert_unavailable(block_on(happened));
            assert_unavailable(swap.wait_timeout(PATIENCE));
        });
        drop(brake);
        let (synchronized, happened, swap) = tasks.unwrap();
        assert_eq!((synchronized.wait(), happened.wait()), (Ok(()), Ok(())));
        swap.wait().unwrap();
    });
}

/// Ends the threads that look at the flag, also when the test fails.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn no_call_hangs_though_other_threads_were_inside_the_host() {
    in_own_process(|| {
        let rig = Rig::manual_plain();
        let (host, stream) = (&rig.host, &rig.stream);
        let (accelerator, event) = (stream.context().accelerator(), stream.record().unwrap());
        let pinned = stream.context().alloc_in::<u8>(MemoryKind::Pinned, 1).unwrap();
        let ask_the_device = || {
            assert_eq!(accelerator.id(), "fix:0");
            assert_eq!(accelerator.facts().stable_id, "fixture-0");
            let _ = accelerator.health();
        };
        let ask_the_host =
            || drop((host.status(), host.subscribe(), host.is_ready(), host.is_live()));
        let compute = || {
            [
                stream.download(&pinned).map(drop),
                stream.alloc::<u8>(1).map(drop),
                stream.synchronize_async().wait(),
                pinned.view().map(drop),
                event.is_done().map(drop),
                accelerator.free_memory().map(drop),
                host.accelerators().default().map(drop),
            ]
        };
        let keep_computing = || compute().into_iter().for_each(Result::unwrap);

        let (traffic, stop) = (Traffic::on(host, "fix:0"), &AtomicBool::new(false));
        std::thread::scope(|scope| {
            let _stop = StopOnDrop(stop);
            for calls in [&ask_the_device as &(dyn Fn() + Sync), &ask_the_host, &keep_computing] {
                scope.spawn(move || {
                    while !stop.load(Relaxed) {
                        calls();
                    }
                });
            }
            for _ in 0..20 {
                in_a_child(|| {
                    ask_the_device();
                    ask_the_host();
                    compute().into_iter().for_each(assert_unavailable);
                });
            }
        });
        traffic.finish();
    });
}
