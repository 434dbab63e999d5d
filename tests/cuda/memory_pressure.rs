//! Running out of memory fails one call, and the pool never stands in the way.

use hotbay::Code;
use hotbay_plugin_api::{Health, MemoryKind};
use serde_json::json;

use crate::rig::Rig;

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
