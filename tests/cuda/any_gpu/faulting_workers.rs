//! Isolated, a kernel's fault costs a worker and its unfinished work, and none of the weights.

use std::time::Instant;

use hotbay::{Buffer, Code, Grid, Health, KernelSource, MemoryKind, Stream, args};
use hotbay_plugin_api::Language;
use serde_json::json;

use crate::rig::{Rig, compile};

/// It stores to an address that is never mapped.
const WILD: &str = ".version 7.0\n.target sm_52\n.address_size 64
.visible .entry wild(.param .u64 wild_out) {
    .reg .b64 %rd<2>;
    .reg .b32 %r<2>;
    mov.u64 %rd1, 8;
    mov.u32 %r1, 1;
    st.global.u32 [%rd1], %r1;
    ret;
}";

fn isolated() -> Rig {
    Rig::any().with_host_settings(json!({"isolation": "process"}))
}

/// Buffer `n` is full of `n`.
fn weights(stream: &Stream, count: u32, len: usize) -> Vec<Buffer<u32>> {
    let filled = |value| {
        let mut buffer = stream.alloc(len).unwrap();
        stream.fill(&mut buffer, value).unwrap();
        buffer
    };
    let weights = (0..count).map(filled).collect();
    stream.synchronize().unwrap();
    weights
}

fn assert_whole(stream: &Stream, weights: &[Buffer<u32>]) {
    for (value, buffer) in (0..).zip(weights) {
        for end in [buffer.slice(..2), buffer.slice(buffer.len() - 2..)] {
            assert_eq!(stream.download(end.unwrap()).unwrap(), [value; 2]);
        }
    }
}

/// `scripts/gpu-check` reads the line that it prints.
#[test]
fn a_kernels_fault_ends_in_a_new_worker_with_the_same_weights() {
    let rig = isolated();
    let mut hosted = rig.start(json!({}));
    let (stream, first) = (hosted.stream(), hosted.plugin().worker_pid.unwrap());
    let len = if rig.is_real() { 64 << 20 } else { 64 << 10 };
    let weights = weights(&stream, 16, len);
    let (x, mut out) = (stream.upload(&[3.0_f32]).unwrap(), stream.alloc(1).unwrap());
    let source = KernelSource::native(Language::PTX, "wild", WILD).output::<f32>("out");
    let kernel = compile(&stream, &source).unwrap();

    stream.launch(&kernel, Grid::new([1; 3], [1; 3]), args![&mut out]).unwrap();
    let (since, error) = (Instant::now(), stream.synchronize().unwrap_err());
    assert_eq!(*error.code(), Code::BACKEND_CRASHED);
    assert!(error.message().contains("error 700"), "{error}");
    assert_eq!(*stream.download(&out).unwrap_err().code(), Code::BACKEND_CRASHED);
    stream.add(&x, &x, &mut out).unwrap();
    assert_eq!(stream.download(&out).unwrap(), [6.0]);
    let seconds = since.elapsed().as_secs_f64();

    let recovered = hosted.wait_for(json!({"event": "recovered"}));
    assert_eq!((&recovered["buffers_kept"], &recovered["buffers_lost"]), (&json!(18), &json!(0)));
    assert_whole(&stream, &weights);
    assert_ne!(hosted.plugin().worker_pid.unwrap(), first);
    assert_eq!((hosted.gpu().health().status, rig.mapped_plugins()), (Health::Healthy, 0));
    println!("\nrecovery: {}", json!({"seconds": seconds, "resident_bytes": 16 * 4 * len}));
}

#[test]
fn a_swap_between_workers_copies_nothing_and_keeps_a_view() {
    let rig = isolated();
    let mut hosted = rig.start(json!({}));
    let stream = hosted.stream();
    let weights = weights(&stream, 4, 1000);
    let mut pinned = stream.context().alloc_in::<u32>(MemoryKind::Pinned, 1000).unwrap();
    stream.copy(&weights[3], &mut pinned).unwrap();
    let view = pinned.view().unwrap();

    assert_eq!(hosted.swap()["bytes_copied"], 0);
    assert_eq!(*view, [3; 1000]);
    drop(view);
    stream.copy(&weights[2], &mut pinned).unwrap();
    assert_eq!(*pinned.view().unwrap(), [2; 1000]);
    assert_whole(&stream, &weights);
    assert!(!hosted.gpu().capabilities().unified_memory);
}

#[test]
fn a_worker_keeps_the_memory_limit_and_zeroes_what_it_reuses() {
    let rig = isolated();
    let hosted = rig.start(json!({"memory_limit_bytes": 1 << 20}));
    let (stream, context) = (hosted.stream(), hosted.gpu().create_context().unwrap());
    let most = weights(&stream, 3, 64 << 10);
    assert_eq!(*context.alloc::<u8>(300 << 10).unwrap_err().code(), Code::OUT_OF_MEMORY);
    drop(most);
    let again = context.alloc_zeroed::<u32>(64 << 10).unwrap();
    assert!(stream.download(&again).unwrap().iter().all(|&value| value == 0));
    // The two that are kept for reuse make way.
    let _rest = context.alloc::<u8>(700 << 10).unwrap();
    assert_eq!(hosted.metrics()["memory_used_bytes"], f64::from((256 + 700) << 10));
}
