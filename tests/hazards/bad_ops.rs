//! A bad build of a named op does not get in, and if it does, it does not stay.

use std::fs;

use hotbay::{Code, Health, State};
use hotbay_test_support::{Events, RowSum, Site, Switch, stay_in_process};
use serde_json::json;

use crate::op_rig::{OpRig, thorough};
use crate::{assert_mentions, code, list, listed};

/// It is right on its example, and on every case that a trial makes up.
fn wrong_at_one_shape(id: &str) -> RowSum {
    RowSum::new(id, 1).define("AFTER", "if (m == 19 && k == 23) out[18 * step] *= 1.01f")
}

#[test]
fn a_build_that_is_wrong_only_at_a_shape_in_use_is_refused_with_or_without_a_trial() {
    for builder in [Site::builder, Site::builder_without_trial] {
        let site = Site::new();
        site.install("liba.so", &RowSum::new("a", 0).bytes());
        let rig = OpRig::start(site, thorough(), builder);
        let op = rig.op();
        assert_eq!(rig.sum(&op, [19, 24]), Ok(24.0));
        rig.deploy("libb.so", &wrong_at_one_shape("b"));
        assert_eq!(op.providers(), ["b", "a"], "nothing is known against it yet");
        rig.remove("libb.so");

        assert_eq!(rig.sum(&op, [19, 23]), Ok(23.0));
        for id in ["c", "a"] {
            rig.deploy(&format!("lib{id}.so"), &wrong_at_one_shape(id));
            assert_eq!(code(&rig.refusal(id)), "disagrees");
            for words in [
                "test.row_sum/1(f32[19, 23], f32[19])",
                "at [18]",
                "the serving \"a\"",
                &format!("/plugins/{id}/compare"),
            ] {
                assert_mentions(&rig.refusal(id), words);
            }
        }
        assert_eq!((op.providers(), rig.serving("a")), (vec!["a".to_owned()], "1.0.0".to_owned()));
    }
}

#[test]
fn a_build_that_matches_its_own_example_is_compared_though_the_op_is_not_in_use() {
    for builder in [Site::builder, Site::builder_without_trial] {
        let site = Site::new();
        site.install("liba.so", &RowSum::new("a", 0).bytes());
        let rig = OpRig::start(site, thorough(), builder);
        for id in ["b", "a"] {
            // `install` has nothing to compare it with, and its pass must not let it in.
            let file = rig.site.path(format!("lib{id}.so"));
            fs::write(
                &file,
                RowSum::new(id, 1).define("AFTER", "if (k > 3) out[0] += 100").bytes(),
            )
            .unwrap();
            rig.site.run(&["install", file.to_str().unwrap()]).exits(0);
            rig.refresh();
            assert_eq!(code(&rig.refusal(id)), "disagrees");
        }
    }
}

#[test]
fn a_restart_does_not_let_in_a_build_that_disagreed_but_the_operator_can() {
    let rig = OpRig::new(thorough(), |_| RowSum::new("a", 0));
    let op = rig.op();
    rig.sum(&op, [19, 23]).unwrap();
    rig.deploy("liba.so", &wrong_at_one_shape("a"));
    let after_restart = list(&rig.site);
    assert_eq!(code(listed(&after_restart, "liba.so")), "disagrees");
    rig.configure(|config| config["plugins"]["a"] = json!({ "compare": false }));
    assert_eq!(rig.serving("a"), "1.1.0");

    // Going back is no time for a comparison, since the build that serves is the doubtful one.
    rig.configure(|config| config["plugins"]["a"] = json!({}));
    rig.sum(&op, [19, 23]).unwrap();
    rig.host.roll_back("a").unwrap();
    assert_eq!(rig.serving("a"), "1.0.0");
}

#[test]
fn the_serving_definitions_tolerance_decides_and_a_nondeterministic_op_is_not_compared() {
    let (loose, random) = (
        ("/named_ops/0/tolerance", json!({ "f32": 0.1 })),
        ("/named_ops/0/nondeterministic", json!(true)),
    );
    for (pointer, value) in [loose, random] {
        for is_servings in [false, true] {
            let own = |build: RowSum, has_it| {
                if has_it { build.set(pointer, value.clone()) } else { build }
            };
            let rig = OpRig::new(thorough(), |_| own(RowSum::new("a", 0), is_servings));
            rig.sum(&rig.op(), [19, 23]).unwrap();
            rig.deploy("liba.so", &own(wrong_at_one_shape("a"), !is_servings));
            assert_eq!(rig.serving("a"), if is_servings { "1.1.0" } else { "1.0.0" }, "{pointer}");
        }
    }
}

#[test]
fn a_build_that_crashes_or_is_slow_at_a_shape_in_use_is_refused() {
    let rig =
        OpRig::new(json!({ "trial_seconds": 60, "max_slowdown": 3 }), |_| RowSum::new("a", 0));
    let op = rig.op();
    rig.sum(&op, [19, 23]).unwrap();
    for (minor, statement, refusal) in
        [(1, "abort()", "probe-crashed"), (2, "usleep(20000)", "too-slow")]
    {
        rig.deploy(
            "liba.so",
            &RowSum::new("a", minor)
                .define("AFTER", &format!("if (m == 19 && k == 23) {statement}")),
        );
        assert_eq!((code(&rig.refusal("a")), rig.serving("a")), (refusal, "1.0.0".to_owned()));
    }
    assert_eq!(rig.sum(&op, [19, 23]), Ok(23.0));
}

#[test]
fn a_reference_that_crashes_in_the_trial_does_not_condemn_the_build_that_mends_it() {
    let crashes = "if (m == 19 && k == 23 && x[0] != 1) abort()";
    let rig = OpRig::new(thorough(), |_| RowSum::new("a", 0).define("BEFORE", crashes));
    rig.configure(|config| config["plugins"]["a"] = json!({ "require_trial": true }));
    let op = rig.op();
    rig.sum(&op, [19, 23]).unwrap();
    // A refresh would have the health check meet the same crash.
    rig.site.install("liba.so", &RowSum::new("a", 1).bytes());
    let error = rig.host.reload("a").unwrap_err();
    assert!(
        *error.code() == Code::UNTRIED && error.message().contains("could not be compared"),
        "{error:?}"
    );
    rig.configure(|config| config["plugins"]["a"] = json!({}));
    assert_eq!(rig.serving("a"), "1.1.0");
    assert!(
        rig.status("a").warnings.iter().any(|it| it.message().contains("could not be compared"))
    );
}

#[test]
fn a_wrong_example_keeps_a_build_out_even_if_nothing_else_has_the_op() {
    let wrong = RowSum::new("a", 0).define("STORE", "out[i * step] = sums[i]");
    for builder in [Site::builder, Site::builder_without_trial] {
        let site = Site::new();
        let file = site.install("liba.so", &wrong.bytes());
        assert!(
            site.run(&["install", file.to_str().unwrap()])
                .exits(1)
                .stderr
                .contains("as its example says")
        );
        let rig = OpRig::start(site, json!({}), builder);
        assert_eq!(code(&rig.refusal("a")), "wrong-answer");
        assert!(rig.stream.context().op(RowSum::OP, json!({})).is_err() && rig.host.is_ready());
    }
}

/// A build that does `statement` after each call while the switch is on.
fn turning(id: &str, switch: &Switch, statement: &str) -> RowSum {
    RowSum::new(id, 1).define("AFTER", &format!("if (EXISTS({:?})) {statement}", switch.path()))
}

#[test]
fn a_build_that_turns_wrong_on_probation_is_rolled_back_and_quarantined() {
    let mut rig = OpRig::plain();
    let (op, switch) = (rig.op(), Switch::new(&rig.site, "wrong"));
    rig.deploy("liba.so", &turning("a", &switch, "out[0] += 1"));
    assert!(rig.status("a").probation_left.is_some());
    let _on = switch.on();
    assert_eq!(rig.sum(&op, [1, 4]), Ok(5.0));
    rig.refresh();
    assert_eq!(code(&rig.events.expect("rolled-back")), "wrong-answer");
    assert_eq!((rig.sum(&op, [1, 4]), rig.serving("a")), (Ok(4.0), "1.0.0".to_owned()));
    assert_eq!(code(listed(&list(&rig.site), "liba.so")), "quarantined");
}

#[test]
fn faults_count_against_the_op_plugin_and_never_against_the_backend_under_it() {
    let mut rig = OpRig::plain();
    let (op, watched) = (rig.op(), rig.stream.context().watch_op(RowSum::OP, json!({})));
    // It has no earlier build of its own, so it gives way to the other provider.
    rig.deploy(
        "libb.so",
        &RowSum::new("b", 0).define("BEFORE", "if (k == 77 && x[0] == 1) FAIL(FAULT)"),
    );
    for _ in 0..3 {
        assert_eq!(*rig.sum(&op, [1, 77]).unwrap_err().code(), Code::BACKEND_FAULT);
    }
    assert_eq!(rig.events.expect("rolled-back")["plugin"], "b");
    assert_eq!(
        (op.providers(), rig.sum(&op, [1, 77])),
        (vec!["a".to_owned(), "b".to_owned()], Ok(77.0))
    );
    rig.refresh();
    let cpu = rig.status("cpu");
    assert_eq!((cpu.health, cpu.metrics.errors), (Health::Healthy, 0));
    let text = rig.host.status().to_prometheus();
    for line in [
        r#"hotbay_op_calls_total{plugin="a",op="test.row_sum/1"} 1"#,
        r#"hotbay_op_errors_total{plugin="b",op="test.row_sum/1",code="backend-fault"} 3"#,
        r#"hotbay_rollbacks_total{plugin="b"} 1"#,
    ] {
        assert!(text.contains(line), "no {line} in {text}");
    }

    // With both in quarantine, a program that has a fallback is told to use it.
    assert!(watched.get().unwrap().is_some());
    rig.host.roll_back("a").unwrap();
    assert!(watched.get().unwrap().is_none());
}

#[test]
fn the_only_provider_of_a_handle_cannot_be_rolled_back() {
    let rig = OpRig::plain();
    let op = rig.op();
    assert_eq!(*rig.host.roll_back("a").unwrap_err().code(), Code::UNAVAILABLE);
    assert_eq!((rig.sum(&op, [1, 2]), rig.status("a").error), (Ok(2.0), None));
}

#[test]
fn the_programs_own_check_is_given_the_candidates_op() {
    let site = Site::new();
    site.install("liba.so", &RowSum::new("a", 0).bytes());
    let rig = OpRig::start(site, json!({}), |site| {
        site.builder().check(|context| {
            let Ok(op) = context.op(RowSum::OP, json!({})) else { return Ok(()) };
            let sum = RowSum::call(&context.create_stream()?, &op, [1, 1000])?;
            if sum == 1000.0 { Ok(()) } else { Err(format!("the sum is {sum}").into()) }
        })
    });
    let lesser = RowSum::new("b", 0).set("/op_priority", json!(-1));
    rig.deploy("libb.so", &lesser.define("BEFORE", "if (k > 999) k = 999"));
    assert_eq!((code(&rig.refusal("b")), rig.serving("a")), ("refused", "1.0.0".to_owned()));
    assert_mentions(&rig.refusal("b"), "the sum is 999");
    rig.host.reload("cpu").unwrap();
}

#[test]
fn a_plan_that_hangs_is_abandoned_and_the_serving_build_goes_on() {
    stay_in_process("a worker would be killed instead");
    let rig = OpRig::new(json!({ "timeout_seconds": 2 }), |_| RowSum::new("a", 0));
    let (op, switch) = (
        rig.stream.context().op(RowSum::OP, json!({ "scale": 77 })).unwrap(),
        Switch::new(&rig.site, "hang"),
    );
    let hang = format!("if (scale == 77) HANG_WHILE({:?})", switch.path());
    let _on = switch.on();
    rig.site.install("liba.so", &RowSum::new("a", 1).define("PLAN", &hang).bytes());
    let error = rig.host.reload("a").unwrap_err();
    assert!(
        *error.code() == Code::TIMEOUT && error.message().contains("preparing the named ops"),
        "{error:?}"
    );
    assert_eq!((op.providers(), rig.sum(&op, [1, 2])), (vec!["a".to_owned()], Ok(154.0)));
}

#[test]
fn an_op_plugin_can_be_a_bundle_and_cannot_replace_a_backend() {
    let site = Site::new();
    fs::create_dir(site.plugin("a.hotbay")).unwrap();
    site.install("a.hotbay/liba.so", &RowSum::new("a", 0).bytes());
    let rig = OpRig::start(site, json!({}), Site::builder);
    assert_eq!(rig.sum(&rig.op(), [1, 2]), Ok(2.0));
    rig.deploy("libcpu9.so", &RowSum::new("cpu", 9).set("/config_schema", json!({})));
    assert_mentions(&rig.refusal("cpu"), "cannot replace each other");
    assert_eq!(rig.sum(&rig.op(), [1, 2]), Ok(2.0));
}

#[test]
fn a_bad_definition_is_refused_before_any_of_its_code_runs() {
    let site = Site::new();
    site.install(
        "liba.so",
        &RowSum::new("a", 0).set("/named_ops/0/operands/1/shape", json!(["m / j"])).bytes(),
    );
    site.install(
        "libb.so",
        &hotbay_test_support::CPlugin::new(0)
            .manifest(
                "named_ops",
                json!([{
                    "name": "test.none/1",
                    "operands": [{ "name": "out", "role": "output", "type": "u8", "shape": [] }],
                    "examples": [{ "given": {}, "expected": { "out": 1 } }],
                }]),
            )
            .bytes(),
    );
    let (host, _events) = Events::start(site.builder());
    let files = json!(host.status().files);
    assert_eq!(
        (code(listed(&files, "liba.so")), host.status().files[0].state),
        ("bad-manifest", State::Rejected)
    );
    assert_mentions(
        listed(&files, "liba.so"),
        "in /named_ops/0: in \"m / j\", `j` is no integer attribute",
    );
    assert_mentions(listed(&files, "libb.so"), "hotbay.call/1 is missing");
}
