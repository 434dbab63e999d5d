//! A stream's queue has a bound. Past it the caller waits, and nobody else does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use hotbay::Code;
use hotbay_test_support::{Background, Brake, Fixture, Site, answer_of, wait_until};
use serde_json::json;

use crate::{Rig, quiet};

/// The brake is one of the 65,536 commands that a queue must hold.
const FEWEST: u32 = 65_535;
const MOST: u32 = 66_600;
const COMMANDS: u32 = 70_000;

#[test]
fn a_caller_waits_at_a_full_queue_and_holds_up_nothing_else() {
    let rig = Rig::manual(Site::new(), json!({ "drain_seconds": 0.1 }), Fixture::new(1));
    let (one, mut total) = (rig.stream.upload(&[1_u32]).unwrap(), rig.stream.upload(&[0]).unwrap());
    let (brake, queued) = (Brake::on(&rig.stream), Arc::<AtomicU32>::default());
    let (stream, counter) = (rig.stream.clone(), queued.clone());
    let caller = Background::start(move || {
        for _ in 0..COMMANDS {
            stream.axpy(1, &one, &mut total).unwrap();
            counter.fetch_add(1, Relaxed);
        }
        stream.download(&total)
    });
    wait_until("the queue holds what it must", || queued.load(Relaxed) >= FEWEST);
    wait_until("the caller stands still", || {
        let before = queued.load(Relaxed);
        let waited = rig.stream.synchronize_timeout(Duration::from_millis(50));
        assert_eq!(*waited.unwrap_err().code(), Code::TIMEOUT);
        caller.blocks() && queued.load(Relaxed) == before
    });
    assert!(queued.load(Relaxed) <= MOST, "{queued:?} commands were queued");

    // A swap that cannot drain the queue fails in its own time, and other streams go on.
    rig.deploy(&Fixture::new(2));
    assert_eq!(*rig.host.reload("fix").unwrap_err().code(), Code::TIMEOUT);
    assert_eq!(answer_of(&rig.new_stream()), Ok(1));
    assert!(queued.load(Relaxed) <= MOST, "{queued:?} commands were queued");

    rig.site.configure(quiet(json!({ "drain_seconds": 1e6 })));
    let swap = rig.host.reload_async("fix");
    drop(brake);
    assert_eq!(swap.wait().unwrap().bytes_copied, 0);
    assert_eq!((caller.join(), rig.answer()), (Ok(vec![COMMANDS]), 2));
}
