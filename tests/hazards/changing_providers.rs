//! Providers of a named op come, go and change places while the program holds the op.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use hotbay::{Arg, Code, Health, State, Step};
use hotbay_test_support::{
    Background, RowSum, Site, Switch, built_library, stay_in_process, wait_until,
};
use serde_json::json;

use crate::op_rig::{OpRig, thorough};
use crate::{assert_mentions, code};

#[test]
fn a_provider_that_is_dropped_in_takes_over_and_removing_it_goes_back() {
    let mut rig = OpRig::new(thorough(), |_| RowSum::new("a", 0));
    let op = rig.op();
    assert_eq!(rig.sum(&op, [3, 5]), Ok(5.0));
    // It comes later in the alphabet, and has no higher priority.
    rig.deploy("libz.so", &RowSum::new("z", 0));
    assert_eq!(
        (op.providers(), rig.sum(&op, [3, 5])),
        (vec!["z".to_owned(), "a".to_owned()], Ok(5.0))
    );
    assert_eq!([rig.calls("a"), rig.calls("z")], [1, 1]);

    rig.remove("libz.so");
    assert_eq!((rig.sum(&op, [3, 5]), rig.calls("a")), (Ok(5.0), 2));
    rig.events.expect_where("state", |event| event["plugin"] == "z" && event["to"] == "unloaded");
    assert_eq!(rig.host.accelerators().list().len(), 1);
    assert!(rig.events.all("retained").is_empty());
}

#[test]
fn priorities_come_before_age_and_the_operators_before_the_plugins() {
    let site = Site::new();
    for (id, priority, age) in [("a", 0, 1), ("b", 0, 3), ("c", 5, 9), ("d", 0, 2)] {
        let file = site.install(
            &format!("lib{id}.so"),
            &RowSum::new(id, 0).set("/op_priority", json!(priority)).bytes(),
        );
        fs::File::open(file)
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_secs(age))
            .unwrap();
    }
    let rig = OpRig::start(site, json!({}), Site::builder);
    let op = rig.op();
    assert_eq!(op.providers(), ["c", "a", "d", "b"]);
    rig.configure(|config| config["plugins"]["b"] = json!({ "priority": 6 }));
    assert_eq!(op.providers(), ["b", "c", "a", "d"]);
    assert_eq!(rig.status("b").swaps, 0);

    let listed = rig.site.run(&["ops", "--json"]).exits(0).json();
    let ours = listed.as_array().unwrap().iter().find(|op| op["name"] == RowSum::OP).unwrap();
    assert_eq!(ours["signature"], "test.row_sum/1(x: f32[m, k], out: &mut f32[m])");
    assert_eq!(
        ours["providers"][0],
        json!({ "plugin": "b", "memory": "host", "priority": 6, "last_resort": false })
    );
    assert!(
        rig.site
            .run(&["ops", "test.row_sum"])
            .exits(0)
            .stdout
            .contains("attribute scale: number = 1")
    );
    assert!(rig.site.run(&["ops", "test.other/1"]).exits(1).stderr.contains("nobody provides"));
}

#[test]
fn a_call_that_one_provider_declines_goes_to_the_next() {
    let narrow =
        |id, k| RowSum::new(id, 0).define("BEFORE", &format!("if (k > {k}) FAIL(UNSUPPORTED)"));
    let rig = OpRig::new(thorough(), |_| narrow("a", 100));
    let op = rig.op();
    assert_eq!(rig.sum(&op, [2, 50]), Ok(50.0));
    rig.deploy("libb.so", &narrow("b", 10));
    assert_eq!([rig.sum(&op, [2, 5]), rig.sum(&op, [2, 50])], [Ok(5.0), Ok(50.0)]);
    assert_eq!([rig.calls("a"), rig.calls("b")], [2, 1]);
    let error = rig.sum(&op, [2, 500]).unwrap_err();
    assert_eq!(*error.code(), Code::UNSUPPORTED);
    assert_eq!(
        error.message(),
        "no provider of test.row_sum/1 takes this call: b: the test says so"
    );

    // A build that declines what only its predecessor takes would have a call fail.
    rig.deploy("liba.so", &narrow("a", 20).set("/version", json!("1.1.0")));
    assert_eq!(code(&rig.refusal("a")), "missing-capability");
    assert_mentions(&rig.refusal("a"), "f32[2, 50]");
    assert_eq!(rig.sum(&op, [2, 50]), Ok(50.0));
}

#[test]
fn a_program_with_a_fallback_learns_when_a_provider_comes_and_goes() {
    let mut rig = OpRig::start(Site::new(), json!({}), Site::builder);
    let context = rig.stream.context().clone();
    assert_eq!(*context.op(RowSum::OP, json!({})).unwrap_err().code(), Code::UNSUPPORTED);
    let watched = context.watch_op(RowSum::OP, json!({ "scale": 3 }));
    assert!(watched.get().unwrap().is_none());
    rig.deploy("liba.so", &RowSum::new("a", 0));
    let held = watched.get().unwrap().unwrap();
    assert_eq!(rig.sum(&held, [1, 2]), Ok(6.0));

    // A request that has the op in hand ends on it, and the next one falls back.
    rig.remove("liba.so");
    assert!(watched.get().unwrap().is_none());
    assert_eq!((rig.sum(&held, [1, 2]), rig.status("a").state), (Ok(6.0), State::Running));
    assert!(context.op(RowSum::OP, json!({})).is_err());
    drop(held);
    rig.events.expect_where("state", |event| event["plugin"] == "a" && event["to"] == "unloaded");
}

#[test]
fn a_watched_op_forgets_trouble_that_has_passed() {
    let site = Site::new();
    let switch = Switch::new(&site, "full");
    let plan = format!("if (EXISTS({:?})) FAIL(OUT_OF_MEMORY)", switch.path());
    let rig = OpRig::on(site, json!({}), |_| RowSum::new("a", 0).define("PLAN", &plan));
    let (watched, on) = (rig.stream.context().watch_op(RowSum::OP, json!({})), switch.on());
    assert_eq!(*watched.get().unwrap_err().code(), Code::OUT_OF_MEMORY);
    drop(on);
    assert_eq!(rig.sum(&watched.get().unwrap().unwrap(), [1, 2]), Ok(2.0));
}

#[test]
fn a_build_that_changes_a_signature_or_drops_an_op_in_use_is_refused() {
    let rig = OpRig::plain();
    let op = rig.op();
    let changes = [
        ("/named_ops/0/constraints", json!(["k > 0"]), "constraints"),
        ("/named_ops/0/operands/0/shape", json!(["m", 3]), "operands"),
        ("/named_ops/0/attributes/properties/scale/default", json!(2), "attributes"),
    ];
    for (pointer, value, part) in changes {
        for id in ["a", "b"] {
            rig.deploy(&format!("lib{id}.so"), &RowSum::new(id, 1).set(pointer, value.clone()));
            assert_eq!(code(&rig.refusal(id)), "signature-mismatch");
            assert_mentions(&rig.refusal(id), &format!("its {part} differ"));
        }
    }
    rig.deploy("liba.so", &RowSum::new("a", 2).set("/named_ops/0/name", json!("test.row_sum/2")));
    assert_eq!(code(&rig.refusal("a")), "missing-capability");
    assert_eq!((rig.serving("a"), rig.sum(&op, [1, 4])), ("1.0.0".to_owned(), Ok(4.0)));

    // Words for people, spaces and examples are no part of a signature.
    let reworded = RowSum::new("a", 3)
        .set("/named_ops/0/attributes/properties/scale/description", json!("Of each sum."));
    rig.deploy("liba.so", &reworded.set("/named_ops/0/operands/1/shape", json!([" m "])));
    assert_eq!(rig.serving("a"), "1.3.0");
}

#[test]
fn of_two_files_with_other_signatures_the_older_serves_at_every_start_and_install_refuses_the_newer()
 {
    let other = |id| RowSum::new(id, 0).set("/named_ops/0/constraints", json!(["k > 0"])).bytes();
    for (older, newer) in [("a", "b"), ("b", "a")] {
        let site = Site::new();
        let file =
            fs::File::open(site.install("libolder.so", &RowSum::new(older, 0).bytes())).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        fs::write(site.path("libnewer.so"), other(newer)).unwrap();
        let refusal = site.run(&["install", "libnewer.so"]).exits(1).stderr;
        assert!(
            refusal.contains("its constraints differ") && refusal.contains("libolder.so"),
            "{refusal}"
        );
        site.install("libnewer.so", &other(newer));
        for _ in 0..4 {
            let ops = site.run(&["ops", RowSum::OP, "--json"]).exits(0).json();
            assert_eq!(ops[0]["providers"][0]["plugin"], older);
        }
    }
}

#[test]
fn a_handle_that_is_opened_during_a_swap_is_never_left_with_no_provider() {
    stay_in_process("a worker that hangs takes no other call");
    let rig = OpRig::plain();
    let (context, switch) = (rig.stream.context().clone(), Switch::new(&rig.site, "hang"));
    // The new build makes its plan for the first handle slowly, and has none for the second.
    let _first = context.op(RowSum::OP, json!({ "scale": 77 })).unwrap();
    let plan = format!(
        "if (scale == 77) HANG_WHILE({:?}) if (scale == 5) FAIL(UNSUPPORTED)",
        switch.path()
    );
    let on = switch.on();
    rig.site.install("liba.so", &RowSum::new("a", 1).define("PLAN", &plan).bytes());
    let second = std::thread::scope(|scope| {
        scope.spawn(|| rig.host.reload("a").unwrap());
        switch.wait_for_arrival();
        let second = Background::start(move || context.op(RowSum::OP, json!({ "scale": 5 })));
        assert!(second.blocks());
        drop(on);
        second
    });
    assert_eq!(*second.join().unwrap_err().code(), Code::UNSUPPORTED);
}

#[test]
fn a_swap_does_not_wait_for_a_call_in_progress_and_the_old_code_does() {
    let site = Site::new();
    let switch = Switch::new(&site, "slow");
    let slow = format!("if (k == 77) HANG_WHILE({:?})", switch.path());
    let mut rig = OpRig::on(site, json!({}), |_| RowSum::new("a", 0).define("BEFORE", &slow));
    let (op, other, on) = (rig.op(), rig.stream.context().create_stream().unwrap(), switch.on());
    let call = Background::start({
        let op = op.clone();
        move || RowSum::call(&other, &op, [1, 77])
    });
    switch.wait_for_arrival();
    rig.deploy("liba.so", &RowSum::new("a", 1));
    assert_eq!(rig.events.expect("swapped")["pause_seconds"], 0.0);
    assert_eq!((rig.sum(&op, [1, 77]), switch.arrivals()), (Ok(77.0), 1));
    assert!(
        !call.has_returned()
            && rig.events.all("state").iter().all(|event| event["to"] != "stopping")
    );
    drop(on);
    assert_eq!(call.join(), Ok(77.0));
    rig.events.expect_where("state", |event| event["generation"] == 1 && event["to"] == "unloaded");
}

#[test]
fn calls_and_new_handles_go_on_through_swaps_of_the_op_and_of_the_backend_under_it() {
    let rig = OpRig::plain();
    let (op, is_over) = (rig.op(), AtomicBool::new(false));
    let (context, host) = (rig.stream.context(), &rig.host);
    std::thread::scope(|scope| {
        for makes_handles in [false, true] {
            let (op, is_over, stream) = (&op, &is_over, context.create_stream().unwrap());
            scope.spawn(move || {
                for k in (1..200).cycle().take_while(|_| !is_over.load(Relaxed)) {
                    let own = makes_handles.then(|| context.op(RowSum::OP, json!({})).unwrap());
                    assert_eq!(
                        RowSum::call(&stream, own.as_ref().unwrap_or(op), [k, k]),
                        Ok(k as f32)
                    );
                }
            });
        }
        let calls = || host.status().plugins[0].ops[0].calls;
        let swapped = ["a", "cpu"].repeat(15).into_iter().try_for_each(|id| {
            let before = calls();
            wait_until("more calls are made", || calls() > before + 2);
            host.reload(id).map(drop)
        });
        is_over.store(true, Relaxed);
        swapped.unwrap();
    });
}

#[test]
fn no_call_reaches_a_lesser_provider_while_the_backend_that_has_the_op_is_swapped() {
    let cpu = include_str!("../../plugins/cpu-backend/manifest.json");
    let cpu: serde_json::Value = serde_json::from_str(cpu).unwrap();
    let lesser = RowSum::new("a", 0)
        .set("/named_ops", cpu["named_ops"].clone())
        .set("/op_priority", json!(-1))
        .define("BEFORE", "if (k == 77) FAIL(FAULT); FAIL(UNSUPPORTED)");
    let rig = OpRig::new(json!({}), |_| lesser);
    let op = rig.stream.context().op("hotbay.linear/1", json!({})).unwrap();
    assert_eq!(op.providers(), ["cpu", "a"]);
    let x = rig.stream.upload(&[1.0_f32; 77]).unwrap();
    let mut out = rig.stream.alloc::<f32>(1).unwrap();
    let swaps = std::thread::scope(|scope| {
        let swaps = scope.spawn(|| (0..20).try_for_each(|_| rig.host.reload("cpu").map(drop)));
        while !swaps.is_finished() {
            let row = || x.shaped([1, 77]).unwrap();
            let arguments = hotbay::args![row(), row(), Arg::none(), Arg::none(), &mut out];
            rig.stream.call(&op, arguments).unwrap();
        }
        swaps.join().unwrap()
    });
    assert_eq!((swaps, rig.stream.download(&out)), (Ok(()), Ok(vec![77.0])));
}

#[test]
fn an_op_plugin_has_settings_health_figures_and_steps_as_a_backend_has() {
    let site = Site::new();
    let switch = Switch::new(&site, "ill");
    site.install("libtopk.so", &fs::read(built_library("hotbay_top_k")).unwrap());
    let mut rig = OpRig::start(site, json!({ "policy": "cpu-only" }), Site::builder);
    let ops = [1, 2].map(|k| {
        // SAFETY: it is never called.
        unsafe { rig.stream.context().op_unchecked("test.top_k/1", json!({ "k": k })) }.unwrap()
    });
    rig.configure(|config| {
        config["plugins"]["topk"] = json!({ "config": { "unhealthy_while": "ill" } })
    });
    rig.events.expect("swapped");
    let plans = |rig: &OpRig| {
        rig.refresh();
        rig.status("topk").metrics.backend["plans"]
    };
    assert_eq!((plans(&rig), rig.status("topk").health), (2.0, Health::Healthy));
    let [op, _] = { ops };
    let on = switch.on();
    rig.refresh();
    assert_eq!(
        rig.events.expect_where("health", |event| event["to"] == "unhealthy")["device"],
        "topk"
    );
    assert!(rig.status("topk").devices.is_empty() && rig.host.is_ready());
    drop(on);

    rig.host.step("topk", Step::Stop).unwrap();
    assert!(op.providers().is_empty());
    rig.host.step("topk", Step::Start).unwrap();
    assert_eq!(op.providers(), ["topk"]);
    drop(op);
    assert_eq!(plans(&rig), 0.0);
}

#[test]
fn handles_that_outlive_their_host_fail_cleanly() {
    let rig = OpRig::plain();
    let (op, x, mut out) =
        (rig.op(), rig.stream.upload(&[1.0_f32]).unwrap(), rig.stream.alloc::<f32>(1).unwrap());
    let OpRig { stream, host, mut events, site: _site } = rig;
    drop(host);
    assert_eq!(
        *stream.call(&op, hotbay::args![&x, &mut out]).unwrap_err().code(),
        Code::UNAVAILABLE
    );
    assert!(
        events
            .until_the_end()
            .iter()
            .any(|event| event["plugin"] == "a" && event["to"] == "unloaded")
    );
}
