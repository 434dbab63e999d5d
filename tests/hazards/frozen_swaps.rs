//! A plugin call that hangs during the pause fails the swap in time, and the old build serves on.
//! Where callers cannot be freed, liveness says so.

use hotbay::Code;
use hotbay_test_support::{
    Background, Brake, Fixture, Site, Switch, answer_of, stay_in_process, wait_until,
};
use serde_json::json;

use crate::{Rig, code};

/// The host gives a call in the pause a second, however short `drain_seconds` is.
fn rig_with(old: impl FnOnce(&Switch) -> Fixture) -> (Rig, Switch) {
    stay_in_process("a swap between workers makes no handover call");
    let site = Site::new();
    let hang = Switch::new(&site, "hang");
    let rig = Rig::manual(site, json!({}), old(&hang));
    rig.site.configure(crate::quiet(json!({ "drain_seconds": 0.2, "timeout_seconds": 4 })));
    (rig, hang)
}

/// Swaps to `next` with `hang` on, and sees the host get over the hang while it lasts. Returns how
/// many bytes the swap to a good build then copied.
fn survives(mut rig: Rig, hang: &Switch, next: &Fixture) -> u64 {
    let (stock, event) = (rig.stock(), rig.stream.record().unwrap());
    rig.stream.synchronize().unwrap();
    rig.deploy(next);
    let (hanging, doomed) = (hang.on(), rig.host.reload_async("fix"));
    hang.wait_for_arrival();
    let stream = rig.stream.clone();
    let caller = Background::start(move || answer_of(&stream));

    let failed = rig.events.expect("swap-failed");
    assert_eq!(code(&failed), "timeout", "{failed}");
    assert!(failed["pause_seconds"].as_f64() >= Some(0.9), "the hang was in the pause: {failed}");
    assert_eq!(caller.join(), Ok(1));
    rig.assert_intact(&stock);
    assert!(rig.host.is_live() && rig.host.is_ready());
    assert_eq!(*doomed.wait().unwrap_err().code(), Code::TIMEOUT);

    rig.deploy(&Fixture::new(3));
    let good = rig.host.reload_async("fix");
    let bytes_copied = rig.swaps_to(3)["bytes_copied"].as_u64().unwrap();
    rig.assert_intact(&stock);

    // The abandoned call now returns, and must harm nothing.
    drop(hanging);
    good.wait().unwrap();
    rig.host.reload("fix").unwrap();
    rig.assert_intact(&stock);
    assert_eq!((event.is_done(), rig.host.is_live()), (Ok(true), true));
    bytes_copied
}

/// A build whose buffers must be copied. Its first `adopt` shows that the pause has begun.
fn copying() -> Fixture {
    Fixture::new(2).fault("adopt", "unsupported")
}

fn in_the_new_build(next: impl FnOnce(&Switch) -> Fixture) {
    let (rig, hang) = rig_with(|_| Fixture::new(1));
    assert_eq!(survives(rig, &hang, &next(&hang)), 0);
}

fn in_the_old_build(call: &str, next: &Fixture) {
    let (rig, hang) = rig_with(|hang| Fixture::new(1).hang_once(hang, call));
    survives(rig, &hang, next);
}

#[test]
fn the_new_build_hangs_in_adopt() {
    in_the_new_build(|hang| Fixture::new(2).hang_once(hang, "adopt"));
}

#[test]
fn the_new_build_hangs_in_commit() {
    in_the_new_build(|hang| Fixture::new(2).hang_once(hang, "commit"));
}

#[test]
fn the_new_build_hangs_in_create_stream() {
    in_the_new_build(|hang| copying().hang_once_since("adopt", hang, "create_stream"));
}

#[test]
fn the_new_build_hangs_in_alloc() {
    in_the_new_build(|hang| copying().hang_once_since("adopt", hang, "alloc"));
}

#[test]
fn the_new_build_hangs_in_upload() {
    in_the_new_build(|hang| copying().hang_once_since("adopt", hang, "upload"));
}

#[test]
fn the_old_build_hangs_in_describe() {
    in_the_old_build("describe", &Fixture::new(2));
}

#[test]
fn the_old_build_hangs_in_an_events_wait() {
    in_the_old_build("wait_event", &Fixture::new(2));
}

#[test]
fn the_old_build_hangs_in_download() {
    in_the_old_build("download", &copying());
}

/// Has the old build hang in `call` during a swap, where the host cannot free the callers.
fn is_not_live_until_it_returns(call: &str) {
    let (rig, hang) = rig_with(|hang| Fixture::new(1).hang_once(hang, call));
    let (stock, mut last) = (rig.stock(), rig.stream.alloc::<u8>(1).unwrap());
    // The swap has to ask whether this has ended.
    rig.stream.fill(&mut last, 1).unwrap();
    rig.deploy(&Fixture::new(2));
    let (hanging, swap) = (hang.on(), rig.host.reload_async("fix"));
    hang.wait_for_arrival();
    let stream = rig.stream.clone();
    let caller = Background::start(move || stream.download(&last));
    wait_until("liveness is false", || !rig.host.is_live());
    assert!(!rig.host.status().live && caller.blocks());

    drop(hanging);
    assert_eq!(caller.join(), Ok(vec![1]));
    wait_until("liveness is true again", || rig.host.is_live());
    let serving = if swap.wait().is_ok() { 2 } else { 1 };
    assert_eq!(rig.answer(), serving);
    rig.assert_intact(&stock);
    rig.host.reload("fix").unwrap();
    rig.assert_intact(&stock);
}

#[test]
fn the_old_build_hangs_in_commit() {
    is_not_live_until_it_returns("commit");
}

#[test]
fn the_old_build_hangs_in_the_drain() {
    is_not_live_until_it_returns("wait_stream");
}

#[test]
fn a_hang_while_the_host_follows_dropped_buffers_turns_liveness_false() {
    let (rig, hang) = rig_with(|hang| Fixture::new(1).hang_once(hang, "wait_event"));
    rig.host.accelerators().refresh().unwrap();
    // The brake's own buffer is dropped, so the host keeps asking whether its work has ended.
    let (brake, hanging) = (Brake::on(&rig.stream), hang.on());
    wait_until("liveness is false", || !rig.host.is_live());
    drop((hanging, brake));
    wait_until("liveness is true again", || rig.host.is_live());
}

#[test]
fn a_health_check_that_hangs_does_not_block_the_swap_that_cures_it() {
    let (rig, hang) = rig_with(|hang| Fixture::new(1).hang_once(hang, "run"));
    let (stock, hanging) = (rig.stock(), hang.on());
    // This returns when the check is overdue.
    rig.host.accelerators().refresh().unwrap();
    assert_eq!(hang.arrivals(), 1);
    rig.site.configure(crate::quiet(json!({ "timeout_seconds": 4 })));
    rig.deploy(&Fixture::new(2));
    assert!(rig.host.reload("fix").unwrap().bytes_copied > 0, "no handover may overlap the check");
    assert_eq!(rig.answer(), 2);
    drop(hanging);
    rig.assert_intact(&stock);
}
