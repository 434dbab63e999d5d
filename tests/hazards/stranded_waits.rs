//! A wait that has begun ends with its work's outcome, whatever happens to its stream or backend.

use hotbay::Step;
use hotbay_test_support::{Background, Brake, Fixture, PATIENCE, Site, Switch};
use serde_json::json;

use crate::Rig;
use crate::lost_failures::assert_rubbish;

#[test]
fn a_stop_fails_no_wait_for_the_work_that_it_let_end() {
    let rig = Rig::manual(Site::new(), json!({ "drain_seconds": 1e6 }), Fixture::new(1));
    let (failing, mut buffer) = (rig.new_stream(), rig.stream.alloc::<u32>(1).unwrap());
    let brake = Brake::on(&rig.stream);
    let event = rig.stream.record().unwrap();
    failing.wait_for(&event).unwrap();
    failing.fill(&mut buffer, Fixture::RUBBISH).unwrap();
    let futures = [rig.stream.synchronize_async(), event.wait_async()];
    let failure = failing.synchronize_async();
    let stream = rig.stream.clone();
    let calls =
        [Background::start(move || stream.synchronize()), Background::start(move || event.wait())];
    assert!(calls.iter().all(Background::blocks));

    let stop = rig.host.step_async("fix", Step::Stop);
    rig.hold_a_call();
    drop(brake);
    stop.wait().unwrap();
    assert_eq!(futures.map(|future| future.wait_timeout(PATIENCE)), [Ok(()), Ok(())]);
    assert_eq!(calls.map(Background::join), [Ok(()), Ok(())]);
    assert_rubbish(failure.wait_timeout(PATIENCE));
}

#[test]
fn a_future_ends_though_its_stream_is_destroyed_in_the_middle_of_a_swap() {
    let site = Site::new();
    let destroyed = Switch::new(&site, "destroyed");
    let build = Fixture::new(1).count(&destroyed, "destroy_stream");
    let rig = Rig::manual(site, json!({ "drain_seconds": 1e6 }), build);
    let dropped = rig.new_stream();
    let (short, long) = (Brake::on(&dropped), Brake::on(&rig.stream));
    let future = dropped.synchronize_async();
    drop(dropped);

    let (swap, held) = rig.swap_until_a_call_is_held();
    let destroyed = destroyed.left_on();
    drop(short);
    destroyed.wait_for_arrival();
    drop(long);
    swap.wait().unwrap();
    held.call.join().unwrap();
    assert_eq!(future.wait_timeout(PATIENCE), Ok(()));
}
