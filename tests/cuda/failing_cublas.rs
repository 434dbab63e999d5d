//! cuBLAS mostly fails for lack of memory. That must cost neither an answer nor, for long, speed.

use hotbay::{Health, Matmul, Stream};
use serde_json::json;

use crate::rig::Rig;

const MIB: usize = 1 << 20;

fn square(stream: &Stream) {
    let (x, mut out) = (stream.upload(&[3.0_f32]).unwrap(), stream.alloc::<f32>(1).unwrap());
    stream.matmul(Matmul::new(1, 1, 1), &x, &x, &mut out).unwrap();
    assert_eq!(stream.download(&out).unwrap(), [9.0]);
}

#[test]
fn the_built_in_kernel_stands_in_when_cublas_declines() {
    // What may be a lack of memory is tried again, once the pool is empty.
    for (function, status, tries, health) in [
        ("cublasCreate_v2", 1, 2, Health::Degraded),
        ("cublasGemmStridedBatchedEx", 3, 2, Health::Degraded),
        ("cublasGemmStridedBatchedEx", 15, 1, Health::Healthy),
    ] {
        let rig = Rig::simulated(json!({"fail": [{"function": function, "code": status}]}));
        let hosted = rig.start(json!({"use_cublas": true}));
        square(&hosted.stream());
        assert_eq!((rig.calls(function), rig.calls("cuLaunchKernel")), (tries, 1));
        hosted.host.accelerators().refresh().unwrap();
        assert_eq!(hosted.gpu().health().status, health, "{function} gave {status}");
    }
}

#[test]
fn the_pool_makes_way_for_cublas() {
    let rig = Rig::simulated(json!({"devices": [{"memory": 8 * MIB}], "headroom": 2 * MIB}));
    let hosted = rig.start(json!({"use_cublas": true}));
    let stream = hosted.stream();
    drop(stream.alloc::<u8>(7 * MIB).unwrap());
    square(&stream);
    assert_eq!((rig.calls("cublasCreate_v2"), rig.calls("cuLaunchKernel")), (2, 0));
}

#[test]
fn a_failed_start_is_shown_and_is_not_for_good() {
    let rig = Rig::simulated(json!({"fail": [{"function": "cublasCreate_v2", "code": 1}]}));
    let mut hosted = rig.start(json!({"use_cublas": true}));
    let stream = hosted.stream();
    square(&stream);
    assert_eq!(hosted.metrics()["cublas_calls"], 0.0);
    let event = hosted.wait_for(json!({"event": "health", "device": "cuda:0", "to": "degraded"}));
    assert!(event["reason"].as_str().unwrap().contains("cuBLAS did not start"), "{event}");

    rig.script(json!({}));
    hosted.host.accelerators().refresh().unwrap();
    assert_eq!(hosted.gpu().health().status, Health::Healthy);
    let before = rig.calls("cublasGemmStridedBatchedEx");
    square(&stream);
    assert_eq!(rig.calls("cublasGemmStridedBatchedEx"), before + 1);
}
