//! Whatever goes wrong in a swap, the old generation serves on and every buffer is intact.

use std::fs::{self, File};

use hotbay::{Buffer, Code, MemoryKind, args};
use hotbay_test_support::{
    CPlugin, Fixture, Site, Traffic, answer_of, stay_in_process, stream_on, wait_until,
};
use serde_json::json;

use crate::{Rig, assert_mentions, code, compile, named_kernel};

fn contents(index: u32) -> Vec<u32> {
    (0..1 + index * index * 1000).map(|n| n ^ index).collect()
}

impl Rig {
    /// Twelve buffers, from 4 bytes to 484 KB.
    pub(crate) fn stock(&self) -> Vec<Buffer<u32>> {
        (0..12).map(|index| self.stream.upload(&contents(index)).unwrap()).collect()
    }

    #[track_caller]
    pub(crate) fn assert_intact(&self, stock: &[Buffer<u32>]) {
        for (index, buffer) in (0..).zip(stock) {
            assert!(self.stream.download(buffer).unwrap() == contents(index), "buffer {index}");
        }
    }
}

#[test]
fn a_fault_at_any_step_changes_nothing() {
    stay_in_process("a swap between workers makes no handover call");
    let mut rig = Rig::fixture(json!({ "retry_seconds": 1e6 }), |site| {
        Fixture::new(1).fault_while(&site.path("mute"), "describe", "fault")
    });
    let (stock, traffic) = (rig.stock(), Traffic::on(&rig.host, "fix:0"));
    let kernel = compile(&rig.stream, &named_kernel("mine"));
    let mut pinned = rig.stream.context().alloc_in::<u32>(MemoryKind::Pinned, 1).unwrap();
    let event = rig.stream.record().unwrap();

    let new = || Fixture::new(2);
    let copying = || new().fault("adopt", "unsupported");
    let lacking = |capabilities| new().script("devices", json!([{ "capabilities": capabilities }]));
    let cases = [
        (new().fault("validate", "no-driver"), "no-driver", "validate"),
        (new().fault("initialize", "panic"), "panic", "initialize"),
        (new().fault("start", "fault"), "backend-fault", "start"),
        (new().fault("devices", "fault"), "backend-fault", "devices"),
        (new().fault("run", "fault"), "backend-fault", "run"),
        (
            new().script("devices", json!([{ "stable_id": "another" }])),
            "missing-capability",
            "device fix:0",
        ),
        (lacking(json!({ "pinned_memory": false })), "missing-capability", "pinned_memory"),
        (lacking(json!({ "ops": ["add"] })), "missing-capability", "matmul"),
        (new().fault("supports-matmul-f32", "fault"), "missing-capability", "matmul from f32"),
        (new().script("kernels", json!(false)), "missing-capability", "jit"),
        (new().fault("compile-mine", "fault"), "backend-fault", "rebuilding a kernel"),
        (new().fault_after(2, "create_stream", "fault"), "backend-fault", "create_stream"),
        (new().fault("adopt", "abort"), "probe-crashed", "while swapping"),
        (new().fault("describe", "abort"), "probe-crashed", "while swapping"),
        (new().fault_after(0, "adopt", "fault"), "backend-fault", "handing a buffer over"),
        (new().fault_after(7, "adopt", "panic"), "panic", "handing a buffer over"),
        (copying().script("memory_limit", json!(500_000)), "out-of-memory", "copying a buffer"),
        (
            new().fault_after(7, "adopt", "unsupported").script("memory_limit", json!(900_000)),
            "out-of-memory",
            "copying a buffer",
        ),
        (new(), "backend-fault", "describe"),
    ];
    let in_c = || CPlugin::new(2).manifest("id", json!("fix"));
    let before_it_runs = [
        (in_c().define("CONSTRUCTOR", "abort()").bytes(), "probe-crashed", "while loading"),
        (
            in_c().define("ANSWER", "sibling_answer()").bytes(),
            "missing-dependency",
            "sibling_answer",
        ),
        (in_c().define("EXTRA_TABLE_BYTES", "8").bytes(), "abi-mismatch", "hotbay.device/1"),
    ];
    let cases = cases.into_iter().map(|(build, expected, words)| (build.bytes(), expected, words));
    for (build, expected, words) in before_it_runs.into_iter().chain(cases) {
        if words == "describe" {
            File::create(rig.site.path("mute")).unwrap();
        }
        rig.site.install("libfix.so", &build);
        let failed = rig.events.expect("swap-failed");
        assert_eq!(code(&failed), expected, "{failed}");
        assert_mentions(&failed, words);
        rig.events.expect_state("unloaded");
        assert_eq!(rig.answer(), 1);
        rig.assert_intact(&stock);
        traffic.goes_on();
    }
    assert_eq!(rig.events.all("retained"), [] as [serde_json::Value; 0]);

    fs::remove_file(rig.site.path("mute")).unwrap();
    assert_eq!(rig.host.reload("fix").unwrap().bytes_copied, 0);
    assert_eq!(rig.answer(), 2);
    rig.assert_intact(&stock);
    rig.stream.run(&kernel, 1, args![&mut pinned]).unwrap();
    assert_eq!((pinned.view().unwrap()[0], event.is_done()), (5, Ok(true)));
    traffic.finish();
}

#[test]
fn a_fault_in_the_old_generation_after_the_commit_loses_nothing() {
    for place in ["free", "stop", "drop"] {
        let mut rig = Rig::fixture(json!({}), |site| {
            Fixture::new(1).fault_while(&site.path("on"), place, "panic")
        });
        let stock = rig.stock();
        File::create(rig.site.path("on")).unwrap();
        rig.deploy(&Fixture::new(2));
        rig.swaps_to(2);
        rig.events.expect_state("unloaded");
        rig.assert_intact(&stock);
    }
}

#[test]
fn a_backend_that_declines_the_handover_gets_copies() {
    stay_in_process("a swap between workers makes no handover call");
    let mut rig = Rig::plain();
    let (stock, traffic) = (rig.stock(), Traffic::on(&rig.host, "fix:0"));
    let values: Vec<u32> = (0..5_000_000).collect();
    let large = rig.stream.upload(&values).unwrap();
    rig.deploy(&Fixture::new(2).fault_after(5, "adopt", "unsupported"));
    assert!(rig.swaps_to(2)["bytes_copied"].as_u64() > Some(20_000_000));
    rig.events.expect_state("unloaded");
    rig.assert_intact(&stock);
    assert!(rig.stream.download(&large).unwrap() == values);
    traffic.finish();
}

#[test]
fn a_view_blocks_only_a_swap_that_would_copy_it() {
    stay_in_process("a swap between workers makes no handover call");
    let mut rig = Rig::fixture(json!({ "retry_seconds": 0.05 }), |_| Fixture::new(1));
    let mut buffer = rig.stream.context().alloc_in::<u8>(MemoryKind::Unified, 1 << 20).unwrap();
    let mut view = buffer.view_mut().unwrap();
    rig.deploy(&Fixture::new(2));
    rig.swaps_to(2);
    rig.events.expect_state("unloaded");
    view.fill(3);
    rig.deploy(&Fixture::new(3).fault("adopt", "unsupported"));
    assert_mentions(&rig.events.expect("swap-failed"), "view");
    drop(view);
    rig.swaps_to(3);
    assert!(buffer.view().unwrap().iter().all(|&byte| byte == 3));
}

#[test]
fn a_call_that_never_returns_fails_the_swap_and_stalls_no_other_stream() {
    let site = Site::new();
    site.configure(json!({ "drain_seconds": 1e6 }));
    let hang = site.path("hang");
    site.install("libfix.so", &Fixture::new(1).fault_while(&hang, "answer", "hang").bytes());
    let (host, mut events) = hotbay_test_support::Events::start(site.builder());
    let (stuck, traffic) = (stream_on(&host, "fix:0"), Traffic::on(&host, "fix:0"));
    File::create(&hang).unwrap();
    let caller = stuck.clone();
    let call = std::thread::spawn(move || answer_of(&caller));
    wait_until("the call hangs", || hang.with_extension("reached").exists());

    // This swap has no deadline, so traffic goes on only because the gates have reopened.
    site.install("libfix.so", &Fixture::new(2).bytes());
    let endless = host.reload_async("fix");
    events.expect_state("running");
    (0..50).for_each(|_| traffic.goes_on());
    let waited = stuck.synchronize_timeout(std::time::Duration::from_millis(5));
    assert_eq!(*waited.unwrap_err().code(), Code::TIMEOUT, "a wait keeps its own deadline");
    endless.cancel();
    assert_eq!(*endless.wait().unwrap_err().code(), Code::CANCELLED);

    site.configure(json!({ "drain_seconds": 0.2, "retry_seconds": 1e6 }));
    assert_eq!(*host.reload("fix").unwrap_err().code(), Code::TIMEOUT);
    assert_eq!(code(&events.expect("swap-failed")), "timeout");
    fs::remove_file(&hang).unwrap();
    assert_eq!(call.join().unwrap(), Ok(1));
    site.configure(json!({}));
    host.reload("fix").unwrap();
    traffic.finish();
}
