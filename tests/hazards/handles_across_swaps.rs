//! What a program holds means the same after a swap.

use std::fs::{self, File};
use std::time::Duration;

use hotbay::{Code, KernelSource, MemoryKind, args};
use hotbay_test_support::{CPlugin, Fixture, Site, answer_of, stay_in_process, stream_on};
use serde_json::json;

use crate::racing_streams::slow_kernel;
use crate::{Rig, compile};

#[test]
fn every_handle_survives_and_no_byte_moves() {
    let rig = Rig::plain();
    let (accelerator, context) =
        (rig.host.accelerators().best().unwrap(), rig.stream.context().clone());
    let kernel = compile(&rig.stream, &KernelSource::map("x = x * 2 + 1").in_out::<i32>("x"));
    let mut buffers =
        [3, 1 << 20].map(|len| context.alloc_in::<i32>(MemoryKind::Unified, len).unwrap());
    let addresses = buffers.each_ref().map(|buffer| buffer.view().unwrap().as_ptr());
    for generation in 2..5 {
        for buffer in &mut buffers {
            rig.stream.run(&kernel, buffer.len(), args![buffer]).unwrap();
        }
        let swap = rig.host.reload("fix").unwrap();
        assert_eq!((swap.buffers, swap.bytes_copied), (2, 0));
        assert_eq!(rig.host.status().plugins[0].generation, generation);
    }
    for (buffer, address) in buffers.iter().zip(addresses) {
        let view = buffer.view().unwrap();
        assert!(view.as_ptr() == address && view.iter().all(|&x| x == 7));
    }
    assert_eq!(accelerator, rig.host.accelerators().best().unwrap());
    assert_eq!(answer_of(&accelerator.create_context().unwrap().create_stream().unwrap()), Ok(1));
    assert_eq!(answer_of(&context.create_stream().unwrap()), Ok(1));
}

#[test]
fn events_keep_their_order_and_their_times() {
    let rig = Rig::plain();
    let (slow, mut out) = (slow_kernel(&rig.stream), rig.stream.alloc::<u32>(1).unwrap());
    let start = rig.stream.record().unwrap();
    rig.stream.run(&slow, 1, args![1_u32, &mut out]).unwrap();
    let end = rig.stream.record().unwrap();
    let took = end.elapsed_since(&start).unwrap();
    assert!(took > Duration::ZERO);
    rig.host.reload("fix").unwrap();
    assert_eq!(end.elapsed_since(&start), Ok(took));
    assert_eq!(start.elapsed_since(&end), Ok(Duration::ZERO));
    let other = stream_on(&rig.host, "fix:0");
    other.wait_for(&end).unwrap();
    assert!(other.record().unwrap().elapsed_since(&start).unwrap() > took);
}

#[test]
fn a_failure_of_queued_work_is_not_lost() {
    stay_in_process("a worker learns of the end of the work before the fault is switched on");
    let rig = Rig::fixture(json!({}), |site| {
        Fixture::new(1).fault_while(&site.path("on"), "queued", "boom")
    });
    rig.site.install("libfix-2.so", &Fixture::new(0).bytes());
    let mut buffer = rig.stream.alloc::<u8>(1).unwrap();
    rig.stream.fill(&mut buffer, 1).unwrap();
    let before = rig.stream.record().unwrap();
    File::create(rig.site.path("on")).unwrap();
    fs::remove_file(rig.site.plugin("libfix.so")).unwrap();
    rig.host.reload("fix").unwrap();
    let after = rig.stream.record().unwrap();
    for outcome in [before.wait(), after.wait(), rig.stream.synchronize()] {
        assert_eq!(outcome.unwrap_err().code().as_str(), "boom");
    }
    assert_eq!((rig.stream.synchronize(), rig.stream.record().unwrap().wait()), (Ok(()), Ok(())));
}

#[test]
fn long_work_on_many_streams_cannot_starve_a_swap() {
    let rig = Rig::fixture(json!({ "drain_seconds": 100 }), |_| Fixture::new(1));
    let (slow, stop) = (slow_kernel(&rig.stream), std::sync::atomic::AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let stream = stream_on(&rig.host, "fix:0");
                let mut out = stream.alloc::<u32>(1).unwrap();
                while !stop.load(std::sync::atomic::Ordering::Relaxed) {
                    stream.run(&slow, 1, args![9_u32, &mut out]).unwrap();
                    assert_eq!(stream.download(&out).unwrap(), [9]);
                }
            });
        }
        let swapped = (0..2).try_for_each(|_| rig.host.reload("fix").map(drop));
        stop.store(true, std::sync::atomic::Ordering::Relaxed);
        swapped.unwrap();
    });
}

#[test]
fn a_c_build_and_a_rust_build_replace_each_other() {
    let site = Site::new();
    let plain = |answer| CPlugin::new(answer).manifest("id", json!("fix")).bytes();
    site.install("libfix.so", &plain(1));
    let mut rig = Rig::start(site, "fix:0");
    let buffer = rig.stream.upload(&[1_u16, 2, 3]).unwrap();
    for (answer, bytes) in [(2, plain(2)), (3, Fixture::new(3).bytes()), (4, plain(4))] {
        rig.site.install("libfix.so", &bytes);
        assert_eq!(rig.swaps_to(answer)["bytes_copied"], 8);
        assert_eq!(rig.stream.download(&buffer).unwrap(), [1, 2, 3]);
    }
    let mut sum = rig.stream.alloc::<u16>(1).unwrap();
    assert_eq!(*rig.stream.sum(&buffer, &mut sum).unwrap_err().code(), Code::UNSUPPORTED);
}

#[test]
fn devices_are_matched_by_stable_id_not_by_order() {
    let devices = |ids: &[&str]| {
        json!(ids.iter().map(|id| json!({ "stable_id": id, "name": id })).collect::<Vec<_>>())
    };
    let mut rig = Rig::fixture(json!({}), |_| {
        Fixture::new(1).script("devices", devices(&["a", "unused", "b"]))
    });
    let other = stream_on(&rig.host, "fix:2");
    let buffers = [&rig.stream, &other].map(|stream| stream.upload(&[4_u8]).unwrap());
    rig.deploy(&Fixture::new(2).script("devices", devices(&["b", "a"])));
    rig.swaps_to(2);
    for ((stream, buffer), expected) in
        [&rig.stream, &other].into_iter().zip(&buffers).zip([("a", "fix:1"), ("b", "fix:0")])
    {
        let accelerator = stream.context().accelerator();
        assert_eq!((&*accelerator.name(), &*accelerator.id()), expected);
        assert_eq!(stream.download(buffer).unwrap(), [4]);
    }
    assert_eq!(rig.host.accelerators().count(), 2);
}
