//! Hangs force the overlaps that the ABI forbids. The fixture sees a broken rule in any test; here
//! the host is given every chance to break one.

use hotbay::{Code, MemoryKind};
use hotbay_test_support::{Background, Fixture, Site, Switch, stay_in_process, wait_until};
use serde_json::json;

use crate::unloading::mapped;
use crate::{Rig, compile, named_kernel, quiet};

/// A fixture that hangs once in `call`, and a host that soon gives up on a swap.
fn rig_that_hangs_in(call: &str) -> (Rig, Switch) {
    let site = Site::new();
    let hang = Switch::new(&site, "hang");
    let rig = Rig::manual(site, json!({}), Fixture::new(1).hang_once(&hang, call));
    rig.site.configure(quiet(json!({ "drain_seconds": 0.2, "timeout_seconds": 4 })));
    rig.host.accelerators().refresh().unwrap();
    (rig, hang)
}

impl Rig {
    /// Swaps until the host has decided. It may fail the swap or copy, but must break no rule.
    #[track_caller]
    fn try_to_swap(&self) -> hotbay::Task<hotbay::Swap> {
        self.deploy(&Fixture::new(2));
        let swap = self.host.reload_async("fix");
        wait_until("the swap is decided", || self.status().swaps + self.status().failed_swaps > 0);
        self.site.assert_rules_kept();
        swap
    }
}

#[test]
fn a_build_is_not_stopped_while_a_cancelled_rebuild_is_still_compiling() {
    let rig = Rig::manual_plain();
    rig.site.configure(quiet(json!({ "timeout_seconds": 4 })));
    let hang = Switch::new(&rig.site, "hang");
    let _kernel = compile(&rig.stream, &named_kernel("mine"));
    rig.deploy(&Fixture::new(2).hang_once(&hang, "compile-mine"));
    let (hanging, swap) = (hang.on(), rig.host.reload_async("fix"));
    hang.wait_for_arrival();
    swap.cancel();
    assert_eq!(*swap.wait().unwrap_err().code(), Code::CANCELLED);
    // The keeper has done all that it will do about that build by the end of this.
    rig.deploy(&Fixture::new(3));
    rig.host.reload("fix").unwrap();
    rig.site.assert_rules_kept();
    assert_eq!((rig.answer(), mapped(&rig.site)), (3, 2));
    drop(hanging);
    wait_until("the cancelled build is unmapped", || mapped(&rig.site) == 1);
}

#[test]
fn no_handover_begins_while_a_view_is_asking_for_its_address() {
    stay_in_process("a swap between workers makes no handover call");
    let (rig, hang) = rig_that_hangs_in("host_address");
    let mut buffer = rig.stream.context().alloc_in::<u32>(MemoryKind::Pinned, 1).unwrap();
    rig.stream.write(&[7], &mut buffer).unwrap();
    let hanging = hang.on();
    let viewer = Background::start(move || buffer.view().map(|view| view[0]));
    hang.wait_for_arrival();
    let swap = rig.try_to_swap();
    assert_eq!(rig.answer(), 1, "memory that is being viewed can be neither lent nor copied");
    drop(hanging);
    assert_eq!((viewer.join(), swap.wait().is_err()), (Ok(7), true));
    assert_eq!(rig.host.reload("fix").unwrap().bytes_copied, 0);
}

/// Has `check` hang in an op of its known answers, and swaps meanwhile.
fn swap_beside_known_answers(check: impl FnOnce(&Rig) -> Background<hotbay::Result<()>>) {
    let (rig, hang) = rig_that_hangs_in("run");
    let (stock, hanging) = (rig.stock(), hang.on());
    let check = check(&rig);
    hang.wait_for_arrival();
    let swap = rig.try_to_swap();
    rig.assert_intact(&stock);
    drop(hanging);
    check.join().unwrap();
    let serving = if swap.wait().is_ok() { 2 } else { 1 };
    assert_eq!(rig.answer(), serving);
    assert_eq!(rig.host.reload("fix").unwrap().bytes_copied, 0);
    rig.assert_intact(&stock);
}

#[test]
fn no_handover_begins_while_a_health_check_has_work_on_the_device() {
    swap_beside_known_answers(|rig| {
        let refresh = rig.host.accelerators().refresh_async();
        Background::start(move || refresh.wait())
    });
}

#[test]
fn no_handover_begins_while_the_program_checks_known_answers() {
    swap_beside_known_answers(|rig| {
        let accelerator = rig.stream.context().accelerator().clone();
        Background::start(move || accelerator.check_known_answers().map(drop))
    });
}

#[test]
fn views_and_known_answers_wait_for_a_handover_that_has_begun() {
    stay_in_process("a swap between workers makes no handover call");
    let site = Site::new();
    let hold = Switch::new(&site, "hold");
    let config = json!({ "drain_seconds": 1e6, "health_seconds": 0.001 });
    let rig =
        Rig::manual(site, config, Fixture::new(1).fault_while(hold.path(), "describe", "hold"));
    let buffer = rig.stream.context().alloc_in::<u32>(MemoryKind::Pinned, 1).unwrap();
    let (stream, accelerator) = (rig.stream.clone(), rig.stream.context().accelerator().clone());
    let (holding, swap) = (hold.on(), rig.host.reload_async("fix"));
    hold.wait_for_arrival();
    let calls = [
        Background::start(move || buffer.view().map(drop)),
        Background::start(move || accelerator.check_known_answers().map(drop)),
        Background::start(move || stream.upload(&[1_u8]).map(drop)),
    ];
    let are_blocked = calls.each_ref().map(Background::blocks);
    assert!(are_blocked[1] && are_blocked[2], "only a view may do without the backend");
    drop(holding);
    assert_eq!(calls.map(Background::join), [Ok(()), Ok(()), Ok(())]);
    assert_eq!(swap.wait().unwrap().bytes_copied, 0);
    rig.site.assert_rules_kept();
}
