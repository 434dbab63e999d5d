//! An op plugin for CUDA memory queues its work on the program's stream, and its code outlives that work.

use std::time::Duration;

use hotbay::{Code, State, args};
use hotbay_test_support::{CPlugin, Ran, stay_in_process};
use serde_json::json;

use crate::rig::{Hosted, Rig};

fn deploy(rig: &Rig, version: &str, prologue: &str) {
    let defines = format!(
        "#define DRIVER {:?}\n#define VERSION {version:?}\n{prologue}\n",
        rig.driver_path()
    );
    let include = concat!(env!("CARGO_MANIFEST_DIR"), "/../plugin-api/include");
    let bytes = CPlugin::library(
        &(defines + include_str!("rig/scale.c")),
        &["-std=gnu11", "-I", include, "-ldl"],
    );
    std::fs::write(rig.path("incoming"), bytes).unwrap();
    // It comes before the backend in the alphabet, and so must wait for it.
    std::fs::rename(rig.path("incoming"), rig.path("plugins/liba_scale.so")).unwrap();
}

fn start(rig: &Rig) -> Hosted<'_> {
    stay_in_process("an isolated GPU takes no op plugins");
    deploy(rig, "1.0.0", "");
    rig.start(json!({}))
}

#[test]
fn its_work_is_queued_in_order_and_its_old_code_goes_only_after_that_work() {
    let rig = Rig::simulated(json!({}));
    let mut hosted = start(&rig);
    let (stream, other) = (hosted.stream(), hosted.stream());
    let op = stream.context().op("test.scale/1", json!({})).unwrap();
    assert_eq!(
        *hosted.stream_on("cpu:0").context().op("test.scale/1", json!({})).unwrap_err().code(),
        Code::UNSUPPORTED
    );
    let (mut x, mut out) = (stream.alloc::<f32>(8).unwrap(), stream.upload(&[0.0_f32; 8]).unwrap());
    let mut total = stream.alloc::<f32>(1).unwrap();

    // A swap runs the new build's example, so only this stream's work may be held back.
    rig.script(json!({ "hold": true }));
    other.fill(&mut x, 2.0).unwrap();
    stream
        .call(&op, args![x.slice(..4).unwrap(), out.strided_mut([4], [2]).unwrap(), 1.5])
        .unwrap();
    other.sum(&out, &mut total).unwrap();
    assert_eq!(
        *other.synchronize_timeout(Duration::from_millis(3)).unwrap_err().code(),
        Code::TIMEOUT
    );
    let modules = rig.report()["alive"]["modules"].clone();
    drop(op);
    std::fs::remove_file(rig.path("plugins/liba_scale.so")).unwrap();
    hosted.wait_for(json!({ "plugin": "scale", "event": "metrics" }));
    let scale = hosted.host.status().plugins.into_iter().find(|it| it.id == "scale").unwrap();
    assert_eq!((scale.state, &rig.report()["alive"]["modules"]), (State::Running, &modules));

    // The program makes no further call, and the host finds out for itself.
    rig.script(json!({}));
    hosted.wait_for(json!({ "plugin": "scale", "to": "unloaded" }));
    assert_eq!(other.download(&total).unwrap(), [12.0]);
    assert_eq!(other.download(&out).unwrap(), [3.0, 0.0].repeat(4));
}

#[test]
fn a_call_that_fails_after_queueing_work_marks_its_output() {
    let rig = Rig::simulated(json!({}));
    let hosted = start(&rig);
    let stream = hosted.stream();
    let op = stream.context().op("test.scale/1", json!({})).unwrap();
    let (x, mut out) = (stream.upload(&[1.0_f32; 4]).unwrap(), stream.alloc::<f32>(4).unwrap());
    stream.fill(&mut out, 0.0).unwrap();
    let failure = stream.call(&op, args![&x, &mut out, -13.0]).unwrap_err();
    assert_eq!(stream.download(&out).unwrap_err().code(), failure.code());
    stream.call(&op, args![&x, &mut out, 2.0]).unwrap();
    assert_eq!(stream.download(&out).unwrap(), [2.0; 4]);
}

#[test]
fn a_build_that_is_wrong_at_a_shape_in_use_is_refused_and_a_right_one_takes_over() {
    let rig = Rig::simulated(json!({}));
    let mut hosted = start(&rig);
    let stream = hosted.stream();
    let op = stream.context().op("test.scale/1", json!({})).unwrap();
    let (x, mut out) =
        (stream.upload(&[2.0_f32; 5000]).unwrap(), stream.alloc::<f32>(5000).unwrap());
    let mut call = |factor: f32| {
        stream.call(&op, args![&x, &mut out, factor]).unwrap();
        assert_eq!(stream.download(&out).unwrap(), [2.0 * factor; 5000]);
    };
    call(3.0);
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(rig.path("config.json")).unwrap()).unwrap();
    config["plugins"]["scale"] = json!({ "trial_seconds": 60 });
    rig.configure_host(config);
    let skips_one = r#"#define MULTIPLY ".reg .pred %p<1>; setp.ne.u32 %p0, %r0, 4000; @%p0 mul.f32 %f0, %f0, %f1;""#;
    deploy(&rig, "1.1.0", skips_one);
    let refused = hosted.wait_for(json!({ "event": "swap-failed" }));
    assert_eq!(refused["error"]["code"], "disagrees", "{refused}");
    deploy(&rig, "1.2.0", "");
    assert_eq!(
        hosted.wait_for(json!({ "plugin": "scale", "event": "swapped" }))["pause_seconds"],
        0.0
    );
    call(4.0);
    hosted.swap();
    call(5.0);
}

#[test]
fn it_conforms_on_the_users_own_backend_and_waits_where_there_is_none() {
    stay_in_process("an isolated GPU takes no op plugins");
    let rig = Rig::simulated(json!({}));
    deploy(&rig, "1.0.0", "");
    rig.configure(json!({}));
    let checked =
        Ran::of(rig.command("check").arg(rig.path("plugins/liba_scale.so"))).exits(0).json();
    let strides = checked["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == "named/strides/test.scale/1");
    assert_eq!(
        (&strides.unwrap()["result"], &strides.unwrap()["device"]),
        (&json!("passed"), &json!("cuda:0"))
    );

    let files = Ran::of(&mut rig.command("list --isolate")).json();
    assert_eq!(files[0]["error"]["code"], "no-device", "{files}");
}

#[test]
fn another_librarys_device_memory_is_used_in_place_and_is_never_freed() {
    stay_in_process("a worker cannot reach the program's memory");
    let rig = Rig::simulated(json!({}));
    let mut hosted = rig.start(json!({}));
    let (stream, cpu) = (hosted.stream(), hosted.stream_on("cpu:0"));
    let alloc: unsafe extern "C" fn(*mut u64, usize) -> i32 = rig.function("cuMemAlloc_v2");
    let free: unsafe extern "C" fn(u64) -> i32 = rig.function("cuMemFree_v2");
    let mut address = 0;
    // SAFETY: a lease makes the context current, and the memory is freed after its buffer.
    let mut theirs = unsafe {
        assert_eq!(stream.lease(args![], |_| alloc(&mut address, 400)).unwrap(), 0);
        stream.context().import_raw::<u32>(address, 100, ()).unwrap()
    };
    stream.copy(&cpu.upload(&[7; 100]).unwrap(), &mut theirs).unwrap();
    assert_eq!(hosted.swap()["bytes_copied"], 0);
    // SAFETY: it only reads the address.
    assert_eq!(unsafe { stream.lease(args![&theirs], |lease| lease.address(0)) }.unwrap(), address);
    assert_eq!(stream.download(&theirs).unwrap(), [7; 100]);
    drop(theirs);
    hosted.swap();
    // SAFETY: as above. The simulated driver would refuse memory that had been freed already.
    assert_eq!(unsafe { stream.lease(args![], |_| free(address)) }.unwrap(), 0);

    let uploaded = stream.context().import_frozen(vec![5_u32; 3]).unwrap();
    assert_eq!((uploaded.is_in_place(), stream.download(&uploaded).unwrap()), (false, vec![5; 3]));
}
