//! A small call allocates nothing, in the host or in the built-in backend. Nor does one of a named op.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use hotbay::{Host, Matmul, args};
use hotbay_test_support::{RowSum, Site, stay_in_process, stream_on};
use serde_json::json;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it only forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn small_ops_and_waits_allocate_nothing() {
    let config =
        json!({ "plugin_dirs": [], "plugins": { "cpu": { "config": { "compiler": null } } } });
    let host = Host::builder().config(config).start().unwrap();
    let stream = stream_on(&host, "cpu:0");
    let (x, mut out) = (stream.upload(&[3.0_f32]).unwrap(), stream.alloc::<f32>(1).unwrap());
    let mut calls = || {
        stream.add(&x, &x, &mut out).unwrap();
        stream.matmul(Matmul::new(1, 1, 1), &x, &x, &mut out).unwrap();
        stream.axpy(2.0, &x, &mut out).unwrap();
        stream.synchronize().unwrap();
    };
    calls();
    let before = ALLOCATIONS.get();
    (0..1000).for_each(|_| calls());
    assert_eq!(ALLOCATIONS.get(), before);
    assert_eq!(stream.download(&out).unwrap(), [15.0]);
    assert!(ALLOCATIONS.get() > before, "the download's vector was counted");
}

#[test]
fn a_named_op_on_a_known_shape_allocates_nothing() {
    stay_in_process("a call to a worker is a message");
    let site = Site::new();
    site.install("liba.so", &RowSum::new("a", 0).bytes());
    let host = site.builder().builtin(true).start().unwrap();
    let stream = stream_on(&host, "cpu:0");
    let watched = stream.context().watch_op(RowSum::OP, json!({}));
    host.accelerators().initialize().unwrap();
    let (x, mut out) = (stream.upload(&[3.0_f32; 8]).unwrap(), stream.alloc::<f32>(2).unwrap());
    let mut calls = || {
        let op = watched.get().unwrap().unwrap();
        stream.call(&op, args![&x, &mut out]).unwrap();
        stream.call(&op, args![x.strided([2, 2], [4, 2]).unwrap(), &mut out]).unwrap();
    };
    calls();
    let before = ALLOCATIONS.get();
    (0..1000).for_each(|_| calls());
    assert_eq!(ALLOCATIONS.get(), before);
    assert_eq!(stream.download(&out).unwrap(), [6.0; 2]);
}
