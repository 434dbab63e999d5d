//! Swaps over queued work touch no memory that has been freed, as valgrind's memcheck sees it.

use hotbay::{KernelSource, args};
use hotbay_test_support::{Brake, Fixture, Site, in_own_process_under};
use serde_json::json;

use crate::{Rig, compile};

/// Small enough to come from `malloc`, whose freed blocks memcheck keeps watching.
const LEN: usize = 500;

/// Swaps to `build` while two streams have work queued whose buffers, kernel and one stream have
/// been dropped. Returns the swap's event.
fn swap_over_queued_work(rig: &mut Rig, build: &Fixture, outcome: &str) -> serde_json::Value {
    let source = KernelSource::map("out = x + 1").input::<u32>("x").output::<u32>("out");
    let (kernel, reader) = (compile(&rig.stream, &source), rig.new_stream());
    let weights = reader.upload(&[20_u32; LEN]).unwrap();
    let [mut middle, mut out] = [(); 2].map(|()| reader.alloc::<u32>(LEN).unwrap());
    let brake = Brake::on(&rig.stream);
    rig.stream.run(&kernel, LEN, args![&weights, &mut middle]).unwrap();
    reader.add(&middle, &weights, &mut out).unwrap();
    assert_eq!(reader.is_idle(), Ok(false));
    drop((kernel, weights, middle, reader));

    rig.deploy(build);
    let (swap, held) = rig.swap_until_a_call_is_held();
    drop(brake);
    assert_eq!(swap.wait().is_ok(), outcome == "swapped");
    held.call.join().unwrap();
    assert_eq!(rig.stream.download(&out).unwrap(), [41; LEN]);
    rig.events.expect(outcome)
}

#[test]
#[ignore = "needs valgrind"]
fn swaps_that_drain_queued_work_are_clean_under_valgrind() {
    let valgrind = ["valgrind", "--quiet", "--error-exitcode=9", "--fair-sched=yes"];
    in_own_process_under(&valgrind, || {
        let config = json!({ "timeout_seconds": 120, "drain_seconds": 120 });
        let mut rig = Rig::manual(Site::new(), config, Fixture::new(1));
        let handed_over = swap_over_queued_work(&mut rig, &Fixture::new(2), "swapped");
        let refusing = Fixture::new(3).fault_after(1, "adopt", "fault");
        swap_over_queued_work(&mut rig, &refusing, "swap-failed");
        let copying = Fixture::new(4).fault("adopt", "unsupported");
        let copied = swap_over_queued_work(&mut rig, &copying, "swapped");

        assert!(handed_over["bytes_copied"] == 0 && copied["bytes_copied"].as_u64() > Some(0));
        for swap in [handed_over, copied] {
            assert!(swap["busy_streams"].as_u64() > Some(0), "no queue was drained: {swap}");
        }
        let device = json!(rig.status().devices[0]);
        assert!(device["deferred_frees"].as_u64() >= Some(6), "{device}");
    });
}
