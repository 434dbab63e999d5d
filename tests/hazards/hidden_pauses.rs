//! A swap reports the longest time for which it held a call, and holds only the calls it must.

use std::time::{Duration, Instant};

use hotbay::{Buffer, Code, Result, Swap, Task, args};
use hotbay_test_support::{
    Background, Brake, Fixture, Site, answer_of, stay_in_process, wait_until,
};
use serde_json::json;

use crate::Rig;
use crate::racing_streams::slow_kernel;

/// A call that a swap holds at its stream's gate.
pub(crate) struct Held {
    /// It returns the buffer that it fills.
    pub(crate) call: Background<Result<Buffer<u8>>>,
    /// How long the call was seen to be held.
    at_least: Duration,
}

impl Rig {
    /// Begins a swap, and makes small calls on the rig's stream, whose brake must be on, until the
    /// swap holds one of them. The swap is then waiting for that stream's queue.
    pub(crate) fn swap_until_a_call_is_held(&self) -> (Task<Swap>, Held) {
        (self.host.reload_async("fix"), self.hold_a_call())
    }

    /// Makes small calls on the rig's stream, whose brake must be on, until one is held at the gate.
    pub(crate) fn hold_a_call(&self) -> Held {
        let mut buffer = self.stream.alloc(1).unwrap();
        let watch = |time| {
            assert_eq!(*self.stream.synchronize_timeout(time).unwrap_err().code(), Code::TIMEOUT);
        };
        loop {
            let stream = self.stream.clone();
            let call = Background::start(move || stream.fill(&mut buffer, 1).map(|()| buffer));
            if call.blocks() {
                let since = Instant::now();
                watch(Duration::from_millis(200));
                let at_least = since.elapsed();
                if call.blocks() {
                    return Held { call, at_least };
                }
            }
            buffer = call.join().unwrap();
            watch(Duration::from_millis(2));
        }
    }
}

/// Begins a swap to `build` beside a queue that stands still, and lets the swap hold a call.
fn swap_that_holds_a_call(build: &Fixture) -> (Rig, Brake, Task<Swap>, Held) {
    let rig = Rig::manual(Site::new(), json!({ "drain_seconds": 1e6 }), Fixture::new(1));
    rig.deploy(build);
    let brake = Brake::on(&rig.stream);
    let (swap, held) = rig.swap_until_a_call_is_held();
    (rig, brake, swap, held)
}

impl Held {
    /// The host may start its clock a moment after the call's thread was first seen asleep.
    #[track_caller]
    fn assert_covered_by(self, pause: Duration) {
        self.call.join().unwrap();
        assert!(
            pause >= self.at_least / 2,
            "held for {:?}, with a pause of {pause:?}",
            self.at_least
        );
    }
}

#[test]
fn the_pause_covers_a_call_that_was_held_while_its_queue_drained() {
    let (mut rig, brake, swap, held) = swap_that_holds_a_call(&Fixture::new(2));
    drop(brake);
    let pause = swap.wait().unwrap().pause;
    held.assert_covered_by(pause);
    assert_eq!(rig.events.expect("swapped")["pause_seconds"], pause.as_secs_f64());
    assert_eq!(rig.status().pause, pause);
}

#[test]
fn a_swap_that_fails_reports_its_pause() {
    stay_in_process("a swap between workers makes no handover call");
    let (mut rig, brake, swap, held) =
        swap_that_holds_a_call(&Fixture::new(2).fault("adopt", "fault"));
    drop(brake);
    assert_eq!(*swap.wait().unwrap_err().code(), Code::BACKEND_FAULT);
    held.assert_covered_by(rig.status().pause);
    assert_eq!(rig.events.expect("swap-failed")["pause_seconds"], rig.status().pause.as_secs_f64());
}

#[test]
fn a_swap_that_is_cancelled_reports_its_pause() {
    let (rig, _brake, swap, held) = swap_that_holds_a_call(&Fixture::new(2));
    swap.cancel();
    assert_eq!(*swap.wait().unwrap_err().code(), Code::CANCELLED);
    // The cancelled task may end before its swap has been wound up.
    wait_until("a pause is reported", || !rig.status().pause.is_zero());
    held.assert_covered_by(rig.status().pause);
}

#[test]
fn a_swap_counts_the_streams_that_were_busy() {
    let (rig, brake, swap, held) = swap_that_holds_a_call(&Fixture::new(2));
    drop(brake);
    held.call.join().unwrap();
    assert_eq!(json!(swap.wait().unwrap())["busy_streams"], 1);
    rig.stream.synchronize().unwrap();
    assert_eq!(json!(rig.host.reload("fix").unwrap())["busy_streams"], 0);
}

#[test]
fn other_busy_streams_run_on_while_a_swap_waits_for_one_deep_queue() {
    let rig = Rig::manual(Site::new(), json!({ "drain_seconds": 1e6 }), Fixture::new(1));
    let (other, slow) = (rig.new_stream(), slow_kernel(&rig.stream));
    let mut out = other.alloc::<u32>(1).unwrap();
    rig.deploy(&Fixture::new(2));
    let (deep, short) = (Brake::on(&rig.stream), Brake::on(&other));
    let (swap, held) = rig.swap_until_a_call_is_held();
    drop(short);
    for value in 0..5_u32 {
        other.run(&slow, 1, args![value, &mut out]).unwrap();
        assert_eq!(other.download(&out).unwrap(), [value]);
    }
    assert_eq!(answer_of(&other), Ok(1), "the swap is still waiting");
    drop(deep);
    held.call.join().unwrap();
    assert_eq!(json!(swap.wait().unwrap())["busy_streams"], 2);
    assert_eq!(rig.answer(), 2);
}
