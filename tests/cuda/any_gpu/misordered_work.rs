//! Queued work must be seen in the order of the calls, from any stream and from the host.

use hotbay::args;
use hotbay_plugin_api::MemoryKind;
use serde_json::json;

use crate::rig::Rig;

const LEN: usize = 5000;

#[test]
fn a_buffer_passes_between_streams_in_order() {
    let rig = Rig::any();
    let hosted = rig.start(json!({}));
    let streams = [hosted.stream(), hosted.stream(), hosted.stream()];
    let (mut x, mut total) =
        (streams[0].alloc(LEN).unwrap(), streams[1].alloc_zeroed(LEN).unwrap());
    for round in 1..=9_u32 {
        streams[round as usize % 3].fill(&mut x, round).unwrap();
        streams[round as usize % 2].axpy(round, &x, &mut total).unwrap();
    }
    assert_eq!(streams[2].download(&total).unwrap(), [285; LEN]);
}

#[test]
fn the_host_sees_pinned_and_unified_memory_in_place() {
    let rig = Rig::any();
    let hosted = rig.start(json!({}));
    let stream = hosted.stream();
    for kind in [MemoryKind::Pinned, MemoryKind::Unified] {
        let mut shared = stream.context().alloc_in::<i32>(kind, LEN).unwrap();
        assert_eq!(*shared.view().unwrap(), [0; LEN]);
        shared.view_mut().unwrap().fill(7);
        let mut own = stream.alloc(LEN).unwrap();
        stream.copy(&shared, &mut own).unwrap();
        stream.axpy(2, &own, &mut shared).unwrap();
        assert_eq!(*shared.view().unwrap(), [21; LEN]);
        stream.write(&[5, 6], shared.slice_mut(1..3).unwrap()).unwrap();
        assert_eq!(stream.download(shared.slice(..4).unwrap()).unwrap(), [21, 5, 6, 21]);
    }
}

#[test]
fn reused_memory_is_zeroed_for_every_stream() {
    let rig = Rig::any();
    let hosted = rig.start(json!({}));
    let (first, second) = (hosted.stream(), hosted.stream());
    for kind in [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Unified] {
        for _ in 0..2 {
            let mut buffer = first.context().alloc_in::<u8>(kind, LEN).unwrap();
            assert_eq!(second.download(&buffer).unwrap(), [0; LEN]);
            first.fill(&mut buffer, 9).unwrap();
            first.synchronize().unwrap();
        }
    }
}

#[test]
fn events_are_timed_and_outlive_their_stream() {
    let rig = Rig::any();
    let hosted = rig.start(json!({}));
    let stream = hosted.stream();
    let (x, mut out) = (stream.upload(&[2.0_f32; LEN]).unwrap(), stream.alloc(LEN).unwrap());
    let start = stream.record().unwrap();
    stream.add(&x, &x, &mut out).unwrap();
    let end = stream.record().unwrap();
    drop(stream);
    assert!(!end.elapsed_since(&start).unwrap().is_zero());
    assert!(start.elapsed_since(&end).unwrap().is_zero());
}

#[test]
fn another_librarys_work_counts_as_the_leased_streams() {
    let rig = Rig::any();
    let hosted = rig.start(json!({}));
    let (stream, other) = (hosted.stream(), hosted.stream());
    let mut buffer = stream.alloc::<u32>(4).unwrap();
    stream.fill(&mut buffer, 1).unwrap();
    let set: unsafe extern "C" fn(u64, u32, usize, u64) -> i32 = rig.function("cuMemsetD32Async");
    // SAFETY: that is the function's signature, and it is sent only into the leased range.
    let code = unsafe {
        let range = buffer.slice_mut(1..3).unwrap();
        stream.lease(args![range], |lease| set(lease.address(0), 8, 2, lease.stream()))
    };
    assert_eq!(code.unwrap(), 0);
    assert_eq!(rig.current_context(), 0);
    assert_eq!(other.download(&buffer).unwrap(), [1, 8, 8, 1]);
}
