//! What the program drops is destroyed once its own work ends, with no further call, whatever
//! other work goes on.

use hotbay::{Stream, args};
use hotbay_test_support::{Background, Brake, Fixture, Site, Switch, wait_until};
use serde_json::json;

use crate::{Rig, compile, named_kernel};

const MIB: u64 = 1 << 20;

/// Whole mebibytes in buffers, so without the few bytes of each brake.
fn mebibytes_held(rig: &Rig) -> u64 {
    rig.status().metrics.memory_bytes / MIB
}

/// Queues a fill of a buffer of one mebibyte that is new, not reused, and drops the buffer.
fn fill_and_drop(stream: &Stream) {
    stream.fill(&mut stream.context().alloc::<u8>(MIB as usize).unwrap(), 1).unwrap();
}

#[test]
fn a_buffer_behind_a_long_job_keeps_no_other_streams_buffers() {
    let rig = Rig::manual_plain();
    let (long, other) = (Brake::on(&rig.stream), rig.new_stream());
    fill_and_drop(&rig.stream);
    for _ in 0..3 {
        let short = Brake::on(&other);
        (0..4).for_each(|_| fill_and_drop(&other));
        assert_eq!(mebibytes_held(&rig), 5);
        drop(short);
        other.synchronize().unwrap();
        wait_until("the other stream's buffers are freed", || mebibytes_held(&rig) == 1);
    }
    assert_eq!(rig.stream.is_idle(), Ok(false));
    drop(long);
}

#[test]
fn a_buffer_is_not_kept_by_later_work_on_its_own_stream() {
    let rig = Rig::manual_plain();
    let mut buffer = rig.stream.alloc::<u8>(MIB as usize).unwrap();
    let ahead = Brake::on(&rig.stream);
    rig.stream.fill(&mut buffer, 1).unwrap();
    let _behind = Brake::on(&rig.stream);
    drop(buffer);
    assert_eq!(mebibytes_held(&rig), 1);
    drop(ahead);
    wait_until("the buffer is freed", || mebibytes_held(&rig) == 0);
    assert_eq!(rig.stream.is_idle(), Ok(false));
}

#[test]
fn a_buffer_lives_until_the_last_of_its_readers_has_ended() {
    let rig = Rig::manual_plain();
    let shared = rig.stream.upload(&vec![7_u8; MIB as usize]).unwrap();
    let readers = [(); 3].map(|()| {
        let (stream, mut copy) = (rig.new_stream(), rig.stream.alloc::<u8>(1).unwrap());
        let brake = Brake::on(&stream);
        stream.copy(shared.slice(..1).unwrap(), &mut copy).unwrap();
        (stream, brake, copy)
    });
    drop(shared);
    for (stream, brake, copy) in readers {
        assert_eq!(mebibytes_held(&rig), 1);
        drop(brake);
        assert_eq!(stream.download(&copy).unwrap(), [7]);
    }
    wait_until("the buffer is freed", || mebibytes_held(&rig) == 0);
}

#[test]
fn a_buffer_a_kernel_and_a_stream_are_destroyed_though_the_program_makes_no_call() {
    let site = Site::new();
    let [kernels, streams] = ["kernels", "streams"].map(|name| Switch::new(&site, name));
    let build = Fixture::new(1).count(&kernels, "destroy-mine").count(&streams, "destroy_stream");
    let rig = Rig::manual(site, json!({}), build);
    let [kernels, streams] = [kernels, streams].map(Switch::left_on);
    let left = || (mebibytes_held(&rig), 1 - kernels.arrivals(), 1 - streams.arrivals());

    let (stream, kernel) = (rig.new_stream(), compile(&rig.stream, &named_kernel("mine")));
    let mut buffer = stream.alloc::<u32>(MIB as usize / 4).unwrap();
    let brake = Brake::on(&stream);
    stream.run(&kernel, buffer.len(), args![&mut buffer]).unwrap();
    drop((buffer, kernel, stream));
    assert_eq!(left(), (1, 1, 1));
    drop(brake);
    wait_until("all three are destroyed", || left() == (0, 0, 0));
}

#[test]
fn the_status_counts_the_buffers_that_were_dropped_with_work_queued() {
    let rig = Rig::manual_plain();
    let deferred = || json!(rig.status().devices[0])["deferred_frees"].as_u64();
    let settled = rig.stream.upload(&[1_u8]).unwrap();
    rig.stream.synchronize().unwrap();
    drop((settled, rig.stream.alloc::<u8>(1).unwrap()));
    assert_eq!(deferred(), Some(0));

    let brake = Brake::on(&rig.stream);
    (0..3).for_each(|_| fill_and_drop(&rig.stream));
    assert_eq!(deferred(), Some(4), "these three and the brake's own");
    drop(brake);
    rig.host.reload("fix").unwrap();
    assert_eq!(deferred(), Some(4), "the count runs on across a swap");
}

#[test]
fn an_allocation_waits_for_a_dropped_buffer_that_is_still_being_freed() {
    let site = Site::new();
    let hang = Switch::new(&site, "hang");
    let build = Fixture::new(1).script("memory_limit", json!(3 * MIB / 2)).hang_once(&hang, "free");
    let rig = Rig::manual(site, json!({}), build);
    let buffer = rig.stream.alloc::<u8>(MIB as usize).unwrap();
    let hanging = hang.on();
    let dropping = Background::start(move || drop(buffer));
    hang.wait_for_arrival();
    let stream = rig.stream.clone();
    let allocation = Background::start(move || stream.alloc::<u8>(MIB as usize).map(drop));
    assert!(allocation.blocks());
    drop(hanging);
    assert_eq!((allocation.join(), dropping.join()), (Ok(()), ()));
}
