//! A dropped buffer serves its stream again at once, and its earlier work never shows.

use hotbay::{Buffer, Stream};
use hotbay_test_support::{Brake, Fixture, Site, Switch};
use serde_json::json;

use crate::Rig;

const LEN: usize = 1 << 16;

/// A rig, and the count of the allocations that reach its backend.
fn counting_allocations() -> (Rig, Switch) {
    let site = Site::new();
    let allocations = Switch::new(&site, "allocations");
    let build = Fixture::new(1).count(&allocations, "alloc");
    (Rig::manual(site, json!({}), build), allocations.left_on())
}

fn filled(stream: &Stream, len: usize, value: u32) -> Buffer<u32> {
    let mut buffer = stream.alloc(len).unwrap();
    stream.fill(&mut buffer, value).unwrap();
    buffer
}

#[test]
fn a_loop_that_runs_ahead_of_its_device_allocates_for_one_turn() {
    let (rig, allocations) = counting_allocations();
    let mut total = rig.stream.alloc_zeroed::<u32>(LEN).unwrap();
    let brake = Brake::on(&rig.stream);
    let before = allocations.arrivals();
    for turn in 1..=50 {
        rig.stream.axpy(1, &filled(&rig.stream, LEN, turn), &mut total).unwrap();
    }
    assert_eq!(allocations.arrivals() - before, 1);
    drop(brake);
    assert_eq!(rig.stream.download(&total).unwrap(), [1275; LEN]);
}

#[test]
fn only_a_buffer_that_fits_closely_is_reused() {
    let (rig, allocations) = counting_allocations();
    let _brake = Brake::on(&rig.stream);
    drop(filled(&rig.stream, LEN, 1));
    for (len, is_reused) in [(LEN + 1, false), (LEN / 2, false), (LEN - 100, true)] {
        let before = allocations.arrivals();
        let buffer = rig.stream.alloc::<u32>(len).unwrap();
        assert_eq!((allocations.arrivals() == before, buffer.len()), (is_reused, len));
    }
}

#[test]
fn a_buffer_that_another_stream_still_reads_is_not_reused() {
    let (rig, allocations) = counting_allocations();
    let (other, mut copy) = (rig.new_stream(), rig.stream.alloc::<u32>(LEN).unwrap());
    let brake = Brake::on(&rig.stream);
    let shared = filled(&rig.stream, LEN, 7);
    other.copy(&shared, &mut copy).unwrap();
    drop(shared);
    let before = allocations.arrivals();
    let _held = [filled(&rig.stream, LEN, 8), filled(&other, LEN, 9)];
    assert_eq!(allocations.arrivals() - before, 2);
    drop(brake);
    assert_eq!(other.download(&copy).unwrap(), [7; LEN]);
}

#[test]
fn another_stream_writes_a_reused_buffer_after_its_earlier_reader() {
    let (rig, allocations) = counting_allocations();
    let (other, mut copy) = (rig.new_stream(), rig.stream.alloc::<u32>(LEN).unwrap());
    let first = rig.stream.upload(&[7_u32; LEN]).unwrap();
    let brake = Brake::on(&rig.stream);
    rig.stream.copy(&first, &mut copy).unwrap();
    drop(first);
    let before = allocations.arrivals();
    let mut second = rig.stream.alloc::<u32>(LEN).unwrap();
    assert_eq!(allocations.arrivals(), before);
    other.fill(&mut second, 8).unwrap();
    assert_eq!(other.is_idle(), Ok(false));
    drop(brake);
    assert_eq!(other.download(&second).unwrap(), [8; LEN]);
    assert_eq!(other.download(&copy).unwrap(), [7; LEN]);
}

#[test]
fn a_reused_buffer_is_zeroed_on_request_and_survives_a_swap() {
    let (rig, allocations) = counting_allocations();
    let brake = Brake::on(&rig.stream);
    drop(filled(&rig.stream, LEN, 7));
    let before = allocations.arrivals();
    let zeros = rig.stream.alloc_zeroed::<u64>(LEN / 2 - 1).unwrap();
    assert_eq!(allocations.arrivals(), before);
    drop(brake);
    rig.host.reload("fix").unwrap();
    assert_eq!(rig.new_stream().download(&zeros).unwrap(), [0; LEN / 2 - 1]);
}

#[test]
fn a_reused_buffer_does_not_inherit_a_failure() {
    let (rig, allocations) = counting_allocations();
    let brake = Brake::on(&rig.stream);
    drop(filled(&rig.stream, LEN, 7));
    let before = allocations.arrivals();
    drop(filled(&rig.stream, LEN, Fixture::RUBBISH));
    rig.stream.record().unwrap();
    let unwritten = rig.stream.alloc::<u32>(LEN).unwrap();
    assert_eq!(allocations.arrivals(), before);
    drop(brake);
    assert_eq!(rig.stream.synchronize().unwrap_err().code().as_str(), Fixture::RUBBISH_CODE);
    assert_eq!(rig.stream.download(&unwritten).map(|values| values.len()), Ok(LEN));
}
