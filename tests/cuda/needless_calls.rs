//! A steady loop must not allocate, free or wait in the driver, however far ahead of the GPU it is.

use hotbay::{Buffer, Matmul, Stream};
use serde_json::{Value, json};

use crate::rig::Rig;

const SLOW_CALLS: [&str; 7] = [
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuStreamSynchronize",
    "cuEventSynchronize",
    "cuModuleLoadDataEx",
    "cublasCreate_v2",
    "cuStreamCreateWithPriority",
];

/// One step of a model: temporaries of several sizes, and a state that is replaced. It adds 9 to
/// each of the state's 16 elements.
fn step(stream: &Stream, state: Buffer<f32>) -> Buffer<f32> {
    let (mut ones, mut sums) = (stream.alloc::<f32>(64).unwrap(), stream.alloc::<f32>(16).unwrap());
    stream.fill(&mut ones, 1.0).unwrap();
    stream.sum(&ones, &mut sums).unwrap();
    let mut next = stream.alloc_zeroed::<f32>(16).unwrap();
    let (a, b) = (ones.slice(..16).unwrap(), ones.slice(..1).unwrap());
    stream.matmul(Matmul::new(16, 1, 1).beta(1.0), a, b, &mut next).unwrap();
    stream.axpy(2.0, &sums, &mut next).unwrap();
    stream.axpy(1.0, &state, &mut next).unwrap();
    next
}

/// How many of each slow call 380 steps make, once 20 have warmed the loop up.
fn slow_calls_of_a_steady_loop(script: Value) -> [u64; 7] {
    let rig = Rig::simulated(json!({}));
    let hosted = rig.start(json!({"use_cublas": true}));
    let stream = hosted.stream();
    rig.script(script);
    let run = |state, steps| (0..steps).fold(state, |state, _| step(&stream, state));
    let warm = run(stream.alloc_zeroed(16).unwrap(), 20);
    let before = SLOW_CALLS.map(|name| rig.calls(name));
    let state = run(warm, 380);
    let made = std::array::from_fn(|index| rig.calls(SLOW_CALLS[index]) - before[index]);
    assert_eq!(rig.calls("cublasGemmStridedBatchedEx"), 400);
    rig.script(json!({}));
    assert_eq!(stream.download(&state).unwrap(), [3600.0; 16]);
    made
}

#[test]
fn a_loop_that_runs_ahead_allocates_frees_and_waits_for_nothing() {
    assert_eq!(slow_calls_of_a_steady_loop(json!({"hold": true})), [0; 7]);
}

/// Here buffers also go round through the backend's pool. One that is on its way there cannot be
/// had, so the pool may come to hold a second of each of a step's four.
#[test]
fn a_loop_that_the_gpu_keeps_up_with_does_not_grow() {
    let [allocations, others @ ..] = slow_calls_of_a_steady_loop(json!({"delay_polls": 7}));
    assert!(allocations <= 4 && others == [0; 6], "{allocations}, {others:?}");
}

#[test]
fn the_hosts_fences_are_untimed_and_pooled() {
    let rig = Rig::simulated(json!({"delay_polls": 1000}));
    let hosted = rig.start(json!({}));
    let streams = [hosted.stream(), hosted.stream()];
    let mut buffer = streams[0].alloc::<u32>(4).unwrap();
    for value in 0..100 {
        streams.iter().for_each(|stream| stream.fill(&mut buffer, value).unwrap());
        assert_eq!(streams[0].download(&buffer).unwrap(), [value; 4]);
    }
    assert!(rig.calls("cuEventRecord") >= 100, "the streams needed no fence");
    assert!(rig.calls("cuEventCreate") <= 8, "{}", rig.report());
    assert_eq!(rig.report()["timed_events"], 0);
}
