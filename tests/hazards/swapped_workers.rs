//! Swaps of isolated backends: between two workers, in place of a restart, and in or out of isolation.

use hotbay::{Code, MemoryKind};
use hotbay_test_support::{Brake, Fixture, Site, Switch, Traffic, signal};
use serde_json::json;

use crate::unloading::mapped_here;
use crate::{Rig, quiet};

#[test]
fn a_swap_between_workers_copies_nothing_and_the_old_worker_can_write_no_more() {
    let vandal = |it: &Switch| Fixture::new(1).fault_while(it.path(), "stop", "garbage-in-buffers");
    let (rig, switch) = Rig::isolated(json!({}), vandal);
    let _on = switch.on();
    let (stock, traffic, first) =
        (rig.stock(), Traffic::on(&rig.host, "fix:0"), rig.status().worker_pid);
    rig.deploy(&Fixture::new(2));
    assert_eq!((rig.host.reload("fix").unwrap().bytes_copied, rig.answer()), (0, 2));
    traffic.finish();
    switch.wait_for_arrival();
    rig.assert_intact(&stock);
    assert_ne!(rig.status().worker_pid, first);
    assert_eq!(rig.site.workers(), [rig.status().worker_pid.unwrap()]);
}

#[test]
fn a_build_that_is_refused_late_or_stopped_first_can_write_to_no_buffer_as_it_ends() {
    let vandal = |answer, it: &Switch| {
        Fixture::new(answer).fault_while(it.path(), "drop", "garbage-in-buffers")
    };
    let (rig, switch) = Rig::isolated(json!({}), |it| vandal(1, it));
    let _on = switch.on();
    let (stock, frozen) = (rig.stock(), rig.stream.upload(&[4_u8; 10]).unwrap().freeze().unwrap());
    // This swap has mapped the buffers by the time that it finds a stream that does not drain.
    rig.site.configure(quiet(json!({ "drain_seconds": 0.05 })));
    let brake = Brake::on(&rig.new_stream());
    rig.deploy(&vandal(2, &switch));
    assert_eq!(*rig.host.reload("fix").unwrap_err().code(), Code::TIMEOUT);
    drop(brake);

    rig.site.configure(quiet(json!({})));
    rig.deploy(&Fixture::new(3).manifest("swap", json!("restart")));
    rig.host.reload("fix").unwrap();
    hotbay_test_support::wait_until("both builds have tried", || switch.arrivals() == 2);
    rig.assert_intact(&stock);
    assert_eq!(rig.stream.download(&frozen).unwrap(), [4; 10]);
}

#[test]
fn a_build_that_scribbles_while_it_is_given_the_buffers_spares_the_frozen_ones() {
    let vandal =
        |it: &Switch| Fixture::new(1).fault_while(it.path(), "import", "garbage-in-buffers");
    let (mut rig, switch) = Rig::isolated(json!({}), vandal);
    let plain = rig.stream.upload(&[1_u8; 100_000]).unwrap();
    let frozen = [2_u8, 3].map(|it| rig.stream.upload(&[it; 100_000]).unwrap().freeze().unwrap());
    let _on = switch.on();
    rig.kill_worker();
    assert_eq!(rig.stream.download(&plain).unwrap()[0], 0xA5);
    assert!(
        frozen
            .iter()
            .zip(2..)
            .all(|(it, value)| rig.stream.download(it).unwrap() == [value; 100_000])
    );
}

#[test]
fn a_swap_cures_a_backend_that_has_no_worker() {
    let build = |it: &Switch| Fixture::new(1).fault_while(it.path(), "start", "abort");
    let (mut rig, switch) = Rig::isolated(json!({}), build);
    let (stock, _event, _broken) = (rig.stock(), rig.stream.record().unwrap(), switch.on());
    rig.stream.synchronize().unwrap();
    assert!(signal(rig.status().worker_pid.unwrap(), libc::SIGKILL));
    for _ in ["the kill", "a start", "the next", "the last before a long wait"] {
        rig.events.expect("crashed");
    }
    rig.deploy(&Fixture::new(2));
    assert_eq!((rig.host.reload("fix").unwrap().bytes_copied, rig.answer()), (0, 2));
    rig.assert_intact(&stock);
}

/// A build of which only one instance can be initialized at a time.
fn exclusive(site: &Site, build: Fixture) -> Fixture {
    build.manifest("swap", json!("restart")).script("exclusive", json!(site.path("device")))
}

#[test]
fn a_backend_that_cannot_overlap_is_stopped_first_while_calls_wait_and_comes_back_if_need_be() {
    let tiers: [fn(Fixture) -> Fixture; 3] =
        [|it| it, Fixture::without_import, Fixture::with_own_memory];
    for (index, tier) in tiers.into_iter().enumerate() {
        let site = Site::isolated();
        let first = exclusive(&site, tier(Fixture::new(1)));
        let mut rig = Rig::manual(site, json!({}), first);
        let (stock, traffic) = (rig.stock(), Traffic::on(&rig.host, "fix:0"));
        let event = rig.stream.record().unwrap();

        for (place, what) in
            [("start", "fault"), ("initialize", "segfault"), ("arithmetic", "wrong")]
        {
            rig.deploy(&exclusive(&rig.site, tier(Fixture::new(2)).fault(place, what)));
            rig.host.reload("fix").unwrap_err();
            assert!(rig.events.expect("swap-failed")["pause_seconds"].as_f64() > Some(0.0));
            assert_eq!(rig.answer(), 1);
            traffic.goes_on();
        }
        rig.deploy(&exclusive(&rig.site, tier(Fixture::new(2))));
        let swap = rig.host.reload("fix").unwrap();
        assert_eq!((swap.bytes_copied > 0, rig.answer(), event.wait()), (index == 2, 2, Ok(())));
        traffic.finish();
        rig.assert_intact(&stock);
        assert_eq!((rig.status().crashes, rig.status().metrics.errors), (0, 0));
    }
}

#[test]
fn turning_isolation_on_or_off_is_a_swap() {
    let (rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1));
    let (stock, traffic) = (rig.stock(), Traffic::on(&rig.host, "fix:0"));
    let frozen = rig.stream.upload(&[4_u8; 10]).unwrap().freeze().unwrap();
    for (swaps, isolation) in [(1, "none"), (2, "process")] {
        rig.site.configure(quiet(json!({ "plugins": { "fix": { "isolation": isolation } } })));
        rig.host.accelerators().refresh().unwrap();
        let (status, is_isolated) = (rig.status(), isolation == "process");
        assert_eq!((status.swaps, status.worker_pid.is_some()), (swaps, is_isolated));
        traffic.goes_on();
        rig.assert_intact(&stock);
        assert_eq!(rig.stream.download(&frozen).unwrap(), [4; 10]);
    }
    traffic.finish();
    hotbay_test_support::wait_until("the code is unmapped", || mapped_here(&rig.site) == 0);
}

#[test]
fn a_build_that_cannot_share_the_programs_pinned_memory_is_refused() {
    let (rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1));
    let _pinned = rig.stream.context().alloc_in::<u8>(MemoryKind::Pinned, 1).unwrap();
    rig.deploy(&Fixture::new(2).with_own_memory());
    assert_eq!(*rig.host.reload("fix").unwrap_err().code(), Code::MISSING_CAPABILITY);
    assert_eq!(rig.answer(), 1);
}
