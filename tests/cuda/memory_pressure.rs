//! Running out of memory fails one call, and the pool never stands in the way.

use hotbay::Code;
use hotbay_plugin_api::{Health, MemoryKind};
use hotbay_test_support::{Background, wait_until};
use serde_json::json;

use crate::rig::{Rig, WILD_ADD};

const MIB: usize = 1 << 20;

#[test]
fn one_failed_allocation_leaves_the_device_healthy() {
    let rig = Rig::simulated(json!({"devices": [{"memory": 8 * MIB}]}));
    let hosted = rig.start(json!({}));
    let (gpu, stream) = (hosted.gpu(), hosted.stream());
    for size in [9 * MIB, isize::MAX as usize] {
        assert_eq!(*stream.alloc::<u8>(size).unwrap_err().code(), Code::OUT_OF_MEMORY);
    }
    assert_eq!(hosted.metrics()["memory_used_bytes"], 0.0);
    assert_eq!(gpu.health().status, Health::Healthy);
    assert_eq!(stream.download(&stream.upload(&[4]).unwrap()).unwrap(), [4]);
}

#[test]
fn the_pool_is_reused_and_gives_way() {
    let rig = Rig::simulated(json!({"devices": [{"memory": 8 * MIB}]}));
    let hosted = rig.start(json!({"pool_bytes": 5 * MIB}));
    let (gpu, stream) = (hosted.gpu(), hosted.stream());
    let cycle = |size| drop(stream.alloc::<u8>(size).unwrap());
    [3 * MIB, 3 * MIB, 3 * MIB - 100].into_iter().for_each(cycle);
    assert_eq!((rig.calls("cuMemAlloc_v2"), rig.calls("cuMemFree_v2")), (1, 0));
    assert_eq!(gpu.free_memory().unwrap(), 8 * MIB as u64);

    // The oldest spare leaves to keep the pool within its size.
    [2 * MIB, MIB].into_iter().for_each(cycle);
    assert_eq!(rig.report()["bytes"], 3 * MIB);
    cycle(8 * MIB);
    assert_eq!(rig.report()["bytes"], 0);
    cycle(MIB);
    assert_eq!(hosted.metrics()["memory_pooled_bytes"], MIB as f64);
}

#[test]
fn the_limit_counts_spares_and_changes_live() {
    let rig = Rig::simulated(json!({}));
    let mut hosted = rig.start(json!({"memory_limit_bytes": 4 * MIB}));
    let (gpu, stream) = (hosted.gpu(), hosted.stream());
    assert_eq!(gpu.facts().total_memory, 4 * MIB as u64);
    drop(stream.alloc::<u8>(2 * MIB).unwrap());
    let _held = stream.alloc::<u8>(3 * MIB).unwrap();
    assert_eq!(rig.report()["bytes"], 3 * MIB);
    assert_eq!(gpu.free_memory().unwrap(), MIB as u64);
    let error = stream.context().alloc_in::<u8>(MemoryKind::Unified, MIB + 1).unwrap_err();
    assert!(error.help().contains("memory_limit_bytes"), "{error}");
    stream.context().alloc_in::<u8>(MemoryKind::Pinned, 5 * MIB).unwrap();

    rig.configure(json!({"memory_limit_bytes": 6 * MIB, "pool_bytes": 0}));
    hosted.wait_for(json!({"event": "reconfigured"}));
    assert_eq!(rig.report()["bytes"], 3 * MIB);
    stream.alloc::<u8>(3 * MIB).unwrap();
}

#[test]
fn the_gpus_memory_is_kept_until_it_is_asked_for() {
    let rig = Rig::simulated(json!({"devices": [{"memory": 2048 * MIB}]}));
    let hosted = rig.start(json!({}));
    let (gpu, stream) = (hosted.gpu(), hosted.stream());
    drop([(); 3].map(|()| stream.alloc::<u8>(350 * MIB).unwrap()));
    assert_eq!((rig.report()["bytes"].clone(), rig.calls("cuMemFree_v2")), (json!(1050 * MIB), 0));
    gpu.trim_pool().unwrap();
    assert_eq!(rig.report()["bytes"], 0);
}

#[test]
fn memory_that_the_host_shares_is_kept_only_up_to_a_gibibyte() {
    let rig = Rig::simulated(json!({}));
    let hosted = rig.start(json!({}));
    let context = hosted.stream().context().clone();
    drop(context.alloc::<u8>(MIB).unwrap());
    drop([(); 3].map(|()| context.alloc_in::<u8>(MemoryKind::Pinned, 350 * MIB).unwrap()));
    assert_eq!(rig.report()["bytes"], 701 * MIB);
}

#[test]
fn the_pool_makes_way_for_a_module_and_for_a_launch() {
    let machine = json!({"devices": [{"memory": 8 * MIB}], "headroom": 2 * MIB});
    let rig = Rig::simulated(machine);
    let hosted = rig.start(json!({}));
    let stream = hosted.stream();
    let (x, mut out) = (stream.upload(&[2_u8]).unwrap(), stream.alloc(1).unwrap());
    for script in
        [None, Some(json!({"fail": [{"function": "cuLaunchKernel", "code": 2, "times": 1}]}))]
    {
        drop(stream.alloc::<u8>(7 * MIB).unwrap());
        if let Some(script) = script {
            rig.script(script);
        }
        stream.add(&x, &x, &mut out).unwrap();
        assert_eq!(
            (stream.download(&out).unwrap(), rig.report()["bytes"].clone()),
            (vec![4], json!(16))
        );
    }
}

#[test]
fn memory_that_was_dropped_with_work_queued_makes_way_for_another_size() {
    let rig = Rig::simulated(json!({"devices": [{"memory": 8 * MIB}], "delay_polls": 5}));
    let hosted = rig.start(json!({}));
    let (stream, other) = (hosted.stream(), hosted.stream());
    stream.fill(&mut stream.alloc::<u8>(5 * MIB).unwrap(), 1).unwrap();
    assert_eq!(rig.report()["bytes"], 5 * MIB);
    other.alloc::<u8>(7 * MIB).unwrap();
}

#[test]
fn the_pool_is_given_back_before_a_trial_begins() {
    let rig = Rig::simulated(json!({})).with_host_settings(json!({"retry_seconds": 1000}));
    let mut hosted = rig.start(json!({}));
    let stream = hosted.stream();
    drop(stream.alloc::<u8>(7 * MIB).unwrap());
    assert_eq!(rig.report()["bytes"], 7 * MIB);
    // The trial fails, so the serving generation neither stops nor is replaced.
    rig.deploy_with(WILD_ADD);
    hosted.wait_for(json!({"event": "swap-failed"}));
    assert_eq!(rig.report()["bytes"], 0);
    rig.forgive_misuse();
}

#[test]
fn a_call_waits_for_memory_that_another_thread_is_giving_back() {
    let machine = json!({"devices": [{"memory": 8 * MIB}], "headroom": 2 * MIB});
    let rig = Rig::simulated(machine.clone());
    let hosted = rig.start(json!({}));
    let (gpu, stream) = (hosted.gpu(), hosted.stream());
    let (x, mut out) = (stream.upload(&[2_u8]).unwrap(), stream.alloc(1).unwrap());
    drop(stream.alloc::<u8>(7 * MIB).unwrap());
    rig.script(json!({"headroom": 2 * MIB, "hang": ["cuMemFree_v2"]}));
    let trimming = Background::start(move || gpu.trim_pool());
    wait_until("the pool is being emptied", || rig.calls("cuMemFree_v2") == 1);
    // The first op of a type loads a module, for which there is no room yet.
    let adding = Background::start(move || stream.add(&x, &x, &mut out));
    wait_until("the module has found no room", || rig.calls("cuModuleLoadDataEx") >= 1);
    rig.script(machine);
    assert_eq!((adding.join(), trimming.join()), (Ok(()), Ok(())));
}
