//! Safe Rust cannot make two streams race, or free what queued work uses.

use std::pin::pin;
use std::task::Context;
use std::thread;
use std::time::Duration;

use hotbay::{Buffer, Code, Kernel, KernelSource, MemoryKind, Stream, args};
use hotbay_test_support::{Brake, Site, block_on, stream_on};
use serde_json::json;

use crate::{Rig, compile};

/// Takes some tens of milliseconds, and then stores its scalar.
pub(crate) fn slow_kernel(stream: &Stream) -> Kernel {
    let body = "for (volatile int n = 0; n < 20000000; n++); out = value";
    compile(stream, &KernelSource::map(body).scalar::<u32>("value").output::<u32>("out"))
}

/// The CPU plugin with enough workers for a brake to hold back only its own stream.
fn rig() -> Rig {
    let site = Site::with_cpu();
    let config = json!({ "threads": 3, "pool_bytes": 0, "cache_dir": Site::kernel_cache() });
    site.configure(json!({ "plugins": { "cpu": { "config": config } } }));
    Rig::start(site, "cpu:0")
}

fn memory_in_use(rig: &Rig) -> u64 {
    rig.host.status().plugins[0].metrics.memory_bytes
}

#[test]
fn calls_return_before_their_work_ends() {
    let rig = rig();
    let mut buffer = rig.stream.alloc_zeroed::<u8>(1).unwrap();
    rig.stream.fill(&mut buffer, 1).unwrap();
    assert_eq!(rig.stream.is_idle(), Ok(true), "tiny work on an idle stream runs at once");

    let brake = Brake::on(&rig.stream);
    rig.stream.fill(&mut buffer, 2).unwrap();
    let event = rig.stream.record().unwrap();
    assert_eq!((rig.stream.is_idle(), event.is_done()), (Ok(false), Ok(false)));
    for waited in [
        event.wait_timeout(Duration::from_millis(2)),
        rig.stream.synchronize_timeout(Duration::ZERO),
    ] {
        assert_eq!(*waited.unwrap_err().code(), Code::TIMEOUT);
    }
    let cancelled = event.wait_async();
    cancelled.cancel();
    assert_eq!(*block_on(cancelled).unwrap_err().code(), Code::CANCELLED);
    let mut synchronized = pin!(rig.stream.synchronize_async());
    assert!(
        synchronized.as_mut().poll(&mut Context::from_waker(std::task::Waker::noop())).is_pending()
    );
    drop(brake);
    assert_eq!((block_on(synchronized), block_on(event)), (Ok(()), Ok(())));
    assert_eq!(rig.stream.download(&buffer).unwrap(), [2]);
}

#[test]
fn uses_from_many_streams_run_in_the_order_of_the_calls() {
    let rig = rig();
    // More streams than a word has bits.
    let streams: Vec<_> = (0..70).map(|_| stream_on(&rig.host, "cpu:0")).collect();
    for (first, second) in
        [(0, 1), (1, 69), (68, 69), (69, 0)].map(|(a, b)| (&streams[a], &streams[b]))
    {
        let zero = || rig.stream.alloc_zeroed::<i32>(1).unwrap();
        let (mut shared, mut early, mut late) = (zero(), zero(), zero());
        let brake = Brake::on(first);
        first.fill(&mut shared, 1).unwrap();
        second.copy(&shared, &mut late).unwrap();
        assert_eq!(second.is_idle(), Ok(false));
        drop(brake);
        assert_eq!(second.download(&late).unwrap(), [1], "a read after a write");

        let brake = Brake::on(first);
        first.copy(&shared, &mut early).unwrap();
        second.fill(&mut shared, 2).unwrap();
        drop(brake);
        assert_eq!(
            [&early, &shared].map(|buffer| rig.stream.download(buffer).unwrap()[0]),
            [1, 2],
            "a write after a read"
        );
    }
}

#[test]
fn readers_do_not_wait_for_each_other() {
    let rig = rig();
    let (busy, free) = (stream_on(&rig.host, "cpu:0"), stream_on(&rig.host, "cpu:0"));
    let weights = rig.stream.upload(&[5_i32]).unwrap();
    let _brake = Brake::on(&busy);
    busy.copy(&weights, &mut busy.alloc(1).unwrap()).unwrap();
    assert_eq!(free.download(&weights).unwrap(), [5]);
}

#[test]
fn a_stream_can_wait_for_anothers_event() {
    let rig = rig();
    let (other, brake) = (stream_on(&rig.host, "cpu:0"), Brake::on(&rig.stream));
    other.wait_for(&rig.stream.record().unwrap()).unwrap();
    assert_eq!(other.is_idle(), Ok(false));
    drop(brake);
    other.synchronize().unwrap();
}

#[test]
fn what_is_dropped_with_work_queued_lives_until_it_ends() {
    let rig = rig();
    let stream = stream_on(&rig.host, "cpu:0");
    let (source, mut target): (Buffer<u8>, _) =
        (stream.upload(&vec![7; 1 << 20]).unwrap(), stream.alloc::<u8>(1 << 20).unwrap());
    let kernel =
        compile(&stream, &KernelSource::map("out = x + 1").input::<u8>("x").output::<u8>("out"));
    let brake = Brake::on(&stream);
    stream.run(&kernel, 1 << 20, args![&source, &mut target]).unwrap();
    thread::spawn(move || drop((source, kernel, stream))).join().unwrap();
    assert!(memory_in_use(&rig) >= 2 << 20);
    drop(brake);
    assert!(rig.stream.download(&target).unwrap().iter().all(|&x| x == 8));
    rig.host.accelerators().refresh().unwrap();
    assert_eq!(memory_in_use(&rig), 1 << 20);
}

#[test]
fn a_view_and_a_lease_wait_for_queued_writes() {
    let rig = rig();
    let slow = slow_kernel(&rig.stream);
    for kind in [MemoryKind::Pinned, MemoryKind::Unified] {
        let mut buffer = rig.stream.context().alloc_in::<u32>(kind, 3).unwrap();
        rig.stream.run(&slow, 1, args![4_u32, buffer.slice_mut(1..2).unwrap()]).unwrap();
        assert_eq!(*buffer.view().unwrap(), [0, 4, 0]);
        buffer.view_mut().unwrap()[0] = 3;
        rig.stream.run(&slow, 1, args![5_u32, buffer.slice_mut(2..).unwrap()]).unwrap();
        // SAFETY: the closure changes only the element that it was lent.
        let leased = unsafe {
            rig.stream.lease(args![buffer.slice_mut(2..).unwrap()], |lease| {
                *(lease.address(0) as *mut u32) += 10
            })
        };
        leased.unwrap();
        assert_eq!(rig.stream.download(&buffer).unwrap(), [3, 4, 15]);
    }
}

#[test]
fn a_backend_stops_only_when_its_work_has_ended() {
    let site = Site::with_cpu();
    site.configure(json!({ "drain_seconds": 0.05, "plugins": { "cpu": { "config": { "cache_dir": Site::kernel_cache() } } } }));
    let rig = Rig::start(site, "cpu:0");
    let brake = Brake::on(&rig.stream);
    assert_eq!(*rig.host.step("cpu", hotbay::Step::Stop).unwrap_err().code(), Code::TIMEOUT);
    drop(brake);
    rig.stream.synchronize().unwrap();
    rig.host.step("cpu", hotbay::Step::Stop).unwrap();
}
