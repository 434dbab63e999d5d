//! A call waits for the work that conflicts with it, and for nothing behind that work.
//!
//! A brake that is still on at the end of a test shows that no call waited for it.

use hotbay::{Buffer, MemoryKind, Stream};
use hotbay_test_support::{Background, Brake};

use crate::Rig;

/// Really queues `command`, between two brakes. Dropping the first lets only `command` run.
fn between_brakes(stream: &Stream, command: impl FnOnce() -> hotbay::Result<()>) -> (Brake, Brake) {
    let ahead = Brake::on(stream);
    command().unwrap();
    (ahead, Brake::on(stream))
}

fn pinned(rig: &Rig) -> Buffer<u32> {
    rig.stream.context().alloc_in(MemoryKind::Pinned, 1).unwrap()
}

#[test]
fn no_number_of_streams_makes_one_wait_for_an_unrelated_one() {
    let rig = Rig::manual_plain();
    let streams: Vec<_> = (0..300).map(|_| rig.new_stream()).collect();
    let mut shared = rig.stream.upload(&[0_u32]).unwrap();
    let _brakes = [70, 256].map(|index| Brake::on(&streams[index]));
    let idle = streams.iter().enumerate().filter(|(index, _)| ![70, 256].contains(index));
    for (value, (_, stream)) in (1..).zip(idle) {
        assert_eq!(stream.download(&shared).unwrap(), [value - 1]);
        rig.stream.fill(&mut shared, value).unwrap();
    }
    assert_eq!([70, 256].map(|index| streams[index].is_idle()), [Ok(false), Ok(false)]);
}

#[test]
fn a_first_read_does_not_wait_for_work_that_came_after_an_ended_write() {
    let rig = Rig::manual_plain();
    let weights = rig.stream.upload(&[7_u32]).unwrap();
    let _brake = Brake::on(&rig.stream);
    assert_eq!(rig.new_stream().download(&weights).unwrap(), [7]);
    assert_eq!(rig.stream.is_idle(), Ok(false));
}

#[test]
fn a_first_read_waits_for_a_queued_write_and_no_further() {
    let rig = Rig::manual_plain();
    let (reader, mut shared, mut copy) = (rig.new_stream(), pinned(&rig), pinned(&rig));
    let (ahead, _behind) = between_brakes(&rig.stream, || rig.stream.fill(&mut shared, 7));
    reader.copy(&shared, &mut copy).unwrap();
    assert_eq!(reader.is_idle(), Ok(false));
    drop(ahead);
    assert_eq!(reader.download(&copy).unwrap(), [7]);
    assert_eq!(rig.stream.is_idle(), Ok(false));
}

#[test]
fn a_write_waits_for_queued_reads_and_no_further() {
    let rig = Rig::manual_plain();
    let mut shared = rig.stream.upload(&[7_u32]).unwrap();
    let (readers, mut copies) =
        ([(); 2].map(|()| rig.new_stream()), [(); 2].map(|()| pinned(&rig)));
    let (mut ahead, _behind): (Vec<_>, Vec<_>) = (readers.iter().zip(&mut copies))
        .map(|(reader, copy)| between_brakes(reader, || reader.copy(&shared, copy)))
        .unzip();
    rig.stream.fill(&mut shared, 8).unwrap();
    while let Some(brake) = ahead.pop() {
        assert_eq!(rig.stream.is_idle(), Ok(false));
        drop(brake);
    }
    assert_eq!(rig.stream.download(&shared).unwrap(), [8]);
    assert_eq!(copies.map(|copy| rig.stream.download(&copy).unwrap()), [[7], [7]]);
    assert_eq!(readers.map(|reader| reader.is_idle()), [Ok(false), Ok(false)]);
}

#[test]
fn a_view_waits_for_a_queued_write_and_no_further() {
    let rig = Rig::manual_plain();
    let mut shared = pinned(&rig);
    let (ahead, _behind) = between_brakes(&rig.stream, || rig.stream.fill(&mut shared, 7));
    let viewed = Background::start(move || shared.view().unwrap()[0]);
    assert!(viewed.blocks());
    drop(ahead);
    assert_eq!(viewed.join(), 7);
    assert_eq!(rig.stream.is_idle(), Ok(false));
}

#[test]
fn a_view_to_change_waits_for_a_queued_read_and_no_further() {
    let rig = Rig::manual_plain();
    let (mut shared, mut copy) = (pinned(&rig), pinned(&rig));
    shared.view_mut().unwrap()[0] = 7;
    let (ahead, _behind) = between_brakes(&rig.stream, || rig.stream.copy(&shared, &mut copy));
    assert_eq!(*shared.view().unwrap(), [7], "a plain view waits for no reader");
    let changed = Background::start(move || shared.view_mut().unwrap()[0] = 8);
    assert!(changed.blocks());
    drop(ahead);
    changed.join();
    assert_eq!(*copy.view().unwrap(), [7]);
    assert_eq!(rig.stream.is_idle(), Ok(false));
}
