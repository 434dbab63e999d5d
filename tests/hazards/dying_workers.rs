//! An isolated backend crashes, hangs or writes garbage. Only its unfinished work is lost.

use std::fs;

use hotbay::{Code, ErrorKind, Health, KernelSource, MemoryKind, Step, args};
use hotbay_test_support::{Brake, Fixture, Switch, answer_of, block_on, signal, wait_until};
use serde_json::json;

use crate::unloading::mapped_here;
use crate::{Rig, assert_mentions, code, compile, named_kernel};

#[track_caller]
fn assert_fails_with<T: std::fmt::Debug>(outcome: hotbay::Result<T>, expected: Code) {
    assert_eq!(*outcome.unwrap_err().code(), expected);
}

#[test]
fn after_any_death_every_handle_works_and_the_event_says_what_happened() {
    let deaths = [
        ("last-words", "(SIGSEGV)"),
        ("last-words", "it printed \"scripted at answer\""),
        ("abort", "(SIGABRT)"),
        ("abort-on-thread", "(SIGABRT)"),
        ("exit", "exit status: 3"),
        ("device-lost", "lost its device (scripted at answer)"),
    ];
    for (what, words) in deaths {
        let (mut rig, switch) =
            Rig::isolated(json!({}), |it| Fixture::new(1).fault_when_armed(it, "answer", what));
        let (stock, idle, first) = (rig.stock(), rig.new_stream(), rig.status().worker_pid);
        let kernel = compile(&rig.stream, &named_kernel("mine"));
        let mut pinned = idle.context().alloc_in::<u32>(MemoryKind::Pinned, 1).unwrap();
        let earlier = idle.record().unwrap();
        earlier.wait().unwrap();
        let mut view = pinned.view_mut().unwrap();

        switch.arm();
        assert_fails_with(answer_of(&rig.stream), Code::BACKEND_CRASHED);
        let crashed = rig.events.expect("crashed");
        assert_eq!(code(&crashed), "backend-crashed");
        assert_mentions(&crashed, words);
        assert_eq!(rig.events.expect("recovered")["buffers_lost"], 0);

        view[0] = 9;
        drop(view);
        assert_eq!(
            (idle.synchronize(), earlier.wait(), idle.download(&pinned)),
            (Ok(()), Ok(()), Ok(vec![9]))
        );
        rig.stream.run(&kernel, 1, args![&mut pinned]).unwrap();
        assert_eq!((pinned.view().unwrap()[0], rig.answer()), (5, 1));
        rig.assert_intact(&stock);
        let status = rig.status();
        assert!(status.worker_pid.is_some() && status.worker_pid != first);
        assert_eq!((status.crashes, status.generation, status.health), (1, 1, Health::Healthy));
        assert!(
            rig.host.status().to_prometheus().contains("hotbay_crashes_total{plugin=\"fix\"} 1")
        );
        assert_eq!(
            (mapped_here(&rig.site), rig.site.workers().len(), rig.host.is_live()),
            (0, 1, true)
        );
    }
}

#[test]
fn only_unfinished_work_fails_and_so_does_all_that_comes_from_it() {
    let (mut rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1));
    let (busy, follower, reader) = (rig.new_stream(), rig.new_stream(), rig.new_stream());
    let [mut finished, mut unfinished, mut derived] =
        [(); 3].map(|()| reader.upload(&[1_u32; 4]).unwrap());
    busy.fill(&mut finished, 2).unwrap();
    let before = busy.record().unwrap();
    before.wait().unwrap();
    let _brake = Brake::on(&busy);
    busy.fill(unfinished.slice_mut(..2).unwrap(), 3).unwrap();
    follower.copy(&unfinished, &mut derived).unwrap();
    let (after, future) = (busy.record().unwrap(), follower.synchronize_async());

    assert_eq!(rig.kill_worker()["buffers_lost"], 0);
    assert_mentions(&rig.events.all("crashed")[0], "SIGKILL");
    assert_fails_with(block_on(future), Code::BACKEND_CRASHED);
    assert_fails_with(after.wait(), Code::BACKEND_CRASHED);
    assert_fails_with(busy.synchronize(), Code::BACKEND_CRASHED);
    assert_eq!(
        (before.wait(), busy.synchronize(), follower.synchronize()),
        (Ok(()), Ok(()), Ok(()))
    );
    assert_eq!(reader.download(&finished).unwrap(), [2; 4]);
    assert_eq!(reader.download(unfinished.slice(2..).unwrap()).unwrap(), [1; 2]);
    assert_fails_with(reader.download(&unfinished), Code::BACKEND_CRASHED);
    assert_fails_with(reader.download(&derived), Code::BACKEND_CRASHED);

    busy.fill(unfinished.slice_mut(..2).unwrap(), 3).unwrap();
    follower.copy(&unfinished, &mut derived).unwrap();
    assert_eq!(reader.download(&derived).unwrap(), [3, 3, 1, 1]);
}

#[test]
fn work_that_makes_no_progress_has_its_worker_killed() {
    let (mut rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1));
    let _brake = Brake::on(&rig.stream);
    rig.site
        .configure(crate::quiet(json!({ "plugins": { "fix": { "work_timeout_seconds": 0.1 } } })));
    rig.host.accelerators().refresh().unwrap();
    let error = rig.stream.synchronize().unwrap_err();
    assert_eq!((error.code(), error.kind()), (&Code::BACKEND_CRASHED, ErrorKind::Unavailable));
    assert_mentions(&rig.events.expect("crashed"), "made no progress");
    rig.site.configure(crate::quiet(json!({})));
    rig.host.accelerators().refresh().unwrap();
    assert_eq!((rig.answer(), rig.status().generation), (1, 1));
}

#[test]
fn a_hang_is_found_when_two_streams_wait_for_each_other() {
    let (rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1));
    let (other, mut buffer) = (rig.new_stream(), rig.stream.alloc::<u8>(4).unwrap());
    let _brake = Brake::on(&rig.stream);
    for stream in [&rig.stream, &other, &rig.stream] {
        stream.fill(&mut buffer, 1).unwrap();
    }
    rig.site.configure(crate::quiet(json!({ "work_timeout_seconds": 0.1 })));
    rig.host.accelerators().refresh().unwrap();
    assert_fails_with(other.synchronize(), Code::BACKEND_CRASHED);
}

#[test]
fn a_start_that_calls_its_own_failure_cancelled_is_a_failure_like_any_other() {
    let build = |it: &Switch| Fixture::new(1).fault_while(it.path(), "start", "cancelled");
    let (mut rig, switch) = Rig::isolated(json!({}), build);
    let _on = switch.on();
    assert!(signal(rig.status().worker_pid.unwrap(), libc::SIGKILL));
    assert_mentions(&rig.events.expect("error"), "no new worker could be started");
}

#[test]
fn a_worker_that_has_stopped_answering_is_killed_by_the_next_health_check() {
    let (mut rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1));
    let stock = rig.stock();
    rig.site.configure(json!({ "timeout_seconds": 2, "health_seconds": 0.01 }));
    rig.host.accelerators().refresh().unwrap();
    assert!(signal(rig.status().worker_pid.unwrap(), libc::SIGSTOP));
    assert_mentions(&rig.events.expect("crashed"), "took over 2s");
    rig.events.expect("recovered");
    rig.assert_intact(&stock);
}

#[test]
fn an_allocation_does_not_wait_for_ever_for_a_worker_that_only_adopts() {
    let (mut rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1).without_import());
    rig.site.configure(crate::quiet(json!({ "timeout_seconds": 3, "work_timeout_seconds": 3 })));
    rig.host.accelerators().refresh().unwrap();
    let worker = rig.status().worker_pid.unwrap();
    assert!(signal(worker, libc::SIGSTOP));
    wait_until("it has stopped", || {
        fs::read_to_string(format!("/proc/{worker}/status")).unwrap().contains("(stopped)")
    });
    let allocated = rig.stream.context().alloc::<u8>(12_345);
    assert_fails_with(allocated, Code::BACKEND_CRASHED);
    assert_mentions(&rig.events.expect("crashed"), "took over 3s on a call");
}

#[test]
fn a_worker_that_writes_garbage_is_killed_and_harms_nothing() {
    for what in ["garbage-in-socket", "garbage-in-lanes", "zeros-in-lanes"] {
        let (mut rig, switch) =
            Rig::isolated(json!({}), |it| Fixture::new(1).fault_when_armed(it, "answer", what));
        let (stock, idle) = (rig.stock(), rig.new_stream());
        switch.arm();
        // The call may have been finished before the garbage was found.
        match answer_of(&rig.stream) {
            Ok(answer) => assert_eq!((answer, what), (1, "garbage-in-socket")),
            failed => assert_fails_with(failed, Code::BACKEND_CRASHED),
        }
        let crashed = rig.events.expect("crashed");
        // The worker may find a spoilt lane before the host does.
        let words =
            if crashed.to_string().contains("SIGABRT") { "written over" } else { "wrote garbage" };
        assert_mentions(&crashed, words);
        rig.events.expect("recovered");
        assert_eq!((answer_of(&idle), rig.answer()), (Ok(1), 1));
        rig.assert_intact(&stock);
    }
}

#[test]
fn a_frozen_buffer_cannot_be_written_over_by_any_worker() {
    let build = |it: &Switch| Fixture::new(1).fault_when_armed(it, "answer", "garbage-in-buffers");
    let (mut rig, switch) = Rig::isolated(json!({}), build);
    let values: Vec<u32> = (0..40_000).collect();
    // The small one shares a page until it is frozen.
    let mut other = rig.stream.upload(&[1_u32; 3]).unwrap();
    let frozen =
        [3, 40_000].map(|len| rig.stream.upload(&values[..len]).unwrap().freeze().unwrap());
    for worker in ["first", "after a death", "after a swap"] {
        match worker {
            "after a death" => drop(rig.kill_worker()),
            "after a swap" => drop(rig.host.reload("fix").unwrap()),
            _ => {}
        }
        rig.stream.copy(&frozen[0], &mut other).unwrap();
        assert_eq!(rig.stream.download(&other).unwrap(), [0, 1, 2]);
        switch.arm();
        rig.answer();
        assert_eq!(rig.stream.download(&other).unwrap(), [0xA5A5_A5A5; 3], "{worker}");
        for buffer in &frozen {
            assert!(rig.stream.download(buffer).unwrap() == values[..buffer.len()], "{worker}");
        }
    }
    // Their pages can be written again once they are another buffer's.
    drop(frozen);
    let mut again = rig.stream.alloc::<u32>(40_000).unwrap();
    rig.stream.fill(&mut again, 7).unwrap();
    assert_eq!((rig.stream.download(&again).unwrap()[0], rig.status().crashes), (7, 1));
}

#[test]
fn a_backend_with_only_a_handover_keeps_its_buffers_and_is_warned_of_its_limit() {
    let (mut rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1).without_import());
    assert!(
        rig.status().warnings.iter().any(|it| it.message().contains("memory limit does not hold"))
    );
    let stock = rig.stock();
    assert_eq!(rig.kill_worker()["buffers_lost"], 0);
    rig.assert_intact(&stock);
    assert_eq!(rig.host.reload("fix").unwrap().bytes_copied, 0);
    rig.assert_intact(&stock);
}

#[test]
fn buffers_in_a_workers_own_memory_are_lost_until_they_are_written_again() {
    let (mut rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1).with_own_memory());
    assert!(rig.status().warnings.iter().any(|it| it.message().contains("a crash loses them")));
    let stream = rig.stream.clone();
    let [mut first, mut second] = [(); 2].map(|()| stream.upload(&[1.0_f32; 4]).unwrap());
    assert_fails_with(stream.context().alloc_in::<u8>(MemoryKind::Pinned, 1), Code::UNSUPPORTED);
    let recovered = rig.kill_worker();
    assert_eq!((&recovered["buffers_kept"], &recovered["buffers_lost"]), (&json!(0), &json!(2)));

    assert_fails_with(stream.download(&first), Code::BUFFER_LOST);
    assert_fails_with(stream.copy(&first, &mut second), Code::BUFFER_LOST);
    stream.write(&[2.0; 4], &mut first).unwrap();
    assert_fails_with(stream.axpy(1.0, &first, &mut second), Code::BUFFER_LOST);
    stream.fill(second.slice_mut(..2).unwrap(), 3.0).unwrap();
    for _ in ["before a swap", "after it"] {
        assert_eq!(stream.download(&first).unwrap(), [2.0; 4]);
        assert_eq!(stream.download(second.slice(..2).unwrap()).unwrap(), [3.0; 2]);
        assert_fails_with(stream.download(&second), Code::BUFFER_LOST);
        assert_eq!(rig.host.reload("fix").unwrap().bytes_copied, 32);
    }
}

#[test]
fn repeated_deaths_back_off() {
    let (mut rig, _) = Rig::isolated(json!({ "retry_seconds": 12.8 }), |_| Fixture::new(1));
    let waits = [(); 6].map(|()| rig.kill_worker()["seconds"].as_f64().unwrap());
    assert!(waits[3] >= 0.1 && waits[4] >= 0.2 && waits[5] >= 0.4, "{waits:?}");
    assert_eq!(rig.answer(), 1);
}

#[test]
fn while_no_worker_can_start_calls_fail_at_once_and_the_buffers_wait() {
    let build = |it: &Switch| Fixture::new(1).fault_while(it.path(), "initialize", "no-driver");
    let (mut rig, switch) = Rig::isolated(json!({ "retry_seconds": 0.5 }), build);
    let (stock, outage) = (rig.stock(), switch.on());
    assert!(signal(rig.status().worker_pid.unwrap(), libc::SIGKILL));
    assert_mentions(&rig.events.expect("error"), "no new worker could be started");
    assert_eq!(answer_of(&rig.stream).unwrap_err().code().as_str(), "no-driver");
    rig.events.expect_where("health", |event| event["to"] == "unhealthy");
    drop(outage);
    rig.events.expect("recovered");
    rig.assert_intact(&stock);
    wait_until("it is healthy", || {
        rig.host.accelerators().refresh().unwrap();
        rig.status().health == Health::Healthy
    });
}

#[test]
fn a_worker_that_dies_while_stopped_or_whose_copy_was_cleaned_away_is_replaced() {
    let (mut rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1));
    let stock = rig.stock();
    rig.host.step("fix", Step::Stop).unwrap();
    fs::remove_dir_all(rig.site.path("tmp")).unwrap();
    rig.kill_worker();
    rig.host.step("fix", Step::Start).unwrap();
    rig.assert_intact(&stock);
}

/// Build 2 has replaced build 1, and does `what` at the next answer once the switch is armed.
fn on_probation(what: &str) -> (Rig, Switch) {
    let (rig, switch) = Rig::isolated(json!({}), |_| Fixture::new(1));
    rig.deploy(&Fixture::new(2).fault_when_armed(&switch, "answer", what));
    rig.host.reload("fix").unwrap();
    (rig, switch)
}

#[test]
fn in_probation_a_crash_that_is_the_builds_own_rolls_back() {
    let (mut rig, switch) = on_probation("segfault");
    let stock = rig.stock();
    switch.arm();
    assert_eq!(answer_of(&rig.stream).unwrap_err().kind(), ErrorKind::Fault);
    assert_mentions(&rig.events.expect("rolled-back"), "SIGSEGV");
    assert_eq!(rig.answer(), 1);
    rig.assert_intact(&stock);
}

#[test]
fn a_kill_or_a_crash_in_the_programs_kernel_rolls_nothing_back() {
    let (mut rig, _) = on_probation("segfault");
    rig.kill_worker();
    let wild =
        compile(&rig.stream, &KernelSource::map("out = *(volatile u32 *)8").output::<u32>("out"));
    rig.stream.run(&wild, 1, args![&mut rig.stream.alloc::<u32>(1).unwrap()]).unwrap();
    let error = rig.stream.synchronize().unwrap_err();
    assert!(
        error.kind() != ErrorKind::Fault && error.help().contains("check its indices"),
        "{error:?}"
    );
    rig.events.expect("recovered");
    // The keeper takes its orders in turn, so it has weighed both deaths by the end of this one.
    rig.host.accelerators().refresh().unwrap();
    assert_eq!((rig.answer(), rig.status().rollbacks, rig.status().crashes), (2, 0, 2));
}

#[test]
fn a_build_that_crashes_its_first_worker_is_refused() {
    let (rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1));
    for place in ["initialize", "start", "run", "import"] {
        rig.deploy(&Fixture::new(2).fault(place, "segfault"));
        assert_fails_with(rig.host.reload("fix"), Code::BACKEND_CRASHED);
        assert_eq!((rig.answer(), rig.status().crashes, rig.site.workers().len()), (1, 0, 1));
    }
}
