//! The interpreter must be able to fail, or the tests that rest on it would show nothing.

use super::*;
use crate::memory::Memory;
use crate::state::{Code, ILLEGAL_ADDRESS, LAUNCH_FAILED, MISALIGNED_ADDRESS};

fn module(body: &str) -> Result<Module, String> {
    parse(&format!(
        ".version 7.0\n.target sm_50\n.address_size 64\n.entry test() {{\n\
         .reg .pred %p; .reg .b32 %r<4>; .shared .align 4 .b8 cells[8];\n{body}\nret; }}"
    ))
}

/// Runs `body` on two threads.
fn outcome(body: &str) -> Result<(), Code> {
    let (grid, block, params) = ([1, 1, 1], [2, 1, 1], Vec::new());
    let launch = Launch { device: 0, grid, block, shared_bytes: 0, params };
    run(&module(body).unwrap().kernels[0], &launch, &Memory::default()).map_err(|(code, _)| code)
}

#[test]
fn what_it_does_not_know_is_refused() {
    assert!(module("add.s32 %r0, %r1, 1;").is_ok());
    for (body, culprit) in [
        ("popc.b32 %r0, %r1;", "popc"),
        ("add.sat.s32 %r0, %r1, 1;", "add.sat"),
        ("add.s32 %r0, %r4, 1;", "%r4"),
        ("bra nowhere;", "nowhere"),
    ] {
        assert!(module(body).err().unwrap().contains(culprit), "{body}");
    }
}

#[test]
fn a_stray_access_faults() {
    assert_eq!(outcome("ld.shared.u32 %r0, [cells+4];"), Ok(()));
    assert_eq!(outcome("ld.shared.u32 %r0, [cells+8];"), Err(ILLEGAL_ADDRESS));
    assert_eq!(outcome("ld.shared.u32 %r0, [cells+2];"), Err(MISALIGNED_ADDRESS));
    assert_eq!(outcome("st.global.u32 [64], %r0;"), Err(ILLEGAL_ADDRESS));
}

#[test]
fn a_missing_barrier_shows() {
    let exchange = |barrier: &str| {
        outcome(&format!(
            "shl.b32 %r0, %tid.x, 2; st.shared.u32 [%r0], 7; {barrier}
             xor.b32 %r1, %r0, 4; ld.shared.u32 %r2, [%r1]; setp.ne.u32 %p, %r2, 7; @%p trap;"
        ))
    };
    assert_eq!(exchange("bar.sync 0;"), Ok(()));
    assert_eq!(exchange(""), Err(LAUNCH_FAILED));
}
