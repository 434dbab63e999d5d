//! A build that goes wrong after it got in is rolled back, and one that is not to blame is not.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hotbay::{Code, Health, Matmul, MemoryKind, State, args};
use hotbay_test_support::{
    Fixture, Site, Switch, Traffic, answer_of, answered, stay_in_process, wait_until,
};
use serde_json::{Value, json};

use crate::wrong_builds::{multiply, thorough, wrong_product};
use crate::{Rig, assert_mentions, code, compile, list, listed, named_kernel, quiet};

/// Build 1 has served, and build 2 has taken over from `file`. A refresh is its only health check.
struct Rollout {
    rig: Rig,
    switch: Switch,
}

impl Rollout {
    /// Build 2 does `what` at `place` while the switch is on.
    fn new(config: Value, file: &str, place: &str, what: &str) -> Self {
        Self::of(config, file, |switch| {
            [Fixture::new(1), Fixture::new(2).fault_while(switch.path(), place, what)]
        })
    }

    fn of(config: Value, file: &str, builds: impl FnOnce(&Switch) -> [Fixture; 2]) -> Self {
        let site = Site::new();
        let switch = Switch::new(&site, "bad");
        let [old, new] = builds(&switch);
        site.configure(quiet(config));
        site.install("libfix.so", &old.bytes());
        let mut rig = Rig::start(site, "fix:0");
        rig.site.install(file, &new.bytes());
        rig.events.expect("swapped");
        rig.events.expect_state("unloaded");
        Self { rig, switch }
    }

    fn check_health(&self) {
        self.rig.host.accelerators().refresh().unwrap();
    }

    #[track_caller]
    fn assert_stays(&mut self) {
        (0..3).for_each(|_| self.check_health());
        let status = self.rig.status();
        assert_eq!(
            (status.serving.unwrap().version.minor, status.swaps, status.failed_swaps),
            (2, 1, 0)
        );
        assert_eq!(self.rig.site.run(&["quarantine", "list", "--json"]).exits(0).json(), json!([]));
    }
}

#[test]
fn a_build_that_turns_wrong_is_rolled_back_with_its_buffers_even_if_it_overwrote_the_old_one() {
    for file in ["libfix.so", "libnew.so"] {
        let config = json!({ "health_seconds": 0.02 });
        let Rollout { mut rig, switch } = Rollout::new(config, file, "arithmetic", "wrong");
        let (bad, weights) =
            (rig.status().serving.unwrap(), rig.stream.upload(&[7_u32; 100_000]).unwrap());
        assert!(rig.status().probation_left.is_some_and(|left| left.as_secs() > 400));
        let read_only =
            |mode| fs::set_permissions(rig.site.path("plugins"), fs::Permissions::from_mode(mode));
        read_only(0o555).unwrap();
        let before = fs::metadata(rig.site.path("plugins")).unwrap().modified().unwrap();
        // The traffic makes no `add`, which is all that goes wrong.
        let (traffic, _on) = (Traffic::on(&rig.host, "fix:0"), switch.on());

        let event = rig.events.expect("rolled-back");
        traffic.finish();
        let status = rig.status();
        assert_eq!((code(&event), &event["from_sha256"]), ("wrong-answer", &json!(bad.sha256)));
        assert_eq!(event["sha256"], json!(status.serving.as_ref().unwrap().sha256));
        assert_eq!((rig.answer(), rig.stream.download(&weights).unwrap()), (1, vec![7; 100_000]));
        assert_eq!(
            (status.health, status.rollbacks, status.probation_left),
            (Health::Healthy, 1, None)
        );
        assert_eq!((status.wanted, status.error.unwrap().code()), (Some(bad), &Code::QUARANTINED));
        let files = json!(rig.host.status().files);
        assert_eq!(
            (&listed(&files, file)["state"], code(listed(&files, file))),
            (&json!("rejected"), "quarantined")
        );
        let metrics = rig.host.status().to_prometheus();
        for line in ["rollbacks_total{plugin=\"fix\"} 1", "quarantined_builds{plugin=\"fix\"} 1"] {
            assert!(metrics.contains(line), "{metrics}");
        }
        assert_eq!(fs::metadata(rig.site.path("plugins")).unwrap().modified().unwrap(), before);
        read_only(0o755).unwrap();

        // It is not tried again, and a mended build is.
        assert_eq!(*rig.host.reload("fix").unwrap_err().code(), Code::QUARANTINED);
        rig.site.install(file, &Fixture::new(3).bytes());
        rig.events.expect_where("swapped", |event| event["version"] == "1.3.0");
        assert_eq!(rig.events.all("rolled-back").len(), 1);
    }
}

#[test]
fn the_quarantine_lasts_across_a_restart() {
    let rollout = Rollout::new(json!({}), "libnew.so", "arithmetic", "wrong");
    let on = rollout.switch.on();
    rollout.check_health();
    drop(on);
    let files = list(&rollout.rig.site);
    assert_eq!(listed(&files, "libfix.so")["state"], "running");
    assert_mentions(listed(&files, "libnew.so"), "it is quarantined: add of");
}

#[test]
fn a_health_check_finds_what_is_wrong_only_on_a_shape_in_use() {
    let defect = wrong_product(json!([["k", "==", 1777]]), json!({ "short": "k" }));
    let builds = |switch: &Switch| {
        [Fixture::new(1).only_f32(), Fixture::new(2).only_f32().defect_while(switch, defect)]
    };
    let Rollout { mut rig, switch } = Rollout::of(thorough(json!({})), "libfix.so", builds);
    let _on = switch.on();
    assert_eq!(multiply(&rig.stream, [1, 1777, 1]), [1776.0]);
    rig.host.accelerators().refresh().unwrap();
    assert_mentions(&rig.events.expect("rolled-back"), "k 1777");
    assert_eq!(multiply(&rig.stream, [1, 1777, 1]), [1777.0]);
}

#[test]
fn faults_in_the_programs_plain_calls_roll_back_without_waiting_for_a_health_check() {
    let Rollout { mut rig, switch } = Rollout::new(json!({}), "libfix.so", "answer", "fault");
    let _on = switch.on();
    assert!((0..3).all(|_| answer_of(&rig.stream).is_err()));
    assert_mentions(&rig.events.expect("rolled-back"), "3 calls on fix:0 failed");
    assert_eq!(rig.answer(), 1);
}

#[test]
fn known_answers_or_a_health_call_that_keep_faulting_roll_back() {
    for (place, what) in [("run", "fault"), ("queued", "fault"), ("health", "panic")] {
        let mut rollout = Rollout::new(json!({}), "libfix.so", place, what);
        let _on = rollout.switch.on();
        rollout.check_health();
        assert_mentions(&rollout.rig.events.expect("rolled-back"), place);
    }
}

#[test]
fn faults_that_the_programs_own_kernels_may_have_caused_blame_no_build() {
    let mut rollout = Rollout::new(json!({}), "libfix.so", "launch", "fault");
    let stream = rollout.rig.stream.clone();
    let (kernel, mut out) =
        (compile(&stream, &named_kernel("own")), stream.alloc::<u32>(1).unwrap());
    for _ in 0..5 {
        stream.run(&kernel, 1, args![&mut out]).unwrap();
        stream.fill(&mut out, Fixture::RUBBISH).unwrap();
        stream.synchronize().unwrap_err();
    }
    let on = rollout.switch.on();
    assert!((0..5).all(|_| answered(&stream, stream.run(&kernel, 1, args![&mut out])).is_err()));
    drop(on);
    rollout.assert_stays();

    // With no kernel in flight, the same failures are the build's.
    stream.synchronize().unwrap();
    for _ in 0..3 {
        stream.fill(&mut out, Fixture::RUBBISH).unwrap();
        stream.synchronize().unwrap_err();
    }
    rollout.rig.events.expect("rolled-back");
}

#[test]
fn a_slow_stuck_full_absent_or_lost_device_causes_no_rollback() {
    stay_in_process("a worker that hangs or loses its device is replaced");
    let troubles = [
        ("health", "hang"),
        ("wait_stream", "hang"),
        ("alloc", "out-of-memory"),
        ("run", "no-driver"),
        ("run", "device-lost"),
    ];
    for (place, what) in troubles {
        let mut rollout = Rollout::new(json!({}), "libfix.so", place, what);
        rollout.rig.site.configure(quiet(json!({ "timeout_seconds": 1 })));
        let _on = rollout.switch.on();
        rollout.assert_stays();
        assert!(what == "out-of-memory" || rollout.rig.status().health > Health::Healthy, "{what}");
    }
}

#[test]
fn an_outage_that_hits_both_builds_blames_neither_and_loads_the_old_one_only_once() {
    let builds = |switch: &Switch| {
        [1, 2].map(|answer| Fixture::new(answer).fault_while(switch.path(), "fill", "fault"))
    };
    let mut rollout = Rollout::of(json!({}), "libfix.so", builds);
    let on = rollout.switch.on();
    assert!((0..5).all(|_| answer_of(&rollout.rig.stream).is_err()));
    assert_mentions(&rollout.rig.events.expect("warning"), "it is not rolled back");
    rollout.assert_stays();
    assert!((0..5).all(|_| answer_of(&rollout.rig.stream).is_err()));
    drop(on);
    rollout.assert_stays();
    let loads =
        rollout.rig.events.all("state").into_iter().filter(|event| event["to"] == "loading");
    assert_eq!((loads.count(), rollout.rig.status().health), (3, Health::Healthy));
}

#[test]
fn an_outage_that_ends_while_the_old_build_starts_blames_neither() {
    let site = Site::new();
    let starting = Switch::new(&site, "starting");
    let builds = |outage: &Switch| {
        [
            Fixture::new(1).fault_while(starting.path(), "start", "hold"),
            Fixture::new(2).fault_while(outage.path(), "run", "fault"),
        ]
    };
    let mut rollout = Rollout::of(json!({}), "libfix.so", builds);
    let switched_on = (rollout.switch.on(), starting.on());
    let checked = rollout.rig.host.accelerators().refresh_async();
    starting.wait_for_arrival();
    drop(switched_on);
    checked.wait().unwrap();
    assert_mentions(&rollout.rig.events.expect("warning"), "works again");
    rollout.assert_stays();
}

#[test]
fn after_probation_only_a_wrong_answer_rolls_back_and_only_to_a_file() {
    let over = |file, place, what| {
        let rollout = Rollout::new(json!({ "probation_seconds": 0.05 }), file, place, what);
        wait_until("the probation is over", || rollout.rig.status().probation_left.is_none());
        rollout
    };
    for (file, place, what) in [("libnew.so", "run", "fault"), ("libfix.so", "arithmetic", "wrong")]
    {
        let mut rollout = over(file, place, what);
        let _on = rollout.switch.on();
        rollout.assert_stays();
        assert_eq!(rollout.rig.status().health, Health::Unhealthy);
    }
    let mut rollout = over("libnew.so", "arithmetic", "wrong");
    let _on = rollout.switch.on();
    rollout.check_health();
    rollout.rig.events.expect("rolled-back");
}

#[test]
fn a_probation_of_no_seconds_turns_rollback_off() {
    let config = json!({ "plugins": { "fix": { "probation_seconds": 0 } } });
    let mut rollout = Rollout::new(config, "libnew.so", "arithmetic", "wrong");
    let _on = rollout.switch.on();
    rollout.assert_stays();
}

#[test]
fn the_host_never_goes_back_to_a_build_that_was_removed_or_is_forbidden() {
    let changes: [fn(&Site); 2] = [
        |site| fs::remove_file(site.plugin("libfix.so")).unwrap(),
        |site| site.configure(quiet(json!({ "plugins": { "fix": { "version": ">=1.2" } } }))),
    ];
    for change in changes {
        let mut rollout = Rollout::new(json!({}), "libnew.so", "arithmetic", "wrong");
        change(&rollout.rig.site);
        rollout.check_health();
        let _on = rollout.switch.on();
        assert_eq!(*rollout.rig.host.roll_back("fix").unwrap_err().code(), Code::UNAVAILABLE);
        rollout.assert_stays();
    }
}

#[test]
fn two_bad_builds_in_a_row_go_back_to_the_last_trusted_one() {
    let Rollout { mut rig, switch } = Rollout::new(json!({}), "libfix.so", "answer", "fault");
    rig.deploy(&Fixture::new(3));
    rig.events.expect("swapped");
    rig.host.roll_back("fix").unwrap();
    assert!(rig.answer() == 2 && rig.status().probation_left.is_some());
    let _on = switch.on();
    assert!((0..3).all(|_| answer_of(&rig.stream).is_err()));
    rig.events.expect_where("rolled-back", |event| event["version"] == "1.1.0");
    assert_eq!((rig.answer(), rig.status().rollbacks), (1, 2));
}

#[test]
fn a_rollback_that_a_view_holds_up_quarantines_the_build_and_is_tried_again() {
    stay_in_process("a swap between workers makes no handover call");
    // With no handover a swap must copy, which it cannot do under a view.
    let builds =
        |_: &Switch| [Fixture::new(1).fault_after(0, "adopt", "unsupported"), Fixture::new(2)];
    let Rollout { mut rig, .. } =
        Rollout::of(json!({ "retry_seconds": 0.02 }), "libfix.so", builds);
    let mut buffer = rig.stream.context().alloc_in(MemoryKind::Pinned, 1).unwrap();
    rig.stream.write(&[5_u8], &mut buffer).unwrap();
    let view = buffer.view().unwrap();
    assert!(rig.host.roll_back("fix").unwrap_err().message().contains("view"));
    assert_eq!(code(&rig.events.expect("warning")), "quarantined");
    assert_eq!((rig.answer(), rig.status().warnings[0].code()), (2, &Code::QUARANTINED));
    drop(view);
    rig.events.expect("rolled-back");
    assert_eq!((rig.answer(), rig.stream.download(&buffer).unwrap()), (1, vec![5]));
}

#[test]
fn a_shape_that_only_the_bad_build_has_holds_up_the_rollback_but_not_the_quarantine() {
    let narrow = wrong_product(json!([["k", "==", 1777]]), json!("unsupported"));
    let builds = |_: &Switch| [Fixture::new(1).defect(narrow), Fixture::new(2)];
    let Rollout { rig, .. } = Rollout::of(json!({}), "libnew.so", builds);
    multiply(&rig.stream, [1, 1777, 1]);
    assert_eq!(*rig.host.roll_back("fix").unwrap_err().code(), Code::MISSING_CAPABILITY);
    assert_eq!(code(listed(&list(&rig.site), "libnew.so")), "quarantined");
}

#[test]
fn a_shape_that_faults_on_both_builds_blames_neither() {
    let defect = wrong_product(json!([["k", "==", 1777]]), json!("fault"));
    let builds =
        |switch: &Switch| [1, 2].map(|it| Fixture::new(it).defect_while(switch, defect.clone()));
    let mut rollout = Rollout::of(json!({}), "libfix.so", builds);
    let stream = rollout.rig.stream.clone();
    multiply(&stream, [1, 1777, 1]);
    let (x, mut out, _on) =
        (stream.alloc::<f32>(1777).unwrap(), stream.alloc::<f32>(1).unwrap(), rollout.switch.on());
    let mut multiply = || stream.matmul(Matmul::new(1, 1777, 1), &x, &x, &mut out);
    assert!((0..3).all(|_| answered(&stream, multiply()).is_err()));
    assert_mentions(&rollout.rig.events.expect("warning"), "it is not rolled back");
    rollout.assert_stays();
}

#[test]
fn a_file_is_rolled_back_to_the_built_in_backend() {
    let site = Site::new();
    let (host, mut events) =
        hotbay_test_support::Events::start(site.builder().builtin(true).watch(true));
    assert_eq!(*host.roll_back("cpu").unwrap_err().code(), Code::UNAVAILABLE);
    site.install("libcpu.so", &fs::read(hotbay_test_support::built_library("hotbay_cpu")).unwrap());
    events.expect("swapped");
    assert_eq!(host.roll_back("cpu").unwrap().sha256, None);
    assert_eq!(events.expect("rolled-back")["sha256"], json!(null));
    assert_eq!(host.status().files[0].state, State::Rejected);
    assert_eq!(*host.roll_back("cpus").unwrap_err().code(), Code::UNKNOWN_PLUGIN);
}
