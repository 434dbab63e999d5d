//! Rebuilding kernels for a new build holds no stream, and each kernel has its own deadline.

use hotbay::{Code, Kernel, args};
use hotbay_test_support::{Background, Fixture, Site, Switch, wait_until};
use serde_json::json;

use crate::{Rig, compile, named_kernel, quiet};

impl Rig {
    #[track_caller]
    fn assert_all_run(&self, kernels: &[Kernel]) {
        for kernel in kernels {
            let mut out = self.stream.alloc_zeroed::<u32>(1).unwrap();
            self.stream.run(kernel, 1, args![&mut out]).unwrap();
            assert_eq!(self.stream.download(&out).unwrap(), [5]);
        }
    }
}

#[test]
fn streams_go_on_during_every_rebuild_though_new_kernels_keep_coming() {
    let config = json!({ "timeout_seconds": 1e6, "drain_seconds": 1e6 });
    let rig = Rig::manual(Site::new(), config, Fixture::new(1));
    let names: Vec<_> = (0..10).map(|number| format!("k{number}")).collect();
    let hangs: Vec<_> = names.iter().map(|name| Switch::new(&rig.site, name)).collect();
    let hang_at = |build: Fixture, (name, hang)| build.hang_once(hang, &format!("compile-{name}"));
    rig.deploy(&names.iter().zip(&hangs).fold(Fixture::new(2), hang_at));
    let hanging: Vec<_> = hangs.iter().map(Switch::on).collect();
    let mut buffer = rig.stream.alloc::<u32>(1).unwrap();
    let first = compile(&rig.stream, &named_kernel(&names[0]));

    // Each time the new build compiles a kernel, the program brings one more. The host may hold
    // that call until the swap is over, which ends the chase.
    let swap = rig.host.reload_async("fix");
    let (swap, mut later) = (Background::start(move || swap.wait()), Vec::new());
    for (round, (hang, hanging)) in hangs.iter().zip(hanging).enumerate() {
        wait_until("the next rebuild", || hang.arrivals() > 0 || swap.has_returned());
        rig.stream.fill(&mut buffer, round as u32).unwrap();
        assert_eq!(rig.stream.download(&buffer).unwrap(), [round as u32]);
        if let Some(name) = names.get(round + 1).filter(|_| hang.arrivals() > 0) {
            let (stream, source) = (rig.stream.clone(), named_kernel(name));
            let next = Background::start(move || compile(&stream, &source));
            next.blocks();
            later.push(next);
        }
        drop(hanging);
    }
    swap.join().unwrap();
    assert_eq!((rig.answer(), hangs[0].arrivals()), (2, 1));
    rig.assert_all_run(&later.into_iter().map(Background::join).chain([first]).collect::<Vec<_>>());
}

#[test]
fn the_deadline_is_for_each_kernel_and_not_for_all_together() {
    let rig = Rig::manual_plain();
    let kernels: Vec<_> = (0..13).map(|_| compile(&rig.stream, &named_kernel("mine"))).collect();
    // Each takes a quarter of a second.
    rig.site.configure(quiet(json!({ "timeout_seconds": 3 })));
    rig.deploy(&Fixture::new(2).fault("compile-mine", "slow"));
    rig.host.reload("fix").unwrap();
    assert_eq!(rig.answer(), 2);
    rig.assert_all_run(&kernels);
}

#[test]
fn one_kernel_that_outlasts_the_deadline_fails_the_swap() {
    let mut rig = Rig::manual_plain();
    let (kernel, hang) =
        (compile(&rig.stream, &named_kernel("mine")), Switch::new(&rig.site, "hang"));
    rig.site.configure(quiet(json!({ "timeout_seconds": 3 })));
    rig.deploy(&Fixture::new(2).hang_once(&hang, "compile-mine"));
    let (hanging, swap) = (hang.on(), rig.host.reload_async("fix"));
    assert_eq!(crate::code(&rig.events.expect("swap-failed")), "timeout");
    assert_eq!((hang.arrivals(), rig.answer()), (1, 1));
    drop(hanging);
    assert_eq!(*swap.wait().unwrap_err().code(), Code::TIMEOUT);
    rig.assert_all_run(&[kernel]);
}
