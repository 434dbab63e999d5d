//! An isolated op plugin may crash, hang or scribble, and the program and its other data live on.

use hotbay::{Code, ErrorKind, args};
use hotbay_test_support::{RowSum, Site, Switch, signal};
use serde_json::json;

use crate::code;
use crate::op_rig::OpRig;

/// With the backend isolated too, and then with the op plugin alone.
fn both_ways(config: serde_json::Value, build: impl Fn(&Site) -> RowSum) -> [OpRig; 2] {
    ["process", "none"].map(|isolation| {
        let mut config = config.clone();
        config["plugins"]["cpu"]["isolation"] = json!(isolation);
        OpRig::on(Site::isolated(), config, &build)
    })
}

#[test]
fn a_crash_fails_one_call_and_marks_only_what_it_was_writing() {
    let crashing = |_: &Site| RowSum::new("a", 0).define("AFTER", "if (k == 77) abort()");
    for mut rig in both_ways(json!({ "probation_seconds": 0 }), crashing) {
        let (op, stream) = (rig.op(), rig.stream.clone());
        let (x, mut out) =
            (stream.upload(&[1.0_f32; 77]).unwrap(), stream.upload(&[5.0_f32; 2]).unwrap());
        let error = stream.call(&op, args![&x, out.slice_mut(..1).unwrap()]).unwrap_err();
        assert_eq!((error.code(), error.kind()), (&Code::BACKEND_CRASHED, ErrorKind::Fault));
        assert_eq!(rig.events.expect("crashed")["plugin"], "a");
        assert!(stream.download(&out).is_err());
        assert_eq!(stream.download(out.slice(1..).unwrap()).unwrap(), [5.0]);
        assert_eq!(rig.sum(&op, [2, 76]), Ok(76.0));
        rig.events.expect("recovered");

        assert!(signal(rig.status("a").worker_pid.unwrap(), libc::SIGKILL));
        rig.events.expect("recovered");
        assert_eq!((rig.sum(&op, [2, 76]), rig.status("cpu").crashes), (Ok(76.0), 0));
    }
}

#[test]
fn shared_buffers_are_used_in_place_and_only_outputs_can_be_written() {
    // The first answer is how far its operands are apart, which a copy would not keep.
    let build = |_: &Site| {
        RowSum::new("a", 0).define("AFTER", "if (k == 5) out[0] = x - out; if (k == 6) x[0] = 9; if (k == 7) kept = out; if (k == 8) *kept = 9").define("BEFORE", "static float *kept")
    };
    let [shared, copied] = both_ways(json!({ "probation_seconds": 0 }), build);
    for (rig, is_shared) in [(shared, true), (copied, false)] {
        let (op, stream) = (rig.op(), &rig.stream);
        let (mut out, x) =
            (stream.alloc::<f32>(1 << 16).unwrap(), stream.upload(&[1.0_f32; 1 << 16]).unwrap());
        let mut call = |k: usize, at: usize| {
            stream.call(&op, args![x.slice(..k).unwrap(), out.slice_mut(at..=at).unwrap()])?;
            Ok::<_, hotbay::Error>(stream.download(out.slice(at..=at)?)?[0])
        };
        assert_eq!(
            call(5, 0).unwrap() - call(5, 100).unwrap(),
            if is_shared { 100.0 } else { 0.0 }
        );
        assert_eq!(call(6, 0).is_err(), is_shared, "it wrote to its input");
        call(7, 0).unwrap();
        assert_eq!(call(8, 1 << 15).is_err(), is_shared, "it wrote to an earlier call's output");
        assert_eq!(stream.download(x.slice(..1).unwrap()).unwrap(), [1.0]);
        assert_eq!(stream.download(out.slice(..1).unwrap()).unwrap(), [7.0]);
    }
}

#[test]
fn a_call_that_hangs_is_ended_at_its_deadline() {
    let site = Site::isolated();
    let switch = Switch::new(&site, "hang");
    let hang = format!("if (k == 77) HANG_WHILE({:?})", switch.path());
    let config = json!({ "plugins": { "a": { "work_timeout_seconds": 1 } } });
    let rig = OpRig::on(site, config, |_| RowSum::new("a", 0).define("BEFORE", &hang));
    let (op, _on) = (rig.op(), switch.on());
    let error = rig.sum(&op, [1, 77]).unwrap_err();
    assert!(
        *error.code() == Code::BACKEND_CRASHED && error.message().contains("on a named op"),
        "{error:?}"
    );
    assert_eq!(rig.sum(&op, [1, 76]), Ok(76.0));
}

#[test]
fn a_crash_on_probation_rolls_back_unless_the_programs_indices_may_be_the_cause() {
    let crashing = RowSum::new("a", 1).define("AFTER", "if (k == 77 && x[0] == 1) abort()");
    let mut rig = OpRig::on(Site::isolated(), json!({}), |_| RowSum::new("a", 0));
    let op = rig.op();
    rig.deploy("liba.so", &crashing);
    rig.sum(&op, [1, 77]).unwrap_err();
    assert_eq!(code(&rig.events.expect("rolled-back")), "backend-crashed");
    assert_eq!(rig.sum(&op, [1, 77]), Ok(77.0));

    // The C code takes these indices for floats, and so only the definition tells the two apart.
    let indexed = RowSum::new("b", 0)
        .set("/named_ops/0/name", json!("test.indexed/1"))
        .set("/named_ops/0/operands/0/type", json!("i32"))
        .set("/named_ops/0/operands/0/indices", json!(7))
        .set(
            "/named_ops/0/examples",
            json!([{ "given": { "x": [[0]] }, "expected": { "out": [0] } }]),
        );
    rig.deploy("libb.so", &indexed.define("BEFORE", "if (*(int *)x >= 7) abort()"));
    // SAFETY: the worker is all that the wrong index can harm.
    let unchecked =
        unsafe { rig.stream.context().op_unchecked("test.indexed/1", json!({})) }.unwrap();
    let (x, mut out) = (rig.stream.upload(&[7]).unwrap(), rig.stream.alloc::<f32>(1).unwrap());
    let error = rig.stream.call(&unchecked, args![&x, &mut out]).unwrap_err();
    assert!(
        error.kind() != ErrorKind::Fault && error.help().contains("check its indices"),
        "{error:?}"
    );
    rig.events.expect_where("recovered", |event| event["plugin"] == "b");
    rig.refresh();
    assert_eq!((rig.status("b").error, rig.status("b").warnings), (None, vec![]));
}
