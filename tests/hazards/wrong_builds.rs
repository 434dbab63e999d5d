//! A build that is wrong for some calls only must not get in, and a right one must.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use hotbay::{Code, Element, Health, Matmul, Stream, bf16};
use hotbay_test_support::{Events, Fixture, Site, answer_of, stay_in_process, stream_on};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Value, json};

use crate::{Rig, assert_mentions, code, list, listed, quiet};

/// A config with the whole trial.
pub(crate) fn thorough(mut config: Value) -> Value {
    config["trial_seconds"] = json!(600);
    quiet(config)
}

pub(crate) fn wrong_product(when: Value, error: Value) -> Value {
    json!({ "op": "matmul", "when": when, "error": error })
}

pub(crate) fn multiply(stream: &Stream, [m, k, n]: [usize; 3]) -> Vec<f32> {
    let [a, b] = [m * k, k * n].map(|len| stream.upload(&vec![1.0_f32; len]).unwrap());
    let mut c = stream.alloc::<f32>(m * n).unwrap();
    stream.matmul(Matmul::new(m, k, n), &a, &b, &mut c).unwrap();
    stream.download(&c).unwrap()
}

fn rig(config: Value) -> Rig {
    Rig::fixture(thorough(config), |_| Fixture::new(1).only_f32())
}

fn long_k() -> Value {
    wrong_product(json!([["k", ">=", 512]]), json!({ "short": "k" }))
}

#[test]
fn a_product_that_is_wrong_for_one_flag_or_class_of_sizes_is_refused_by_a_swap_and_by_install() {
    let mut rig = rig(json!({}));
    let defects = [
        (wrong_product(json!([]), json!({ "ignore": "transposed-b" })), "b transposed"),
        (wrong_product(json!([["m", "==", 1]]), json!({ "short": "n" })), "m 1,"),
        (wrong_product(json!([]), json!({ "ignore": "beta" })), "beta 1"),
        (wrong_product(json!([]), json!({ "ignore": "batch" })), "batch 2"),
        (wrong_product(json!([]), json!({ "ignore": "gaps-c" })), "leading"),
        (long_k(), ", k 1"),
    ];
    for (defect, words) in defects {
        let build = Fixture::new(2).only_f32().defect(defect);
        fs::write(rig.site.path("libfix.so"), build.bytes()).unwrap();
        let refusal = rig.site.run(&["install", "--json", "libfix.so"]).exits(1).json();
        rig.deploy(&build);
        for refusal in [refusal, rig.events.expect("swap-failed")] {
            assert_eq!(code(&refusal), "wrong-answer");
            assert_mentions(&refusal, words);
        }
        assert_eq!(rig.answer(), 1);
    }
    rig.deploy(&Fixture::new(3).only_f32());
    rig.events.expect("swapped");
    assert_eq!(rig.status().warnings, []);
}

#[test]
fn a_crash_or_a_fault_in_one_case_refuses_the_build_and_names_the_case() {
    let mut rig = rig(json!({}));
    for (error, expected) in [("abort", "probe-crashed"), ("fault", "backend-fault")] {
        let defect = wrong_product(json!([["n", ">=", 1000]]), json!(error));
        rig.deploy(&Fixture::new(2).only_f32().defect(defect));
        let refusal = rig.events.expect("swap-failed");
        assert_eq!(code(&refusal), expected);
        assert_mentions(&refusal, "matmul of f32");
    }
    // A case that the device does not take is no fault.
    let declined = wrong_product(json!([["n", ">=", 1000]]), json!("unsupported"));
    rig.deploy(&Fixture::new(2).only_f32().defect(declined));
    rig.events.expect("swapped");
}

#[test]
fn the_shapes_that_the_program_uses_are_tried_even_if_the_build_has_passed_before() {
    let mut rig = rig(json!({}));
    let only_there = |error| wrong_product(json!([["k", "==", 1777]]), error);
    let wrong = Fixture::new(2).only_f32().defect(only_there(json!({ "spoil": 500 })));
    fs::write(rig.site.path("libfix.so"), wrong.bytes()).unwrap();
    rig.site.run(&["install", "--plugins", "elsewhere", "libfix.so"]).exits(0);

    // One call is enough, however many other shapes have come before it.
    (1..200).for_each(|k| drop(multiply(&rig.stream, [1, k, 1])));
    multiply(&rig.stream, [3, 1777, 5]);
    rig.deploy(&wrong);
    assert_mentions(&rig.events.expect("swap-failed"), "m 3, k 1777, n 5");
    // A restart has no shapes of its own yet.
    rig.site.install("libold.so", &Fixture::new(1).only_f32().bytes());
    assert_mentions(listed(&list(&rig.site), "libfix.so"), "m 3, k 1777, n 5");
    rig.deploy(&Fixture::new(3).only_f32().defect(only_there(json!("unsupported"))));
    assert_eq!(code(&rig.events.expect("swap-failed")), "missing-capability");
    // This one says that it supports the shape, and then declines it.
    rig.deploy(&Fixture::new(4).only_f32().defect(only_there(json!("declined"))));
    assert_eq!(code(&rig.events.expect("swap-failed")), "missing-capability");
    assert_eq!(multiply(&rig.stream, [3, 1777, 5]), [1777.0; 15]);
}

/// Makes products of any layout that the host accepts, until `count` have been accepted.
fn use_odd_shapes<T: Element, O: Element>(stream: &Stream, random: &mut TestRng, count: usize) {
    let (inputs, mut output) =
        (stream.alloc_zeroed::<T>(900).unwrap(), stream.alloc_zeroed::<O>(900).unwrap());
    let attempts = std::iter::repeat_with(|| {
        let [m, k, n, batch] = [1, 0, 1, 1].map(|least| random.random_range(least..6));
        let [a, b, c, x, y, z] = [12, 12, 30, 40, 40, 40].map(|most| random.random_range(0..most));
        let [alpha, beta] = [(); 2].map(|()| random.random_range(-1..3).into());
        let shape = Matmul::new(m, k, n)
            .batch(batch)
            .leading(a, b, c)
            .strides(x, y, z)
            .alpha(alpha)
            .beta(beta);
        let shape = if random.random() { shape.transpose_a() } else { shape };
        let shape = if random.random() { shape.transpose_b() } else { shape };
        stream.matmul(shape, inputs.slice(a..)?, &inputs, &mut output)
    });
    assert_eq!(attempts.flatten().take(count).count(), count);
    stream.sum(inputs.slice(..0).unwrap(), output.slice_mut(..3).unwrap()).unwrap();
}

#[test]
fn no_shape_that_a_program_may_use_has_a_right_build_refused() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for _ in 0..8 {
        let mut rig = rig(json!({}));
        use_odd_shapes::<f32, f32>(&rig.stream, &mut random, 20);
        use_odd_shapes::<bf16, bf16>(&rig.stream, &mut random, 20);
        use_odd_shapes::<u8, u64>(&rig.stream, &mut random, 20);
        rig.deploy(&Fixture::new(2).only_f32());
        rig.host.accelerators().refresh().unwrap();
        assert_eq!(rig.events.all("swap-failed"), Vec::<Value>::new());
        assert_eq!((rig.answer(), rig.status().health), (2, Health::Healthy));
    }
}

#[test]
fn a_shape_in_constant_use_outlasts_any_number_of_passing_ones() {
    let mut rig = rig(json!({}));
    for k in 1..300 {
        multiply(&rig.stream, [3, 1777, 5]);
        multiply(&rig.stream, [1, k, 1]);
    }
    (300..500).for_each(|k| drop(multiply(&rig.stream, [1, k, 1])));
    let defect = wrong_product(json!([["k", "==", 1777]]), json!({ "short": "k" }));
    rig.deploy(&Fixture::new(2).only_f32().defect(defect));
    assert_mentions(&rig.events.expect("swap-failed"), "k 1777");
}

#[test]
fn a_build_that_only_release_1_0_would_take_loads_degraded_while_nothing_else_can() {
    let site = Site::new();
    site.configure(thorough(json!({})));
    site.install("libnew.so", &Fixture::new(2).only_f32().defect(long_k()).bytes());
    let mut rig = Rig::start(site, "fix:0");
    rig.host.accelerators().refresh().unwrap();
    let status = rig.status();
    assert_eq!((rig.answer(), status.health, status.error), (2, Health::Degraded, None));
    assert!(status.warnings[0].message().contains("only because no other build can"));
    assert_eq!(code(&rig.events.all("warning")[0]), "wrong-answer");
    rig.host.reload("fix").unwrap();
    rig.site.run(&["run", "--once", "--no-builtin"]).exits(0);

    rig.site.install("libold.so", &Fixture::new(1).only_f32().bytes());
    rig.events.expect_where("swapped", |event| event["version"] == "1.1.0");
    assert_eq!((rig.answer(), rig.status().health), (1, Health::Healthy));
    assert_eq!(code(listed(&list(&rig.site), "libnew.so")), "wrong-answer");
}

#[test]
fn a_build_that_reports_a_fault_in_its_handover_is_a_last_resort_too() {
    let rig = Rig::fixture(quiet(json!({})), |_| Fixture::new(1).fault("describe", "fault"));
    assert_eq!((rig.answer(), rig.status().health), (1, Health::Degraded));
}

#[test]
fn with_no_trial_the_cases_run_in_the_host_before_a_swap() {
    let rig = Rig::manual(Site::new(), thorough(json!({})), Fixture::new(1).only_f32());
    rig.deploy(&Fixture::new(2).only_f32().defect(long_k()));
    assert_eq!(*rig.host.reload("fix").unwrap_err().code(), Code::WRONG_ANSWER);
    assert_eq!(rig.answer(), 1);
}

fn slowed(answer: u64) -> Fixture {
    Fixture::new(answer).only_f32().script("repeats", json!(19))
}

#[test]
fn a_much_slower_build_gives_a_warning_and_max_slowdown_refuses_it() {
    let mut rig = rig(json!({ "plugins": { "fix": { "max_slowdown": 2 } }, "max_slowdown": 1e6 }));
    multiply(&rig.stream, [200; 3]);
    rig.deploy(&slowed(2));
    let refusal = rig.events.expect("swap-failed");
    assert_eq!((code(&refusal), rig.answer()), ("too-slow", 1));

    rig.site.configure(thorough(json!({})));
    rig.events.expect("swapped");
    assert_eq!(*rig.status().warnings[0].code(), Code::TOO_SLOW);
}

#[test]
fn a_rollback_does_not_let_in_a_build_that_was_too_slow() {
    let mut rig = rig(json!({ "max_slowdown": 2 }));
    rig.site.install("libsecond.so", &Fixture::new(2).only_f32().bytes());
    rig.events.expect("swapped");
    multiply(&rig.stream, [200; 3]);
    rig.site.install("libthird.so", &slowed(3).bytes());
    assert_eq!(code(&rig.events.expect("swap-failed")), "too-slow");
    rig.host.roll_back("fix").unwrap();
    assert_eq!(rig.answer(), 1);
}

#[test]
fn max_slowdown_does_not_keep_the_operator_from_going_back() {
    let mut rig = Rig::fixture(thorough(json!({ "max_slowdown": 2 })), |_| slowed(1));
    multiply(&rig.stream, [200; 3]);
    let newer = rig.site.install("libnew.so", &Fixture::new(2).only_f32().bytes());
    rig.events.expect("swapped");
    fs::remove_file(newer).unwrap();
    rig.events.expect("swapped");
    assert_eq!((rig.answer(), rig.status().warnings), (1, Vec::new()));
}

#[test]
fn the_programs_own_check_sees_each_build_before_any_traffic_and_can_refuse_it() {
    let site = Site::new();
    site.configure(quiet(json!({})));
    site.install("libfix.so", &Fixture::new(1).bytes());
    let (serving, seen) = (Arc::new(Mutex::new(None)), Arc::new(Mutex::new(Vec::new())));
    let (old, record) = (serving.clone(), seen.clone());
    let (host, _events) = Events::start(site.builder().check(move |candidate| {
        let before = old.lock().unwrap().as_ref().map(answer_of).transpose()?;
        let answer = answer_of(&candidate.create_stream()?)?;
        record.lock().unwrap().push((before, answer));
        match answer {
            2 => Err("the tokens differ".into()),
            3 => panic!("the model fell over"),
            _ => Ok(()),
        }
    }));
    let stream = stream_on(&host, "fix:0");
    *serving.lock().unwrap() = Some(stream.clone());
    for (answer, words) in [(2, "the tokens differ"), (3, "the model fell over")] {
        site.install("libfix.so", &Fixture::new(answer).bytes());
        let error = host.reload("fix").unwrap_err();
        assert!(*error.code() == Code::REFUSED && error.message().contains(words), "{error}");
    }
    site.install("libfix.so", &Fixture::new(4).bytes());
    host.reload("fix").unwrap();
    host.roll_back("fix").unwrap();
    assert_eq!(*seen.lock().unwrap(), [(None, 1), (Some(1), 2), (Some(1), 3), (Some(1), 4)]);
    serving.lock().unwrap().take();
}

#[test]
fn a_check_that_keeps_a_handle_refuses_the_build_and_the_handle_stays_safe() {
    stay_in_process("a worker is killed, not retained");
    let site = Site::new();
    site.configure(quiet(json!({ "timeout_seconds": 5 })));
    site.install("libfix.so", &Fixture::new(1).bytes());
    let (kept, calls) = (Arc::new(Mutex::new(None)), AtomicUsize::new(0));
    let keep = kept.clone();
    let (host, mut events) = Events::start(site.builder().check(move |candidate| {
        if calls.fetch_add(1, Relaxed) == 1 {
            *keep.lock().unwrap() = Some(candidate.create_stream()?);
        }
        Ok(())
    }));
    assert!(host.reload("fix").unwrap_err().message().contains("kept a buffer"));
    events.expect("retained");
    let stream = kept.lock().unwrap().take().unwrap();
    assert_eq!(*answer_of(&stream).unwrap_err().code(), Code::UNAVAILABLE);
    drop(stream);
    assert_eq!(answer_of(&stream_on(&host, "fix:0")), Ok(1));
}
