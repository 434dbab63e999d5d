//! A task that is cancelled before it has begun ends at once, and changes nothing.

use std::time::Duration;

use hotbay::{Code, State, Step, Task};
use hotbay_test_support::{Background, Fixture, Site, Switch};
use serde_json::json;

use crate::Rig;

/// Runs `meanwhile` while the backend's keeper is busy with a swap, which then fails.
fn while_the_keeper_is_busy<T>(rig: &Rig, meanwhile: impl FnOnce() -> T) -> T {
    let hang = Switch::new(&rig.site, "hang");
    rig.deploy(&Fixture::new(2).hang_once(&hang, "start").fault("devices", "fault"));
    let (hanging, swap) = (hang.on(), rig.host.reload_async("fix"));
    hang.wait_for_arrival();
    let result = meanwhile();
    drop(hanging);
    assert_eq!(*swap.wait().unwrap_err().code(), Code::BACKEND_FAULT);
    result
}

fn cancelled<T>(task: Task<T>) -> Task<T> {
    task.cancel();
    task
}

#[track_caller]
fn assert_cancelled<T: std::fmt::Debug>(task: Task<T>) {
    assert_eq!(*task.wait().unwrap_err().code(), Code::CANCELLED);
}

#[test]
fn a_task_that_waits_its_turn_ends_as_soon_as_it_is_cancelled() {
    let rig = Rig::manual(Site::new(), json!({ "timeout_seconds": 1e6 }), Fixture::new(1));
    while_the_keeper_is_busy(&rig, || {
        assert_cancelled(cancelled(rig.host.step_async("fix", Step::Stop)));
        assert_cancelled(cancelled(rig.host.reload_async("fix")));
        assert_cancelled(cancelled(rig.host.accelerators().refresh_async()));
    });
    assert_eq!(rig.host.step("fix", Step::Stop), Ok(State::Stopped));
    assert_eq!((rig.status().generation, rig.status().swaps), (1, 0));
}

#[test]
fn a_stop_that_is_cancelled_before_it_begins_leaves_the_backend_running() {
    let rig = Rig::manual_plain();
    let stock = rig.stock();
    let stop = while_the_keeper_is_busy(&rig, || cancelled(rig.host.step_async("fix", Step::Stop)));
    assert_cancelled(stop);
    // The keeper takes requests in order, so it has passed the stop by the end of this.
    rig.host.accelerators().refresh().unwrap();
    assert_eq!((rig.status().state, rig.answer()), (State::Running, 1));
    rig.assert_intact(&stock);
}

#[test]
fn a_start_that_is_cancelled_before_it_begins_leaves_the_backend_stopped() {
    let rig = Rig::manual_plain();
    let stock = rig.stock();
    rig.host.step("fix", Step::Stop).unwrap();
    // The keeper stays in this step, since the program holds handles.
    let unload = rig.host.step_async("fix", Step::Unload);
    let start = cancelled(rig.host.step_async("fix", Step::Start));
    assert_cancelled(cancelled(unload));
    assert_cancelled(start);
    rig.host.accelerators().refresh().unwrap();
    assert_eq!(rig.status().state, State::Stopped);
    assert_eq!(rig.host.step("fix", Step::Start), Ok(State::Running));
    rig.assert_intact(&stock);
}

#[test]
fn a_stop_that_is_cancelled_while_it_waits_for_a_call_leaves_the_buffers_whole() {
    let site = Site::new();
    let hang = Switch::new(&site, "hang");
    let rig = Rig::manual(site, json!({}), Fixture::new(1).hang_once(&hang, "alloc"));
    let (stock, hanging, stream) = (rig.stock(), hang.on(), rig.stream.clone());
    let call = Background::start(move || stream.alloc::<u8>(1).map(drop));
    hang.wait_for_arrival();
    // Giving up on the wait cancels the task.
    let stop = rig.host.step_async("fix", Step::Stop);
    let waited = stop.wait_timeout(Duration::from_millis(200));
    assert_eq!(*waited.unwrap_err().code(), Code::TIMEOUT);
    rig.host.accelerators().refresh().unwrap();
    assert_eq!(rig.status().state, State::Running);
    drop(hanging);
    assert_eq!(call.join(), Ok(()));
    rig.assert_intact(&stock);
}
