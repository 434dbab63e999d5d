//! Steps taken on request: out of order, too slow, called off, or panicking.

use std::fs::File;

use hotbay::{Code, Host, State, Step};
use hotbay_test_support::{Events, Fixture, Site, answer_of, block_on, stream_on, wait_until};
use serde_json::json;

use crate::unloading::mapped;
use crate::{Rig, assert_mentions, code};

const STEPS: [Step; 5] = [Step::Load, Step::Initialize, Step::Start, Step::Stop, Step::Unload];

/// A host that starts nothing by itself and has no probe, so that every fault reaches it.
fn by_hand(site: &Site, build: &Fixture) -> (Host, Events) {
    site.install("libfix.so", &build.bytes());
    Events::start(site.builder_without_trial().auto_start(false))
}

#[test]
fn only_the_tables_steps_are_taken() {
    let site = Site::new();
    let (host, mut events) = by_hand(&site, &Fixture::new(1));
    let mut state = State::Discovered;
    let walk = [
        (Step::Load, State::Loaded, &[][..]),
        (Step::Initialize, State::Initialized, &[Step::Unload]),
        (Step::Start, State::Running, &[Step::Unload]),
        (Step::Stop, State::Stopped, &[]),
        (Step::Start, State::Running, &[Step::Unload]),
        (Step::Stop, State::Stopped, &[]),
        (Step::Unload, State::Unloaded, &[Step::Start]),
        (Step::Load, State::Loaded, &[]),
        (Step::Unload, State::Unloaded, &[Step::Initialize]),
    ];
    for (step, after, also_legal) in walk {
        for wrong in STEPS.into_iter().filter(|other| *other != step && !also_legal.contains(other))
        {
            let refusal = host.step("fix", wrong).unwrap_err().illegal_transition().unwrap();
            assert_eq!((refusal.state, refusal.step), (state, wrong));
        }
        state = block_on(host.step_async("fix", step)).unwrap();
        assert_eq!((state, host.status().plugins[0].state), (after, after));
        assert_eq!(
            (host.is_ready(), mapped(&site)),
            (state == State::Running, usize::from(state != State::Unloaded))
        );
    }
    assert_eq!(events.all("state").len(), 2 * walk.len());
    assert_eq!(host.step("fxi", Step::Load).unwrap_err().help(), "did you mean \"fix\"?");
}

#[test]
fn a_stopped_backend_keeps_its_buffers_and_unloads_after_the_last() {
    let Rig { stream, host, site, .. } = Rig::fixture(json!({}), |_| Fixture::new(1));
    let buffer = stream.upload(&[1_u8, 2]).unwrap();
    host.step("fix", Step::Stop).unwrap();
    for error in [stream.download(&buffer).unwrap_err(), stream.alloc::<u8>(1).unwrap_err()] {
        assert_eq!(*error.code(), Code::UNAVAILABLE);
    }
    assert_eq!(host.accelerators().count(), 0);
    // A file that arrives meanwhile is taken up once it runs again.
    site.install("libfix.so", &Fixture::new(2).bytes());
    host.accelerators().refresh().unwrap();
    assert_eq!(host.status().plugins[0].state, State::Stopped);
    host.step("fix", Step::Start).unwrap();
    assert_eq!((stream.download(&buffer), answer_of(&stream)), (Ok(vec![1, 2]), Ok(2)));

    host.step("fix", Step::Stop).unwrap();
    let early =
        host.step_async("fix", Step::Unload).wait_timeout(std::time::Duration::from_millis(20));
    assert_eq!(*early.unwrap_err().code(), Code::TIMEOUT);
    host.accelerators().refresh().unwrap();
    let unloading = host.step_async("fix", Step::Unload);
    drop((buffer, stream));
    assert_eq!((unloading.wait(), mapped(&site)), (Ok(State::Unloaded), 0));
    host.reload("fix").unwrap();
    assert_eq!(answer_of(&stream_on(&host, "fix:0")), Ok(2));
}

#[test]
fn a_step_that_hangs_meets_its_deadline_or_is_cancelled() {
    for (index, place) in [(1, "initialize"), (2, "start"), (3, "stop")] {
        for expected in [Code::TIMEOUT, Code::CANCELLED] {
            let site = Site::new();
            let hang = site.path("hang");
            File::create(&hang).unwrap();
            let (host, _) = by_hand(&site, &Fixture::new(1).fault_while(&hang, place, "hang"));
            STEPS[..index].iter().for_each(|&step| _ = host.step("fix", step).unwrap());
            if expected == Code::TIMEOUT {
                site.configure(json!({ "timeout_seconds": 0.3 }));
                let _ = host.accelerators().refresh();
            }
            let task = host.step_async("fix", STEPS[index]);
            if expected == Code::CANCELLED {
                wait_until("it hangs", || hang.with_extension("reached").exists());
                task.cancel();
            }
            assert_eq!(*task.wait().unwrap_err().code(), expected, "{place}");
            assert_eq!(host.status().plugins[0].state, State::Failed);
            assert_eq!(host.step("fix", Step::Unload), Ok(State::Unloaded));
            // The plugin was told to give up, so it can be unmapped.
            wait_until("it is unmapped", || mapped(&site) == 0);
        }
    }
}

#[test]
fn a_panic_in_any_hook_is_an_error_with_its_message() {
    for place in [
        "validate",
        "initialize",
        "start",
        "devices",
        "alloc",
        "upload",
        "run",
        "launch",
        "stop",
        "drop",
    ] {
        let site = Site::new();
        let (host, mut events) =
            by_hand(&site, &Fixture::new(1).without_import().fault(place, "panic"));
        let _ = STEPS.iter().try_for_each(|&step| host.step("fix", step).map(drop));
        let error = events.all("error").pop().expect(place);
        assert_eq!(code(&error), "panic");
        assert_mentions(&error, &format!("scripted at {place}"));
        drop(host);
        assert_eq!(mapped(&site), 0, "{place}");
    }
}

#[test]
fn dropping_the_host_stops_and_unloads_everything() {
    let site = Site::with_cpu();
    site.install("libfix.so", &Fixture::new(1).fault("warn", "odd-machine").bytes());
    let (host, mut events) = site.host();
    assert_eq!((code(&events.all("warning")[0]), mapped(&site)), ("odd-machine", 2));
    drop(host);
    let events = events.until_the_end();
    for plugin in ["cpu", "fix"] {
        let states =
            events.iter().filter(|event| event["event"] == "state" && event["plugin"] == plugin);
        let states: Vec<_> = states.map(|event| event["to"].as_str().unwrap()).collect();
        assert_eq!(
            states.join(" "),
            "loading loaded initializing initialized starting running stopping stopped unloading unloaded"
        );
    }
    assert_eq!(mapped(&site), 0);
}
