//! A lost context is for good, and any other error is for one call.

use hotbay::{Code, Grid, args};
use hotbay_plugin_api::{Health, Language};
use serde_json::json;

use crate::rig::{REVERSE, Rig, compile, reverse};

#[test]
fn a_sticky_error_is_critical_and_spares_the_other_device() {
    for code in [700, 710, 719] {
        let rig = Rig::simulated(json!({"devices": [{}, {}]})).expecting_leaks();
        let mut hosted = rig.start(json!({}));
        let (stream, other) = (hosted.stream(), hosted.stream_on("cuda:1"));
        let mut buffer = stream.alloc::<u8>(8).unwrap();
        rig.script(json!({"fail": [{"function": "cuMemsetD8Async", "code": code, "times": 1}]}));
        let error = stream.fill(&mut buffer, 1).unwrap_err();
        assert_eq!(*error.code(), Code::DEVICE_LOST);
        assert!(error.message().contains(&code.to_string()), "{error}");
        assert!(error.help().contains("restart the process"));
        hosted.wait_for(json!({"event": "health", "device": "cuda:0", "to": "critical"}));
        assert_eq!(*stream.download(&buffer).unwrap_err().code(), Code::DEVICE_LOST);
        assert_eq!(other.download(&other.upload(&[5]).unwrap()).unwrap(), [5]);
        assert_eq!(hosted.host.accelerators().best().unwrap().id(), "cuda:1");
    }
}

/// The kernel runs off the end of its buffer.
fn crash(stream: &hotbay::Stream) -> hotbay::Result<()> {
    let kernel = compile(stream, &reverse(Language::PTX, REVERSE))?;
    let grid = Grid::new([1, 1, 1], [4, 1, 1]).shared_bytes(16);
    stream.launch(&kernel, grid, args![&mut stream.alloc::<f32>(3)?, 1.0_f32, 0_u32])
}

#[test]
fn a_kernels_fault_surfaces_at_the_next_wait_and_no_reload_mends_it() {
    let rig = Rig::simulated(json!({})).expecting_leaks();
    let mut hosted = rig.start(json!({}));
    let (gpu, stream) = (hosted.gpu(), hosted.stream());
    rig.script(json!({"hold": true}));
    crash(&stream).unwrap();
    let event = stream.record().unwrap();
    rig.script(json!({}));
    assert!(event.wait().unwrap_err().message().contains("error 700"));
    assert_eq!(*stream.synchronize().unwrap_err().code(), Code::DEVICE_LOST);
    drop((event, stream));

    hosted.try_swap();
    assert_eq!(gpu.health().status, Health::Critical);
    drop(hosted);

    // Nor does a new host in the same process.
    let hosted = rig.start(json!({}));
    let used = hosted.gpu().create_context().and_then(|context| context.create_stream());
    assert_eq!(*used.unwrap_err().code(), Code::DEVICE_LOST);
}

#[test]
fn the_health_check_finds_a_context_that_another_library_broke() {
    let rig = Rig::simulated(json!({})).expecting_leaks();
    let mut hosted = rig.start(json!({}));
    let _stream = hosted.stream();
    rig.script(json!({"fail": [{"function": "cuStreamQuery", "code": 719, "times": 1}]}));
    hosted.host.accelerators().refresh().unwrap();
    let event = hosted.wait_for(json!({"event": "health", "to": "critical"}));
    assert!(event["reason"].as_str().unwrap().contains("restart the process"), "{event}");
}

#[test]
fn synchronous_debugging_blames_the_launch() {
    let rig = Rig::simulated(json!({})).expecting_leaks();
    let hosted = rig.start(json!({"synchronous": true}));
    let error = crash(&hosted.stream()).unwrap_err();
    assert_eq!(*error.code(), Code::DEVICE_LOST);
    assert!(error.message().contains("kernel reverse on grid [1, 1, 1]"), "{error}");
}

#[test]
fn codes_that_cust_does_not_know_keep_their_numbers() {
    let rig = Rig::simulated(json!({}));
    let hosted = rig.start(json!({}));
    let stream = hosted.stream();
    for (number, code) in [(46, "unavailable"), (222, "driver-too-old"), (12345, "backend-fault")] {
        rig.script(json!({"fail": [{"function": "cuModuleLoadDataEx", "code": number}]}));
        let error = compile(&stream, &reverse(Language::PTX, REVERSE)).unwrap_err();
        assert_eq!(error.code().as_str(), code);
        assert!(error.message().contains(&format!("CUDA error {number}")), "{error}");
    }
}

#[test]
fn a_failed_poll_does_not_pass_for_the_end_of_the_work() {
    let rig = Rig::simulated(json!({}));
    let hosted = rig.start(json!({}));
    let stream = hosted.stream();
    let mut buffer = stream.alloc::<u8>(8).unwrap();
    stream.fill(&mut buffer, 1).unwrap();
    let event = stream.record().unwrap();
    rig.script(json!({"fail": [{"function": "cuEventQuery", "code": 999, "times": 1}]}));
    assert_eq!(*event.wait().unwrap_err().code(), Code::BACKEND_FAULT);
    assert_eq!(rig.calls("cuEventSynchronize"), 1);
}
