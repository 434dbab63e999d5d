//! A build that faults must never reach the program's context, and a swap's cost must not grow with
//! the memory that is resident.

use hotbay::Health;
use serde_json::json;

use crate::rig::{Rig, WILD_ADD};

#[test]
fn a_build_whose_kernel_faults_in_the_trial_is_refused_and_the_live_context_is_spared() {
    let rig = Rig::any();
    let mut hosted = rig.start(json!({}));
    let stream = hosted.stream();
    let (x, mut out) = (stream.upload(&[3.0_f32]).unwrap(), stream.alloc(1).unwrap());
    let launches = || (!rig.is_real()).then(|| rig.calls("cuLaunchKernel"));
    let before = launches();
    rig.deploy_with(WILD_ADD);
    let refusal = hosted.wait_for(json!({"event": "swap-failed"}));
    assert_eq!(refusal["error"]["code"], "device-lost", "{refusal}");
    assert!(!refusal["error"]["help"].as_str().unwrap().contains("restart"), "{refusal}");
    assert_eq!(launches(), before);
    stream.add(&x, &x, &mut out).unwrap();
    assert_eq!(stream.download(&out).unwrap(), [6.0]);
    assert_eq!(hosted.gpu().health().status, Health::Healthy);
    rig.forgive_misuse();
}

/// `scripts/gpu-check` reads the line that it prints.
#[test]
fn a_swap_with_much_memory_resident_copies_none() {
    const BUFFERS: usize = 80;
    let rig = Rig::any();
    let mut hosted = rig.start(json!({}));
    let stream = hosted.stream();
    let wanted = if rig.is_real() { 20 << 30 } else { 20 << 20 };
    let len = wanted.min(hosted.gpu().free_memory().unwrap() as usize / 4 * 3) / BUFFERS / 4;
    let filled = |value| {
        let mut buffer = stream.alloc::<u32>(len).unwrap();
        stream.fill(&mut buffer, value).unwrap();
        buffer
    };
    let weights: Vec<_> = (0..BUFFERS as u32).map(filled).collect();
    stream.synchronize().unwrap();

    let mut swap = hosted.swap();
    assert!(
        swap["bytes_copied"] == 0 && swap["buffers"].as_u64() >= Some(BUFFERS as u64),
        "{swap}"
    );
    for (value, buffer) in (0..).zip(&weights) {
        assert_eq!(stream.download(buffer.slice(len - 2..).unwrap()).unwrap(), [value; 2]);
    }
    swap["resident_bytes"] = json!(4 * len * BUFFERS);
    println!("\nswap: {swap}");
}
