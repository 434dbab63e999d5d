//! A swap must fail no call, move no byte and leak nothing, and the old code must leave.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;

use hotbay::{Buffer, Grid, Matmul, Stream, args};
use hotbay_plugin_api::{Language, MemoryKind};
use hotbay_test_support::Running;
use serde_json::json;

use crate::rig::{REVERSE, Rig, compile, reverse};

fn address(stream: &Stream, buffer: &Buffer<u32>) -> u64 {
    // SAFETY: the address is only compared.
    unsafe { stream.lease(args![buffer], |lease| lease.address(0)) }.unwrap()
}

/// Computes on long-lived and short-lived handles, checks every answer and tells `rounds`.
fn work(stream: Stream, stop: &AtomicBool, rounds: mpsc::SyncSender<()>) {
    let kernel = compile(&stream, &reverse(Language::PTX, REVERSE)).unwrap();
    let mut expected = [1.0_f32, 2.0, 3.0, 4.0];
    let mut state = stream.upload(&expected).unwrap();
    let ones = stream.upload(&[1.0_f32; 4]).unwrap();
    while !stop.load(Relaxed) {
        let passing = stream.context().create_stream().unwrap();
        let grid = Grid::new([1, 1, 1], [4, 1, 1]).shared_bytes(16);
        stream.launch(&kernel, grid, args![&mut state, 1.0_f32, 0_u32]).unwrap();
        passing.axpy(1.0, &ones, &mut state).unwrap();
        let mut dot = stream.alloc::<f32>(1).unwrap();
        stream.matmul(Matmul::new(1, 4, 1), &state, &ones, &mut dot).unwrap();
        stream.record().unwrap().wait().unwrap();
        expected.reverse();
        expected = expected.map(|value| value + 1.0);
        assert_eq!(passing.download(&state).unwrap(), expected);
        assert_eq!(stream.download(&dot).unwrap(), [expected.iter().sum::<f32>()]);
        // Nobody listens most of the time.
        let _ = rounds.try_send(());
    }
}

#[test]
fn traffic_and_pointers_survive_swaps() {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let rig = Rig::any_with(json!({"devices": [{}, {}]}));
    let mut hosted = rig.start(json!({"use_cublas": true}));
    let last = if rig.is_real() { "cuda:0" } else { "cuda:1" };
    let (stream, stop) = (hosted.stream(), AtomicBool::new(false));
    let kept = [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Unified].map(|kind| {
        let mut buffer = stream.context().alloc_in::<u32>(kind, 1 << 18).unwrap();
        stream.fill(&mut buffer, 0xfeed).unwrap();
        (address(&stream, &buffer), buffer)
    });
    let view = kept[1].1.view().unwrap();

    std::thread::scope(|scope| {
        let _stop = Stop(&stop);
        let workers = ["cuda:0", "cuda:0", last].map(|id| {
            let ((rounds, heard), stream, stop) =
                (mpsc::sync_channel(0), hosted.stream_on(id), &stop);
            scope.spawn(move || work(stream, stop, rounds));
            heard
        });
        let each_does_a_round = || workers.iter().for_each(|heard| heard.recv().unwrap());
        each_does_a_round();
        for _ in 0..3 {
            let swap = hosted.swap();
            assert!(swap["bytes_copied"] == 0 && swap["buffers"].as_u64() >= Some(9), "{swap}");
            each_does_a_round();
        }
    });

    for (before, buffer) in &kept {
        assert_eq!(address(&stream, buffer), *before);
        assert!(stream.download(buffer).unwrap().iter().all(|&value| value == 0xfeed));
    }
    assert!(view.iter().all(|&value| value == 0xfeed));
    assert_eq!(hosted.metrics()["memory_pinned_bytes"], 1048576.0);
    assert_eq!((hosted.plugin().swaps, hosted.plugin().retained), (3, 0));
    assert_eq!(rig.mapped_plugins(), 1);
}

#[test]
fn the_commands_exercise_survives_a_swap() {
    let rig = Rig::any();
    rig.configure(json!({}));
    let mut running = Running::start(&mut rig.command("run --exercise --policy require-gpu"));
    running.events.expect("ready");
    rig.deploy();
    assert_eq!(running.events.expect("swapped")["bytes_copied"], 0);
    let (status, events) = running.stop(libc::SIGTERM);
    let summary = events.last().unwrap();
    assert_eq!(status, Some(0), "{summary}");
    assert_eq!([&summary["failed"], &summary["wrong"], &summary["swaps"]], [0, 0, 1]);
    assert!(summary["calls"].as_u64() > Some(0));
}
